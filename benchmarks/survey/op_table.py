"""Every public op beside the PyTorch that does its job. Each moves about `rows * width` elements."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cache, partial
from typing import Any

import numpy as np
import torch
from torch.nn import functional as F
from torch_model import norm, rotate

import nanogpt_gpu as ng
from nanogpt_gpu import ops
from nanogpt_gpu.checks.cases import Floats, Ids, w, x
from nanogpt_gpu.optim import Optimizer, Setting
from nanogpt_gpu.weights import Weights


@dataclass(frozen=True)
class Op:
    name: str  # the public name first
    ours: Callable[..., Any]
    peer: Callable[..., Any] | None  # None where the same expression serves
    inputs: tuple[Floats | Ids, ...]
    flops: float = 0  # forwards; a product's gradients take twice as many
    has_gradient: bool = True
    picks: bool = False  # it reads only as much as it writes
    # Given for an op with state, whose two functions return its step: the bytes that it moves in f32, and packed.
    moves: tuple[int, int] | None = None


def op(name: str, ours: Callable[..., Any], peer: Callable[..., Any] | None, *inputs: Floats | Ids, **how: Any) -> Op:
    return Op(name, ours, peer, inputs, **how)


def table(rows: int, width: int) -> list[Op]:
    families = (elementwise, shapes, reductions, norms_and_positions, tokens, products, attention, optimizers)
    return [entry for family in families for entry in family(rows, width)]


def elementwise(n: int, c: int) -> list[Op]:
    a, positive = x(n, c), x(n, c, positive=True)

    def assign(target: torch.Tensor, value: torch.Tensor) -> None:
        target.copy_(value)

    return [
        op("copy", ops.copy, torch.clone, a),
        op("assign", ops.assign, assign, a, a, has_gradient=False),
        op("pack16", ops.pack16, lambda a: a.to(torch.bfloat16, copy=True), a),
        op("unpack16", ops.unpack16, lambda a: a.to(torch.float32, copy=True), a),
        op("add", lambda a, b: a + b, None, a, a),
        op("add a bias", lambda a, b: a + b, None, a, w(c)),
        op("subtract a column", lambda a, b: a - b, None, a, x(n, 1)),
        op("multiply", lambda a, b: a * b, None, a, a),
        op("multiply by a scalar", lambda a, b: a * b, None, a, w()),
        op("divide", lambda a, b: a / b, None, a, positive),
        op("power", lambda a, b: a**b, None, positive, a),
        op("power of 3", lambda a: a**3, None, a),
        op("scaled_add", lambda a, b: ops.scaled_add(a, b, 0.5), partial(torch.add, alpha=0.5), a, a),
        op("gated_silu", ops.gated_silu, lambda a, b: F.silu(a) * b, a, a),
        op("softcap", lambda a: ops.softcap(a, 30.0), lambda a: 30 * torch.tanh(a / 30), a),
        op("gelu", ops.gelu, partial(F.gelu, approximate="tanh"), a),
        op("relu2", ops.relu2, lambda a: F.relu(a).square(), a),
        op("silu", ops.silu, F.silu, a),
        *[op(f, getattr(ops, f), getattr(torch, f), positive) for f in ("relu", "tanh", "exp", "log", "sqrt")],
        op("dropout", lambda a: ops.dropout(a, 0.1), lambda a: F.dropout(a, 0.1), a),
        op("drop_sequences", lambda a: ops.drop_sequences(a, 0.1), lambda a: F.dropout1d(a, 0.1), a),
    ]


def shapes(n: int, c: int) -> list[Op]:
    a, half, heads = x(n, c), x(n, c // 2), x(n // 8, 8, 8, c // 8)
    return [
        op("reshape", lambda a: a.reshape(c, n), None, a),
        op("transpose", lambda a: a.T, None, a),
        op("transpose heads", lambda a: a.transpose(0, 2, 1, 3), lambda a: a.transpose(1, 2), heads),
        op("transpose the last axes", lambda a: a.transpose(0, 2, 1), lambda a: a.mT, x(n // 16, 16, c)),
        op("index rows", lambda a: a[1:], None, a, picks=True),
        op("index columns", lambda a: a[:, 1:], None, a, picks=True),
        op("index every other column", lambda a: a[:, ::2], None, a),
        op("concat rows", lambda *parts: ops.concat(parts), lambda *parts: torch.cat(parts), half, half),
        op("concat columns", lambda *parts: ops.concat(parts, 1), lambda *parts: torch.cat(parts, 1), half, half),
        op("repeat rows", lambda a: ops.repeat(a, 2, 0), lambda a: a.repeat_interleave(2, 0), half),
        op("repeat columns", lambda a: ops.repeat(a, 2, 1), lambda a: a.repeat_interleave(2, 1), x(n, c // 8)),
        op("broadcast_to", lambda a: ops.broadcast_to(a, (n, c)), lambda a: a.expand(n, c), x(c)),
    ]


def reductions(n: int, c: int) -> list[Op]:
    a, wide = x(n, c), x(n // 16, 16 * c)
    return [
        op("reduce_sum of all", lambda a: a.sum(), None, a),
        op("reduce_sum of rows", lambda a: a.sum(1), None, a),
        op("reduce_sum of columns", lambda a: a.sum(0), None, a),
        op("reduce_mean of a middle axis", lambda a: a.mean(1), None, x(n // 8, 8, c)),
        op("reduce_max", lambda a: a.max(1), lambda a: a.amax(1), a),
        op("argmax", ops.argmax, lambda a: a.argmax(-1), a, has_gradient=False),
        op("softmax", ops.softmax, lambda a: a.softmax(-1), a),
        op("softmax of wide rows", ops.softmax, lambda a: a.softmax(-1), wide),
        op("softmax of a middle axis", lambda a: ops.softmax(a, 1), lambda a: a.softmax(1), x(n // 16, 16, c)),
    ]


def head_shape(n: int, c: int) -> tuple[int, int, int, int]:
    """(B, H, T, D), with the width for a length. An odd width gets heads of 72."""
    size = min(c, 72 if c % 2 else 64)
    return max(1, n // (4 * size)), 4, c, size


def norms_and_positions(n: int, c: int) -> list[Op]:
    a, heads = x(n, c), x(*head_shape(n, c))
    cache_ = ng.RopeCache(heads.shape[-1], c)

    @cache
    def angles(dtype: torch.dtype, device: torch.device) -> torch.Tensor:
        return torch.rand(2, c, heads.shape[-1] // 2, dtype=dtype, device=device)

    def turn(a: torch.Tensor) -> torch.Tensor:
        return rotate(a, *angles(a.dtype, a.device))

    def norm_grad(dy: torch.Tensor, a: torch.Tensor) -> torch.Tensor:
        r = a.square().mean(-1, keepdim=True).rsqrt()
        return r * dy - a * (r**3 * (dy * a).mean(-1, keepdim=True))

    return [
        op("rms_norm", ops.rms_norm, partial(norm, eps=1e-8), a),
        op("rms_norm with a gain", ops.rms_norm, lambda a, gain: F.rms_norm(a, (c,), gain), a, w(c)),
        op("rms_norm_grad", lambda dy, a: ops.rms_norm_grad(dy, a)[0], norm_grad, a, a, has_gradient=False),
        op("layer_norm", ops.layer_norm, lambda a, *affine: F.layer_norm(a, (c,), *affine), a, w(c), w(c)),
        op("rope", lambda a: ops.rope(a, cache_), turn, heads),
        op("rope by halves", lambda a: ops.rope(a, cache_, interleaved=False), turn, heads),
        op("rope_qk", lambda q, k: ops.rope_qk(q, k, cache_), lambda q, k: (turn(q), turn(k)), heads, heads),
    ]


def tokens(n: int, c: int) -> list[Op]:
    vocabulary, few = 25 * c, max(1, n // 25)
    logits, labels, seed = x(few, vocabulary, scale=3), Ids((few,), vocabulary), Ids((2,), 99)

    def look_up(table: torch.Tensor, ids: torch.Tensor) -> torch.Tensor:
        return F.embedding(ids, table)

    def scatter_sub(probs: torch.Tensor, labels: torch.Tensor, dy: torch.Tensor) -> torch.Tensor:
        return (probs * dy[:, None]).scatter_add_(1, labels[:, None], -dy[:, None])

    def draw(logits: torch.Tensor, _: torch.Tensor) -> torch.Tensor:
        return torch.multinomial(logits.softmax(-1), 1)

    def draw_top(logits: torch.Tensor, seed: torch.Tensor) -> torch.Tensor:
        top, ids = logits.topk(40)
        probs = top.softmax(-1)
        return ids.gather(1, draw(top.masked_fill(probs.cumsum(-1) - probs >= 0.9, -torch.inf), seed))

    return [
        op("embedding of 65 rows", ops.embedding, look_up, x(65, c), Ids((n,), 65)),
        op("embedding of many rows", ops.embedding, look_up, x(vocabulary, c // 2), Ids((n,), vocabulary), picks=True),
        op("cross_entropy", ops.cross_entropy, F.cross_entropy, logits, labels),
        op("cross_entropy of 65", ops.cross_entropy, F.cross_entropy, x(n * c // 65, 65), Ids((n * c // 65,), 65)),
        op("scatter_sub", ops.scatter_sub, scatter_sub, logits, labels, x(few), has_gradient=False),
        op("sample", ops.sample, draw, logits, seed, has_gradient=False),
        op("sample the top", partial(ops.sample, top_k=40, top_p=0.9), draw_top, logits, seed, has_gradient=False),
    ]


def products(n: int, c: int) -> list[Op]:
    a, square, size = x(n // 2, c), w(c, c), c // 12
    flops, batch = n * c * c, max(1, n // 256)

    def adapted(a: Any, weight: Any, down: Any, up: Any) -> Any:
        return ops.linear(a, ops.Affine(weight, low_rank=ops.LowRank(down, up)))

    def split(a: torch.Tensor, weight: torch.Tensor) -> tuple[torch.Tensor, ...]:
        return (a @ weight).unflatten(-1, (3, 4, size)).permute(2, 0, 3, 1, 4).unbind()

    return [
        op("matmul", ops.matmul, torch.matmul, a, square, flops=flops),
        op("matmul of one row", ops.matmul, torch.matmul, x(1, c), w(c, n), flops=2 * n * c),
        op("matmul of 32 rows", ops.matmul, torch.matmul, x(32, c), w(c, n), flops=64 * n * c),
        op("matmul in a batch", ops.matmul, torch.matmul, x(batch, c, 64), x(batch, 64, 64), flops=batch * c * 2**13),
        op("linear", lambda a, b, c: ops.linear(a, b, bias=c), F.linear, a, square, w(c), flops=flops),
        op("linear with LoRA", adapted, lambda a, b, c, d: a @ b + a @ c @ d, a, square, w(c, 8), w(8, c), flops=flops),
        op("mlp", ops.mlp, lambda a, up, down: F.relu(a @ up).square() @ down, a, square, square, flops=2 * flops),
        op("qkv", partial(ops.qkv, heads=4), split, x(2, n // 4, c), w(c, 12 * size), flops=n * c * 12 * size),
    ]


def attention(n: int, c: int) -> list[Op]:
    batch, heads, time, size = shape = head_shape(n // 2, c)
    q, shared, token = x(*shape), x(batch, 1, time, size), x(batch, heads, 1, size)
    causal, cached = partial(F.scaled_dot_product_attention, is_causal=True), batch * heads * time * size
    flops = 2 * cached * time

    def decoder(keys: ng.Tensor, values: ng.Tensor, q: ng.Tensor) -> Callable[[], object]:
        layer = ops.KVCache(shape, q.device, q.packed_f16)
        layer.k, layer.v = keys, values
        return partial(layer.attend, q, q, q, None, ng.tensor(time - 1))

    def their_decoder(keys: torch.Tensor, values: torch.Tensor, q: torch.Tensor) -> Callable[[], object]:
        return lambda: F.scaled_dot_product_attention(q, keys, values)

    return [
        op("attention", ops.attention, causal, q, q, q, flops=flops),
        op(
            "attention with shared keys",
            ops.attention,
            partial(causal, enable_gqa=True),
            q,
            shared,
            shared,
            flops=flops,
        ),
        op("KVCache", decoder, their_decoder, q, q, token, moves=(8 * cached, 4 * cached)),
    ]


def optimizers(n: int, c: int) -> list[Op]:
    def ours(rule: Any, gradient: ng.Tensor) -> Callable[[], object]:
        weights = Weights({"w": np.ones(gradient.shape, np.float32)}, gradient.device, gradient.packed_f16)
        optimizer, one = Optimizer(weights, {"w": Setting(1e-3, rule=rule)}), ng.tensor(1.0)
        optimizer.gradients["w"].assign(gradient)
        return partial(optimizer.apply, one, one)

    def theirs(kind: Callable[..., torch.optim.Optimizer], gradient: torch.Tensor) -> Callable[[], object]:
        weight = torch.ones_like(gradient, dtype=torch.float32)
        weight.grad, optimizer = gradient.detach().float(), kind([weight])
        return lambda: (torch.nn.utils.clip_grad_norm_([weight], 1.0), optimizer.step())

    adamw, muon = partial(theirs, partial(torch.optim.AdamW, fused=True)), partial(theirs, torch.optim.Muon)
    flops = 50 * (c // 2) ** 3  # five turns of three products
    return [
        op("AdamW and clipping", partial(ours, "adamw"), adamw, x(n, c), moves=(32 * n * c, 34 * n * c)),
        op("Muon and clipping", partial(ours, "muon"), muon, x(c // 2, c), moves=(12 * c * c, 13 * c * c), flops=flops),
    ]
