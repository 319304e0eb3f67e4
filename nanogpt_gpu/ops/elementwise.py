"""One kernel for every formula that works element by element, with NumPy's broadcasting."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from nanogpt_gpu.errors import UserError
from nanogpt_gpu.ops.strides import numbered, stored_strides
from nanogpt_gpu.registry import ceil_div, kernel, launch, run
from nanogpt_gpu.runtime.gpu import Gpu
from nanogpt_gpu.runtime.programs import THREADS, Program
from nanogpt_gpu.tape import record
from nanogpt_gpu.tensors import I32, Shape, Tensor, padded, tensor

PROGRAM = Program("ops/elementwise.wgsl")
QUADS_PER_THREAD = 2  # enough loads in flight to fill the memory bus


@dataclass(frozen=True, eq=False)
class Formula:
    """A function of up to three operands, in NumPy, and in WGSL over the vectors `a`, `b` and `c`."""

    numpy: Callable[..., Any]
    wgsl: str


IDENTITY = Formula(np.array, "a")
SCALE = Formula(np.multiply, "a * b")


def evaluate(formula: Formula, out: Tensor, *operands: Tensor | float) -> Tensor:
    """Fill `out` with `formula` of the operands, which broadcast to its shape. The tape sees nothing."""
    return run("Elementwise", out, *operands, formula=formula, shape=out.shape)


def in_format_of(like: Tensor, x: Tensor) -> Tensor:
    return x if x.packed_f16 == like.packed_f16 else evaluate(IDENTITY, x.new(packed_f16=like.packed_f16), x)


def copy(x: Tensor) -> Tensor:
    return record(evaluate(IDENTITY, x.new(), x), (x,), lambda dy, _: (dy,))


def assign(target: Tensor, value: Tensor | ArrayLike) -> None:
    """Overwrite `target` with `value`, which has its shape or is a single number."""
    source = value if isinstance(value, Tensor | int | float) else tensor(value, device=target.device)
    if isinstance(source, Tensor) and source.shape not in (target.shape, ()):
        raise UserError(f"assign: a tensor of shape {target.shape} cannot take a value of shape {source.shape}.")
    if target.dtype == I32 and (source.dtype != I32 if isinstance(source, Tensor) else isinstance(source, float)):
        raise UserError("assign: an integer tensor cannot take floats.")
    if isinstance(source, Tensor) and _in_one_buffer(source, target):
        source = copy(source)  # WebGPU does not let a launch read and write one buffer
    evaluate(IDENTITY, target, source)
    target.mark_changed()
    if target.packed_copy is not None:
        evaluate(IDENTITY, target.packed_copy, target)


def _in_one_buffer(a: Tensor, b: Tensor) -> bool:
    return isinstance(a.device, Gpu) and a.device is b.device and a.data.span[0] is b.data.span[0]


@kernel("Elementwise", "cpu")
def _elementwise_numpy(*operands: Any, formula: Formula, shape: Shape) -> np.ndarray:
    result = np.asarray(formula.numpy(*operands))
    return result if result.shape == shape else np.broadcast_to(result, shape).copy()


@kernel("Elementwise", "webgpu")
def _elementwise_wgsl(out: Tensor, *operands: Tensor | float, formula: Formula, shape: Shape) -> None:
    row_quads = padded(out.width) // 4
    quads = out.rows * row_quads
    params: dict[str, float] = {"quads": quads, "row_quads": row_quads, "width": out.width}
    reads, kinds, axes = {}, [], 0
    for name, x in zip("abc", operands, strict=False):
        if not isinstance(x, Tensor):
            params[name] = int(x) % 2**32 if out.dtype == I32 else float(x)
            kinds.append("number")
            continue
        reads[name] = x
        if x.shape == shape:
            kinds.append("same")
            continue
        kinds.append("rows" if x.width == out.width else "elements")  # what repeats
        axes = max(len(shape) - 1, 0)
        params |= numbered("size", shape[:-1]) | numbered(name, stored_strides(x.shape, axes + 1)[:-1])
    groups = ceil_div(quads, THREADS * QUADS_PER_THREAD)
    launch(
        PROGRAM, groups, reads, {"out": out}, params, label="Elementwise",
        formula=formula.wgsl, kinds=tuple(kinds), axes=axes, ragged=out.width % 8 != 0, turns=QUADS_PER_THREAD,
    )  # fmt: skip
