"""The keys and values of past positions, so that decoding runs each token through the model once."""

import numpy as np

from nanogpt_gpu.ops.arguments import mismatch, require_ids
from nanogpt_gpu.registry import ceil_div, kernel, launch, run
from nanogpt_gpu.runtime.devices import Device
from nanogpt_gpu.runtime.programs import THREADS, Program
from nanogpt_gpu.tensors import F32, Shape, Tensor, empty

PROGRAM = Program("ops/attention/kv_cache.wgsl", access="octet", exceptions={"past": "uniform"})


class KVCache:
    """One layer's keys and values, each of `shape` (B, Hkv, capacity, D)."""

    def __init__(self, shape: Shape, device: Device, packed_f16: bool = False) -> None:
        self.k, self.v = (empty(shape, device, F32, packed_f16) for _ in range(2))
        self.k.assign(0.0)
        self.v.assign(0.0)

    def extend(self, k: Tensor, v: Tensor, past_len: Tensor) -> tuple[Tensor, Tensor]:
        """Write `k` and `v` from position `past_len` on. Give the result to `attention`, with `past_len`."""
        batch, heads, capacity, size = self.k.shape
        if k.shape != v.shape or k.ndim != 4 or k.shape != (batch, heads, min(k.shape[2], capacity), size):
            raise mismatch("KVCache.extend", "k and v must fit the cache", k=k, v=v, cache=self.k)
        require_ids("KVCache.extend", "the first positions", past_len, capacity - k.shape[2] + 1)
        run("KVAppend", (), self.k, self.v, k, v, past_len)
        self.k.mark_changed()
        self.v.mark_changed()
        return self.k, self.v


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
    launch(PROGRAM, ceil_div(params["octets"], THREADS), reads, writes, params, label="KVAppend")
