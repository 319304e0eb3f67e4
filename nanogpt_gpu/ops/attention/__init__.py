"""Attention, forwards and backwards, keeping only each row's log-sum-exp in between."""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from nanogpt_gpu.errors import UserError
from nanogpt_gpu.ops.arguments import mismatch, require_floats
from nanogpt_gpu.ops.attention import tiling as tilings
from nanogpt_gpu.ops.dropout import Dropout, as_dropout, mask_params, seed_of
from nanogpt_gpu.ops.pack16 import pack16, unpack16
from nanogpt_gpu.ops.shapes import reshape, transpose
from nanogpt_gpu.registry import ceil_div, gpu_of, kernel, launch, run
from nanogpt_gpu.runtime.programs import Access, Program
from nanogpt_gpu.tape import Gradients, Needs, record
from nanogpt_gpu.tensors import Tensor

_EXCEPTIONS: dict[str, Access] = {"lse": "scalar", "delta": "scalar", "seed": "uniform", "past": "uniform"}
FORWARD = Program("ops/attention/forward.wgsl", "octet", _EXCEPTIONS)
BACKWARD = Program("ops/attention/backward.wgsl", "octet", _EXCEPTIONS)
LARGEST_HEAD = 256
QUERIES_IN_A_STRIP = 64  # on NumPy


class How(NamedTuple):
    causal: bool
    scale: float
    mask: Dropout | None
    merged: bool  # the result is (B, T, H D), not (B, H, T, D)
    alibi: bool
    window: int | None


def attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    *,
    causal: bool = True,
    scale: float | None = None,
    alibi: bool = False,
    window: int | None = None,
    dropout: Dropout | float | None = 0.0,
    merge_heads: bool = False,
    past_len: Tensor | None = None,
) -> Tensor:
    """`dropout(softmax(scale q k^T)) v` for `q` (B, H, T, D), and `k` and `v` (B, Hkv, S, D).

    The last query stands at the last key's position. `alibi` lowers each score in proportion to the distance
    between query and key, and `window` hides keys at that distance or more. `merge_heads` gives (B, T, H D).
    With `past_len`, `k` and `v` are a cache, of which only the first `past_len + T` positions count.
    """
    check_heads(q, k, v, causal, window)
    batch, heads, time, size = q.shape
    k, v = (x if x.packed_f16 == q.packed_f16 else pack16(x) if q.packed_f16 else unpack16(x) for x in (k, v))
    # Heads that fill whole octets can be written side by side at once.
    merged = merge_heads and size % 8 == 0
    scale, mask = size**-0.5 if scale is None else float(scale), as_dropout("attention", dropout, q)
    how = How(bool(causal), scale, mask, merged, bool(alibi), narrow_window(window, k))
    y, lse = q.new((batch, time, heads * size) if merged else q.shape), q.new((q.rows,), packed_f16=False)
    run("Attention", (y, lse), q, k, v, past_len, how=how)

    def backward(dy: Tensor, needs: Needs) -> Gradients:
        if past_len is not None:
            raise UserError("attention: a KV cache has no gradient. Train without one.")
        return run("AttentionGrad", (q.new(), k.new(), v.new()), dy, q, k, v, y, lse, how=how)

    record(y, (q, k, v), backward, [seed_of(how.mask)])
    return reshape(transpose(y, (0, 2, 1, 3)), (batch, time, -1)) if merge_heads and not merged else y


def check_heads(q: Tensor, k: Tensor, v: Tensor, causal: bool, window: int | None) -> None:
    require_floats("attention", q, k, v)
    if k.shape != v.shape:
        raise mismatch("attention", "k and v must have one shape", k=k, v=v)
    if q.ndim != 4 or k.ndim != 4 or (len(q), q.width) != (len(k), k.width) or q.shape[1] % k.shape[1]:
        raise mismatch("attention", "q must be (B, H, T, D) and k (B, Hkv, S, D), where Hkv divides H", q=q, k=k)
    if window is not None and (not isinstance(window, int | np.integer) or window < 1):
        raise UserError(f"attention: window counts keys, so it must be a whole number of at least 1, not {window}.")
    if (causal or window) and q.shape[2] > k.shape[2]:
        raise mismatch("attention", "a causal mask or a window needs at least as many keys as queries", q=q, k=k)
    if q.width > LARGEST_HEAD:
        raise mismatch("attention", f"a head has at most {LARGEST_HEAD} features", q=q, k=k)


def narrow_window(window: int | None, k: Tensor) -> int | None:
    """A window that hides no key is none."""
    return int(window) if window is not None and window < k.shape[2] else None


def alibi_slopes(heads: int) -> np.ndarray:
    """2^(-8 (h + 1) / H). Heads past a power of two take the slopes halfway between, from the steepest down."""
    whole = 1 << (heads.bit_length() - 1)
    return np.asarray(2 ** (-8 / whole * np.r_[np.arange(whole) + 1, np.arange(heads - whole) + 0.5]))


def scores_numpy(q: np.ndarray, k: np.ndarray, how: How, first_query: int) -> np.ndarray:
    """(B, H, S, T): keys run down, since NumPy is quick at reducing over any axis but a short last one.

    `first_query` is its position among these keys.
    """
    scores: np.ndarray = _for_each_query_head(k, q) @ (q * how.scale).mT
    keys, queries = scores.shape[-2:]
    if how.causal:
        scores[..., first_query:, :] += np.tril(np.full((queries, queries), -np.inf, q.dtype), -1)
    if how.alibi or how.window:
        distance = np.abs(np.arange(queries) + first_query - np.arange(keys)[:, None])
        if how.alibi:
            scores -= (alibi_slopes(q.shape[1])[:, None, None] * distance).astype(q.dtype)
        if how.window:
            scores[..., distance >= how.window] = -np.inf
    return scores


def _for_each_query_head(x: np.ndarray, q: np.ndarray) -> np.ndarray:
    return x if x.shape[1] == q.shape[1] else x.repeat(q.shape[1] // x.shape[1], axis=1)


def _strips(q: np.ndarray, k: np.ndarray, how: How) -> Iterator[tuple[slice, slice, np.ndarray]]:
    """Some queries, the keys that they can see, and their scores. All at once would take the square of the length."""
    queries, keys = q.shape[2], k.shape[2]
    past, reach = keys - queries, how.window or keys + queries
    for start in range(0, queries, QUERIES_IN_A_STRIP):
        stop = min(start + QUERIES_IN_A_STRIP, queries)
        first = max(0, past + start + 1 - reach) // 2 * 2  # dropout draws for pairs of keys
        own, seen = slice(start, stop), slice(first, past + stop + (0 if how.causal else reach))
        yield own, seen, scores_numpy(q[:, :, own], k[:, :, seen], how, past + start - first)


@kernel("Attention", "cpu")
def attention_numpy(
    q: np.ndarray, k: np.ndarray, v: np.ndarray, past_len: np.ndarray | None, *, how: How
) -> tuple[np.ndarray, np.ndarray]:
    if past_len is not None:
        k, v = (x[:, :, : past_len.item() + q.shape[2]] for x in (k, v))
    y, lse = np.empty(q.shape, q.dtype), np.empty(q.shape[:3], q.dtype)
    for own, seen, weights in _strips(q, k, how):
        peak = weights.max(-2, keepdims=True)
        weights -= peak
        total = np.exp(weights, out=weights).sum(-2, keepdims=True)
        kept = how.mask.apply(weights.mT, (*lse.shape, k.shape[2]), own, seen.start) if how.mask else weights.mT
        np.divide(kept @ _for_each_query_head(v[:, :, seen], q), total.mT, out=y[:, :, own])
        lse[:, :, None, own] = peak + np.log(total)
    return y.swapaxes(1, 2) if how.merged else y, lse


@kernel("AttentionGrad", "cpu")
def _attention_grad_numpy(
    dy: np.ndarray, q: np.ndarray, k: np.ndarray, v: np.ndarray, y: np.ndarray, lse: np.ndarray, *, how: How
) -> tuple[np.ndarray, ...]:
    if how.merged:
        dy, y = (x.reshape(len(q), -1, q.shape[1], q.shape[3]).swapaxes(1, 2) for x in (dy, y))
    shape, lse, delta = k.shape, lse.reshape(q.shape[:3]), np.vecdot(dy, y)
    k, v = _for_each_query_head(k, q), _for_each_query_head(v, q)
    dq, dk, dv = (np.zeros(x.shape, x.dtype) for x in (q, k, v))
    for own, seen, probs in _strips(q, k, how):
        probs -= lse[:, :, None, own]
        np.exp(probs, out=probs)
        kept, dscores = probs, v[:, :, seen] @ dy[:, :, own].mT
        if how.mask:
            mask = how.mask.apply(np.ones_like(probs.mT), (*lse.shape, k.shape[2]), own, seen.start).mT
            kept, dscores = probs * mask, dscores * mask
        dscores -= delta[:, :, None, own]
        dscores *= probs
        np.multiply(dscores.mT @ k[:, :, seen], how.scale, out=dq[:, :, own])
        dk[:, :, seen] += dscores @ (q[:, :, own] * how.scale)
        dv[:, :, seen] += kept @ dy[:, :, own]
    if shape != dk.shape:
        dk, dv = (x.reshape(*shape[:2], -1, *shape[2:]).sum(2) for x in (dk, dv))
    return dq, dk, dv


@kernel("Attention", "webgpu")
def _attention_wgsl(y: Tensor, lse: Tensor, q: Tensor, k: Tensor, v: Tensor, past: Tensor | None, *, how: How) -> None:
    _launch("forward", q, k, {"v": v, "past": past}, {"y": y, "lse": lse}, how)


@kernel("AttentionGrad", "webgpu")
def _attention_grad_wgsl(
    dq: Tensor, dk: Tensor, dv: Tensor, dy: Tensor, q: Tensor, k: Tensor, v: Tensor, y: Tensor, lse: Tensor, *, how: How
) -> None:
    # Two launches, since one would need float atomics for whichever gradient its workgroups share.
    delta = lse.new()
    _launch("queries", q, k, {"v": v, "dy": dy, "y": y, "lse": lse}, {"dq": dq, "delta": delta}, how)
    _launch("keys", q, k, {"v": v, "dy": dy, "lse": lse, "delta": delta}, {"dk": dk, "dv": dv}, how)


def _launch(
    role: tilings.Role, q: Tensor, k: Tensor, reads: dict[str, Tensor | None], writes: dict[str, Tensor], how: How
) -> None:
    gpu = gpu_of(q)
    batch, heads, queries, size = q.shape
    keys, own = k.shape[2], k if role == "keys" else q
    own_heads = batch * own.shape[1]
    unit = gpu.matrix_unit if q.packed_f16 else None
    tiling = tilings.choose_tiling(role, own_heads, own.shape[2], size, q.packed_f16, unit, gpu.limits)
    params = {"heads": heads, "share": heads // k.shape[1], "queries": queries, "keys": keys, "scale": how.scale}
    params |= {"own_heads": own_heads, **mask_params(how.mask, (q.rows, keys))}
    seen = keys / 2
    if how.window:
        params["window"] = how.window
        seen = how.window * (1 - how.window / keys / 2)
    products = {"forward": 2, "queries": 3, "keys": 4}[role]
    launch(
        FORWARD if role == "forward" else BACKWARD, own_heads * ceil_div(own.shape[2], tiling.own_rows),
        {"q": q, "k": k, **reads, "seed": seed_of(how.mask)}, writes, params,
        label=f"Attention {role}", flops=int(2 * products * q.size * seen * (1 if how.causal else 2)),
        role=role, tiling=tiling, threads=tiling.threads, unit=tiling.unit, head_octets=ceil_div(size, 8),
        causal=how.causal, merged=how.merged, alibi=how.alibi, windowed=how.window is not None,
    )  # fmt: skip
