"""Sums, means and maxima. They accumulate in f32, and the result is f32 for packed input too."""

import math

import numpy as np

from nanogpt_gpu.errors import UserError
from nanogpt_gpu.ops.arguments import positive_axis, require_floats
from nanogpt_gpu.ops.elementwise import IDENTITY, SCALE, evaluate
from nanogpt_gpu.ops.formula import Formula
from nanogpt_gpu.ops.reducing import Reduction, reduce_axis
from nanogpt_gpu.registry import run
from nanogpt_gpu.tape import Gradients, Needs, record
from nanogpt_gpu.tensors import Axes, Shape, Tensor

IS_EQUAL = Formula("a, b", "f32(a == b)", lambda a, b: (a == b).astype(a.dtype))
SHARE = Formula("hits, count, dy", "hits / count * dy", lambda hits, count, dy: hits / count * dy)


def reduce_sum(x: Tensor, axis: Axes = None, keepdims: bool = False) -> Tensor:
    return _sum("reduce_sum", x, _axes("sum", x, axis), keepdims, 1)


def reduce_mean(x: Tensor, axis: Axes = None, keepdims: bool = False) -> Tensor:
    axes = _axes("mean", x, axis)
    return _sum("reduce_mean", x, axes, keepdims, math.prod(x.shape[a] for a in axes))


def _sum(name: str, x: Tensor, axes: list[int], keepdims: bool, divisor: int) -> Tensor:
    y = _reduce("sum", x, axes, divisor)
    shape = y.shape

    def backward(dy: Tensor, needs: Needs) -> Gradients:
        return (evaluate(SCALE, x.new(), _in_shape(dy, shape), 1 / divisor),)

    backward.__qualname__ = name  # as a drawing of the tape shows it
    return record(y if keepdims else _squeeze(y, axes), (x,), backward)


def reduce_max(x: Tensor, axis: Axes = None, keepdims: bool = False) -> Tensor:
    """Elements that tie for the maximum share its gradient."""
    axes = _axes("max", x, axis)
    y = _reduce("max", x, axes)

    def backward(dy: Tensor, needs: Needs) -> Gradients:
        hits = evaluate(IS_EQUAL, x.new(), x, y)
        return (evaluate(SHARE, x.new(), hits, _reduce("sum", hits, axes), _in_shape(dy, y.shape)),)

    return record(y if keepdims else _squeeze(y, axes), (x,), backward)


def _axes(op: str, x: Tensor, axis: Axes) -> list[int]:
    require_floats(op, x)
    given = range(x.ndim) if axis is None else [axis] if isinstance(axis, int | np.integer) else axis
    axes = sorted({positive_axis(op, a, x.ndim) for a in given})
    if len(axes) < len(given):
        raise UserError(f"{op}: axes {tuple(given)} name one axis twice.")
    return axes


def _reduce(how: Reduction, x: Tensor, axes: list[int], divisor: int = 1) -> Tensor:
    y = x
    for axis in sorted(axes, key=lambda axis: -x.shape[axis]):  # the longest first leaves the least to read
        y, divisor = reduce_axis(how, y, axis, divisor), 1
    return y if axes else evaluate(IDENTITY, x.new(packed_f16=False), x)


def _squeeze(y: Tensor, axes: list[int]) -> Tensor:
    return _in_shape(y, tuple([size for axis, size in enumerate(y.shape) if axis not in axes]))


def _in_shape(x: Tensor, shape: Shape) -> Tensor:
    """A view if the rows stay as they are stored, and else a copy. The tape sees nothing."""
    return x.view(shape) if x.width == (shape[-1] if shape else 1) else run("Reshape", x.new(shape), x)
