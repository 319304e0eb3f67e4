"""The kernel that sums, or takes the maximum, along one axis."""

import math
from functools import lru_cache, partial
from typing import Literal, TypeAlias

import numpy as np

from nanogpt_gpu.blocks import blockwise
from nanogpt_gpu.ops.elementwise import in_format_of
from nanogpt_gpu.registry import ceil_div, kernel, launch, power_of_two, run
from nanogpt_gpu.runtime.programs import THREADS, Program
from nanogpt_gpu.tape import Needs
from nanogpt_gpu.tensors import Shape, Tensor, padded

Reduction: TypeAlias = Literal["sum", "max"]
PROGRAM = Program("ops/reducing.wgsl")
BUSY_THREADS = 1 << 16  # about what it takes to fill a large GPU's memory bus
LONG_ROW, MANY_ROWS = 4096, 128
LONGEST_LOOP = 256  # a thread that would loop longer shares the work with other workgroups


def reduce_axis(how: Reduction, x: Tensor, axis: int, divisor: int = 1) -> Tensor:
    """An f32 tensor whose `axis` has size 1. The tape sees nothing."""
    shape = (*x.shape[:axis], 1, *x.shape[axis + 1 :])
    return run("Reduce", x.new(shape, packed_f16=False), x, None, how=how, axis=axis, divisor=divisor)


def bias_gradient(bias: Tensor | None, dy: Tensor, needs: Needs) -> Tensor | None:
    """The gradient of what was added to make `dy`'s tensor: one value for each column, or for each element."""
    if bias is None or bias not in needs:
        return None
    if bias.shape == dy.shape:
        return in_format_of(bias, dy)
    return run("Reduce", needs.output(bias), dy.view((dy.rows, dy.width)), needs.addend(bias), how="sum", axis=0)


def sum_along(x: np.ndarray, axis: int) -> np.ndarray:
    """`sum`, keeping the axis. On rows `einsum` is quicker, and until they are long it rounds as little."""
    if axis in (-1, x.ndim - 1) and x.shape[-1] <= LONG_ROW:
        return np.asarray(np.einsum("...i->...", x)[..., None])
    return np.asarray(x.sum(axis, keepdims=True))


def max_along(x: np.ndarray, axis: int) -> np.ndarray:
    """`max`, keeping the axis. On many rows, finding its place is quicker."""
    if axis in (-1, x.ndim - 1) and x.size >= MANY_ROWS * x.shape[-1]:
        return np.take_along_axis(x, x.argmax(-1, keepdims=True), -1)
    return np.asarray(x.max(axis, keepdims=True))


@kernel("Reduce", "cpu")
def _reduce_numpy(
    x: np.ndarray, addend: np.ndarray | None, *, how: Reduction, axis: int, divisor: int = 1
) -> np.ndarray:
    along = partial(sum_along if how == "sum" else max_along, axis=axis)
    result: np.ndarray = blockwise(along, x, whole=axis) if axis else along(x)  # columns would make thin blocks
    result = result if divisor == 1 else result / divisor
    return result if addend is None else result + addend


@kernel("Reduce", "webgpu")
def reduce_wgsl(out: Tensor, x: Tensor, addend: Tensor | None, *, how: Reduction, axis: int, divisor: int = 1) -> None:
    groups, lanes, pieces_shape, params = _lay_out(x.shape, axis)
    pieces = x.new(pieces_shape, packed_f16=False) if pieces_shape else out
    divides = divisor != 1 and pieces is out
    params = {**params, "divisor": float(divisor)} if divides else params
    launch(
        PROGRAM, groups, {"x": x, "addend": addend if pieces is out else None}, {"out": pieces}, params,
        label="Reduce", how=how, lanes=lanes, along_rows=axis == x.ndim - 1, divides=divides,
    )  # fmt: skip
    if pieces is not out:
        reduce_wgsl(out, pieces, addend, how=how, axis=1, divisor=divisor)


@lru_cache(maxsize=4096)
def _lay_out(shape: Shape, axis: int) -> tuple[int, int, Shape | None, dict[str, float]]:
    """The workgroups, the threads that share a result, the shape of partial results if any, and the parameters.

    The tensor is seen as (outer, length, inner) quads.
    """
    along_rows, width = axis == len(shape) - 1, shape[-1]
    row_quads = padded(width) // 4
    outer = math.prod(shape[:axis])
    length = row_quads if along_rows else shape[axis]
    inner = 1 if along_rows else math.prod(shape[axis + 1 : -1]) * row_quads
    lanes = power_of_two(ceil_div(length, 4))
    if along_rows:  # with many rows, a few lanes that each take more spend less on joining their sums
        lanes = min(lanes, max(32, power_of_two(4 * BUSY_THREADS // outer)))
    else:  # neighbouring threads read neighbouring quads, for as long as there are enough
        lanes = min(lanes, power_of_two(BUSY_THREADS // (outer * inner)), THREADS // min(8, power_of_two(inner)))
    lanes = min(lanes, THREADS)
    pieces = ceil_div(length, lanes * LONGEST_LOOP)
    kept = (1,) if along_rows else (inner // row_quads, width)
    results = outer * pieces * inner
    params: dict[str, float] = {"results": results, "pieces": pieces, "length": length, "inner": inner, "width": width}
    return ceil_div(results * lanes, THREADS), lanes, (outer, pieces, *kept) if pieces > 1 else None, params
