"""The only code that makes collective calls. Every rank calls the same methods, and gets the same outcome."""

from __future__ import annotations

import contextlib
import os
import signal
from collections.abc import Callable, Iterator, Sequence
from typing import Protocol, TypeVar

from .._base import tree
from .._base.errors import Code, Error, RestoreError, describe, warn
from .._base.guard import Guard, is_theirs
from .._base.risks import Doubt, Inexact, Reason, Risk, doubt_of
from .._generators import kinds
from .._generators.group import Generators
from .._native import library, process, signals
from .._native.context import Context, Digest, States
from .._native.run import Run
from . import background, restoring
from .part import Part, Transaction
from .snapshot import PLACE, Saved, Snapshot, unpack
from .stores import InDirectory, InShards, Store, checked_step

Answer = TypeVar("Answer")

AT_SAVE = "a resume from this checkpoint is not exact"
AT_RESUME = "this resume is not exact"
_UNSEEN_AT_SAVE = f"{AT_SAVE} if training depends on what follows"


class Ranks(Protocol):
    def context(self) -> Context: ...

    def is_first(self) -> bool:
        """Whether this is rank 0, without a context."""


class Checks(Protocol):
    """What measures a training loop."""

    may_wait: bool  # the program may load its model after the restore

    def state(self, buffers: bool = True) -> list[Digest]: ...

    def find_optimizers(self) -> None: ...

    def before_forward(self) -> None: ...

    def flush(self) -> None:
        """Before a save: hand over what belongs to the steps before it."""

    def follow(self, generators: Callable[[], Generators]) -> None:
        """After a save or a resume."""

    def close(self) -> None: ...


class Session:
    """`generators` searches the run anew. `call` is the public function that adds parts, for a message."""

    def __init__(self, ranks: Ranks, generators: Callable[[], Generators], call: str) -> None:
        self.parts: dict[str, Part] = {}
        self.guard = Guard(self._on_fault)
        self.generators = generators
        self.searched: Generators | None = None  # those of the save or restore under way, for the steps after it
        self.checks: Checks | None = None
        self.restored: States | None = None  # the global generators after a restore, until a loader is iterated
        self.stopping = False  # the ranks have agreed to stop
        self.ranks, self._call = ranks, call
        self._said: set[str] = set()
        self._fault_said = False

    # ---- Warnings, from rank 0.

    def warn(self, lead: str, *risks: str, once: bool = False, any_rank: bool = False) -> None:
        text = f"{lead}: {'. '.join(risks)}"
        if risks and not (once and text in self._said) and (any_rank or self.ranks.is_first()):
            self._said.add(text)
            warn(text)

    def _gathered(self, context: Context) -> tuple[dict[str, list[int]], dict[str, bytes]]:
        """Every rank's risks, each with its ranks, and every rank's values."""
        ranks: dict[str, list[int]] = {}
        values = {}
        for rank, message in context.received():
            risks, own = tree.decode(message)
            values.update(own)
            for risk in dict.fromkeys(risks):
                ranks.setdefault(risk, []).append(rank)
        return ranks, values

    @staticmethod
    def _labelled(risk: str, ranks: list[int], context: Context) -> str:
        listed = ", ".join(map(str, ranks[:4])) + (f" and {len(ranks) - 4} more" if ranks[4:] else "")
        return risk if len(ranks) == context.world_size else f"rank{'s' * (len(ranks) > 1)} {listed}: {risk}"

    # ---- Failing together.

    def _on_fault(self, text: str | None = None) -> None:
        if not self._fault_said:
            self._fault_said = True
            self.warn("a resume of this run is not exact", Reason.INTERNAL(text or str(self.guard.fault)))

    @contextlib.contextmanager
    def _collective(self) -> Iterator[Context]:
        """If a call in the block fails because a rank has a fault, every rank turns off."""
        with process.this().lock:
            context = self.ranks.context()
            try:
                yield context
            except Error as error:
                if error.code == Code.GENERATOR and not context.all(self.guard.fault is None or self.guard.off):
                    self.guard.off = True
                    self._on_fault(str(error))
                raise

    @contextlib.contextmanager
    def _locally(self, context: Context) -> Iterator[None]:
        """An exception in the block, or an earlier fault, fails the next collective call on every rank."""
        with self.guard:
            try:
                yield
            except Exception as error:
                if not (isinstance(error, Error) or is_theirs(error)):
                    raise
                context.fail(describe(error))
        self._pass_on_fault(context)

    def _pass_on_fault(self, context: Context) -> None:
        if self.guard.fault and not self.guard.off:
            context.fail(self.guard.fault)

    def start(self) -> bool:
        """Connect the ranks. False, with rng-ckpt off on all of them, if that fails or one has had a fault."""
        try:
            with self._collective() as context:
                self._pass_on_fault(context)
                context.all(True)
        except Exception as error:
            self.guard.off = True
            self._on_fault(describe(error))
        return not self.guard.off

    def all(self, fact: bool) -> bool:
        """Whether `fact` holds on every rank. False if the ranks cannot tell, or have just turned off."""
        with contextlib.suppress(Error), self._collective() as context:
            self._pass_on_fault(context)
            return context.all(fact)
        return False

    def is_same_everywhere(self, value: bytes) -> bool:
        with contextlib.suppress(Error), self._collective() as context:
            return context.all(context.broadcast(value) == value)
        return False

    def should_stop(self) -> bool:
        """Call once in each step. The ranks talk only about twice a second."""
        self.poll(0)
        return self.stopping

    def poll(self, events: int, heed: bool = True, now: bool = False) -> int:
        """As `should_stop`. The bits of `events` come back on every rank, once the ranks have talked."""
        with self._collective() as context:
            self.stopping, events = context.poll(events, heed, now)
        if self.stopping or events >> signal.SIGTERM & 1:
            signals.note_warning()
        return events

    def decide(self, function: Callable[[Context], Answer]) -> Answer | None:
        """What `function` returns on rank 0. If it fails, so does the restore that it is part of: then None."""
        with self._refusing() as context:
            answer = b""
            with self._locally(context):
                answer = b"" if context.rank else tree.encode(function(context))
            decided: Answer = tree.decode(context.broadcast(answer))
            return decided
        return None

    # ---- Saving.

    def capture(self) -> Snapshot:
        """Not collective."""
        self.searched = self.generators()
        return Snapshot(self.searched, self.parts)

    def save(self, store: Store, step: object, capture: Callable[[], Snapshot] | None = None) -> None:
        background.wait()
        with self._collective() as context:
            number, digests = 0, {}
            with self._locally(context):
                store.check()
                number, snapshot = checked_step(step), (capture or self.capture)()
                digests = snapshot.digests()
                measured = list(snapshot.checked)
                if self.checks and not self.guard.off:
                    self.checks.flush()
                    measured += self.checks.state(buffers=not snapshot.is_stale)
            first = context.broadcast(tree.encode(digests) if digests and context.rank == 0 else b"")
            with self._locally(context):
                states, values, risks = snapshot.pack(
                    digests, tree.decode(first) if first else {}, store, context.rank, context.world_size
                )
                if risks or values:
                    context.send(tree.encode([risks, values]))
                context.put(states)
                context.put_digests(measured)
            store.write(context, number)
            self.follow()
            if context.rank == 0:
                everyones, values = self._gathered(context)
                lead = AT_SAVE if any(doubt_of(each) > Doubt.UNSEEN for each in everyones) else _UNSEEN_AT_SAVE
                self.warn(lead, *(self._labelled(*each, context) for each in everyones.items()), once=True)
                with self._recording():
                    store.finish(context, values)

    @contextlib.contextmanager
    def _recording(self) -> Iterator[None]:
        try:
            yield
        except Error as error:
            self.warn("the job's record will not know of this checkpoint", str(error), once=True)

    def complete(self, store: InDirectory | InShards) -> None:
        """Not collective."""
        with process.this().lock, self._recording():
            if self.ranks.is_first():
                store.complete(self.ranks.context())

    def try_save(self, store: Store, step: object, capture: Callable[[], Snapshot] | None = None) -> bool:
        """For a framework's save, which a failure of ours must not cost."""
        try:
            if not self.guard.off:
                self.save(store, step, capture)
        except Error as error:
            if not self.guard.off:
                self.skip_save(store, str(error))
                return False
        return not self.guard.off

    def record(self, run: Run) -> None:
        """Not collective. The last save has been written to the run's own path."""
        with process.this().lock:
            self.ranks.context().record(os.fsencode(run.checkpoint), run)

    def skip_save(self, store: Store, reason: str) -> None:
        """Not collective."""
        self.warn(AT_SAVE, Reason.NO_STATES(reason))
        with contextlib.suppress(Error), process.this().lock:
            store.mark_failed(self.ranks.context(), reason)

    # ---- Restoring.

    def latest(self) -> tuple[str, int] | None:
        with self._collective() as context:
            return context.latest()

    def starting_afresh(self) -> None:
        with process.this().lock:
            self.ranks.context().starting_afresh()

    @contextlib.contextmanager
    def _refusing(self, step: object = None) -> Iterator[Context]:
        """The policy for a failed restore: it raises, unless C forgives it or rng-ckpt has just turned off."""
        was_off, context = self.guard.off, None
        try:
            with self._collective() as context:
                yield context
        except Error as error:
            if self.guard.off and not was_off:
                return
            if context is None or not context.forgives(error):
                raise RestoreError(str(error), error.code, error.rank) from None
            risk = (Reason.NO_STATES if error.code == Code.NONE else Reason.NOT_RESTORED)(str(error))
            step = error.step if step is None else step
            if step is None:
                self.warn(AT_RESUME, risk)
            else:
                self.give_up(step, risk)

    def _fetch(self, context: Context, store: Store, step: object) -> Saved:
        """What a rank fails to unpack fails the next collective call."""
        number = library.ANY_STEP
        with self._locally(context):
            store.check()
            number = library.ANY_STEP if step is None else checked_step(step)
        saved = Saved(store.fetch(context, number), None, [], [])
        with self._locally(context):
            saved = unpack(saved.entry, store, context.rank)
        if PLACE in saved.entry.states:  # its parts have other names than the program's
            risk = Reason.NEW_STAGE("the script did not call rng-ckpt when it saved")
            saved = saved._replace(parts=None, risks=[risk, *saved.risks])
        return saved

    def load(
        self, store: Store, step: object = None, check: Callable[[Saved], None] | None = None, said_step: object = None
    ) -> Saved | None:
        """Verify a checkpoint now, for `apply` to restore later. `check` may raise `Inexact` to give up the parts.

        `said_step` is only for the verdict, if the manifest cannot be read.
        """
        with self._refusing(said_step if step is None else step) as context:
            saved = self._fetch(context, store, step)
            with self._locally(context):
                try:
                    if check:
                        check(saved)
                except Inexact as error:
                    saved = saved._replace(parts=None, risks=[*saved.risks, error.risk])
            return saved if context.all(saved.parts is not None) else saved._replace(parts=None)
        return None

    def apply(self, saved: Saved, prepare: Callable[[], None] | None = None) -> bool:
        """Restore every rank, or change none. `prepare` is local work that has to succeed on all ranks first."""
        with self._refusing(saved.entry.step) as context:
            if prepare:
                with self._locally(context):
                    prepare()
                context.all(True)
            self._apply(context, saved)
            return True
        return False

    def restore(self, store: Store, step: object = None) -> int | None:
        """Return the step."""
        saved = self.load(store, step)
        return saved.entry.step if saved and self.apply(saved) else None

    def _apply(self, context: Context, saved: Saved) -> None:
        transaction = Transaction()
        if self.guard.off:  # only a program's own call of restore comes here
            saved = saved._replace(
                parts=None, risks=[*saved.risks, Reason.INTERNAL("only the generators are restored")]
            )

        def set_generators(risks: Sequence[Risk]) -> None:
            if risks := [*risks, *restoring.set_generators(saved, generators)]:
                context.send(tree.encode([risks, {}]))

        with transaction.undo:
            with self._locally(context):
                generators = self.searched = self.generators()
                restoring.note_generators(saved, generators, transaction)
                set_generators(saved.risks)
            if not context.all(not (saved.parts or self.parts)) and context.all(saved.parts is not None):
                self._gathered(context)  # restoring a part may create a generator that was missing
                with self._locally(context):
                    restoring.set_parts(saved, self.parts, transaction, self._call)
                context.all(True)
                with self._locally(context):
                    for finish in transaction.on_commit:
                        finish()
                    generators.refresh()
                    set_generators([*saved.risks, *transaction.risks])
                context.all(True)
            self._check(context, saved.entry.step, self._digests(transaction))
            transaction.undo.pop_all()
        self.restored = {name: state for name, state in saved.entry.states.items() if name in kinds.GLOBAL_NAMES}
        self.follow()

    # ---- Checking.

    def _digests(self, transaction: Transaction) -> list[Digest]:
        digests: list[Digest] = []
        with self.guard:
            digests += [digest for each in transaction.digests for digest in each()]
            if self.checks and not self.guard.off:
                self.checks.find_optimizers()
                digests += self.checks.state()
        return digests

    def _check(self, context: Context, step: int, digests: Sequence[Digest]) -> None:
        """The verdict names the gravest risk first, and its first rank."""
        ranks = self._gathered(context)[0]
        risks = sorted(ranks, key=doubt_of, reverse=True)
        doubt, rank = (doubt_of(risks[0]), ranks[risks[0]][0]) if risks else (Doubt.NONE, 0)
        reason = ". ".join([*risks[:1], *(self._labelled(each, ranks[each], context) for each in risks[1:])])
        context.check(step, digests, bool(self.checks and self.checks.may_wait and digests), doubt, rank, reason)

    def check_apart(self, step: int | None, digests: Sequence[Digest], risks: Sequence[Risk]) -> int:
        """Begin to check a resume that each rank has made by itself. Return rank 0's step."""
        number = step or 0
        with self._strictly() as context:
            context.send(tree.encode([list(risks), {}]))
            number = int(context.broadcast(b"%d" % number))
            self._check(context, number, digests)
        return number

    def give_up(self, step: object, risk: Risk) -> None:
        """Give the verdict on a resume for which nothing is restored."""
        with self._strictly() as context:
            context.check(checked_step(step), [], False, Doubt.CERTAIN, 0, risk)

    @contextlib.contextmanager
    def _strictly(self) -> Iterator[Context]:
        """A check fails the job only under RNGCKPT_STRICT."""
        with process.this().lock:
            try:
                yield self.ranks.context()
            except Error as error:
                if error.code == Code.INEXACT:
                    raise RestoreError(str(error), error.code, error.rank) from None

    def follow(self) -> None:
        searched, self.searched = self.searched, None
        with self.guard:
            if self.checks and not self.guard.off:
                self.checks.follow(lambda: searched or self.generators())

    def epoch_begins(self) -> None:
        """Of a loader in a loop of the user's."""

    def backward_passes(self) -> int:
        """A number that changes with each, where a subclass follows them."""
        return 0

    def is_checking(self) -> bool:
        context = process.this().context
        return bool(context and context.is_checking())

    def note(self, digests: Sequence[Digest], step: int = library.ANY_STEP) -> None:
        if digests and self.is_checking():
            with self._strictly() as context:
                context.note(digests, step)

    def fingerprint(self, step: int, name: str, data: bytes) -> None:
        with process.this().lock:
            self.ranks.context().fingerprint(step, name, data)

    def end_step(self) -> bool:
        """Return whether the next step's fingerprints are wanted too."""
        if self.is_checking():
            with self._strictly() as context:
                context.end_step()
        return self.is_checking()

    def end_checks(self) -> None:
        """Not collective. Later steps belong to another run."""
        with process.this().lock:
            if self.checks:
                self.checks.close()
            if context := process.this().context:
                context.end_checks()
