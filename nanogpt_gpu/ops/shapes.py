"""Reshaping, transposing, slicing and joining. Each result is a copy, so no two tensors change together."""

import math
import operator
from collections.abc import Sequence
from typing import Any

import numpy as np

from nanogpt_gpu.errors import UserError
from nanogpt_gpu.ops.arguments import mismatch, positive_axis
from nanogpt_gpu.ops.copying import Window, whole
from nanogpt_gpu.ops.elementwise import IDENTITY, copy, evaluate, in_format_of
from nanogpt_gpu.ops.reducing import reduce_axis
from nanogpt_gpu.registry import run
from nanogpt_gpu.tape import Gradients, Needs, record
from nanogpt_gpu.tensors import I32, Shape, Tensor


def reshape(x: Tensor, shape: Sequence[int]) -> Tensor:
    sizes = [operator.index(size) for size in shape]
    if sizes.count(-1) == 1 and 0 not in sizes:
        sizes[sizes.index(-1)] = x.size // -math.prod(sizes)
    if math.prod(sizes) != x.size or min(sizes, default=1) < 1:
        raise UserError(f"reshape: a tensor of shape {x.shape} cannot take shape {tuple(shape)}.")
    y = run("Reshape", x.new(tuple(sizes)), x)
    return record(y, (x,), lambda dy, _: (reshape(dy, x.shape),))


def transpose(x: Tensor, axes: Sequence[int] | None = None) -> Tensor:
    """Put the axes in the order given, as NumPy does; by default reverse them."""
    order = [positive_axis("transpose", a, x.ndim) for a in (range(x.ndim)[::-1] if axes is None else axes)]
    if sorted(order) != list(range(x.ndim)):
        raise UserError(f"transpose: give each axis of shape {x.shape} once, not {tuple(axes or ())}.")
    if not order:
        return copy(x)
    y = run("Transpose", x.new(tuple(x.shape[a] for a in order)), x, axes=order)
    return record(y, (x,), lambda dy, _: (transpose(dy, [order.index(a) for a in range(x.ndim)]),))


def index(x: Tensor, key: Any) -> Tensor:
    """`x[key]`, for integers, slices, None and `...`."""
    keys = list(key) if isinstance(key, tuple) else [key]
    if not all(
        k is None or k is ... or (isinstance(k, slice | int | np.integer) and type(k) is not bool) for k in keys
    ):
        raise UserError("A tensor is indexed by integers, slices, None and `...`. To pick rows, use ops.embedding.")
    spare = x.ndim - sum(k is not None and k is not ... for k in keys)
    if spare < 0 or keys.count(...) > 1:
        raise IndexError(f"Too many indices for a tensor of shape {x.shape}.")
    rest = keys.index(...) if ... in keys else len(keys)
    keys[rest : rest + 1] = [slice(None)] * spare
    window: list[range] = []
    shape = []
    for k in keys:
        if k is None:
            shape.append(1)
        elif isinstance(k, slice):
            window.append(range(x.shape[len(window)])[k])
            shape.append(len(window[-1]))
        else:
            size = x.shape[len(window)]
            if not -size <= k < size:
                raise IndexError(f"Index {k} is outside axis {len(window)} of shape {x.shape}.")
            window.append(range(int(k) % size, int(k) % size + 1))
    y = crop(x, window) if window else x
    return y if y is not x and y.shape == tuple(shape) else reshape(y, shape)


def crop(x: Tensor, window: Window) -> Tensor:
    y = run("Slice", x.new(tuple(map(len, window))), x, window=window)
    return record(y, (x,), lambda dy, _: (pad(dy, x.shape, window),))


def pad(x: Tensor, shape: Shape, window: Window) -> Tensor:
    """Zeros of `shape`, with `x` in `window`."""
    y = run("Pad", x.new(shape), x, shape=shape, window=window)
    return record(y, (x,), lambda dy, _: (crop(dy, window),))


def concat(tensors: Sequence[Tensor], axis: int = 0) -> Tensor:
    """The result is packed if any part is."""
    parts = list(tensors)
    if not parts or not all(isinstance(x, Tensor) for x in parts):
        raise UserError("concat takes one or more tensors. Make them with `ng.tensor(...)`.")
    first = next((x for x in parts if x.packed_f16), parts[0])
    axis = positive_axis("concat", axis, first.ndim)
    before, after = first.shape[:axis], first.shape[axis + 1 :]
    windows, end = [], 0
    for x in parts:
        if x.ndim != first.ndim or (x.shape[:axis], x.shape[axis + 1 :]) != (before, after):
            raise mismatch("concat", f"shapes may differ only along axis {axis}", one=first, another=x)
        if (x.dtype == I32) != (first.dtype == I32):
            raise UserError("concat: integer and float tensors cannot be joined.")
        windows.append([*whole(before), range(end, end + x.shape[axis]), *whole(after)])
        end += x.shape[axis]
    y = run("Concat", first.new((*before, end, *after)), *parts, axis=axis, windows=windows)

    def backward(dy: Tensor, needs: Needs) -> Gradients:
        return [in_format_of(x, crop(dy, w)) if x in needs else None for x, w in zip(parts, windows, strict=True)]

    return record(y, parts, backward)


def broadcast_to(x: Tensor, shape: Shape) -> Tensor:
    shape = tuple(map(operator.index, shape))
    if x.ndim > len(shape) or any(a not in (1, b) for a, b in zip(x.shape[::-1], shape[::-1], strict=False)):
        raise UserError(f"broadcast_to: shape {x.shape} does not broadcast to {shape}.")
    return record(evaluate(IDENTITY, x.new(shape), x), (x,), lambda dy, _: (sum_like(x, dy),))


def sum_like(x: Tensor, dy: Tensor) -> Tensor:
    """The gradient of broadcasting `x`: `dy` summed down to its shape, in its format."""
    if dy.shape == x.shape:
        return in_format_of(x, dy)
    sizes = (1,) * (dy.ndim - x.ndim) + x.shape
    for axis, size in enumerate(sizes):
        if dy.shape[axis] != size:
            dy = reduce_axis("sum", dy, axis)
    return in_format_of(x, dy if dy.shape == x.shape else dy.view(x.shape))
