"""Every reason why a resume is not exact, as a cause and a remedy. docs/messages.md lists the same."""

from __future__ import annotations

import enum
from typing import NewType

from .errors import Code, Error

Risk = NewType("Risk", str)  # a reason with its subject filled in, as it is shown and stored


class Reason(enum.Enum):
    # The checkpoint.
    NO_STATES = "the checkpoint has no random states: {}", "resume from another checkpoint"
    NOT_RESTORED = "nothing was restored: {}", "resume the saved program from a complete checkpoint"
    NOT_CAPTURED = "only the generators could be saved: {}", "resume from another checkpoint"
    NOT_SAVED = "{} is not in the checkpoint", "resume the program that saved it"
    UNMATCHED = "{} is in the checkpoint, but not in the program", "create it before training"
    SETTINGS = "{}", "resume with the settings of the save"
    OTHER_GPU = (
        "the job has moved from {}, so the bits may differ from here on",
        "for the same bits, ask Slurm for one model of GPU",
    )
    CHANGED = (
        "{} differs from the saved run, so this is a new run from a checkpoint",
        "to go on with that run, start as it did",
    )
    CHANGED_ASIDE = (
        "{} differs from the saved run",
        "if training depends on that, this is a new run from a checkpoint",
    )
    INTERNAL = "rng-ckpt has turned itself off: {}", "use a tested release of the framework, or upgrade rng-ckpt"
    UNSUPPORTED = "{} is not supported", "train on CPUs or CUDA"
    THREADS = "trainers in several threads share the global generators", "run each in a process of its own"
    # Generators.
    STATELESS = "{} has no state that can be read", "use a generator of random, NumPy or torch"
    # Models.
    UNTRACKED = "{}", "give all models and loaders to one call of track"
    TOO_LARGE = "{} does not fit in the checkpoint", "save right after the optimizer's step, and before validating"
    OBJECTS = (
        "training has changed {}, which could not be restored",
        "save it with the checkpoint yourself, or keep tensors and numbers in it",
    )
    FORGOTTEN = "training has changed {}, which did not come back", "if training depends on that, save and load it"
    UNSEEN = "the state of {} cannot be seen", "if training depends on that, give it to rngckpt.register"
    RNN_DROPOUT = (
        "cuDNN keeps the state of an RNN's dropout to itself",
        "run with RNGCKPT_DIR set and RNGCKPT_DETERMINISTIC unset, or put nn.Dropout between single layers",
    )
    COMM_HOOK = "the {} of DDP's communication hook cannot be saved", "keep tensors and numbers in its state"
    STATIC_GRAPH = "DDP's buckets cannot be rebuilt under static_graph=True", "turn it off"
    BUCKETS = "DDP's buckets differ from those of the save", "resume the same model, before its first step"
    # Loaders.
    LOADER_CHANGED = "{}", "resume with the loader of the save"
    LOADER_STARTED = "{} was started before rng-ckpt was set up", "resume from a later epoch"
    OTHER_BATCHES = (
        "{} did not give the same batches again",
        "give the sampler or dataset a seeded generator of its own, or a state under StatefulDataLoader",
    )
    KEEPS_POSITION = (
        "{} may keep its position between epochs",
        "reset it in __iter__, or give the dataset a state under StatefulDataLoader",
    )
    SHARED_WORKERS = "the persistent workers of {} are also iterated outside training", "use another loader for that"
    HIDDEN_WORKERS = "the workers of {} cannot be followed", "turn persistent_workers off, or use a plain DataLoader"
    OUT_OF_ORDER = "in_order=False makes the order of {} a matter of timing", "leave it True"
    SNAPSHOTS = "{} takes a snapshot only every few steps", "set snapshot_every_n_steps=1"
    EPOCH_UNKNOWN = "{}", "call its set_epoch(epoch) at the start of each epoch"
    EPOCH_DROPPED = "{}", "go on with that epoch"
    # Lightning.
    NEW_STAGE = "{}, so this is a new run from a checkpoint", "to go on with the saved run, undo that"
    SAVED_IN_STEP = (
        "it was saved from {}, where the loop cannot be taken up again",
        "save from on_train_batch_end, on_validation_end or on_train_epoch_end",
    )
    DRAWS_AFTER_SAVE = "{} draws random numbers after the checkpoint is written", "draw before the save"
    BATCH_NEEDED = (
        "{}, which is too large or holds objects",
        "save from the end of the module's own on_train_batch_end",
    )
    TIMED_VALIDATION = "validation runs by the clock", "give val_check_interval in batches"
    LATE_PLATEAU = "the plateau scheduler stepped after the request to stop", "resume from an earlier checkpoint"
    FINDER = "a finder callback reloads the model", "run the Tuner before fit instead"
    # A loop of the script's own.
    OTHER_TASK = "{} saved it, and no process group tells the tasks apart", "start torch.distributed before loading"
    OTHER_EPOCH = "the script goes on with epoch {}", "start at the epoch that followed the save"
    EPOCH_RESTARTED = "{}, but the script does not go on from there", "skip the batches that were used"
    AFTER_SAVE = (
        "the saved run ended before its next epoch, and the script leaves out what was still to be drawn from {}",
        "save at the very end of the epoch",
    )
    # Accelerate and Trainer.
    SKIPPED = "training goes on without {}", "remove skip_first_batches, and iterate the loader as it is"
    PADDED = "the last batch of {} is filled up from the first after the resume", "set drop_last=True"
    DATA_SKIP = "ignore_data_skip=True begins the epoch again", "turn it off"

    @property
    def code(self) -> str:
        return self.name.lower().replace("_", "-")

    def __call__(self, subject: str = "") -> Risk:
        cause, remedy = self.value
        return Risk(f"[{self.code}] {cause.format(subject)}; {remedy}")


class Doubt(enum.IntEnum):
    """`enum rngckpt_doubt`"""

    NONE = 0
    POSSIBLE = 1
    UNSEEN = 2
    INTENDED = 3
    LIKELY = 4
    CERTAIN = 5


def doubt_of(risk: str) -> Doubt:
    """Only under the least can a resume be verified, and only the gravest makes it inexact whatever the steps show."""
    lesser = {Reason.CHANGED_ASIDE: Doubt.POSSIBLE, Reason.FORGOTTEN: Doubt.UNSEEN, Reason.UNSEEN: Doubt.UNSEEN}
    lesser |= {Reason.CHANGED: Doubt.INTENDED, Reason.SETTINGS: Doubt.LIKELY, Reason.OBJECTS: Doubt.LIKELY}
    lesser |= dict.fromkeys((Reason.EPOCH_RESTARTED, Reason.AFTER_SAVE), Doubt.LIKELY)
    return next((doubt for reason, doubt in lesser.items() if risk.startswith(f"[{reason.code}]")), Doubt.CERTAIN)


class Inexact(Error):
    """A part cannot be captured, for a known reason."""

    def __init__(self, risk: Risk) -> None:
        super().__init__(risk, Code.GENERATOR)
        self.risk = risk
