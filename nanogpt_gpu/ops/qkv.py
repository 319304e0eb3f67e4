"""QKV: one product whose epilogue deals its columns out to the query, key and value heads."""

import operator

import numpy as np

from nanogpt_gpu.errors import UserError
from nanogpt_gpu.ops.arguments import mismatch, require_floats
from nanogpt_gpu.ops.matmul.kernel import How, Normed, matmul_numpy, matmul_wgsl, operand_for, resolve
from nanogpt_gpu.registry import kernel, run
from nanogpt_gpu.tape import Gradients, Needs, record
from nanogpt_gpu.tensors import Tensor, padded


def qkv(x: Tensor | Normed, weight: Tensor, heads: int, kv_heads: int | None = None) -> tuple[Tensor, Tensor, Tensor]:
    """`x` (B, T, C) times `weight` (C, (heads + 2 kv_heads) D), as three tensors (B, heads, T, D)."""
    x, norm_eps = resolve(x)
    require_floats("qkv", x, weight)
    heads, kv_heads = operator.index(heads), operator.index(heads if kv_heads is None else kv_heads)
    if min(heads, kv_heads) < 1 or heads % kv_heads:
        raise UserError(f"qkv: heads ({heads}) must be a positive multiple of kv_heads ({kv_heads}).")
    counts = (heads, kv_heads, kv_heads)
    if x.ndim != 3 or weight.ndim != 2 or len(weight) != x.width or weight.width % sum(counts):
        raise mismatch("qkv", f"x must be (B, T, C) and weight (C, {sum(counts)} D)", x=x, weight=weight)
    q, k, v = (x.new((len(x), count, x.shape[1], weight.width // sum(counts))) for count in counts)
    run("QKV", (q, k, v), x, operand_for(x, weight), counts=counts, how=How(norm_eps=norm_eps))

    def backward(dqkv: tuple[Tensor, ...], needs: Needs) -> Gradients:
        outputs = (x.new() if x in needs else None, needs.output(weight) if weight in needs else None)
        return run("QKVGrad", outputs, *dqkv, x, operand_for(x, weight), needs.addend(x))

    return record((q, k, v), (x, weight), backward)


@kernel("QKV", "cpu")
def _qkv_numpy(x: np.ndarray, weight: np.ndarray, *, counts: tuple[int, ...], how: How) -> list[np.ndarray]:
    heads = matmul_numpy(x, weight, None, None, how=how)[0].reshape(*x.shape[:2], sum(counts), -1).swapaxes(1, 2)
    return np.split(heads, np.cumsum(counts[:2]), axis=1)


@kernel("QKVGrad", "cpu")
def _qkv_grad_numpy(
    dq: np.ndarray, dk: np.ndarray, dv: np.ndarray, x: np.ndarray, weight: np.ndarray, addend: np.ndarray | None
) -> tuple[np.ndarray, np.ndarray]:
    dy = np.concatenate([part.swapaxes(1, 2) for part in (dq, dk, dv)], axis=2).reshape(-1, weight.shape[1])
    dx = (dy @ weight.T).reshape(x.shape)
    return dx if addend is None else dx + addend, x.reshape(len(dy), -1).T @ dy


@kernel("QKV", "webgpu")
def _qkv_wgsl(q: Tensor, k: Tensor, v: Tensor, x: Tensor, weight: Tensor, *, counts: tuple[int, ...], how: How) -> None:
    matmul_wgsl((q, k, v), None, x, _heads_on_octets(weight, q.width), None, None, how=how)


@kernel("QKVGrad", "webgpu")
def _qkv_grad_wgsl(
    dx: Tensor | None,
    dweight: Tensor | None,
    dq: Tensor,
    dk: Tensor,
    dv: Tensor,
    x: Tensor,
    weight: Tensor,
    addend: Tensor | None,
) -> None:
    weight_on_octets = _heads_on_octets(weight, dq.width)
    if dweight is not None:
        out = dweight if weight_on_octets is weight else dweight.new(weight_on_octets.shape)
        matmul_wgsl(out, None, x, (dq, dk, dv), None, None, how=How(transpose_a=True))
        if out is not dweight:
            run("Reshape", dweight, out.view((len(weight), weight.width // dq.width, dq.width)))
    if dx is not None:
        matmul_wgsl(dx, None, (dq, dk, dv), weight_on_octets, None, addend, how=How(transpose_b=True))


def _heads_on_octets(weight: Tensor, head_size: int) -> Tensor:
    """The weight with zero columns after each head, where that is needed to start the next on an octet."""
    if head_size % 8 == 0:
        return weight
    heads = weight.width // head_size
    by_head = run("Reshape", weight.new((len(weight), heads, head_size)), weight)
    return by_head.view((len(weight), heads * padded(head_size)))
