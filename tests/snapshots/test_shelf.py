"""Snapshots that must not be used, and what the same command does then."""

import shutil
import subprocess

import pytest

from jobs import Job, unbroken

pytestmark = pytest.mark.full
IN_A_JOB = {"SLURM_JOB_ID": "7"}
REQUEUED = IN_A_JOB | {"SLURM_RESTART_COUNT": "1"}


@pytest.fixture(scope="module")
def expected(tmp_path_factory):
    return unbroken(tmp_path_factory.mktemp("plain"), "plain.py")


@pytest.fixture
def job(tmp_path):
    job = Job(tmp_path / "job", "plain.py")
    job.start(dies=11, **IN_A_JOB)
    return job


def _flip_a_bit(path):
    data = bytearray(path.read_bytes())
    data[len(data) // 2] ^= 1
    path.write_bytes(data)


def test_a_damaged_snapshot_gives_way_to_the_older_one(job, expected):
    _flip_a_bit(job.snapshots()[-1] / "rank-0.snapshot")
    resumed = job.start(**REQUEUED)
    assert "damaged" in resumed.line("the snapshot of step 9 is passed over")
    assert resumed.line("resumed from step 6: verified")
    assert job.results() == expected.results()


def test_a_snapshot_that_others_can_write_is_not_loaded(job, expected):
    for snapshot in job.snapshots():
        assert (snapshot / "rank-0.snapshot").stat().st_mode & 0o777 == 0o600
        (snapshot / "rank-0.snapshot").chmod(0o666)
    resumed = job.start(**REQUEUED)
    assert "others can write" in resumed.line("the snapshot of step 9") and resumed.line("no snapshot can be used")
    assert job.results() == expected.results() and job.steps() == 11 + 18


def test_snapshots_that_cannot_be_used_are_kept(job):
    for snapshot in job.snapshots():
        _flip_a_bit(snapshot / "rank-0.snapshot")
    assert job.start(**REQUEUED, RNGCKPT_STRICT="1").status != 0 and job.steps() <= 12
    assert "they are kept in" in job.start(dies=job.steps() + 8, **REQUEUED).line("no snapshot can be used")
    assert len(list(job.folder.glob("dir/periodic/*/passed-over/step-*"))) == 2


def test_an_edit_that_a_snapshot_overrides_is_named(job, expected):
    script = job.folder / "train.py"
    script.write_text(script.read_text().replace("0.02", "0.5"))
    assert "train.py. The code and the values" in job.start(RNGCKPT_RESUME="always").line("resuming from")
    assert job.results() == expected.results()


def test_a_requeued_job_runs_the_source_that_it_started_with(job, expected):
    script = job.folder / "train.py"
    script.write_text(script.read_text().replace("0.02", "0.5"))
    resumed = job.start(**REQUEUED)
    assert any("train.py" in each for each in resumed.said) and resumed.line("resumed from step 9: verified")
    assert job.results() == expected.results()
    assert set((job.folder / "losses").read_text().split()) == set((expected.folder / "losses").read_text().split())


def test_a_new_job_with_another_source_is_another_run(job):
    script = job.folder / "train.py"
    script.write_text(script.read_text().replace("0.02", "0.5"))
    assert "train.py" in job.start(SLURM_JOB_ID="8").line("starting afresh")
    assert job.steps() == 11 + 18


def test_a_program_that_had_finished_does_not_train_again(job, expected):
    job.start(**REQUEUED)
    steps, again = job.steps(), job.start(**IN_A_JOB, SLURM_RESTART_COUNT="2")
    assert again.status == 0 and again.line("this program had finished"), again.output
    assert job.steps() <= steps + 1 and job.results() == expected.results()
    assert set((job.folder / "losses").read_text().split()) == set((expected.folder / "losses").read_text().split())


def test_the_command_line_reads_a_snapshot(job):
    def ask(*words):
        return subprocess.run([shutil.which("rng-ckpt"), *words], capture_output=True, text=True, check=True).stdout

    assert "torch.cpu" in ask("show", job.snapshots()[-1])
    assert ask("verify", job.snapshots()[-1])
    assert "step 9" in ask("status", job.folder / "dir")
