"""Softmax."""

import numpy as np

from nanogpt_gpu.blocks import by_rows
from nanogpt_gpu.ops.arguments import positive_axis, require_floats
from nanogpt_gpu.ops.reducing import max_along, sum_along
from nanogpt_gpu.ops.rows import row_layout
from nanogpt_gpu.registry import kernel, launch, run
from nanogpt_gpu.runtime.programs import Program
from nanogpt_gpu.tape import record
from nanogpt_gpu.tensors import Tensor

FORWARD = Program("ops/softmax.wgsl")
BACKWARD = Program("ops/softmax_grad.wgsl")


def softmax(x: Tensor, axis: int = -1) -> Tensor:
    require_floats("softmax", x)
    axis = positive_axis("softmax", axis, x.ndim)
    y = run("Softmax", x.new(), x, axis=axis)
    return record(y, (x,), lambda dy, _: (run("SoftmaxGrad", x.new(), y, dy, axis=axis),))


@kernel("Softmax", "cpu")
@by_rows
def softmax_numpy(x: np.ndarray, *, axis: int = -1) -> np.ndarray:
    y: np.ndarray = x - max_along(x, axis)
    np.exp(y, out=y)
    y /= sum_along(y, axis)
    return y


@kernel("SoftmaxGrad", "cpu")
@by_rows
def _softmax_grad_numpy(y: np.ndarray, dy: np.ndarray, *, axis: int) -> np.ndarray:
    dx: np.ndarray = y * dy
    np.subtract(dy, sum_along(dx, axis), out=dx)
    dx *= y
    return dx


@kernel("Softmax", "webgpu")
def _softmax_wgsl(y: Tensor, x: Tensor, *, axis: int) -> None:
    _along(axis, FORWARD, "Softmax", "y", y, x=x)


@kernel("SoftmaxGrad", "webgpu")
def _softmax_grad_wgsl(dx: Tensor, y: Tensor, dy: Tensor, *, axis: int) -> None:
    _along(axis, BACKWARD, "SoftmaxGrad", "dx", dx, y=y, dy=dy)


def _along(axis: int, program: Program, label: str, name: str, out: Tensor, **reads: Tensor) -> None:
    """The kernels work along rows, so another axis is first swapped with the last."""
    last = out.ndim - 1
    if axis == last:
        layout, params = row_layout(out.width), {"rows": out.rows, "width": out.width}
        launch(program, layout.groups(out.rows), reads, {name: out}, params, label=label, layout=layout)
        return
    swap = [{axis: last, last: axis}.get(a, a) for a in range(out.ndim)]
    shape = tuple(out.shape[a] for a in swap)
    swapped = {key: run("Transpose", x.new(shape), x, axes=swap) for key, x in reads.items()}
    _along(last, program, label, name, result := out.new(shape), **swapped)
    run("Transpose", out, result, axes=swap)
