"""Repeating each element along an axis."""

import numpy as np

from nanogpt_gpu.errors import UserError
from nanogpt_gpu.ops.arguments import positive_axis
from nanogpt_gpu.ops.elementwise import IDENTITY, evaluate
from nanogpt_gpu.ops.reducing import LONGEST_LOOP, reduce_axis, reduce_wgsl
from nanogpt_gpu.registry import ceil_div, kernel, launch, run
from nanogpt_gpu.runtime.programs import THREADS, Program
from nanogpt_gpu.tape import record
from nanogpt_gpu.tensors import Shape, Tensor, padded

ALONG_ROWS = Program("ops/repeating.wgsl")


def repeat(x: Tensor, n: int, axis: int) -> Tensor:
    """Each element `n` times in a row along `axis`, as `numpy.repeat` gives."""
    if n < 1:
        raise UserError(f"repeat: n must be at least 1, not {n}.")
    axis = positive_axis("repeat", axis, x.ndim)
    y = run("Repeat", x.new((*x.shape[:axis], x.shape[axis] * n, *x.shape[axis + 1 :])), x, n=n, axis=axis)
    return record(y, (x,), lambda dy, _: (run("RepeatGrad", x.new(), dy, n=n, axis=axis),))


def _grouped(shape: Shape, n: int, axis: int) -> Shape:
    """`shape` with `axis` split into groups of `n`."""
    return *shape[:axis], shape[axis] // n, n, *shape[axis + 1 :]


@kernel("Repeat", "cpu", copies=True)
def _repeat_numpy(x: np.ndarray, *, n: int, axis: int) -> np.ndarray:
    return np.repeat(x, n, axis)


@kernel("RepeatGrad", "cpu")
def _repeat_grad_numpy(dy: np.ndarray, *, n: int, axis: int) -> np.ndarray:
    groups = np.moveaxis(dy.reshape(_grouped(dy.shape, n, axis)), axis + 1, 0)
    return np.asarray(sum(groups[1:], groups[0].copy()) if n < 8 else groups.sum(0))  # `sum(0)` is slow on a few


@kernel("Repeat", "webgpu")
def _repeat_wgsl(y: Tensor, x: Tensor, *, n: int, axis: int) -> None:
    if axis < x.ndim - 1:
        evaluate(IDENTITY, y.view(_grouped(y.shape, n, axis)), x.view(_grouped(x.shape, 1, axis)), label="Repeat")
    else:
        _along_rows(y, x, n, backward=False)


@kernel("RepeatGrad", "webgpu")
def _repeat_grad_wgsl(dx: Tensor, dy: Tensor, *, n: int, axis: int) -> None:
    if axis < dx.ndim - 1:
        reduce_wgsl(dx, dy.view(_grouped(dy.shape, n, axis)), None, how="sum", axis=axis + 1)
    elif n <= LONGEST_LOOP // 4:
        _along_rows(dx, dy, n, backward=True)
    else:
        groups = run("Reshape", dy.new(_grouped(dy.shape, n, axis)), dy)
        run("Reshape", dx, reduce_axis("sum", groups, axis + 1))


def _along_rows(y: Tensor, x: Tensor, n: int, backward: bool) -> None:
    quads = y.rows * padded(y.width) // 4
    params = {"quads": quads, "width": y.width, "x_width": x.width, "n": int(n)}
    launch(ALONG_ROWS, ceil_div(quads, THREADS), {"x": x}, {"y": y}, params, label="Repeat", backward=backward)
