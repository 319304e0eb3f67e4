"""Dropout. A mask is never stored: any kernel recomputes it from (seed, step, site, index)."""

import math
from dataclasses import dataclass, replace

import numpy as np

from nanogpt_gpu.blocks import by_rows
from nanogpt_gpu.errors import UserError
from nanogpt_gpu.ops.arguments import require_floats
from nanogpt_gpu.ops.elementwise import copy
from nanogpt_gpu.registry import ceil_div, kernel, launch, run
from nanogpt_gpu.runtime.devices import CPU, OPENED, Device
from nanogpt_gpu.runtime.programs import THREADS, Program
from nanogpt_gpu.tape import record
from nanogpt_gpu.tensors import I32, Shape, Tensor, in_float64, padded, tensor

PROGRAM = Program("ops/dropout.wgsl", access="octet", exceptions={"seed": "uniform"})
NEXT_SEED = Program("ops/next_seed.wgsl", access="scalar")
GOLDEN = 0x9E3779B9  # 2^32 over the golden ratio: multiplying by it spreads consecutive indices

_counters: dict[Device, Tensor] = {}  # (seed, draws) for ops that are given only a rate
_seed = 0


@dataclass(frozen=True)
class Dropout:
    """One mask. `seed` holds the integers (seed, step); `site` tells the masks of one step apart.

    With (seed, step, first), the masked tensor is the part of a larger batch that starts at sequence
    `first`, and gets that part of the larger batch's mask.
    """

    rate: float
    seed: Tensor
    site: int = 0
    sequences: int = 1  # in the masked tensor; the op fills this in

    @property
    def threshold(self) -> int:
        """An element is kept if its 16 random bits reach this."""
        return min(round(self.rate * 65536), 65535)

    @property
    def scale(self) -> float:
        return 65536 / (65536 - self.threshold)

    def apply(self, x: np.ndarray, whole: Shape = (), rows: slice = slice(None), first_column: int = 0) -> np.ndarray:
        """The mask is the one that random.wgsl computes: each hash serves two neighbours in a padded row.

        `x` may be a part of a tensor of the shape `whole`: some `rows` of each matrix, from an even `first_column`.
        """
        seed, whole, width = self.seed.numpy().ravel(), whole or x.shape or (1,), x.shape[-1] if x.ndim else 1
        start = int(seed[2:].sum()) * _hashes(whole) // self.sequences + first_column // 2
        key, columns = _key(seed[:2], self.site), np.arange(ceil_div(width, 2), dtype=np.uint32) * np.uint32(GOLDEN)

        @by_rows
        def masked(x: np.ndarray, firsts: np.ndarray) -> np.ndarray:
            keeps = _mix(firsts * np.uint32(GOLDEN) + key + columns).view(np.uint16)[..., :width] >= self.threshold
            y: np.ndarray = x * self.scale
            y.view(f"i{y.itemsize}")[...] *= keeps  # on the bits, so that a dropped infinity is 0 too
            return y

        firsts = np.arange(start, start + _hashes(whole), padded(whole[-1]) // 2).astype(np.uint32)
        return masked(np.atleast_2d(x), firsts.reshape(whole[:-1] or 1)[..., rows, None]).reshape(x.shape)


def _hashes(shape: Shape) -> int:
    return math.prod(shape[:-1]) * padded(shape[-1] if shape else 1) // 2


def random_bits(seed: np.ndarray, site: int, indices: np.ndarray) -> np.ndarray:
    return _mix(indices.astype(np.uint32, copy=False) * np.uint32(GOLDEN) + _key(seed, site))


def _key(seed: np.ndarray, site: int) -> np.ndarray:
    first, second = seed.astype(np.uint32).reshape(2, 1)
    return _mix(_mix(_mix(first + np.uint32(GOLDEN)) + second) + np.uint32(site))


def _mix(x: np.ndarray) -> np.ndarray:
    """MurmurHash3's finalizer, in place."""
    x ^= x >> 16
    x *= np.uint32(0x85EBCA6B)
    x ^= x >> 13
    x *= np.uint32(0xC2B2AE35)
    x ^= x >> 16
    return x


def manual_seed(seed: int) -> None:
    """Restart the masks of ops that are given a rate and no `Dropout`."""
    global _seed
    _seed = int(seed) % 2**31
    for device in {*_counters, *(gpu for gpu in OPENED if gpu.recording)}:  # a recording must repeat this
        _counter(device).assign([_seed, 0])


def _counter(device: Device) -> Tensor:
    if device not in _counters:
        _counters[device] = tensor([_seed, 0], device=device)
    return _counters[device]


def as_dropout(op: str, dropout: Dropout | float | None, x: Tensor) -> Dropout | None:
    """What an op's `dropout` means for the batch `x`. A bare rate draws a new mask on each call, replayed or not."""
    rate = dropout.rate if isinstance(dropout, Dropout) else dropout or 0.0
    if not 0 <= rate < 1:
        raise UserError(f"{op}: the dropout rate must be at least 0 and below 1, not {rate}.")
    if rate == 0:
        return None
    if isinstance(dropout, Dropout):
        seed = dropout.seed
        if not isinstance(seed, Tensor) or seed.dtype != I32 or seed.size not in (2, 3) or seed.rows > 1:
            raise UserError(f"{op}: a dropout seed is a tensor of the integers (seed, step) or (seed, step, first).")
        return replace(dropout, sequences=len(x) if x.ndim > 1 else 1)
    return Dropout(rate, next_seed(_counter(CPU if in_float64.get() else x.device)))


def next_seed(counter: Tensor) -> Tensor:
    """It is on the tape so that `checkpoint` sees the counter change."""
    seed = record(run("NextDropoutSeed", counter.new(), counter), (counter,), lambda *_: (None,))
    counter.mark_changed()
    return seed


def seed_of(mask: Dropout | None) -> Tensor | None:
    return mask.seed if mask else None


def mask_params(mask: Dropout | None, shape: Shape) -> dict[str, float]:
    """What mask.wgsl needs to mask a tensor of `shape`."""
    if mask is None:
        return {}
    hashes = _hashes(shape) // mask.sequences % 2**32
    return {"site": mask.site, "threshold": mask.threshold, "keep_scale": mask.scale, "sequence_hashes": hashes}


def dropout(x: Tensor, rate: Dropout | float | None) -> Tensor:
    """Zero each element with probability `rate`, and scale the rest up to keep the mean."""
    require_floats("dropout", x)
    mask = as_dropout("dropout", rate, x)
    if mask is None:
        return copy(x) if isinstance(rate, int | float) else x  # a model's idle dropout must cost nothing
    return record(run("Dropout", x.new(), x, mask=mask), (x,), lambda dy, _: (dropout(dy, mask),), [mask.seed])


def drop_sequences(x: Tensor, rate: Dropout | float | None) -> Tensor:
    """`dropout` of whole sequences: all of `x[i]` is kept, or none of it."""
    require_floats("drop_sequences", x)
    ones = x.new((len(x), *[1] * max(1, x.ndim - 1)), packed_f16=False).filled(1.0)
    kept = dropout(ones, rate)
    return x * (kept if x.ndim > 1 else kept.reshape(-1))


@kernel("NextDropoutSeed", "cpu")
def _next_seed_numpy(counter: np.ndarray) -> np.ndarray:
    counter[1] += 1
    return counter.copy()


@kernel("NextDropoutSeed", "webgpu")
def _next_seed_wgsl(seed: Tensor, counter: Tensor) -> None:
    launch(
        NEXT_SEED, 1, {}, {"seed": seed, "counter": counter}, {}, label="NextDropoutSeed", threads=padded(seed.width)
    )


@kernel("Dropout", "cpu")
def _dropout_numpy(x: np.ndarray, *, mask: Dropout) -> np.ndarray:
    return mask.apply(x)


@kernel("Dropout", "webgpu")
def _dropout_wgsl(y: Tensor, x: Tensor, *, mask: Dropout) -> None:
    octets = x.rows * padded(x.width) // 8
    params = {"octets": octets, **mask_params(mask, x.shape)}
    launch(PROGRAM, ceil_div(octets, THREADS), {"x": x, "seed": mask.seed}, {"y": y}, params, label="Dropout")
