"""The MatMul kernel: a product with any transposes, and the epilogue that finishes each result."""

import math
from typing import Any, NamedTuple, TypeAlias

import numpy as np

from nanogpt_gpu.blocks import leave_cores_to_blas
from nanogpt_gpu.errors import OutOfMemory
from nanogpt_gpu.ops.dropout import Dropout, mask_params, seed_of
from nanogpt_gpu.ops.formula import Formula
from nanogpt_gpu.ops.matmul.layout import Size, lay_out_product
from nanogpt_gpu.ops.reducing import reduce_wgsl
from nanogpt_gpu.ops.rms_norm import rms_norm_numpy
from nanogpt_gpu.ops.shards import Sharded, empty_of_any_size, rows_of
from nanogpt_gpu.registry import gpu_of, kernel, launch, run
from nanogpt_gpu.tensors import Tensor, padded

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
    a_columns: range | None = None  # only these take part, against one shard of another operand
    c_columns: range | None = None


class Heads(NamedTuple):
    """What the templates know of the operand that is three tensors."""

    operand: str
    q: int
    kv: int
    octets: int  # of one head
    fixed_time: int | None  # each load divides by T, which is far cheaper for a constant; a recording's never changes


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


def _first(x: Matrix) -> Tensor:
    return x[0] if isinstance(x, tuple) else x


def _size(x: Matrix, batch: int) -> Size:
    if isinstance(x, Tensor):
        return x.rows // batch, x.width
    sequences, heads, time, head_size = x[0].shape
    return sequences * time, (heads + 2 * x[1].shape[1]) * padded(head_size)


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
    first = _first(a)
    gpu = gpu_of(first)
    batch = math.prod(first.shape[:-2]) if how.batched else 1
    sizes = (_size(a, batch), _size(b, batch), _size(c, batch))
    only_adds = isinstance(c, Tensor) and bias is None and how.scales[1] == 1
    only_adds = only_adds and not (how.batched or how.formula or how.mask)
    program, groups, params, options, pieces_shape = lay_out_product(
        batch, sizes, (how.a_columns, how.c_columns), (how.transpose_a, how.transpose_b), only_adds, how.norm_eps,
        gpu.matrix_unit if first.packed_f16 else None, gpu.limits,
    )  # fmt: skip
    params = {**params, "scale": how.scales[0], "addend_scale": how.scales[1], **mask_params(how.mask, sizes[2])}
    pieces = first.new(pieces_shape, packed_f16=False) if pieces_shape else None
    reads = {
        "gain": gain,
        "bias": bias,
        "saved": saved,
        "addend": addend if pieces is None else None,
        "seed": seed_of(how.mask),
    }
    writes = {"before": before}
    heads = None
    for name, x, bindings in (("a", a, reads), ("b", b, reads), ("c", c if pieces is None else pieces, writes)):
        if isinstance(x, Tensor):
            bindings[name] = x
        else:
            bindings["q"], bindings["k"], bindings["v"] = q, k, _ = x
            params["time"] = q.shape[2]
            heads = Heads(name, q.shape[1], k.shape[1], padded(q.width) // 8, q.shape[2] if gpu.recording else None)
    launch(
        program, groups, reads, writes, params, formula=how.formula and how.formula.wgsl, heads=heads,
        bias_by_row=bias is not None and bias.rows > 1, **options,
    )  # fmt: skip
    if pieces is not None and isinstance(c, Tensor):
        reduce_wgsl(c, pieces, addend, how="sum", axis=0)


def _by_shards(
    c: Any, before: Any, a: Any, b: Any, gain: Tensor | None, bias: Any, saved: Any, addend: Any, how: How
) -> None:
    """Cut the product along one operand's shards. Each part may be cut again, along another's."""

    def shards(*operands: object) -> list[range]:
        return next((list(x.shards) for x in operands if isinstance(x, Sharded)), [])

    if how.batched or (how.mask and shards(c, a, bias, addend)):
        raise OutOfMemory(f"A product's operand is more than {gpu_of(_first(a)).name} can bind. Use a smaller batch.")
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
