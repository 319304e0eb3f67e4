"""The MatMul kernel: a product with any transposes, and the epilogue that finishes each result."""

import math
from functools import lru_cache
from typing import Any, NamedTuple, TypeAlias

import numpy as np

from nanogpt_gpu.blocks import leave_cores_to_blas
from nanogpt_gpu.errors import OutOfMemory
from nanogpt_gpu.ops.dropout import Dropout, mask_params, seed_of
from nanogpt_gpu.ops.formula import Formula
from nanogpt_gpu.ops.matmul import tiling as tilings
from nanogpt_gpu.ops.reducing import reduce_wgsl
from nanogpt_gpu.ops.rms_norm import rms_norm_numpy
from nanogpt_gpu.ops.rows import RowLayout
from nanogpt_gpu.ops.shards import Sharded, empty_of_any_size, rows_of
from nanogpt_gpu.registry import ceil_div, gpu_of, kernel, launch, run
from nanogpt_gpu.runtime.programs import Program
from nanogpt_gpu.tensors import Tensor, padded

TILED = Program("ops/matmul/tiled.wgsl", access="octet", exceptions={"seed": "uniform"})
VECTOR = Program("ops/matmul/vector.wgsl", access="octet", exceptions={"seed": "uniform"})
LONG_INNER = 8  # an inner dimension this many times the others is shared, as a weight's gradient's is
VECTOR_ROWS = 8  # up to here, a product only streams its weight, and a tile would be mostly empty

# Three tensors (B, heads, T, D) stand for the matrix (B T, all heads D) that holds them side by side.
Matrix: TypeAlias = Tensor | tuple[Tensor, Tensor, Tensor]
Size: TypeAlias = tuple[int, int]  # rows and columns


class How(NamedTuple):
    transpose_a: bool = False
    transpose_b: bool = False
    batched: bool = False  # else an operand's leading axes are all rows of one matrix
    formula: Formula | None = None
    mask: Dropout | None = None
    scales: tuple[float, float] = (1.0, 1.0)
    norm_eps: float | None = None  # RMSNorm the rows of `a` first; only for VECTOR_ROWS or fewer
    a_columns: range | None = None  # only these take part, against one shard of another operand
    c_columns: range | None = None


def product(
    c: Tensor,
    a: Tensor,
    b: Tensor,
    *,
    gain: Tensor | None = None,
    bias: Tensor | None = None,
    before: Tensor | None = None,
    saved: Tensor | None = None,
    addend: Tensor | None = None,
    **how: Any,
) -> Tensor:
    """Fill `c` with `scales[0] * mask(formula(a @ b + bias)) + scales[1] * addend`. The tape sees nothing.

    `bias` has a value for each column or for each element. `before` receives what goes into the formula.
    Given `saved`, the formula takes that first. `gain` belongs to the norm.
    """
    return run("MatMul", (c, before), a, b, gain, bias, saved, addend, how=How(**how))[0]


@kernel("MatMul", "cpu")
def matmul_numpy(
    a: np.ndarray,
    b: np.ndarray,
    gain: np.ndarray | None,
    bias: np.ndarray | None,
    saved: np.ndarray | None = None,
    addend: np.ndarray | None = None,
    *,
    how: How,
) -> tuple[np.ndarray, np.ndarray]:
    if how.norm_eps is not None:
        a = rms_norm_numpy(a, gain, None, eps=how.norm_eps, offset=0, centre=False)
    if not how.batched:  # one large call to BLAS, not one for each leading index
        a, b = a.reshape(-1, a.shape[-1]), b.reshape(-1, b.shape[-1])
    a, b = a.mT if how.transpose_a else a, b.mT if how.transpose_b else b
    c = before = a * b if a.shape[-1] == 1 else a @ b  # `@` takes a slow path on an outer product
    leave_cores_to_blas()
    if bias is not None:
        c += bias.reshape(-1, c.shape[-1])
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


def _size(x: Matrix, batch: int) -> Size:
    if isinstance(x, Tensor):
        return x.rows // batch, x.width
    return len(x[0]) * x[0].shape[2], sum(part.shape[1] for part in x) * padded(x[0].width)


@lru_cache(maxsize=1024)  # here and below, since the host's arithmetic is much of a small eager product's time
def _geometry(
    c: Size, a: Size, b: Size, transpose_a: bool, transpose_b: bool, a_columns: range | None, c_columns: range | None
) -> tuple[int, int, int, str, dict[str, float]]:
    """m, n and k, the launch's label, and the parameters that hold the operands' sizes."""
    m, n, a_width = c[0], len(c_columns or range(c[1])), len(a_columns or range(a[1]))
    k = a[0] if transpose_a else a_width
    sizes: dict[str, float] = {}
    for name, (rows, width), columns in (("a", a, a_columns), ("b", b, None), ("c", c, c_columns)):
        sizes |= {f"{name}_rows": rows, f"{name}_octets": ceil_div(len(columns) if columns else width, 8)}
        if columns:
            sizes |= {f"{name}_first": columns.start // 8, f"{name}_stride": ceil_div(width, 8)}
    return m, n, k, f"MatMul {'NT'[transpose_a]}{'NT'[transpose_b]} {m}x{n}x{k}", sizes


@lru_cache(maxsize=1024)
def _grid(
    batch: int, m: int, n: int, k: int, tiling: tilings.Tiling, pieces: int
) -> tuple[int, int, bool, dict[str, float]]:
    """The workgroups, the pieces that are not empty, whether every tile is whole, and the parameters."""
    turns = ceil_div(k, tiling.depth)
    piece_turns = ceil_div(turns, pieces)
    pieces = ceil_div(turns, piece_turns)
    down, across = ceil_div(m, tiling.sums.rows), ceil_div(n, tiling.sums.columns)
    whole = m % tiling.sums.rows == n % tiling.sums.columns == k % tiling.depth == 0
    params: dict[str, float] = {"turns": turns, "piece_turns": piece_turns, "pieces": pieces}
    return batch * pieces * down * across, pieces, whole, params | {"down": down, "across": across}


@kernel("MatMul", "webgpu")
def matmul_wgsl(
    c: Matrix,
    before: Tensor | None,
    a: Matrix,
    b: Matrix,
    gain: Tensor | None = None,
    bias: Tensor | None = None,
    saved: Tensor | None = None,
    addend: Tensor | None = None,
    *,
    how: How,
) -> None:
    if Sharded in (type(c), type(a), type(b), type(bias), type(saved), type(addend)):
        return _by_shards(c, before, a, b, gain, bias, saved, addend, how)
    first = a[0] if isinstance(a, tuple) else a
    gpu = gpu_of(first)
    batch = math.prod(first.shape[:-2]) if how.batched else 1
    c_size = _size(c, batch)
    m, n, k, label, sizes = _geometry(
        c_size, _size(a, batch), _size(b, batch), how.transpose_a, how.transpose_b, how.a_columns, how.c_columns
    )
    params = {**sizes, "scale": how.scales[0], "addend_scale": how.scales[1], **mask_params(how.mask, c_size)}

    # A weight's gradient has few tiles and a long inner dimension, so workgroups share that dimension.
    # Each writes a partial product, and a second launch adds them in a fixed order.
    out, pieces = c, 1
    if m <= VECTOR_ROWS and not how.transpose_a:
        results = batch * m * ceil_div(n, 8)
        lanes, threads = tilings.vector_threads(n, k, how.transpose_b)
        program, groups = VECTOR, ceil_div(results * lanes, threads)
        params |= {"results": results, "width": k, "eps": how.norm_eps or 0.0}
        constants: dict[str, object] = {
            "layout": RowLayout(lanes),
            "whole": False,
            "normalize": how.norm_eps is not None,
        }
    else:
        unit = gpu.matrix_unit if first.packed_f16 else None
        transposes = (how.transpose_a, how.transpose_b)
        plain = (how.transpose_a or k >= LONG_INNER * max(m, n)) and isinstance(c, Tensor) and bias is None
        plain = plain and how == How(*transposes, scales=(how.scales[0], 1.0), a_columns=how.a_columns)
        tiling, pieces = tilings.choose_tiling((batch, m, n, k), transposes, plain, unit, gpu.limits)
        groups, pieces, whole, grid = _grid(batch, m, n, k, tiling, pieces)
        out = c if pieces == 1 else first.new((pieces, m, n), packed_f16=False)
        program, threads = TILED, tiling.threads
        params |= grid
        constants = {"tiling": tiling, "unit": unit, "whole": whole}

    reads = {
        "gain": gain,
        "bias": bias,
        "saved": saved,
        "addend": addend if pieces == 1 else None,
        "seed": seed_of(how.mask),
    }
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
    launch(
        program, groups, reads, writes, params, label=label, flops=2 * batch * m * n * k, threads=threads,
        transpose_a=how.transpose_a, transpose_b=how.transpose_b, formula=how.formula and how.formula.wgsl,
        heads=heads, windows=("a" if how.a_columns else "") + ("c" if how.c_columns else ""),
        bias_by_row=bias is not None and bias.rows > 1, **constants,
    )  # fmt: skip
    if isinstance(out, Tensor) and isinstance(c, Tensor) and pieces > 1:
        reduce_wgsl(c, out, addend, how="sum", axis=0)


def _by_shards(
    c: Any, before: Any, a: Any, b: Any, gain: Tensor | None, bias: Any, saved: Any, addend: Any, how: How
) -> None:
    """Cut the product along one operand's shards. Each part may be cut again, along another's."""

    def shards(*operands: object) -> list[range]:
        return next((list(x.shards) for x in operands if isinstance(x, Sharded)), [])

    if how.batched or (how.mask and shards(c, a, bias, addend)):
        raise OutOfMemory(
            f"A product's operand is more than {gpu_of(_tensors(a)[0]).name} can bind. Use a smaller batch."
        )
    if how.transpose_a and isinstance(c, Sharded):  # a weight's gradient, of which each shard takes some columns of a
        for rows, part in c.shards.items():
            matmul_wgsl(part, None, a, b, addend=rows_of(addend, rows), how=how._replace(a_columns=rows))
    elif how.transpose_a:  # the inner dimension is cut, so each part adds to the sum of those before it
        for rows in shards(a, b):
            out = c if rows.stop == a.rows else c.new(packed_f16=False)
            matmul_wgsl(out, None, rows_of(a, rows), rows_of(b, rows), addend=addend, how=how)
            addend = out
    elif cuts := shards(c, a, bias, saved, addend):
        for rows in cuts:
            c_rows, before_rows, a_rows, *rest = (rows_of(x, rows) for x in (c, before, a, saved, addend))
            bias_rows = rows_of(bias, rows) if bias is not None and bias.rows > 1 else bias
            matmul_wgsl(c_rows, before_rows, a_rows, b, gain, bias_rows, *rest, how=how)
    elif how.transpose_b:
        for rows, part in b.shards.items():
            matmul_wgsl(c, before, a, part, gain, bias, saved, addend, how=how._replace(c_columns=rows))
    else:  # the inner dimension again, and the epilogue waits for the last part
        *earlier, (last_rows, last) = b.shards.items()
        for rows, part in earlier:
            partial = empty_of_any_size((a.rows, b.width), a.device, packed_f16=False)
            matmul_wgsl(partial, None, a, part, None, bias, how=How(a_columns=rows))
            bias = partial
        matmul_wgsl(c, before, a, last, None, bias, saved, addend, how=how._replace(a_columns=last_rows))
