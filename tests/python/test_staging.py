"""The copy from which a periodic checkpoint is written."""

import io

import pytest
import torch

import ranks
from rngckpt._base import memory
from rngckpt._torch.staging import Stage


def test_a_copy_saves_as_the_original_did_whatever_happens_to_that():
    def saved(value):
        torch.save(value, file := io.BytesIO())
        return file.getvalue()

    def job():
        stage, whole = Stage(), torch.arange(12.0)
        value = {"a": whole, "view": whole.view(3, 4).t()[1:], "tied": [whole], "half": torch.ones(3).bfloat16()}
        value |= {"none": torch.empty(0), "parameter": torch.nn.Parameter(torch.ones(2)), "list": [1]}
        for _ in range(2):
            stage.begin()
            before, copy = saved(value), stage.copied(value)
            whole.add_(1), value["parameter"].data.add_(1), value["list"].append(2)
            assert saved(copy) == before != saved(value)
        assert stage.copied({"generator": (each for each in ())}) is None

    ranks.alone(job)


@pytest.mark.parametrize(
    ("line", "folder", "names"),
    [
        ("0::/job/task", "job", ("memory.max", "memory.current", "inactive_file")),
        ("5:memory:/job/task", "memory/job", ("memory.limit_in_bytes", "memory.usage_in_bytes", "total_inactive_file")),
    ],
)
def test_the_limit_of_an_outer_cgroup_counts(line, folder, names, tmp_path):
    (tmp_path / "proc/self").mkdir(parents=True)
    (tmp_path / "proc/meminfo").write_text("MemTotal: 99 kB\nMemAvailable: 9 kB\n")
    (tmp_path / "proc/self/cgroup").write_text(f"3:cpu:/\n{line}\n")
    assert memory.available(tmp_path) == 9 << 10
    (group := tmp_path / "sys/fs/cgroup" / folder).mkdir(parents=True)
    for name, text in ((names[0], "1000"), (names[1], "900"), ("memory.stat", f"anon 1\n{names[2]} 50")):
        (group / name).write_text(text + "\n")
    assert memory.available(tmp_path) == 150
