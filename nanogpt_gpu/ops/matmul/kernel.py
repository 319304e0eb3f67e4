"""The MatMul kernel: a product with any transposes, and the epilogue that finishes each result."""

import math
from typing import NamedTuple, TypeAlias

import numpy as np

from nanogpt_gpu.ops.dropout import Dropout, mask_params, seed_of
from nanogpt_gpu.ops.elementwise import Formula
from nanogpt_gpu.ops.matmul import tiling as tilings
from nanogpt_gpu.ops.reducing import reduce_wgsl
from nanogpt_gpu.ops.rms_norm import rms_norm, rms_norm_numpy
from nanogpt_gpu.ops.rows import RowLayout
from nanogpt_gpu.registry import ceil_div, gpu_of, kernel, launch, power_of_two, run
from nanogpt_gpu.runtime.programs import Program
from nanogpt_gpu.tape import is_taping
from nanogpt_gpu.tensors import Tensor, in_float64, padded

TILED = Program("ops/matmul/tiled.wgsl", access="octet", exceptions={"seed": "uniform"})
VECTOR = Program("ops/matmul/vector.wgsl", access="octet", exceptions={"seed": "uniform"})
VECTOR_ROWS = 8  # up to here, a product only streams its weight, and a tile would be mostly empty

# Three tensors (B, heads, T, D) stand for the matrix (B T, all heads D) that holds them side by side.
Matrix: TypeAlias = Tensor | tuple[Tensor, Tensor, Tensor]


class How(NamedTuple):
    transpose_a: bool = False
    transpose_b: bool = False
    batched: bool = False  # else an operand's leading axes are all rows of one matrix
    formula: Formula | None = None
    mask: Dropout | None = None
    scales: tuple[float, float] = (1.0, 1.0)
    norm_eps: float | None = None  # RMSNorm the rows of `a` first; only for VECTOR_ROWS or fewer


class Normed(NamedTuple):
    """`rms_norm(x, eps=eps)` on its way into `linear`, `mlp` or `qkv`, which may save it a launch."""

    x: Tensor
    eps: float = 1e-8


def resolve(x: Tensor | Normed) -> tuple[Tensor, float | None]:
    """A product's input, and the `norm_eps` with which the product must still normalize it."""
    if not isinstance(x, Normed):
        return x, None
    if isinstance(x.x, Tensor) and x.x.rows <= VECTOR_ROWS and not is_taping():
        return x.x, float(x.eps)
    return rms_norm(x.x, eps=x.eps), None


def operand_for(x: Tensor, weight: Tensor) -> Tensor:
    """What a product with `x` reads for `weight`: its packed copy, where that will do."""
    if weight.packed_copy is None or not x.packed_f16 or in_float64.get():
        return weight
    return weight.packed_copy


def product(
    c: Tensor,
    a: Tensor,
    b: Tensor,
    *,
    transpose_a: bool = False,
    transpose_b: bool = False,
    batched: bool = False,
    before: Tensor | None = None,
    formula: Formula | None = None,
    saved: Tensor | None = None,
    mask: Dropout | None = None,
    addend: Tensor | None = None,
    scales: tuple[float, float] = (1.0, 1.0),
    norm_eps: float | None = None,
) -> Tensor:
    """Fill `c` with `scales[0] * mask(formula(a @ b)) + scales[1] * addend`. The tape sees nothing.

    `before` receives the plain product. Given `saved`, the formula takes that and then the product.
    """
    how = How(transpose_a, transpose_b, batched, formula, mask, scales, norm_eps)
    return run("MatMul", (c, before), a, b, saved, addend, how=how)[0]


@kernel("MatMul", "cpu")
def matmul_numpy(
    a: np.ndarray, b: np.ndarray, saved: np.ndarray | None, addend: np.ndarray | None, *, how: How
) -> tuple[np.ndarray, np.ndarray]:
    if how.norm_eps is not None:
        a = rms_norm_numpy(a, None, None, eps=how.norm_eps, offset=0, centre=False)
    if not how.batched:  # one large call to BLAS, not one for each leading index
        a, b = a.reshape(-1, a.shape[-1]), b.reshape(-1, b.shape[-1])
    c = before = (a.mT if how.transpose_a else a) @ (b.mT if how.transpose_b else b)
    if how.formula:
        c = how.formula.numpy(c) if saved is None else how.formula.numpy(saved.reshape(c.shape), c)
    if how.mask:
        c = how.mask.apply(c)
    if how.scales[0] != 1:
        c *= how.scales[0]
    if addend is not None:
        c += addend.reshape(c.shape) if how.scales[1] == 1 else how.scales[1] * addend.reshape(c.shape)
    return c, before


def _tensors(x: Matrix) -> tuple[Tensor, ...]:
    return x if isinstance(x, tuple) else (x,)


def _size(x: Matrix, batch: int) -> tuple[int, int]:
    if isinstance(x, Tensor):
        return x.rows // batch, x.width
    return len(x[0]) * x[0].shape[2], sum(part.shape[1] for part in x) * padded(x[0].width)


@kernel("MatMul", "webgpu")
def matmul_wgsl(
    c: Matrix, before: Tensor | None, a: Matrix, b: Matrix, saved: Tensor | None, addend: Tensor | None, *, how: How
) -> None:
    first = _tensors(a)[0]
    gpu = gpu_of(first)
    batch = math.prod(first.shape[:-2]) if how.batched else 1
    (m, n), (a_rows, a_width), (b_rows, b_width) = (_size(x, batch) for x in (c, a, b))
    k = a_rows if how.transpose_a else a_width
    params: dict[str, float] = {
        **{"a_rows": a_rows, "a_octets": ceil_div(a_width, 8), "b_rows": b_rows, "b_octets": ceil_div(b_width, 8)},
        **{"c_rows": m, "c_octets": ceil_div(n, 8), "scale": how.scales[0], "addend_scale": how.scales[1]},
        **mask_params(how.mask),
    }

    # A weight's gradient has few tiles and a long inner dimension, so workgroups share that dimension.
    # Each writes a partial product, and a second launch adds them in a fixed order.
    out, pieces = c, 1
    if m <= VECTOR_ROWS and not how.transpose_a and not how.transpose_b:
        lanes = min(128, power_of_two(ceil_div(k, 8)))
        program, threads = VECTOR, max(64, 2 * lanes)
        params |= {"results": batch * m * ceil_div(n, 8), "width": k, "eps": how.norm_eps or 0.0}
        groups = ceil_div(int(params["results"]) * lanes, threads)
        constants: dict[str, object] = {
            "layout": RowLayout(lanes),
            "whole": False,
            "normalize": how.norm_eps is not None,
        }
    else:
        unit = gpu.matrix_unit if first.packed_f16 else None
        plain = isinstance(c, Tensor) and how == How(transpose_a=True)
        transposes = (how.transpose_a, how.transpose_b)
        tiling, pieces = tilings.choose_tiling((batch, m, n, k), transposes, plain, unit, gpu.limits)
        turns = ceil_div(k, tiling.depth)
        piece_turns = ceil_div(turns, pieces)
        pieces = ceil_div(turns, piece_turns)
        out = c if pieces == 1 else first.new((pieces, m, n), packed_f16=False)
        down, across = ceil_div(m, tiling.sums.rows), ceil_div(n, tiling.sums.columns)
        program, threads, groups = TILED, tiling.threads, batch * pieces * down * across
        params |= {"turns": turns, "piece_turns": piece_turns, "pieces": pieces, "down": down, "across": across}
        whole = m % tiling.sums.rows == n % tiling.sums.columns == k % tiling.depth == 0
        constants = {"tiling": tiling, "unit": unit, "whole": whole}

    reads = {"saved": saved, "addend": addend if pieces == 1 else None, "seed": seed_of(how.mask)}
    writes = {"before": before}
    heads = None
    for name, x, bindings in (("a", a, reads), ("b", b, reads), ("c", out, writes)):
        if isinstance(x, Tensor):
            bindings[name] = x
        else:
            bindings |= dict(zip("qkv", x, strict=True))
            params["time"] = x[0].shape[2]
            # Each load divides by it, which is far cheaper for a constant; a recording's never changes.
            fixed_time = x[0].shape[2] if gpu.recording else None
            heads = (name, x[0].shape[1], x[1].shape[1], padded(x[0].width) // 8, fixed_time)
    label = f"MatMul {'T' if how.transpose_a else 'N'}{'T' if how.transpose_b else 'N'} {m}x{n}x{k}"
    launch(
        program, groups, reads, writes, params, label=label, flops=2 * batch * m * n * k, threads=threads,
        transpose_a=how.transpose_a, transpose_b=how.transpose_b, formula=how.formula and how.formula.wgsl,
        heads=heads, **constants,
    )  # fmt: skip
    if isinstance(out, Tensor) and isinstance(c, Tensor) and pieces > 1:
        reduce_wgsl(c, out, addend, how="sum", axis=0)
