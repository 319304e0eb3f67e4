"""A tensor above the device's binding limit, such as a large vocabulary's embedding or logits, in ranges of rows.

Products, `embedding`, `cross_entropy` and elementwise ops take one. Any other kernel refuses it.
"""

import math
from collections.abc import Callable, Iterable, Mapping, Sequence
from itertools import accumulate, pairwise
from typing import Any, NoReturn

import numpy as np
from numpy.typing import ArrayLike

from nanogpt_gpu.errors import OutOfMemory, UserError
from nanogpt_gpu.runtime.devices import Device
from nanogpt_gpu.runtime.gpu import Gpu
from nanogpt_gpu.tensors import F32, Shape, Tensor, empty, in_float64, padded, stored_size

ALIGNED_ROWS = 16  # of 16 bytes or more each, so that a range of rows starts where every device can bind it
TILE_ROWS = 128
PAGE_BYTES = 4096  # flat buffers are made of these


class Sharded(Tensor):
    __slots__ = ("shards",)

    def __init__(self, shape: Shape, shards: Sequence[Tensor]) -> None:
        first, ends = shards[0], accumulate(map(len, shards), initial=0)
        super().__init__(shape, first.dtype, first.packed_f16, first.device, _NoBuffer(shape, first.device))
        self.shards = {range(*rows): shard for rows, shard in zip(pairwise(ends), shards, strict=True)}
        if first.packed_copy is not None:
            self.packed_copy = Sharded(shape, [x.packed_copy for x in shards if x.packed_copy is not None])

    @property
    def version(self) -> int:
        return sum(x.version for x in self.shards.values())

    def mark_changed(self) -> None:
        for x in self.shards.values():
            x.mark_changed()

    def new(self, shape: Shape | None = None, packed_f16: bool | None = None) -> Tensor:
        if shape not in (None, self.shape) or in_float64.get():
            return super().new(shape, packed_f16)
        return Sharded(self.shape, [x.new(packed_f16=packed_f16) for x in self.shards.values()])

    def assign(self, value: Tensor | ArrayLike) -> None:
        value = value if isinstance(value, Tensor) else np.asarray(value)
        if value.shape not in (self.shape, ()):
            raise UserError(f"assign: a tensor of shape {self.shape} cannot take a value of shape {value.shape}.")
        for rows, x in self.shards.items():
            if isinstance(value, Tensor):
                x.assign(rows_of(value, rows) if value.shape else value)
            else:
                x.assign(value.reshape(-1, self.width)[rows.start : rows.stop] if value.shape else float(value))

    def numpy_later(self) -> Callable[[], np.ndarray]:
        reads = [x.numpy_later() for x in self.shards.values()]
        return lambda: np.concatenate([read() for read in reads]).reshape(self.shape)


class _NoBuffer:
    """Stands for a sharded tensor's storage, so that a kernel which asks for it says why there is none."""

    def __init__(self, shape: Shape, device: Device) -> None:
        self.message = (
            f"A tensor of shape {shape} is more than {device.name} can bind at once, so only products, elementwise "
            "ops, embedding and cross_entropy take it. Use a smaller batch, or work on its `.numpy()`."
        )

    def __getattr__(self, name: str) -> NoReturn:
        raise OutOfMemory(self.message)


def shard_shapes(shape: Shape, device: Device) -> list[Shape]:
    """`[shape]` if the device can bind it in f32. Else its shards' shapes, which a packed tensor shares."""
    room = device.limits.binding_bytes // PAGE_BYTES * PAGE_BYTES if isinstance(device, Gpu) else math.inf
    if len(shape) < 2 or 4 * stored_size(shape, device) <= room:
        return [shape]
    rows, most = math.prod(shape[:-1]), int(room) // (4 * padded(shape[-1]))
    each = most // TILE_ROWS * TILE_ROWS or max(1, most // ALIGNED_ROWS) * ALIGNED_ROWS
    return [(min(each, rows - start), shape[-1]) for start in range(0, rows, each)]


def empty_of_any_size(shape: Shape, device: Device, packed_f16: bool) -> Tensor:
    try:
        return empty(shape, device, F32, packed_f16)
    except OutOfMemory:
        if (shapes := shard_shapes(shape, device)) == [shape]:
            raise
    return Sharded(shape, [empty(part, device, F32, packed_f16) for part in shapes])


def shards_of(x: Tensor) -> Mapping[range, Tensor]:
    """Each range of rows, and the tensor that holds it."""
    return x.shards if isinstance(x, Sharded) else {range(x.rows): x}


def rows_of(x: Any, rows: range) -> Any:
    """Those rows of a tensor, with no copy. None stays None."""
    if isinstance(x, tuple):
        raise OutOfMemory(f"Heads of shape {x[0].shape} are too many for a weight this large. Use a smaller batch.")
    if x is None or len(rows) == x.rows:
        return x
    if isinstance(x, Sharded) and rows in x.shards:
        return x.shards[rows]
    return x.view((len(rows), x.width), rows.start * padded(x.width))


def matching_rows(x: Tensor | float, result: Tensor, rows: range) -> Any:
    """The part of an elementwise operand that those rows of the result read."""
    if not isinstance(x, Tensor) or x.ndim <= 1:
        return x
    if x.shape != result.shape:
        raise OutOfMemory(f"Shape {x.shape} cannot broadcast to {result.shape}, which is above the binding limit.")
    return rows_of(x, rows)


def joined(groups: Iterable[Mapping[str, Tensor]]) -> dict[str, Tensor]:
    """All the tensors by name. Those that share a name are the shards of one matrix."""
    found: dict[str, list[Tensor]] = {}
    for group in groups:
        for name, x in group.items():
            found.setdefault(name, []).append(x)
    return {name: Sharded((sum(map(len, xs)), xs[0].width), xs) if xs[1:] else xs[0] for name, xs in found.items()}
