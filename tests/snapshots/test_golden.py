"""A snapshot holds bytecode, so only the minor release of Python that saved it goes on from it."""

import shutil
import sys

import pytest

from jobs import HERE, Job


@pytest.mark.full
def test_a_snapshot_of_the_first_version_opens(tmp_path):
    job = Job(tmp_path / "job", "golden.py")
    shutil.copytree(HERE.parent / "golden" / "snapshot-1", job.folder / "dir")
    for path in job.folder.glob("dir/**/*.snapshot"):
        path.chmod(0o600)
    start = job.start(RNGCKPT_RESUME="always")
    is_same_python = sys.version_info[:2] == (3, 12)
    assert ("(step 3)" if is_same_python else "another version of Python") in start.said[0], start.output
    assert Job(tmp_path / "unbroken", "golden.py", flag=False).start().output.splitlines()[-1] in start.output
