"""The keys and values of past positions, so that decoding runs each token through the model once."""

from typing import NamedTuple

import numpy as np

from nanogpt_gpu.ops.arguments import mismatch, require_ids
from nanogpt_gpu.ops.attention import How, attention, attention_numpy, check_heads, narrow_window
from nanogpt_gpu.ops.rope import Rotation, rope_numpy, rope_qk, unfused_norm
from nanogpt_gpu.ops.rope_cache import RopeCache
from nanogpt_gpu.ops.rows import RowLayout
from nanogpt_gpu.registry import ceil_div, fault_of, kernel, launch, power_of_two, run
from nanogpt_gpu.runtime.devices import Device
from nanogpt_gpu.runtime.programs import THREADS, Program
from nanogpt_gpu.tape import is_taping
from nanogpt_gpu.tensors import F32, Shape, Tensor, empty, in_float64

ONE_QUERY = Program("ops/attention/one_query.wgsl", exceptions={"past": "uniform"})
APPEND = Program("ops/attention/kv_cache.wgsl", access="octet", exceptions={"past": "uniform"})


class KVCache:
    """One layer's keys and values, each of `shape` (B, Hkv, capacity, D)."""

    def __init__(self, shape: Shape, device: Device, packed_f16: bool = False) -> None:
        self.k, self.v = (empty(shape, device, F32, packed_f16) for _ in range(2))
        for x in (self.k, self.v):
            x.assign(0.0)

    def attend(
        self,
        q: Tensor,
        k: Tensor,
        v: Tensor,
        rope: RopeCache | None,
        past_len: Tensor,
        norm_eps: float | None = None,
        *,
        alibi: bool = False,
        window: int | None = None,
    ) -> Tensor:
        """`rope_qk`, then causal `attention` over the `past_len` cached positions and these, which join them.

        `q`, `k` and `v` are (B, heads, T, D), and the result is (B, T, H D).
        """
        batch, kv_heads, capacity, size = self.k.shape
        check_heads(q, k, v, True, window)
        time = q.shape[2]
        if k.shape != (batch, kv_heads, min(time, capacity), size) or (rope and rope.rotary_dim > size):
            raise mismatch("KVCache.attend", "q, k and v must fit the cache", q=q, k=k, cache=self.k)
        length = min(capacity, rope.length) if rope else capacity
        require_ids("KVCache.attend", "the first positions", past_len, length - time + 1)
        if time == 1 and size % 8 == 0 and not is_taping() and not in_float64.get():
            (q, k), norm_eps = unfused_norm((q, k), rope, norm_eps)
            step = Step(rope, norm_eps, How(True, size**-0.5, None, True, alibi, narrow_window(window, self.k)))
            y = run("AttendOne", q.new((batch, 1, q.shape[1] * size)), self.k, self.v, q, k, v, past_len, step=step)
        else:
            q, k = rope_qk(q, k, rope, past_len, norm_eps=norm_eps)
            run("KVAppend", (), self.k, self.v, k, v, past_len)
            y = attention(q, self.k, self.v, alibi=alibi, window=window, merge_heads=True, past_len=past_len)
        self.k.mark_changed()
        self.v.mark_changed()
        return y


class Step(NamedTuple):
    rope: RopeCache | None
    norm_eps: float | None
    how: How


@kernel("AttendOne", "cpu")
def _attend_one_numpy(
    keys: np.ndarray, values: np.ndarray, q: np.ndarray, k: np.ndarray, v: np.ndarray, past: np.ndarray, *, step: Step
) -> np.ndarray:
    """The three steps of `attend` for a single position. On a GPU they are one launch."""
    if step.rope:
        q, k, _ = rope_numpy(q, k, None, None, None, None, past, how=Rotation(step.rope, 0, True, step.norm_eps))
    _append_numpy(keys, values, k, v, past)
    return attention_numpy(q, keys, values, past, how=step.how)[0]


@kernel("AttendOne", "webgpu")
def _attend_one_wgsl(
    y: Tensor, keys: Tensor, values: Tensor, q: Tensor, k: Tensor, v: Tensor, past: Tensor, *, step: Step
) -> None:
    rope, eps, how = step
    batch, heads, _, size = q.shape
    lanes, capacity = power_of_two(size // 4), keys.shape[2]
    params = {"heads": heads, "share": heads // k.shape[1], "capacity": capacity, "width": size, "scale": how.scale}
    params |= {"rotary_dim": rope.rotary_dim if rope else 0, "length": rope.length if rope else capacity}
    launch(
        ONE_QUERY, batch * heads,
        {"q": q, "k": k, "v": v, "table": rope.table(q.device) if rope else None, "past": past},
        {"keys": keys, "values": values, "y": y, "fault": fault_of(q)},
        {**params, "eps": float(eps or 0), "window": how.window or 0},
        label="Attention, one query", layout=RowLayout(lanes), quads=size // 4, each=min(lanes, 16),
        normalize=eps is not None, interleaved=True, backward=False, dynamic=rope is not None and rope.dynamic,
        alibi=how.alibi, windowed=how.window is not None,
    )  # fmt: skip


@kernel("KVAppend", "cpu")
def _append_numpy(keys: np.ndarray, values: np.ndarray, k: np.ndarray, v: np.ndarray, past: np.ndarray) -> tuple[()]:
    new = slice(past.item(), past.item() + k.shape[2])
    keys[:, :, new], values[:, :, new] = k, v
    return ()


@kernel("KVAppend", "webgpu")
def _append_wgsl(keys: Tensor, values: Tensor, k: Tensor, v: Tensor, past: Tensor) -> None:
    row_octets = ceil_div(k.width, 8)
    params = {"octets": k.rows * row_octets, "row_octets": row_octets, "time": k.shape[2], "capacity": keys.shape[2]}
    reads, writes = {"k": k, "v": v, "past": past}, {"keys": keys, "values": values}
    launch(APPEND, ceil_div(params["octets"], THREADS), reads, writes, params, label="KVAppend")
