"""The table of op cases, which drives the checks of values and of gradients on every device."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np

from nanogpt_gpu import ops
from nanogpt_gpu.tensors import Shape, Tensor, tensor


@dataclass(frozen=True)
class Floats:
    """A normal draw. It is packed in the packed run of a case, unless it stands for a weight."""

    shape: Shape
    weight: bool = False
    scale: float = 1.0
    positive: bool = False

    def draw(self, rng: np.random.Generator) -> np.ndarray:
        values = rng.standard_normal(self.shape) * self.scale
        return np.asarray(np.abs(values) + 0.5 if self.positive else values)


@dataclass(frozen=True)
class Ids:
    shape: Shape
    limit: int
    lowest: int = 0

    def draw(self, rng: np.random.Generator) -> np.ndarray:
        return np.asarray(rng.integers(self.lowest, self.limit, self.shape))


@dataclass(frozen=True)
class Case:
    name: str
    function: Callable[..., Any]
    inputs: tuple[Floats | Ids, ...]
    has_gradient: bool = True


def x(*shape: int, scale: float = 1.0, positive: bool = False) -> Floats:
    return Floats(shape, scale=scale, positive=positive)


def w(*shape: int) -> Floats:
    return Floats(shape, weight=True, scale=shape[0] ** -0.5 if len(shape) == 2 else 1.0)


def case(name: str, function: Callable[..., Any], *inputs: Floats | Ids, has_gradient: bool = True) -> Case:
    return Case(name, function, inputs, has_gradient)


def _mask(like: Tensor, rate: float = 0.3) -> ops.Dropout:
    return ops.Dropout(rate, tensor([7, 3, 11], device=like.device), site=5)


def _attention(name: str, q: Shape, kv: Shape | None = None, scores: float = 1.0, **options: Any) -> Case:
    def attend(q: Tensor, k: Tensor, v: Tensor) -> Tensor:
        return ops.attention(q, k, v, **{**options, "dropout": _mask(q) if options.get("dropout") else None})

    return case(f"attention {name}", attend, x(*q, scale=scores), x(*(kv or q)), x(*(kv or q)))


def _decode(
    name: str, heads: int, kv_heads: int, size: int, past: int, rope: ops.RopeCache | None, **options: Any
) -> Case:
    def decode(*qkv: Tensor) -> list[Tensor]:
        cache = ops.KVCache((2, kv_heads, past + 2, size), qkv[0].device, qkv[0].packed_f16)
        return [
            cache.attend(q, k, v, rope, tensor(start, device=q.device), **options)
            for start, stop in ((0, past), (past, past + 1), (past + 1, past + 2))
            for q, k, v in [[part[:, :, start:stop] for part in qkv]]
        ]

    shapes = (x(2, count, past + 2, size) for count in (heads, kv_heads, kv_heads))
    return case(f"decoding {name}", decode, *shapes, has_gradient=False)


def _twice(x: Tensor, first: Callable[[Tensor], Tensor]) -> tuple[Tensor, Tensor]:
    """Use `x` again after `first`, so that the backward kernel of `first` is given an addend."""
    return first(x), x * 3


def _rope(rotary_dim: int, scaling: str | None = None, length: int = 64) -> ops.RopeCache:
    stretch = {"rope_type": scaling, "factor": 4, "original_max_position_embeddings": 8} if scaling else None
    return ops.RopeCache(rotary_dim, length, scaling=stretch)


def _adapted(weight: Tensor, a: Tensor, b: Tensor, bias: Tensor | None = None, **options: Any) -> ops.Affine:
    return ops.Affine(weight, bias, ops.LowRank(a, b, 0.5), **options)


ELEMENTWISE = [
    case("pack16", lambda a: ops.pack16(a, 0.5), x(7, 65)),
    case("pack16 padding", lambda a: ops.pack16(a, 3.0, padding=16), x(2, 7, 65)),
    case("unpack16", lambda a: ops.unpack16(a, 0.25), x(7, 1031)),
    *[case(f.__name__, f, x(7, 13, scale=2)) for f in (ops.relu, ops.relu2, ops.silu, ops.tanh, ops.exp)],
    case("gelu", ops.gelu, x(7, 13, scale=2)),
    case("gelu large", ops.gelu, x(3, 8, scale=300)),
    *[case(f.__name__, f, x(7, 13, positive=True)) for f in (ops.log, ops.sqrt)],
    case("add", lambda a, b: a + b, x(3, 1100), x(3, 1100)),
    case("add bias", lambda a, b: a + b, x(2, 7, 65), w(65)),
    case("add mixed", lambda a, b: a + 0.5 * b, x(7, 9), w(7, 9)),
    case("scaled_add", ops.scaled_add, x(7, 9), w(7, 9), w()),
    case("gated_silu", ops.gated_silu, x(7, 13, scale=2), x(7, 13)),
    case("softcap", ops.softcap, x(7, 13, scale=3), x(13, positive=True)),
    case("subtract broadcast", lambda a, b: a - b, x(5, 1, 9), x(4, 1)),
    case("multiply broadcast", lambda a, b: a * b, x(2, 1, 3, 1), x(4, 1, 5)),
    case("divide", lambda a, b: a / b, x(7, 5), x(7, 1, positive=True)),
    case("numbers", lambda a: (2 - a) * 3 + 1 / a, x(7, 5, positive=True)),
    case("scalars", lambda a, b: -a * b, x(), x()),
    case("whole powers", lambda a: (a**2, a**3, a**0), x(7, 5)),
    case("power", lambda a, b: a**b, x(7, 5, positive=True), x(7, 5)),
    case("dropout", lambda a: ops.dropout(a, _mask(a)), x(3, 7, 65)),
    case("drop_sequences", lambda a: ops.drop_sequences(a, _mask(a)), x(9, 2, 5)),
]
SHAPES = [
    case("reshape aligned", lambda a: a.reshape(4, -1), x(2, 6, 16)),
    case("reshape odd", lambda a: a.reshape(5, 21), x(3, 7, 5)),
    case("transpose", lambda a: a.T, x(7, 65)),
    case("transpose several tiles", lambda a: a.transpose(2, 0, 1), x(2, 37, 133)),
    case("transpose axes of one", lambda a: (a.transpose(2, 1, 0), a.transpose(0, 2, 1)), x(1, 9, 1)),
    case("transpose rows", lambda a: a.transpose(1, 0, 2), x(3, 5, 9)),
    case("transpose five axes", lambda a: a.transpose(4, 0, 3, 1, 2), x(2, 3, 1, 5, 3)),
    case("slice aligned", lambda a: a[1:, 4:10], x(3, 21)),
    case("slice odd", lambda a: a[1:6:2, 3:14], x(7, 21)),
    case("slice backwards", lambda a: a[::-1, ..., 17:2:-3], x(3, 2, 21)),
    case("index", lambda a: (a[1], a[:, None, -1], a[2, 3, 4]), x(3, 4, 5)),
    case("concat columns", lambda *parts: ops.concat(parts, -1), x(3, 5), w(3, 2), x(3, 11)),
    case("concat rows", lambda *parts: ops.concat(parts), x(3, 9), x(2, 9)),
    case("repeat", lambda a: (ops.repeat(a, 3, 1), ops.repeat(a, 2, -1)), x(2, 3, 5)),
    case("repeat many times", lambda a: (ops.repeat(a, 300, 0), ops.repeat(a, 67, 1)), x(2, 3)),
]
REDUCTIONS = [
    case("sum all", lambda a: a.sum(), x(7, 3, 13)),
    case("sum wide", lambda a: a.sum(-1), x(3, 1031)),
    case("sum long row", lambda a: a.sum(-1), x(2, 270_001)),
    case("sum long column", lambda a: a.sum(0), x(40_001, 3)),
    case("mean", lambda a: a.mean((0, 2), keepdims=True), x(5, 7, 9)),
    case("max", lambda a: ((a - 9).max(-1), a.max(0)), x(5, 3)),
    case("softmax", ops.softmax, x(7, 65, scale=3)),
    case("softmax wide", ops.softmax, x(3, 5003, scale=3)),
    case("softmax first axis", lambda a: ops.softmax(a, 0), x(5, 3)),
]
NORMS = [
    case("rms_norm", ops.rms_norm, x(7, 100)),
    case("rms_norm addend", lambda a: _twice(a, ops.rms_norm), x(37, 100)),
    case("rms_norm gamma", ops.rms_norm, x(3, 7, 65), w(65)),
    case("rms_norm wide", ops.rms_norm, x(3, 5001), w(5001)),
    case("rms_norm many rows", ops.rms_norm, x(4099, 5), w(5)),
    case("rms_norm residual", lambda a, g, r: ops.rms_norm(a, g, 0.1, offset=1, residual=r), x(7, 9), w(9), x(7, 9)),
    case("rms_norm_grad", ops.rms_norm_grad, x(7, 1031), x(7, 1031), has_gradient=False),
    case("rms_norm_grad gamma", ops.rms_norm_grad, x(7, 1031), x(7, 1031), w(1031), has_gradient=False),
    case("rms_norm, narrowed", lambda a, g: ops.rms_norm(a, g, packed_f16=True), w(7, 9), w(9)),
    case("layer_norm", ops.layer_norm, x(2, 7, 100), w(100), w(100)),
]
ROTATIONS = [
    case("rope", lambda a: ops.rope(a, _rope(64)), x(2, 3, 7, 64)),
    case("rope past, partial", lambda a: ops.rope(a, _rope(6), past_len=9), x(2, 3, 7, 21)),
    case("rope halves", lambda a: ops.rope(a, _rope(10), 2, interleaved=False), x(2, 3, 7, 13)),
    case("rope halves of whole quads", lambda a: ops.rope(a, _rope(24), 2, interleaved=False), x(2, 3, 7, 29)),
    case("rope wide", lambda a: ops.rope(a, _rope(1030)), x(3, 1030)),
    case("rope positions", lambda a, at: ops.rope(a, _rope(8), positions=at), x(2, 3, 7, 8), Ids((2, 7), 64)),
    case(
        "rope_qk normed",
        lambda q, k, past: ops.rope_qk(q, k, _rope(20), past, norm_eps=1e-6),
        *(x(2, 6, 7, 20), x(2, 2, 7, 20), Ids((), 50)),
    ),
    case("rope_qk normed, yarn", lambda q, k: ops.rope_qk(q, k, _rope(6, "yarn"), norm_eps=1e-6), *[x(2, 1, 7, 9)] * 2),
    case("rope dynamic", lambda a: ops.rope(a, _rope(10, "dynamic", 9000), 8990), x(2, 3, 7, 13)),
    case(
        "rope dynamic, halves, positions",
        lambda a, at: ops.rope(a, _rope(10, "dynamic"), interleaved=False, positions=at),
        *(x(2, 3, 7, 13), Ids((2, 7), 50)),
    ),
]
TOKENS = [
    case("embedding", ops.embedding, x(65, 100), Ids((3, 7), 65)),
    case("embedding many tokens", lambda t, i: _twice(t, lambda t: ops.embedding(t, i)), w(5, 9), Ids((9, 301), 5)),
    case("embedding many rows", lambda t, i: ops.embedding(t, i, packed_f16=True), w(4099, 3), Ids((1500,), 4099)),
    case(
        "embedding shared rows",
        lambda t, i: _twice(t, lambda t: ops.embedding(t, i)),
        w(17_001, 2),
        Ids((3, 999), 17_001),
    ),
    case("embedding wide", ops.embedding, w(3, 1031), Ids((7,), 3)),
    case(
        "embedding adapted",
        lambda t, a, b, i: ops.embedding(_adapted(t, a, b), i),
        *(x(65, 20), w(65, 3), w(3, 20), Ids((3, 7), 65)),
    ),
    case("cross_entropy", ops.cross_entropy, x(3, 7, 65, scale=3), Ids((3, 7), 65)),
    case("cross_entropy wide", ops.cross_entropy, x(3, 5003, scale=3), Ids((3,), 5003)),
    case(
        "cross_entropy smoothed, with ignored rows",
        lambda logits, labels: ops.cross_entropy(logits, labels, label_smoothing=0.1),
        *(x(2500, 3), Ids((2500,), 3, lowest=-1)),
    ),
    case("cross_entropy many rows", ops.cross_entropy, x(66_000, 2), Ids((66_000,), 2, lowest=-1)),
    case("scatter_sub", ops.scatter_sub, x(9, 1031), Ids((9,), 1031), x(9), has_gradient=False),
]
PRODUCTS = [
    case("matmul odd", ops.matmul, x(37, 100), w(100, 65)),
    case("matmul whole tiles", ops.matmul, x(2, 64, 128), x(128, 128, scale=0.1)),
    case("matmul wide", ops.matmul, x(9, 1031), w(1031, 9)),
    case("matmul split", lambda a, b: _twice(b, lambda b: a @ b), x(2100, 9), w(9, 13)),
    case("matmul split forwards", lambda a, b: a @ b, x(2, 5, 9001), w(9001, 13)),
    case("matmul split backwards", lambda a, b: _twice(a, lambda a: a @ b), x(2, 5, 13), w(13, 9001)),
    case("matmul few rows", ops.matmul, x(3, 1100), w(1100, 65)),
    case("matmul batched", ops.matmul, x(2, 3, 19, 5), x(3, 5, 11)),
    case("matmul vectors", lambda a, b, c: (a @ b, c @ a, b @ b), x(2, 7, 5), x(5), x(7)),
    case("linear", lambda a, b, r: ops.linear(a, b, dropout=_mask(a), residual=r), x(37, 20), w(20, 13), x(37, 13)),
    case("mlp", lambda a, up, down: ops.mlp(a, up, down, residual=a), x(37, 20), w(20, 83), w(83, 20)),
    case("mlp gelu", lambda a, up, down: ops.mlp(a, up, down, "gelu", dropout=_mask(a)), x(9, 7), w(7, 9), w(9, 5)),
    case("qkv", lambda a, b: _twice(a, lambda a: ops.qkv(a, b, 2)[1]), x(2, 19, 32), w(32, 96)),
    case("qkv odd heads, grouped", lambda a, b: ops.qkv(a, b, 4, 2), x(3, 7, 100), w(100, 8 * 25)),
    case("qkv one token, normed", lambda a, b: ops.qkv(ops.Normed(a), b, 2), x(2, 1, 100), w(100, 48)),
    case("mlp one token, normed", lambda a, b, c: ops.mlp(ops.Normed(a, 0.1), b, c), x(1, 13), w(13, 9), w(9, 5)),
    case("qkv one token", lambda a, b: ops.qkv(a, b, 2), x(2, 1, 16), w(16, 48)),
    case("qkv bias", lambda a, b, c: ops.qkv(a, b, 2, 1, bias=c), x(2, 19, 20), w(20, 32), w(32)),
    case(
        "qkv adapted, odd heads",
        lambda a, *layer: ops.qkv(a, _adapted(*layer), 2, 1),
        *(x(2, 19, 20), w(20, 20), w(20, 3), w(3, 20), w(20)),
    ),
    case(
        "linear adapted, transposed",
        lambda a, *layer: ops.linear(a, _adapted(*layer, transposed=True)),
        *(x(37, 20), w(13, 20), w(13, 3), w(3, 20), w(13)),
    ),
    case(
        "linear one token, transposed, with a gain",
        lambda a, gain, b, c: ops.linear(ops.Normed(a, 0.1, gain, True), ops.Affine(b, c, transposed=True)),
        *(w(2, 100), w(100), w(65, 100), w(65)),
    ),
    case(
        "mlp biases, wide residual",
        lambda a, up, b, down, c, r: ops.mlp(
            a, ops.Affine(up, b), ops.Affine(down, c), "gelu", residual=r, packed_f16=False
        ),
        *(x(37, 20), w(20, 83), w(83), w(83, 20), w(20), w(37, 20)),
    ),
    *[
        case(f"mlp gated {f}", lambda a, g, u, d, f=f: ops.mlp(a, u, d, f, gate=g), x(9, 7), w(7, 9), w(7, 9), w(9, 5))
        for f in ("silu", "gelu")
    ],
]
ATTENTION = [
    _attention("causal", (2, 2, 70, 32)),
    _attention("merged, with dropout", (2, 3, 37, 16), merge_heads=True, dropout=True),
    _attention("odd head, merged", (1, 2, 7, 21), merge_heads=True, scale=0.5),
    _attention("grouped, more keys", (2, 4, 35, 72), (2, 2, 83, 72), dropout=True),
    _attention("not causal", (1, 2, 67, 8), (1, 2, 41, 8), causal=False),
    _attention("peaked", (1, 1, 200, 16), scores=8.0),
    _attention("one query", (1, 2, 1, 64), (1, 2, 45, 64)),
    _attention("long", (1, 1, 9, 8), (1, 1, 1101, 8)),
    _attention("largest head", (1, 2, 19, 256), (1, 1, 19, 256)),
    _attention("alibi, grouped", (2, 6, 37, 16), (2, 2, 45, 16), alibi=True),
    _attention("alibi, not causal", (1, 2, 41, 8), (1, 2, 19, 8), alibi=True, causal=False),
    _attention("window", (1, 2, 150, 16), window=21, dropout=True),
    _attention("window, keys that no query sees", (1, 4, 19, 16), (1, 2, 150, 16), window=3, alibi=True),
    _attention("window, not causal", (1, 1, 100, 8), (1, 1, 150, 8), window=18, causal=False),
    _decode("long", 1, 1, 64, 300, _rope(64, length=302), norm_eps=1e-8),
    _decode("grouped", 4, 2, 72, 1, _rope(72)),
    _decode("odd head", 2, 2, 21, 5, _rope(20), norm_eps=1e-8),
    _decode("dynamic, partial", 2, 1, 16, 20, _rope(10, "dynamic"), norm_eps=1e-8),
    _decode("yarn", 2, 1, 16, 20, _rope(10, "yarn"), norm_eps=1e-8),
    _decode("alibi, window", 3, 1, 16, 40, None, alibi=True, window=9),
]
CASES = [*ELEMENTWISE, *SHAPES, *REDUCTIONS, *NORMS, *ROTATIONS, *TOKENS, *PRODUCTS, *ATTENTION]
