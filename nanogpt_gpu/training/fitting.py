"""Fitting a step into memory, first by cutting its batch into pieces and then by checkpointing."""

import math
import tracemalloc
from collections.abc import Mapping
from dataclasses import dataclass

from nanogpt_gpu.errors import OutOfMemory
from nanogpt_gpu.optim import Setting
from nanogpt_gpu.runtime.devices import Device
from nanogpt_gpu.runtime.gpu import Gpu
from nanogpt_gpu.tape import Tape
from nanogpt_gpu.tensors import Shape, tensor
from nanogpt_gpu.training.evaluation import Evaluator
from nanogpt_gpu.training.step import Trainer

TOKENS_PER_CORE = 32
SMALLER = "a smaller --preset, --n-embd, --n-layer or --vocab-size, or --lora-rank with --init-from"


@dataclass(frozen=True)
class Fit:
    peak_bytes: int | None  # NumPy has no planner, so there it is known only where a limit called for a trial
    pieces: int
    rows: int
    checkpoint: bool

    def describe(self, resting_bytes: int) -> str:
        if self.peak_bytes is None:
            parts = [f"{mebibytes(resting_bytes)} of weights and optimizer state"]
        else:
            parts = [f"{mebibytes(self.peak_bytes)} at most"]
        if self.pieces > 1:
            parts.append(f"each step in {self.pieces} pieces of {self.rows} sequence{'s' * (self.rows > 1)}")
        return ", ".join([*parts, *["activations checkpointed"] * self.checkpoint])


def mebibytes(size: float) -> str:
    return f"{size / 2**20:,.{0 if size >= 100 << 20 else 2}f} MiB"


def resting_bytes(shapes: Mapping[str, Shape], settings: Mapping[str, Setting], packed_f16: bool) -> int:
    """What no way of running a step can save: weights, their packed copies, gradients and the optimizer's state."""
    learning = {name: 8 if setting.rule == "muon" else 12 for name, setting in settings.items()}
    return sum(math.prod(shape) * (4 + 2 * packed_f16 + learning.get(name, 0)) for name, shape in shapes.items())


@dataclass(frozen=True)
class Room:
    resting: int
    limit: int | None
    taken: int  # by other tensors on the device, such as an earlier run's in a notebook

    @classmethod
    def before_building(cls, device: Device, resting: int, limit: int | None) -> "Room":
        if limit is not None and resting > limit:
            raise OutOfMemory(
                f"The weights, gradients and optimizer state alone need {mebibytes(resting)}, and --max-memory allows "
                f"{mebibytes(limit)}. At most {limit / resting:.0%} of these parameters would fit: use {SMALLER}."
            )
        return cls(resting, limit, device.planned_bytes() if isinstance(device, Gpu) else 0)


def fit(trainer: Trainer, evaluator: Evaluator | None, most_rows: int, room: Room) -> Fit:
    """Set the quickest way of running that stays within the limit and that the device can allocate."""
    device, resting, limit, obstacle = trainer.model.device, room.resting, room.limit, ""
    for checkpoint, least_rows in _ways(trainer, most_rows):
        rows = most_rows
        while rows >= least_rows:
            trainer.split(rows, checkpoint)
            rows, is_free = trainer.rows, limit is None and trainer.pieces == 1 and not checkpoint
            if evaluator:
                evaluator.resize(1 if checkpoint else rows, may_exceed=is_free)
            if obstacle and isinstance(device, Gpu):
                device.reclaim()
            try:
                peak = _claim(trainer, evaluator, room)
            except OutOfMemory as error:
                rows, obstacle = rows // 2, str(error)
                continue
            if peak is None or limit is None or peak <= limit:
                return Fit(peak, trainer.pieces, rows, checkpoint)
            obstacle = f"It needs {mebibytes(peak)}, and --max-memory allows {mebibytes(limit)}. Raise that."
            # Activations grow with the rows. Some of the rest does not, so this guess may take another round.
            guess = rows * (limit - resting) // (peak - resting)
            rows = min(rows - 1, max(least_rows, guess))
    raise OutOfMemory(
        f"Even one sequence at a time, with activations checkpointed, does not fit. {obstacle} "
        f"What would need less: a smaller --block-size, {SMALLER}."
    )


def _ways(trainer: Trainer, most_rows: int) -> list[tuple[bool, int]]:
    """Whether to checkpoint, and the fewest rows to try with that.

    Checkpointing costs a quarter more. Pieces cost less than that, until they are too small to keep the cores busy.
    """
    device = trainer.model.device
    busy_rows = TOKENS_PER_CORE * device.limits.cores // trainer.shape[1] if isinstance(device, Gpu) else 1
    while_busy = [(False, busy_rows // 2), (True, busy_rows)] if 4 <= busy_rows <= most_rows else []
    return [*while_busy, (False, 1), (True, 1)]


def _claim(trainer: Trainer, evaluator: Evaluator | None, room: Room) -> int | None:
    """The peak in bytes. On a GPU that memory is taken, unless it would pass the limit."""
    device = trainer.model.device
    if not isinstance(device, Gpu):
        return None if room.limit is None else room.resting + trainer.rows * _traced_bytes(trainer)
    plans = trainer.plans() + ([evaluator.plan()] if evaluator else [])
    peak = device.planned_bytes() - room.taken
    if room.limit is None or peak <= room.limit:
        for plan in plans:
            device.prepare(plan)
    return peak


def _traced_bytes(trainer: Trainer) -> int:
    """What NumPy allocates for one sequence's forward and backward pass."""
    ids, seed = (tensor(x, device=trainer.model.device) for x in ([[0] * trainer.shape[1]], [0, 0]))
    tracemalloc.start()
    try:
        with Tape() as tape:
            loss = trainer.model.loss(ids, ids, seed)
        trainer.optimizer.gather(tape, loss, add=True)
        return tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
