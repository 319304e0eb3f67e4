"""QKV: one product whose epilogue deals its columns out to the query, key and value heads."""

import operator

import numpy as np

from nanogpt_gpu.errors import UserError
from nanogpt_gpu.ops.arguments import mismatch
from nanogpt_gpu.ops.matmul.kernel import How, matmul_numpy, matmul_wgsl
from nanogpt_gpu.ops.matmul.operands import Affine, Normed, Projection, as_affine
from nanogpt_gpu.registry import ceil_div, kernel, launch, run
from nanogpt_gpu.runtime.programs import THREADS, Program
from nanogpt_gpu.tape import Gradients, Needs, record
from nanogpt_gpu.tensors import Tensor, empty, padded

JOIN = Program("ops/join_heads.wgsl")


def qkv(
    x: Tensor | Normed, weight: Tensor | Affine, heads: int, kv_heads: int | None = None, *, bias: Tensor | None = None
) -> tuple[Tensor, Tensor, Tensor]:
    """`x` (B, T, C) times `weight` (C, (heads + 2 kv_heads) D), as three tensors (B, heads, T, D)."""
    heads, kv_heads = operator.index(heads), operator.index(heads if kv_heads is None else kv_heads)
    if min(heads, kv_heads) < 1 or heads % kv_heads:
        raise UserError(f"qkv: heads ({heads}) must be a positive multiple of kv_heads ({kv_heads}).")
    counts = (heads, kv_heads, kv_heads)
    layer = Projection("qkv", x, as_affine("qkv", weight, bias))
    x, weight = layer.x, layer.weight
    if x.ndim != 3 or layer.transposed or weight.width % sum(counts):
        raise mismatch("qkv", f"x must be (B, T, C) and weight (C, {sum(counts)} D)", x=x, weight=weight)
    (batch, time, _), head_size = x.shape, weight.width // sum(counts)
    q, k, v = [empty((batch, count, time, head_size), x.device, packed_f16=layer.packed_f16) for count in counts]
    run("QKV", (q, k, v), x, layer.operand, layer.gain, layer.bias, counts=counts, how=How(norm_eps=layer.norm_eps))

    def backward(dqkv: tuple[Tensor, ...], needs: Needs) -> Gradients:
        if layer.bias in needs:  # its gradient takes the heads side by side
            return layer.gradients(run("JoinHeads", x.new(layer.shape), *dqkv), needs)
        outputs = (x.new() if x in needs else None, needs.output(weight) if weight in needs else None)
        return *run("QKVGrad", outputs, *dqkv, x, layer.operand, needs.addend(x)), None

    return record((q, k, v), layer.inputs, backward)


@kernel("QKV", "cpu")
def _qkv_numpy(
    x: np.ndarray,
    weight: np.ndarray,
    gain: np.ndarray | None,
    bias: np.ndarray | None,
    *,
    counts: tuple[int, ...],
    how: How,
) -> list[np.ndarray]:
    heads = matmul_numpy(x, weight, gain, bias, how=how)[0].reshape(*x.shape[:2], sum(counts), -1).swapaxes(1, 2)
    return np.split(heads, np.cumsum(counts[:2]), axis=1)


@kernel("JoinHeads", "cpu")
def _join_heads_numpy(*qkv: np.ndarray) -> np.ndarray:
    return np.concatenate([part.swapaxes(1, 2) for part in qkv], axis=2)


@kernel("QKVGrad", "cpu")
def _qkv_grad_numpy(
    dq: np.ndarray, dk: np.ndarray, dv: np.ndarray, x: np.ndarray, weight: np.ndarray, addend: np.ndarray | None
) -> tuple[np.ndarray, np.ndarray]:
    dy = _join_heads_numpy(dq, dk, dv).reshape(-1, weight.shape[1])
    dx = (dy @ weight.T).reshape(x.shape)
    return dx if addend is None else dx + addend, x.reshape(len(dy), -1).T @ dy


@kernel("QKV", "webgpu")
def _qkv_wgsl(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    x: Tensor,
    weight: Tensor,
    gain: Tensor | None,
    bias: Tensor | None,
    *,
    counts: tuple[int, ...],
    how: How,
) -> None:
    bias = None if bias is None else _heads_on_octets(bias, q.width)
    matmul_wgsl((q, k, v), None, x, _heads_on_octets(weight, q.width), gain, bias, how=how)


@kernel("JoinHeads", "webgpu")
def _join_heads_wgsl(out: Tensor, q: Tensor, k: Tensor, v: Tensor) -> None:
    _, heads, time, size = q.shape
    quads = out.rows * padded(out.width) // 4
    params = {"quads": quads, "width": out.width, "heads": heads, "kv_heads": k.shape[1], "time": time, "size": size}
    reads = {"q": q, "k": k, "v": v}
    launch(JOIN, ceil_div(quads, THREADS), reads, {"out": out}, params, label="JoinHeads", aligned=size % 4 == 0)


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
        matmul_wgsl(out, None, x, (dq, dk, dv), how=How(transpose_a=True))
        if out is not dweight:
            run("Reshape", dweight, out.view((len(weight), weight.width // dq.width, dq.width)))
    if dx is not None:
        matmul_wgsl(dx, None, (dq, dk, dv), weight_on_octets, addend=addend, how=How(transpose_b=True))


def _heads_on_octets(x: Tensor, head_size: int) -> Tensor:
    """`x` with zero columns after each head, where that is needed to start the next on an octet."""
    if head_size % 8 == 0:
        return x
    heads = x.width // head_size
    return run("Reshape", x.new((x.rows, heads, head_size)), x).view((x.rows, heads * padded(head_size)))
