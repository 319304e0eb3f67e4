"""Kernels that move elements without changing them. On a GPU most are one strided copy."""

import math
from collections.abc import Sequence
from functools import lru_cache
from typing import Any, TypeAlias

import numpy as np

from nanogpt_gpu.blocks import copied, copy_into, on_threads
from nanogpt_gpu.ops.elementwise import IDENTITY, evaluate
from nanogpt_gpu.ops.strides import numbered, stored_strides
from nanogpt_gpu.registry import ceil_div, kernel, launch, power_of_two
from nanogpt_gpu.runtime.programs import THREADS, Program
from nanogpt_gpu.tensors import Shape, Tensor, padded

Window: TypeAlias = Sequence[range]  # the indices taken along each axis
PROGRAM = Program("ops/copying.wgsl")
TRANSPOSE = Program("ops/transposing.wgsl")
STRIP = 32


def whole(shape: Shape) -> list[range]:
    return [range(size) for size in shape]


def _slices(window: Window) -> tuple[Any, ...]:
    return *(slice(r.start, r.stop if r.stop >= 0 else None, r.step) for r in window), ...


@kernel("Reshape", "cpu", copies=True)
def _reshape_numpy(x: np.ndarray) -> np.ndarray:
    return copied(x)  # `run` gives it the output's shape


@kernel("Transpose", "cpu", copies=True)
def transpose_numpy(x: np.ndarray, *, axes: Sequence[int]) -> np.ndarray:
    if axes[-1] == x.ndim - 1:
        return copied(x.transpose(axes))
    y = np.empty([x.shape[axis] for axis in axes], x.dtype)
    width = max(STRIP, (1 << 16) * y.shape[-1] // y.size)  # so that the rows being read stay in the cache
    strips = [np.s_[..., start : start + width] for start in range(0, y.shape[-1], width)]
    on_threads(lambda strip: np.copyto(y[strip], x.transpose(axes)[strip]), strips)
    return y


@kernel("Slice", "cpu", copies=True)
def _slice_numpy(x: np.ndarray, *, window: Window) -> np.ndarray:
    return copied(x[_slices(window)])


@kernel("Pad", "cpu", copies=True)
def _pad_numpy(x: np.ndarray, *, shape: Shape, window: Window) -> np.ndarray:
    y = np.zeros(shape, x.dtype)
    copy_into(y[_slices(window)], x)
    return y


@kernel("Concat", "cpu", copies=True)
def _concat_numpy(*parts: np.ndarray, axis: int, windows: Sequence[Window]) -> np.ndarray:
    y = np.empty([r.stop for r in windows[-1]], np.result_type(*parts))
    for x, window in zip(parts, windows, strict=True):
        copy_into(y[_slices(window)], x)
    return y


@kernel("Reshape", "webgpu")
def _reshape_wgsl(y: Tensor, x: Tensor) -> None:
    if x.width == y.width or x.width % 8 == y.width % 8 == 0:
        evaluate(IDENTITY, y, x.view(y.shape), label="Reshape")
    else:
        _copy("Reshape", y, [range(y.rows), range(y.width)], x, 0, [y.width, 1], (y.rows, y.width), reflow=True)


@kernel("Transpose", "webgpu")
def _transpose_wgsl(y: Tensor, x: Tensor, *, axes: Sequence[int]) -> None:
    strides = stored_strides(x.shape, x.ndim)
    strides, moved = [strides[axis] for axis in axes], axes.index(x.ndim - 1)
    if moved == x.ndim - 1:
        _copy("Transpose", y, whole(y.shape), x, 0, strides, y.shape)
        return
    y_strides, others = stored_strides(y.shape, y.ndim), [a for a in range(y.ndim - 1) if a != moved]
    # A tile is no longer than a short row, so that few threads idle.
    x_quads, y_quads = padded(x.width) // 4, padded(y.width) // 4
    down = min(8, power_of_two(y_quads))
    across = min(THREADS // 2 // down, power_of_two(x_quads))
    tiles = math.prod(y.shape[a] for a in others) * ceil_div(x_quads, across) * ceil_div(y_quads, down)
    params = {
        **{"tiles": tiles, "x_width": x.width, "y_width": y.width, "x_step": strides[-1], "y_step": y_strides[moved]},
        **numbered("size", [y.shape[a] for a in others]),
        **numbered("x", [strides[a] for a in others]),
        **numbered("y", [y_strides[a] for a in others]),
    }
    launch(
        TRANSPOSE, ceil_div(tiles * across * down, THREADS), {"x": x}, {"y": y}, params, label="Transpose",
        axes=len(others), across=across, down=down,
    )  # fmt: skip


@kernel("Slice", "webgpu")
def _slice_wgsl(y: Tensor, x: Tensor, *, window: Window) -> None:
    along = list(zip(window, stored_strides(x.shape, x.ndim), strict=True))
    start = sum(r.start * stride for r, stride in along)
    _copy("Slice", y, whole(y.shape), x, start, [r.step * stride for r, stride in along], y.shape)


@kernel("Pad", "webgpu")
def _pad_wgsl(y: Tensor, x: Tensor, *, shape: Shape, window: Window) -> None:
    _place("Pad", evaluate(IDENTITY, y, 0), x, window)


@kernel("Concat", "webgpu")
def _concat_wgsl(y: Tensor, *parts: Tensor, axis: int, windows: Sequence[Window]) -> None:
    for x, window in zip(parts, windows, strict=True):
        _place("Concat", y, x, window)


def _place(label: str, target: Tensor, x: Tensor, window: Window) -> None:
    start, strides = 0, stored_strides(x.shape, x.ndim)
    if window[-1].step < 0:  # the kernel walks a row forwards
        start, strides[-1] = (x.width - 1) * strides[-1], -strides[-1]
        window = [*window[:-1], window[-1][::-1]]
    _copy(label, target, window, x, start, strides, target.shape)


def _copy(
    label: str, y: Tensor, window: Window, x: Tensor, start: int, strides: list[int], shape: Shape, reflow: bool = False
) -> None:
    """Fill `window` of `y`, seen as `shape`, with the elements of `x` at `start` plus coordinates times `strides`."""
    groups, params, constants = _lay_out(tuple(window), shape, y.width, x.width, start, tuple(strides), reflow)
    launch(PROGRAM, groups, {"x": x}, {"y": y}, params, label=label, **constants)


@lru_cache(maxsize=4096)  # this arithmetic would be half of a small eager copy's time
def _lay_out(
    window: Window, shape: Shape, width: int, x_width: int, start: int, strides: Shape, reflow: bool
) -> tuple[int, dict[str, float], dict[str, Any]]:
    *outer, columns = window
    along = list(zip(outer, stored_strides(shape, len(shape)), strict=False))
    ends_row = columns[-1] == width - 1  # then it writes the row's padding too
    row_quads = (padded(width) // 4 if ends_row else columns[-1] // 4 + 1) - columns.start // 4
    quads = math.prod(map(len, outer)) * row_quads
    params: dict[str, float] = {
        **{"quads": quads, "row_quads": row_quads, "width": width, "x_width": x_width},
        **{"first": columns.start, "step": columns.step, "count": len(columns)},
        **{"x_start": start, "x_step": strides[-1] % 2**32, "y_start": sum(r.start * s for r, s in along)},
        **numbered("size", [len(r) for r in outer]),
        **numbered("x", strides[:-1]),
        **numbered("y", [r.step * stride for r, stride in along]),
    }
    aligned = not reflow and strides[-1] == columns.step == 1 and start % 4 == columns.start % 4 == 0
    constants = {
        **{"axes": len(outer), "reflow": reflow, "aligned": aligned and all(s % 4 == 0 for s in strides[:-1])},
        **{"partial": len(columns) < width, "stepped": columns.step != 1},
    }
    return ceil_div(quads, THREADS), params, constants
