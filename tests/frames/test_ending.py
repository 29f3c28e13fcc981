"""A process whose frames were rebuilt ends as the first one did, under each launcher."""

from __future__ import annotations

import subprocess
import sys
import tempfile
import unittest
from pathlib import Path

# The first run notes its frames in the second fold. The second run goes there from its first turn. It gives the frames
# of libraries the values that they have now, which is what a snapshot does with what belongs to the process.
DRIVER = """
import os, pickle, sys
from rngckpt._state import frames

def is_mine(frame):
    return "script" in frame.f_code.co_filename

def at_turn(stack):
    frozen = frames.freeze(stack)
    place = [each.place for each in frozen]
    if not os.path.exists("saved"):
        if stack[-1].f_locals["fold"] == 1:
            with open("saved", "wb") as file:
                pickle.dump(place, file)
    elif not resumed:
        resumed.append(True)
        for frame, each in zip(stack, frozen):
            if is_mine(frame) and "fold" in frames.names(each.code):
                each.slots[frames.names(each.code).index("fold")] = 1
            if is_mine(frame) and each.code.co_name == "main":
                next(each.slots[-1])
        frames.rebuild(stack, frozen, [frame.f_globals for frame in stack], lambda: print("fold 1"))
    else:
        with open("saved", "rb") as file:
            assert pickle.load(file) == place
    return True

resumed = [] if os.path.exists("saved") else [True]

def tick():
    assert frames.problem() is None
    frames.at_next_turn(frames.running(sys._getframe()), at_turn)
"""
SCRIPT = """
import atexit, multiprocessing, sys, threading
from driver import tick

def train(fold):
    for step in range(3):
        tick()
        if step == 0 and fold == 1:
            print("fold 1")
        if step:
            print(fold, step)

def late():
    threading.main_thread().join()
    print("thread")

def main():
    unclosed = open("log", "w")
    if multiprocessing.parent_process() is None:
        threading.Thread(target=late).start()
        atexit.register(lambda: print("atexit", repr(getattr(sys, "last_value", None))))
    try:
        for fold in range(2):
            train(fold)
        unclosed.write("flushed")
        {ending}
    finally:
        print("finally")

if __name__ == "__main__":
    {launch}
"""
CHILD = (
    "child = multiprocessing.get_context({!r}).Process(target=main); child.start(); child.join(); exit(child.exitcode)"
)


class Ending(unittest.TestCase):
    def check(self, ending: str, status: int, launch: str = "main()", command: str = "script.py") -> None:
        with tempfile.TemporaryDirectory() as folder:
            Path(folder, "driver.py").write_text(DRIVER)
            Path(folder, "script.py").write_text(SCRIPT.format(ending=ending, launch=launch))
            runs = []
            for _ in range(2):
                run = subprocess.run([sys.executable, *command.split()], cwd=folder, capture_output=True, text=True)
                errors = [line for line in run.stderr.splitlines() if line.strip(" ^~")]
                runs.append((run.returncode, run.stdout, errors, Path(folder, "log").read_text()))
        self.assertEqual(runs[0][0], status, runs[0])
        self.assertEqual(runs[1], (status, runs[0][1].removeprefix("0 1\n0 2\n"), *runs[0][2:]))
        self.assertNotEqual(runs[1][1], runs[0][1])

    def test_each_way_to_end(self) -> None:
        for ending, status in ("pass", 0), ("sys.exit(3)", 3), ("sys.exit('words')", 1), ("raise KeyError(1)", 1):
            with self.subTest(ending):
                self.check(ending, status)

    def test_under_runpy(self) -> None:
        self.check("raise KeyError(1)", 1, command="-m script")

    def test_under_multiprocessing(self) -> None:
        for method in "fork", "spawn":
            with self.subTest(method):
                self.check("sys.exit(3)", 3, CHILD.format(method))
