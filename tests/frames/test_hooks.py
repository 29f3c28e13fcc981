"""When the callback comes, and what the hook leaves as it was."""

from __future__ import annotations

import gc
import os
import subprocess
import sys
import threading
import unittest
import weakref
from collections.abc import Callable, Iterator
from types import CellType, FrameType

from rngckpt._state import frames
from rngckpt._state.frames_code import dead


class Thing:
    pass


def arm(callback: Callable[[list[FrameType]], bool]) -> Callable[[], None]:
    return frames.at_next_turn([sys._getframe(1)], callback)


def is_hooked() -> bool:
    tools = [sys.monitoring.get_tool(tool) for tool in range(6)] if sys.version_info >= (3, 12) else []
    return sys.gettrace() is not None or any(tools)


class Turns(unittest.TestCase):
    def test_only_a_loop_around_the_call_turns(self) -> None:
        log: list[object] = []
        for step in range(3):
            if step == 1:
                arm(lambda stack: not log.append(stack[-1].f_code.co_name[:4]))
            for inner in "ab":
                log.append(inner)
            try:
                raise KeyError
            except KeyError:
                log.append("caught")
            log.append(step)
        self.assertEqual(log, ["a", "b", "caught", 0, "a", "b", "caught", 1, "test", "a", "b", "caught", 2])
        self.assertFalse(is_hooked())

    def test_false_asks_for_a_later_turn_and_the_result_cancels(self) -> None:
        turns: list[int] = []
        for step in range(6):
            if step == 0:
                cancel = arm(lambda _: bool(turns.append(0)))
            if step == 3:
                cancel()
                self.assertFalse(is_hooked())
        self.assertEqual(len(turns), 3)

    def test_an_old_cancel_leaves_a_new_hook_alone(self) -> None:
        log: list[str] = []
        for _ in range(2):
            cancel = arm(lambda _: not log.append("old"))
            arm(lambda _: not log.append("new"))
            cancel()
        self.assertEqual(log, ["new", "new"])

    def test_an_exception_goes_through_the_scripts_handlers(self) -> None:
        for loop in (
            "while True: arm(stop)",
            "for _ in 'ab':\n  if not arm(stop): pass",
            "while log is not None:\n  try: arm(stop)\n  except KeyError: pass",
            "while True:\n  try: arm(stop)\n  except KeyError: pass",
        ):
            with self.subTest(loop), self.assertRaises(SystemExit):
                scope = {"arm": arm, "stop": lambda _: sys.exit(3), "log": []}
                exec(f"try:\n {loop}\nfinally: log.append('finally')", scope)
            self.assertEqual(scope["log"], ["finally"], loop)
            self.assertFalse(is_hooked())

    def test_nothing_stays_alive_or_hooked(self) -> None:
        def leaves_early(thing: Thing) -> None:
            for step in range(3):
                arm(lambda _: False)
                if step:
                    return

        thing = Thing()
        reference = weakref.ref(thing)
        leaves_early(thing)
        self.assertFalse(is_hooked())
        for _ in range(2):
            arm(lambda stack: bool(frames.freeze(stack)))
        frames.variables(sys._getframe())
        del thing
        self.assertIsNone(reference())

    def test_a_frame_whose_loop_has_turned_is_freed_without_the_collector(self) -> None:
        def train(thing: Thing) -> None:
            for _ in range(2):
                arm(lambda stack: bool(frames.freeze(stack)))

        gc.disable()
        self.addCleanup(gc.enable)
        thing = Thing()
        reference = weakref.ref(thing)
        train(thing)
        del thing
        self.assertIsNone(reference())

    def test_the_scripts_own_locals_dictionary_is_not_updated(self) -> None:
        settings = locals()
        for _ in range(2):
            arm(lambda _: True)
        self.assertEqual(list(settings), ["self"])

    def test_another_thread_or_a_child_does_not_turn(self) -> None:
        turns: list[int] = []

        def loop(is_first: bool) -> None:
            for _ in range(2):
                if is_first and not turns:
                    arm(lambda _: not turns.append(threading.get_ident()))
                    if not (child := os.fork()):
                        os._exit(is_hooked())
                    self.assertEqual(os.waitpid(child, 0)[1], 0)
                    (thread := threading.Thread(target=loop, args=[False])).start()
                    thread.join()

        loop(True)
        self.assertEqual(turns, [threading.get_ident()])

    def test_a_debugger_gets_the_same_events(self) -> None:
        def helper(step: int) -> int:
            return step

        def loop(hook: Callable[[FrameType], object]) -> None:
            for step in range(3):
                hook(sys._getframe())
                helper(step)

        def events(hook: Callable[[FrameType], object]) -> list[object]:
            log: list[object] = []

            def trace(frame: FrameType, event: str, _: object) -> object:
                if frame.f_code in (loop.__code__, helper.__code__):
                    log.append((event, frame.f_lineno))
                    sys.settrace(trace)  # as coverage does
                    return trace
                return None

            sys.settrace(trace)
            try:
                loop(hook)
                self.assertIs(sys.gettrace(), trace)
            finally:
                sys.settrace(None)
            return log

        turns: list[int] = []
        hooked = events(lambda frame: frames.at_next_turn([frame], lambda _: not turns.append(0)))
        self.assertEqual(hooked, events(lambda _: None))
        self.assertEqual(len(turns), 3)


class Variables(unittest.TestCase):
    def test_a_callers_variables_are_read_and_set(self) -> None:
        def change(*_: object) -> list[object]:
            frame = sys._getframe(1)
            index = frames.names(frame.f_code).index
            seen = frames.variables(frame)
            self.assertIs(seen[index("later")], frames.NULL)
            self.assertEqual(seen[index("shared")].cell_contents, 2)
            self.assertRaises(ValueError, frames.assign, frame, index("shared"), 5)
            self.assertRaises(IndexError, frames.assign, frame, len(seen), 5)
            frames.assign(frame, index("plain"), None)
            frames.assign(frame, index("shared"), CellType(5))
            return list(_)

        def function() -> object:
            plain, shared = [1], 2
            later = (plain, change(plain))
            return plain is None, (lambda: shared)(), later

        self.assertEqual(function(), (True, 5, ([1], [[1]])))


class Generators(unittest.TestCase):
    def test_filling_and_disarming_run_no_finally_and_keep_nothing(self) -> None:
        log = []

        def numbers(thing: Thing, name: str) -> Iterator[object]:
            try:
                for number in range(3):
                    yield name, number
            finally:
                log.append(name)

        first, second = Thing(), Thing()
        references = [weakref.ref(first), weakref.ref(second)]
        source, target = numbers(first, "source"), numbers(second, "target")
        del first, second
        next(source), next(source), next(target)
        frames.fill_generator(target, frames.freeze_generator(source))
        frames.disarm(source)
        self.assertEqual([reference() is None for reference in references], [False, True])
        self.assertIsNone(frames.freeze_generator(source))
        self.assertEqual((list(source), log), ([], []))
        self.assertEqual((list(target), log), ([("source", 2)], ["source"]))
        self.assertIsNone(references[0]())

    def test_a_generator_of_other_code_is_refused(self) -> None:
        with self.assertRaisesRegex(ValueError, "is not a generator of"):
            frames.fill_generator((n for n in "ab"), frames.freeze_generator(2 * n for n in "ab"))


class Dead(unittest.TestCase):
    def test_names_are_dead_only_if_no_way_reads_them_first(self) -> None:
        for body, wanted in {
            "for i in 1, 2:\n a = i\n b = b + a\n here()": "a i",
            "here()\na = 2\nb = a": "a b",
            "here()\nif a: b = 2\nstr(b)": "",
            "here()\ntry:\n a = int()\n b = 2\nexcept KeyError: str(a)": "b",
            "here()\ntry: a = int()\nfinally: b = a": "b",
            "with nothing():\n here()\n a = int()\nstr(a)": "b",
            "here()\ndel a": "b",
            "here()\na += 1": "b",
            "here()\na, b = 3, 4\nstr((a, b))": "a b",
            "here()\nstr(lambda: a)": "b",
            "here()\nlocals()": "",
            "here()\nvars()": "",
            "here()\nvars(int)": "a b",
            "here()\neval('a')": "",
        }.items():
            source = f"a = b = 1\n{body}"
            for text in source, "def f():\n " + source.replace("\n", "\n ") + "\nf()":
                with self.subTest(text):
                    self.assertEqual(dead_in(text), set(wanted.split()))

    def test_a_function_that_may_read_any_global_keeps_them_all(self) -> None:
        self.assertEqual(dead_in("a = 1\nhere()\ndef f(): return globals()['a']"), set())


def dead_in(source: str) -> frozenset[str]:
    found = []
    scope = {"here": lambda: found.append(dead(sys._getframe(1).f_code, sys._getframe(1).f_lasti))}
    exec("from contextlib import nullcontext as nothing", scope)
    exec(source, scope)
    return found[0]


class SelfTest(unittest.TestCase):
    def problem_after(self, change: str) -> str:
        source = f"import sys\nfrom rngckpt._state import frames, frames_memory as m\n{change}\nprint(frames.problem())"
        return subprocess.run([sys.executable, "-c", source], capture_output=True, text=True, check=True).stdout

    def test_another_layout_is_found_without_a_crash(self) -> None:
        for field, offset in frames.memory.LAYOUT._asdict().items():
            for shift in (-8, 8) if offset and field != "entry" else ():
                with self.subTest(field=field, shift=shift):
                    change = f"m.LAYOUT = m.LAYOUT._replace({field}={offset + shift})"
                    self.assertIn("layout that is not known", self.problem_after(change))

    def test_it_keeps_no_frame_of_its_caller_alive(self) -> None:
        change = (
            "import gc; gc.disable()\n"
            "class Thing:\n def __del__(self): print('freed')\n"
            "(lambda thing: frames.problem())(Thing())"
        )
        self.assertEqual(self.problem_after(change), "freed\nNone\n")

    def test_other_interpreters_are_named(self) -> None:
        self.assertIn("is not one of CPython 3.9 to 3.14", self.problem_after("m.VERSION = 3, 15"))
        self.assertIn("is not one of CPython", self.problem_after("sys.implementation.name = 'pypy'"))
        self.assertIn("free-threaded", self.problem_after("sys.abiflags = 't'"))
