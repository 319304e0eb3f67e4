"""Summaries of weights, gradients and memory."""

import gc
from collections.abc import Mapping
from dataclasses import dataclass
from typing import TYPE_CHECKING, NamedTuple

import numpy as np
from numpy.typing import ArrayLike

from nanogpt_gpu.errors import UserError
from nanogpt_gpu.inspection.activations import Model, Reading, Text, gpt_of
from nanogpt_gpu.inspection.pictures import AS_TEXT, figure, visible
from nanogpt_gpu.runtime.devices import Device, current_device
from nanogpt_gpu.runtime.gpu import Gpu
from nanogpt_gpu.tape import Tape
from nanogpt_gpu.tensors import Shape, Tensor, tensor

if TYPE_CHECKING:
    from matplotlib.figure import Figure

COLUMNS = ("mean", "rms", "largest", "zeros", "not finite")


@dataclass(frozen=True, repr=False, eq=False)
class Stats:
    """A row for each name and a column for each of COLUMNS. The last two are shares, and the others skip NaN."""

    values: np.ndarray
    names: list[str]
    shapes: list[Shape]

    def __getitem__(self, name: str) -> dict[str, float]:
        return dict(zip(COLUMNS, dict(zip(self.names, self.values.tolist(), strict=True))[name], strict=True))

    def __repr__(self) -> str:
        width = max(map(len, self.names))
        lines = [f"{'':{width}}  {'shape':16}" + "".join(f"{column:>12}" for column in COLUMNS)]
        for name, shape, row in zip(self.names, self.shapes, self.values, strict=True):
            cells = [f"{value:12.3g}" for value in row[:3]] + [f"{share:12.1%}" for share in row[3:]]
            lines.append(f"{name:{width}}  {shape!s:16}{''.join(cells)}")
        return "\n".join(lines)

    def plot(self) -> "Figure":
        picture, rows = figure(7, 1.2 + 0.18 * len(self.names)), range(len(self.names))
        axes = picture.add_subplot()
        for column, marker in (("rms", "o"), ("largest", "|")):
            sizes = self.values[:, COLUMNS.index(column)]
            axes.plot(np.where(sizes > 0, sizes, np.nan), rows, marker, label=column)
        labels = [
            visible(name, 40) + ("" if row[2] else " (all 0)")
            for name, row in zip(self.names, self.values, strict=True)
        ]
        axes.set_yticks(rows, labels, fontsize=8, **AS_TEXT)
        axes.set(xscale="log" if self.values[:, 2].any() else "linear", xlabel="magnitude", ylim=(len(rows), -1))
        axes.grid(alpha=0.3)
        picture.legend(loc="outside upper right", ncols=2)
        return picture


def stats(tensors: Mapping[str, Tensor | ArrayLike]) -> Stats:
    """Of any tensors or arrays, by name."""
    if not isinstance(tensors, Mapping) or not tensors:
        raise UserError('stats takes tensors by name: `stats({"x": x})`.')
    rows, shapes = [], []
    for x in map(np.asarray, tensors.values()):
        is_finite = np.isfinite(x)
        finite = x[is_finite].astype(np.float64) if is_finite.any() else np.full(1, np.nan)
        rows.append(
            [finite.mean(), np.sqrt(np.mean(finite**2)), np.abs(finite).max(), np.mean(x == 0), np.mean(~is_finite)]
        )
        shapes.append(x.shape)
    return Stats(np.array(rows), list(map(str, tensors)), shapes)


def weight_stats(model: Model) -> Stats:
    """Of each weight, and of the attached adapter's."""
    return stats(_weights(model))


def gradient_stats(model: Model, text: Text) -> Stats:
    """Of the gradient of the loss on `text`, for each of those weights."""
    reading, weights = Reading(model, text), _weights(model)
    if len(reading.ids) < 2:
        raise UserError("gradient_stats needs two tokens or more: one to read and one to predict.")
    tokens, targets = (tensor(ids[None], device=reading.gpt.device) for ids in (reading.ids[:-1], reading.ids[1:]))
    with Tape() as tape:
        loss = reading.gpt.loss(tokens, targets) * targets.size  # a mean's gradient could underflow in f16
    gradients = tape.gradient(loss, weights.values())
    return stats({name: x.numpy() / targets.size for name, x in zip(weights, gradients, strict=True)})


def _weights(model: Model) -> dict[str, Tensor]:
    gpt = gpt_of(model)
    return {**gpt.weights, **({} if gpt.attached is None else gpt.adapters[gpt.attached].weights)}


class Memory(NamedTuple):
    """In bytes."""

    in_use: int  # by tensors and recordings
    idle: int  # kept for the next tensors
    peak: int | None  # of both together; NumPy keeps no record

    def __repr__(self) -> str:
        parts = [
            f"{size / 2**20:,.2f} MiB {what}"
            for size, what in zip(self, ("in use", "idle", "at the peak"), strict=True)
            if size is not None
        ]
        return f"Memory({', '.join(parts)})"


def memory(device: Device | None = None) -> Memory:
    """What tensors take up on `device`, by default the current one."""
    device = device or current_device()
    gc.collect()
    if isinstance(device, Gpu):
        pool = device.pool
        return Memory(pool.meter.current - pool.idle_bytes, pool.idle_bytes, pool.meter.peak)
    owners = {x.owner for x in gc.get_objects() if type(x) is Tensor and x.device is device}
    return Memory(sum(x.data.nbytes for x in owners if x.data is not None), 0, None)
