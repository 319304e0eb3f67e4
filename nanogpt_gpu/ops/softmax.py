"""Softmax."""

import numpy as np

from nanogpt_gpu.ops.arguments import positive_axis, require_floats
from nanogpt_gpu.ops.elementwise import SCALE, evaluate
from nanogpt_gpu.ops.formula import Formula
from nanogpt_gpu.ops.reducing import reduce_axis
from nanogpt_gpu.ops.rows import row_layout
from nanogpt_gpu.ops.shapes import transpose
from nanogpt_gpu.registry import kernel, launch, run
from nanogpt_gpu.runtime.programs import Program
from nanogpt_gpu.tape import Gradients, Needs, record
from nanogpt_gpu.tensors import Tensor

PROGRAM = Program("ops/softmax.wgsl")
GRADIENT = Formula("y, dy, mean", "y * (dy - mean)", lambda y, dy, mean: y * (dy - mean))


def softmax(x: Tensor, axis: int = -1) -> Tensor:
    require_floats("softmax", x)
    axis, last = positive_axis("softmax", axis, x.ndim), x.ndim - 1
    if axis != last:
        swap = [{axis: last, last: axis}.get(a, a) for a in range(x.ndim)]
        return transpose(softmax(transpose(x, swap)), swap)
    y = run("Softmax", x.new(), x)

    def backward(dy: Tensor, needs: Needs) -> Gradients:
        mean = reduce_axis("sum", evaluate(SCALE, x.new(packed_f16=False), y, dy), last)
        return (evaluate(GRADIENT, x.new(), y, dy, mean),)

    return record(y, (x,), backward)


@kernel("Softmax", "cpu")
def softmax_numpy(x: np.ndarray) -> np.ndarray:
    y: np.ndarray = x - x.max(-1, keepdims=True)
    np.exp(y, out=y)
    y /= y.sum(-1, keepdims=True)
    return y


@kernel("Softmax", "webgpu")
def _softmax_wgsl(y: Tensor, x: Tensor) -> None:
    layout = row_layout(x.width)
    params = {"rows": x.rows, "width": x.width}
    launch(PROGRAM, layout.groups(x.rows), {"x": x}, {"y": y}, params, label="Softmax", layout=layout)
