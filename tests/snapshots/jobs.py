"""Runs a script of `programs` in processes of its own, as a job's ranks."""

import os
import shutil
import signal
import socket
import subprocess
import sys
from pathlib import Path
from typing import NamedTuple

HERE = Path(__file__).resolve().parent
PYTHON_PATH = os.pathsep.join(map(str, [HERE.parents[1] / "python" / "shim", HERE.parents[1] / "python", HERE]))


class Start(NamedTuple):
    status: int
    said: list  # rng-ckpt's lines
    output: str

    def line(self, beginning):
        (found,) = [each for each in self.said if each.startswith(beginning)]
        return found


def _free_port():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]


class Job:
    """`launcher` is what stands between Python and the script. Without it, each of the `ranks` is started here."""

    def __init__(self, folder, program, *arguments, ranks=1, launcher=(), flag=True, every="3steps"):
        self.folder, self.ranks = Path(folder), ranks
        self.folder.mkdir()
        shutil.copy(HERE / "programs" / program, self.folder / "train.py")
        self.command = [sys.executable, *launcher, "train.py", *arguments]
        self.environment = {name: text for name, text in os.environ.items() if not name.startswith("RNGCKPT_")}
        self.environment |= {"PYTHONPATH": PYTHON_PATH, "RNGCKPT_LIBRARY": os.environ["RNGCKPT_LIBRARY"]}
        self.environment |= {"RNGCKPT_DIR": "dir", "RNGCKPT_EVERY": every} if flag else {}

    def begin(self, variables):
        """The ranks share a process group, of which the first is the leader."""
        shared = self.environment | {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(_free_port())} | variables
        processes = []
        with open(self.folder / "output", "w") as log:
            for rank in range(self.ranks):
                own = {"RANK": str(rank), "WORLD_SIZE": str(self.ranks)} if self.ranks > 1 else {}
                group = processes[0].pid if processes else 0
                processes.append(
                    subprocess.Popen(
                        self.command,
                        cwd=self.folder,
                        env=shared | own,
                        stdout=log,
                        stderr=log,
                        preexec_fn=lambda group=group: os.setpgid(0, group),
                    )
                )
        return processes

    def end(self, processes):
        try:
            status = max((each.wait(150) for each in processes), key=abs)
        except subprocess.TimeoutExpired:
            os.killpg(processes[0].pid, signal.SIGKILL)
            raise AssertionError((self.folder / "output").read_text()) from None
        output = (self.folder / "output").read_text()
        return Start(
            status, [each.partition("rng-ckpt: ")[2] for each in output.splitlines() if "rng-ckpt: " in each], output
        )

    def start(self, dies=0, by="KILL", **variables):
        """`dies` counts the steps of all starts."""
        (self.folder / f"dies-{dies}-{by}").touch()
        return self.end(self.begin(variables))

    def steps(self):
        path = self.folder / "steps"
        return path.stat().st_size if path.exists() else 0

    def results(self):
        return {each.name: each.read_text() for each in sorted(self.folder.glob("result-*"))}

    def snapshots(self):
        return sorted(self.folder.glob("dir/periodic/*/snapshots*/step-*"))


def unbroken(folder, program, *arguments, **options):
    """Without rng-ckpt."""
    job = Job(Path(folder, "unbroken"), program, *arguments, flag=False, **options)
    start = job.start()
    assert start.status == 0 and job.results(), start.output
    assert len(set(job.results().values())) == len(job.results()), "the ranks' streams must differ"
    return job
