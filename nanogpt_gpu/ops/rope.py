"""Rope: rotate pairs of features by an angle that grows with the position."""

from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from nanogpt_gpu.blocks import blockwise
from nanogpt_gpu.errors import UserError
from nanogpt_gpu.ops.arguments import mismatch, require_floats, require_ids
from nanogpt_gpu.ops.rms_norm import rms_norm, row_mean
from nanogpt_gpu.ops.rope_cache import RopeCache
from nanogpt_gpu.ops.rows import row_layout
from nanogpt_gpu.registry import fault_of, kernel, launch, run
from nanogpt_gpu.runtime.programs import Program
from nanogpt_gpu.tape import Gradients, Needs, record
from nanogpt_gpu.tensors import Tensor

PROGRAM = Program("ops/rope.wgsl", exceptions={"scales": "scalar", "scales_out": "scalar", "past": "uniform"})


@dataclass(frozen=True)
class Rotation:
    cache: RopeCache
    past_len: int
    interleaved: bool
    norm_eps: float | None  # RMSNorm comes first, unless this is None
    backward: bool = False


def rope(
    x: Tensor,
    cache: RopeCache,
    past_len: int | Tensor = 0,
    *,
    interleaved: bool = True,
    positions: Tensor | None = None,
) -> Tensor:
    """Rotate `x` (..., T, D) as positions `past_len + t`, or as `positions` (B, T).

    Pairs are neighbours if `interleaved`, else half of `rotary_dim` apart. Later features pass through.
    """
    return _rope((x,), cache, past_len, interleaved, positions, None)[0]


def rope_qk(
    q: Tensor,
    k: Tensor,
    cache: RopeCache | None,
    past_len: int | Tensor = 0,
    *,
    interleaved: bool = True,
    norm_eps: float | None = None,
) -> tuple[Tensor, Tensor]:
    """`rope` of both in one launch. Given `norm_eps`, each head first goes through `rms_norm`.

    Without a `cache` nothing is rotated.
    """
    if (q.ndim, q.shape[:1], q.shape[-2:]) != (k.ndim, k.shape[:1], k.shape[-2:]):
        raise mismatch("rope", "q and k may differ only in their number of heads", q=q, k=k)
    xs, norm_eps = unfused_norm((q, k), cache, norm_eps)
    q, k = _rope(xs, cache, past_len, interleaved, None, norm_eps) if cache else xs
    return q, k


def unfused_norm(
    xs: tuple[Tensor, ...], cache: RopeCache | None, eps: float | None
) -> tuple[tuple[Tensor, ...], float | None]:
    """Take the norm now, unless it can ride in a rotation, which must keep lengths for that."""
    if eps is None or (cache and cache.magnitude == 1):
        return xs, eps
    return tuple(rms_norm(x, eps=eps) for x in xs), None


def _rope(
    xs: tuple[Tensor, ...],
    cache: RopeCache,
    past_len: int | Tensor,
    interleaved: bool,
    positions: Tensor | None,
    norm_eps: float | None,
) -> tuple[Tensor, ...]:
    require_floats("rope", *xs)
    x = xs[0]
    if x.ndim < 2 or x.width < cache.rotary_dim:
        raise mismatch("rope", f"x must be (..., T, D) with D at least rotary_dim, {cache.rotary_dim}", x=x)
    time = x.shape[-2]
    past = None  # a decoding step keeps its position on the device
    if positions is not None:
        require_ids("rope", "positions", positions, cache.length)
        if x.ndim < 3 or positions.shape != (len(x), time):
            raise mismatch("rope", "positions must be (B, T)", x=x, positions=positions)
        if cache.dynamic:  # the kernel takes past + T for the length reached
            past = (positions * 1.0).max() + (1 - time)
    elif isinstance(past_len, Tensor):
        require_ids("rope", "the first positions", past_len, cache.length - time + 1)
        if past_len.size != 1:
            raise mismatch("rope", "past_len is one number (`positions` gives each row its own)", past_len=past_len)
        past = past_len
    elif not 0 <= past_len <= cache.length - time:
        raise UserError(f"rope: positions {past_len} to {past_len + time - 1} leave a cache of {cache.length}.")
    rotation = Rotation(cache, 0 if isinstance(past_len, Tensor) else int(past_len), interleaved, norm_eps)

    # The norm's gradient comes from its results and each row's scale, so its inputs need not be kept.
    ys = tuple(x.new() for x in xs)
    scales = None if norm_eps is None else x.new((sum(x.rows for x in xs),), packed_f16=False)
    run("Rope", (*_pair(ys), scales), *_pair(xs), None, None, None, positions, past, how=rotation)

    def backward(dy: Tensor | tuple[Tensor, ...], needs: Needs) -> Gradients:
        dys, dxs = dy if isinstance(dy, tuple) else (dy,), tuple(y.new() for y in ys)
        saved = (None, None, None) if scales is None else (*_pair(ys), scales)
        run("Rope", (*_pair(dxs), None), *_pair(dys), *saved, positions, past, how=replace(rotation, backward=True))
        return dxs

    return record(ys, xs, backward, [positions, past])


def _pair(tensors: tuple[Tensor, ...]) -> tuple[Tensor | None, ...]:
    return (*tensors, None, None)[:2]


@kernel("Rope", "cpu")
def rope_numpy(
    q: np.ndarray,
    k: np.ndarray | None,
    q_saved: np.ndarray | None,
    k_saved: np.ndarray | None,
    scales: np.ndarray | None,
    positions: np.ndarray | None,
    past: np.ndarray | None,
    *,
    how: Rotation,
) -> tuple[Any, ...]:
    if positions is None:
        positions = np.arange(q.shape[-2]) + (how.past_len if past is None else past)
    else:
        positions = positions.reshape(len(q), *[1] * (q.ndim - 3), -1)
    # A pair is a complex number, and rotating it is one multiplication.
    turns = how.cache.turns(positions).astype(np.result_type(q, np.complex64))
    turns = turns.conj() if how.backward else turns
    pairs = how.cache.rotary_dim // 2

    def rotate(x: np.ndarray, r: np.ndarray, turns: np.ndarray) -> np.ndarray:
        y: np.ndarray = np.multiply(x, r, order="C")
        if how.interleaved:
            y[..., : 2 * pairs].view(turns.dtype)[...] *= turns
        else:
            rotated = np.empty_like(y[..., :pairs], turns.dtype)
            rotated.real, rotated.imag = y[..., :pairs], y[..., pairs : 2 * pairs]
            rotated *= turns
            y[..., :pairs], y[..., pairs : 2 * pairs] = rotated.real, rotated.imag
        return y

    xs = [x for x in (q, k) if x is not None]
    if how.norm_eps is None:
        rs = [np.ones_like(x[..., :1]) for x in xs]
    elif scales is None:
        rs = [(row_mean(x, x) + how.norm_eps) ** -0.5 for x in xs]
    else:
        rs = np.split(scales, [q.size // q.shape[-1]])
        xs = [dy - y * row_mean(dy, y) for dy, y in zip(xs, (q_saved, k_saved), strict=False) if y is not None]
    ys = [blockwise(rotate, x, r.reshape(*x.shape[:-1], 1), turns, whole=-1) for x, r in zip(xs, rs, strict=False)]
    return ys[0], None if k is None else ys[1], np.concatenate(rs, axis=None)


@kernel("Rope", "webgpu")
def _rope_wgsl(
    q_out: Tensor,
    k_out: Tensor | None,
    scales_out: Tensor | None,
    q: Tensor,
    k: Tensor | None,
    q_saved: Tensor | None,
    k_saved: Tensor | None,
    scales: Tensor | None,
    positions: Tensor | None,
    past: Tensor | None,
    *,
    how: Rotation,
) -> None:
    layout = row_layout(q.width)
    k_rows = 0 if k is None else k.rows
    params = {
        **{"q_rows": q.rows, "k_rows": k_rows, "q_groups": layout.groups(q.rows), "batch": len(q)},
        **{"time": q.shape[-2], "width": q.width, "rotary_dim": how.cache.rotary_dim, "length": how.cache.length},
        **{"past_len": how.past_len, "eps": float(how.norm_eps or 0)},
    }
    reads = {"q": q, "k": k, "q_saved": q_saved, "k_saved": k_saved, "table": how.cache.table(q.device)}
    reads |= {"scales": scales, "positions": positions, "past": past}
    fault = fault_of(q) if (positions is not None or past is not None) and not how.backward else None
    launch(
        PROGRAM, layout.groups(q.rows) + layout.groups(k_rows), reads,
        {"q_out": q_out, "k_out": k_out, "scales_out": scales_out, "fault": fault}, params, label="Rope",
        layout=layout, dynamic=how.cache.dynamic,
        interleaved=how.interleaved, normalize=how.norm_eps is not None, backward=how.backward,
    )  # fmt: skip
