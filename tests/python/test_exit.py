import subprocess
import sys

SCRIPT = """
import atexit, gc, sys, weakref

atexit.register(lambda: (gc.collect(), print("held" if group() else "released")))  # runs after rngckpt's

import torch.distributed as dist
import rngckpt

dist.init_process_group("gloo", "file://" + sys.argv[1] + "/store", rank=int(sys.argv[2]), world_size=2)
group = weakref.ref(dist.group.WORLD)
rngckpt.save(sys.argv[1] + "/checkpoint", 1)
dist.barrier()
dist.destroy_process_group()
"""


def test_a_destroyed_process_group_is_released_before_the_interpreter_ends(tmp_path):
    ranks = [
        subprocess.Popen([sys.executable, "-c", SCRIPT, tmp_path, rank], stdout=subprocess.PIPE, text=True)
        for rank in "01"
    ]
    assert [rank.communicate(timeout=300)[0] for rank in ranks] == ["released\n"] * 2
