"""What the ranks do together between two steps: save, run a postponed handler, or stop.

Frameworks and scripts save inside a signal handler, wherever each rank happens to be: the ranks may wait for each other
for ever, and the checkpoint may hold half a step. Here a handler only takes note, and all ranks act after one step.

After the checkpoint of a stop, the loop goes on for two steps, so that the resume has steps to repeat and to compare.
They are like the steps that a kill makes a job repeat, except that they write no checkpoint.
"""

from __future__ import annotations

import contextlib
import math
import os
import signal
import threading
import time
from collections.abc import Iterator, Sequence
from typing import NoReturn, Protocol

from .._base.errors import Error, warn
from .._native import process, signals
from .._native.run import Policy
from .._native.signals import Handler
from . import background
from .session import Session

_DUE = 1  # the event that a periodic checkpoint is due; bit N stands for signal N
_STEPS_BEYOND = 2
_SECONDS_BEYOND = 15.0  # the requeue waits for them

Hold = contextlib.AbstractContextManager[None]  # every checkpoint of the block goes on from where it began


class Run(Protocol):
    path: str | None

    def started(self) -> None: ...

    def is_due(self) -> bool: ...

    def is_step_due(self) -> bool: ...


class Loop(Protocol):
    """How a framework saves and ends."""

    def save_own(self, in_background: bool) -> bool:
        """Collective. Save into the job's directory, and return whether every rank's states are in the checkpoint."""

    def save_for_stop(self) -> bool:
        """The same, but where the script would look."""

    def stop_unsaved(self, number: int) -> None:
        """Do what the framework does on the stop signal without us."""

    def stop_saving(self) -> bool:
        """Write no more checkpoints. False, on every rank, if that cannot be arranged."""

    def behind(self, number: int, handler: Handler) -> Handler:
        """If `handler` is the framework's, the one that the script had. Otherwise None."""

    def terminated(self) -> SystemExit: ...


class Boundary:
    """`requeue_signals` are those on which the framework would save and requeue, if they had no handler."""

    def __init__(
        self, session: Session, policy: Policy, run: Run, loop: Loop, requeue_signals: Sequence[int] = ()
    ) -> None:
        self.is_active = False
        self.is_agreeing = True
        self._session, self._asked, self._run, self._loop = session, policy.asked, run, loop
        self._is_rehearsal = policy.rehearsal
        self._events = 0  # agreed, and not yet acted on
        self._signalled = self._owns_sigterm = self._terminating = False
        self._step_began, self._shortest_step = time.monotonic(), math.inf
        self._ending: SystemExit | None = None  # while the loop is past the checkpoint of a stop
        self._steps_beyond, self._deadline = 0, math.inf
        self._postponer = signals.Postponer()
        on_main = threading.current_thread() is threading.main_thread()
        self._postpones = on_main and not policy.site_default
        numbers = [*requeue_signals, *(signals.stop_signals() if policy.asked and "SLURM_JOB_ID" in os.environ else ())]
        # A wrapper ignores a signal in order to survive it.
        self._numbers = [each for each in numbers if on_main and signals.is_free(each, or_ignored=policy.asked)]
        for number in self._numbers:
            signals.listen(number)
        process.this().postpones |= self._postpones and policy.resumes

    def close(self, resend: bool = False) -> None:
        self._postponer.close(resend)

    def step_aside(self) -> None:
        """Give the stop signals back to the framework."""
        for number in self._numbers:
            handler = signal.getsignal(number)
            if isinstance(handler, signals.StopHandler) and handler.previous == signal.SIG_DFL:
                signal.signal(number, signal.SIG_DFL)

    def start(self) -> None:
        """Collective. The framework has installed its handlers. With nothing to act on, the ranks never talk."""
        self.postpone_handlers()
        self.is_active = not self._session.all(not (self._asked or self._numbers or self._postponer.stand_ins))
        self._postpones &= self.is_active

    def at_first_step(self) -> None:
        self.postpone_handlers()
        self._run.started()
        self._step_began = time.monotonic()

    def postpone_handlers(self) -> None:
        """A SIGTERM that would end the program is taken over only if a checkpoint comes of it."""
        for number in signals.WARNINGS if self._postpones and self.is_agreeing else ():
            handler = signal.getsignal(number)
            scripts = handler if handler == signal.SIG_DFL else self._loop.behind(number, handler)
            if scripts is None:
                if callable(handler) and not isinstance(handler, (signals.StopHandler, signals.Postponed)):
                    self._postponer.take_over(number, handler)
            elif number == signal.SIGTERM and (self._run.path or number in self._numbers):
                self._postponer.take_over(number, scripts)
                self._owns_sigterm = True

    # ---- Between two steps.

    @property
    def has_signal(self) -> bool:
        """Whether `act` has a handler to run, or the program to end."""
        return self._events > _DUE or self._terminating

    @property
    def was_signalled(self) -> bool:
        return self._signalled or self.has_signal

    def poll(self, now: bool = False) -> bool:
        """Collective. Whether to stop."""
        events = self._postponer.take() | _DUE * self._run.is_due()
        if self.is_agreeing:
            try:
                self._events |= self._session.poll(events, bool(self._numbers), now)
                return self._session.stopping
            except Error as error:
                self.is_agreeing = False
                warn(f"the ranks cannot agree on when to stop, so each acts on the signal by itself: {error}")
        self.close(resend=True)
        return process.this().signalled

    def after_step(self, hold: Hold) -> None:
        """Collective."""
        if not self.is_active or self.is_beyond:
            return
        self._shortest_step = min(self._shortest_step, time.monotonic() - self._step_began)
        if self.poll():
            self.stop(hold)
        elif self._run.is_step_due() or self._events or self._terminating:
            self.act(hold)
        self._step_began = time.monotonic()

    def act(self, hold: Hold, is_last: bool = False) -> None:
        """A handler for SIGTERM may only set a flag. The script's hooks then get one more step to see it."""
        events, self._events = self._events, 0
        stand_in = self._postponer.stand_ins.get(signal.SIGTERM)
        terminated = self._owns_sigterm and bool(events >> signal.SIGTERM & 1)
        ends = self._terminating or (terminated and not (stand_in and callable(stand_in.handler)))
        self._signalled |= events > _DUE
        self._terminating |= terminated
        with hold:
            is_saved = self._loop.save_own(in_background=not (events > _DUE or ends or self._is_rehearsal))
            self._postponer.deliver(events)
            if ends:
                self._end(self._loop.terminated(), is_saved and not is_last)

    def stop(self, hold: Hold) -> None:
        process.this().signalled = False
        with hold:
            with self._session.generators().preserved():
                is_saved = self.is_agreeing and self._loop.save_for_stop()
            if is_saved:  # the library requeues only after a save of its own
                self._end(SystemExit(0), True)
                return
            self.is_active = False
            self.close()
            self._loop.stop_unsaved(self._numbers[0] if self._numbers else signal.SIGUSR1)

    # ---- Past the checkpoint of a stop. Each of these is collective.

    @property
    def is_beyond(self) -> bool:
        return self._ending is not None

    def _end(self, ending: SystemExit, may_go_on: bool) -> None:
        self._ending, self._deadline = ending, time.monotonic() + _SECONDS_BEYOND
        is_useful = may_go_on and self._asked and self._session.is_checking()
        if not (self._session.all(is_useful and self._has_time()) and self._loop.stop_saving()):
            self.leave()

    def _has_time(self) -> bool:
        return time.monotonic() + (self._shortest_step if self._shortest_step < math.inf else 0) < self._deadline

    def stepped(self) -> None:
        """Call it before whatever follows a step."""
        if self.is_beyond:
            self._steps_beyond += 1
            if self._steps_beyond == _STEPS_BEYOND or not self._session.all(self._has_time()):
                self.leave()

    def before_other_work(self) -> None:
        """Such as a batch of validation, or an epoch's end. It is done only on the way to the first step."""
        if self.is_beyond and (self._steps_beyond or not self._session.all(self._has_time())):
            self.leave()

    def leave_if_beyond(self) -> None:
        if self.is_beyond:
            self.leave()

    def leave(self) -> NoReturn:
        """Closing the context has the job requeued, where that is due."""
        background.wait()
        ending, self._ending, self.is_active = self._ending, None, False
        assert ending is not None
        if ending.code and (context := process.this().context):
            context.fail("SIGTERM")
        self.close()
        process.close()
        raise ending

    @contextlib.contextmanager
    def training(self) -> Iterator[None]:
        """Around the loop. Past a stop's checkpoint, however the loop ends, the program ends as the stop has it."""
        try:
            yield
        finally:
            background.wait()
            self.leave_if_beyond()
