import subprocess
import sys

import pytest

START = """
import torch, torch.distributed as dist
import rngckpt

dist.init_process_group("gloo", "file://" + sys.argv[1] + "/store", rank=int(sys.argv[2]), world_size=2)
rngckpt.save(sys.argv[1] + "/checkpoint", 1)
"""

DESTROYED = f"""
import atexit, gc, sys, weakref

atexit.register(lambda: (gc.collect(), print("held" if group() else "released")))  # runs after rngckpt's
{START}
group = weakref.ref(dist.group.WORLD)
dist.barrier()
dist.destroy_process_group()
"""

# Rank 0 ends while its gloo thread still owns a tensor, and after rngckpt's exit handler never lets go of the GIL.
LATE = f"""
import atexit, sys, time

@atexit.register
def keep_the_gil():
    end = time.monotonic() + 1
    while time.monotonic() < end:
        pass
{START}
rngckpt._native.process._SECONDS_FOR_GLOO = 3  # so that a busy machine does not decide the test
if dist.get_rank() == 0:
    sys.setswitchinterval(100)
    dist.all_reduce(torch.ones(3), async_op=True)
else:
    time.sleep(0.3)
    dist.all_reduce(torch.ones(3))
"""


def run_two_ranks(script, tmp_path):
    ranks = [
        subprocess.Popen([sys.executable, "-c", script, tmp_path, rank], stdout=subprocess.PIPE, text=True)
        for rank in "01"
    ]
    return [(rank.communicate(timeout=300)[0], rank.returncode) for rank in ranks]


def test_a_destroyed_process_group_is_released_before_the_interpreter_ends(tmp_path):
    ends = [(said.splitlines()[-1], status) for said, status in run_two_ranks(DESTROYED, tmp_path)]
    assert ends == [("released", 0)] * 2


@pytest.mark.full
def test_a_gloo_thread_that_frees_its_tensors_late_does_not_abort_the_process(tmp_path):
    assert run_two_ranks(LATE, tmp_path) == [("", 0)] * 2
