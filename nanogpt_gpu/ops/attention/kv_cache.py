"""The keys and values of past positions, so that decoding runs each token through the model once."""

import numpy as np

from nanogpt_gpu.ops.arguments import mismatch, require_ids
from nanogpt_gpu.ops.attention import attention, check_heads
from nanogpt_gpu.ops.rope import rope_qk
from nanogpt_gpu.ops.rope_cache import RopeCache
from nanogpt_gpu.ops.rows import RowLayout
from nanogpt_gpu.registry import ceil_div, fault_of, kernel, launch, power_of_two, run
from nanogpt_gpu.runtime.devices import Device
from nanogpt_gpu.runtime.gpu import Gpu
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
        self, q: Tensor, k: Tensor, v: Tensor, rope: RopeCache, past_len: Tensor, norm_eps: float | None = None
    ) -> Tensor:
        """`rope_qk`, then causal `attention` over the `past_len` cached positions and these, which join them.

        `q`, `k` and `v` are (B, heads, T, D), and the result is (B, T, H D).
        """
        batch, kv_heads, capacity, size = self.k.shape
        check_heads(q, k, v, causal=True)
        time = q.shape[2]
        if k.shape != (batch, kv_heads, min(time, capacity), size) or rope.rotary_dim > size:
            raise mismatch("KVCache.attend", "q, k and v must fit the cache", q=q, k=k, cache=self.k)
        require_ids("KVCache.attend", "the first positions", past_len, min(capacity, rope.length) - time + 1)
        if time == 1 and size % 8 == 0 and isinstance(q.device, Gpu) and not is_taping() and not in_float64.get():
            y = _attend_one(self.k, self.v, q, k, v, rope, past_len, norm_eps)
        else:
            q, k = rope_qk(q, k, rope, past_len, norm_eps=norm_eps)
            run("KVAppend", (), self.k, self.v, k, v, past_len)
            y = attention(q, self.k, self.v, merge_heads=True, past_len=past_len)
        self.k.mark_changed()
        self.v.mark_changed()
        return y


def _attend_one(
    keys: Tensor, values: Tensor, q: Tensor, k: Tensor, v: Tensor, rope: RopeCache, past: Tensor, eps: float | None
) -> Tensor:
    """The same three steps for a single position, in one launch."""
    batch, heads, _, size = q.shape
    y, lanes = q.new((batch, 1, heads * size)), power_of_two(size // 4)
    params = {"share": heads // k.shape[1], "capacity": keys.shape[2], "width": size, "scale": size**-0.5}
    launch(
        ONE_QUERY, batch * heads, {"q": q, "k": k, "v": v, "table": rope.table(q.device), "past": past},
        {"keys": keys, "values": values, "y": y, "fault": fault_of(q)},
        {**params, "rotary_dim": rope.rotary_dim, "length": rope.length, "eps": float(eps or 0)},
        label="Attention, one query", layout=RowLayout(lanes), quads=size // 4, each=min(lanes, 16),
        normalize=eps is not None, interleaved=True, backward=False,
    )  # fmt: skip
    return y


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
