"""Each program is saved at each of its turns, and must end the same from there."""

from __future__ import annotations

import marshal
import sys
import unittest
from collections.abc import Callable
from types import FrameType
from unittest import mock

import programs
from copying import copied
from rngckpt._state import frames

Stack = list[FrameType]
Snapshot = list[frames.Frozen]


def setUpModule() -> None:
    assert frames.problem() is None, frames.problem()


def own(stack: Stack) -> Stack:
    return [frame for frame in stack if frame.f_globals is vars(programs)]


def watched(run: Callable[[], object], at_turn: Callable[[Stack], object]) -> object:
    def callback(stack: Stack) -> bool:
        at_turn(own(stack))
        return True

    programs.on_tick[:] = [lambda: frames.at_next_turn(own(frames.running(sys._getframe())), callback)]
    try:
        return run()
    finally:
        programs.on_tick.clear()


def snapshots(run: Callable[[], object]) -> tuple[object, list[Snapshot]]:
    saved: list[Snapshot] = []
    return watched(run, lambda stack: saved.append(copied(frames.freeze(stack)))), saved


def rebuilt(snapshot: Snapshot) -> Callable[[], object]:
    chain = [(each._replace(code=marshal.loads(marshal.dumps(each.code))), vars(programs)) for each in copied(snapshot)]
    return lambda: frames.revive(chain, lambda: None)


def places(saved: list[Snapshot]) -> list[object]:
    return [[(each.code.co_name, each.place) for each in snapshot] for snapshot in saved]


def overwritten(program: Callable[[], object], snapshot: Snapshot) -> object:
    """Runs `program` to the first turn that fits, and goes on from `snapshot` there."""
    waiting = [copied(snapshot)]

    def at_turn(stack: Stack) -> None:
        if waiting and frames.fits(stack, waiting[0]):
            frames.overwrite(stack, waiting.pop())

    result = watched(program, at_turn)
    assert not waiting
    return result


class Resume(unittest.TestCase):
    def check(self, program: Callable[[], object]) -> None:
        wanted = program()
        result, saved = snapshots(program)
        self.assertEqual(result, wanted)
        self.assertGreaterEqual(len(saved), 3)
        for index, snapshot in enumerate(saved):
            self.assertIsNone(frames.cannot_rebuild(snapshot))
            result, later = snapshots(rebuilt(snapshot))
            self.assertEqual(result, wanted, index)
            self.assertEqual(places(later), places(saved[index + 1 :]))
            for again in later[:1]:
                self.assertEqual(rebuilt(again)(), wanted, index)
            if any(each.code.co_name in ("__init__", "epochs", "__next__") for each in snapshot):
                self.assertRaisesRegex(ValueError, "not restored in place", overwritten, program, snapshot)
            else:
                self.assertEqual(overwritten(program, snapshot), wanted, index)

    def test_every_turn_of_every_program_before_and_after_specialization(self) -> None:
        for program in programs.PROGRAMS:
            with self.subTest(program.__name__):
                cold = snapshots(program)[1]
                self.check(program)
                for _ in range(100):
                    program()
                self.assertEqual(places(snapshots(program)[1]), places(cold))
                self.check(program)

    def test_frames_that_were_specialized_when_the_hook_was_set(self) -> None:
        for program in programs.PROGRAMS:
            wanted = program()
            for _ in range(100):
                program()
            with self.subTest(program.__name__):
                for ticks in range(3, 24, 4):
                    for snapshot in after_ticks(program, ticks):
                        for _ in range(30):
                            program()
                        self.assertEqual(rebuilt(snapshot)(), wanted)

    def test_a_running_generator_is_overwritten_in_place(self) -> None:
        def at_turn(stack: Stack) -> None:
            frozen = frames.freeze(stack)
            if stack[-1].f_code.co_name == "train":
                frozen[-1].slots[frames.names(frozen[-1].code).index("scale")] = 0
                frames.overwrite(stack, frozen)

        def scaled(log: programs.Log, steps: int) -> int:
            return train(log, steps, scale=0)

        train = programs.train
        result = watched(programs.running_generators, at_turn)
        self.assertNotEqual(result, programs.running_generators())
        with mock.patch.object(programs, "train", scaled):
            self.assertEqual(result, programs.running_generators())

    def test_a_changed_value_shows(self) -> None:
        wanted, saved = snapshots(programs.while_loops)
        saved[2][0].slots[frames.names(saved[2][0].code).index("count")] = 1
        self.assertNotEqual(rebuilt(saved[2])(), wanted)
        self.assertNotEqual(overwritten(programs.while_loops, saved[2]), wanted)

    def test_progress_that_compiled_code_holds_is_refused(self) -> None:
        for call in (
            "list(map(train, [[], []]))",
            "sum(train([]) for _ in 'ab')",
            "sorted([[], []], key=train)",
            "[*epochs([])]",
            "[pair for pair in zip('ab', epochs([]))]",
            "next(zip('ab', epochs([])))",
            "exec('train([])', globals(), {})",
        ):
            with self.subTest(call):
                saved = snapshots(eval(f"lambda: {call}", vars(programs)))[1]
                self.assertRegex(frames.cannot_rebuild(saved[0]) or "", "compiled code|namespace")

    def test_values_that_would_crash_the_interpreter_are_refused(self) -> None:
        for program, kind, words in (
            (programs.nested_for, "enumerate", "in place of its iterator"),
            (programs.closures, "cell", "is not a cell"),
        ):
            snapshot = snapshots(program)[1][0]
            snapshot[-1].slots[:] = [7 if type(slot).__name__ == kind else slot for slot in snapshot[-1].slots]
            with self.assertRaisesRegex(ValueError, words):
                overwritten(program, snapshot)


def after_ticks(program: Callable[[], object], ticks: int) -> list[Snapshot]:
    saved: list[Snapshot] = []
    left = [ticks]

    def listener() -> None:
        left[0] -= 1
        if not left[0]:
            stack = own(frames.running(sys._getframe()))
            frames.at_next_turn(stack, lambda stack: not saved.append(copied(frames.freeze(own(stack)))))

    programs.on_tick[:] = [listener]
    program()
    programs.on_tick.clear()
    return saved
