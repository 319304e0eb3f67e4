"""One kernel for every formula that works element by element, with NumPy's broadcasting."""

import math
from functools import lru_cache
from string import ascii_lowercase
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from nanogpt_gpu.errors import UserError
from nanogpt_gpu.ops.formula import MOST_OPERANDS, Formula
from nanogpt_gpu.ops.shards import Sharded, matching_rows
from nanogpt_gpu.ops.strides import numbered, stored_strides
from nanogpt_gpu.registry import ceil_div, kernel, launch, run
from nanogpt_gpu.runtime.gpu import Gpu
from nanogpt_gpu.runtime.programs import THREADS, Program
from nanogpt_gpu.tape import record
from nanogpt_gpu.tensors import I32, Shape, Tensor, padded, tensor

PROGRAM = Program("ops/elementwise.wgsl")
QUADS_PER_THREAD = 2  # enough loads in flight to fill the memory bus
NAMES = ascii_lowercase[:MOST_OPERANDS]  # of the operands in the template

IDENTITY = Formula("a", "a")
SCALE = Formula("a, b", "a * b", np.multiply)


def evaluate(formula: Formula, out: Tensor, *operands: Tensor | float, label: str = "Elementwise") -> Tensor:
    """Fill `out` with `formula` of the operands, which broadcast to its shape. The tape sees nothing."""
    if isinstance(out, Sharded):
        for rows, part in out.shards.items():
            evaluate(formula, part, *[matching_rows(x, out, rows) for x in operands], label=label)
        return out
    name = "ElementwiseCopy" if formula is IDENTITY else "Elementwise"
    return run(name, out, *operands, formula=formula, shape=out.shape, label=label)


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
def _elementwise_numpy(*operands: Any, formula: Formula, shape: Shape, label: str) -> np.ndarray:
    result = np.asarray(formula.numpy(*operands))
    return result if result.shape == shape else np.broadcast_to(result, shape)


@kernel("ElementwiseCopy", "cpu", copies=True)
def _copy_numpy(x: np.ndarray | float, *, formula: Formula, shape: Shape, label: str) -> np.ndarray:
    return np.broadcast_to(x, shape)


@kernel("ElementwiseCopy", "webgpu")
@kernel("Elementwise", "webgpu")
def _elementwise_wgsl(out: Tensor, *operands: Tensor | float, formula: Formula, shape: Shape, label: str) -> None:
    shapes = tuple([x.shape if isinstance(x, Tensor) else None for x in operands])
    groups, sizes, kinds, axes, ragged = _lay_out(shape, shapes)
    reads, params, whole = {}, dict(sizes), out.dtype == I32
    for name, x in zip(NAMES, operands, strict=False):
        if isinstance(x, Tensor):
            reads[name] = x
        else:
            params[name] = int(x) % 2**32 if whole else float(x)
    launch(
        PROGRAM, groups, reads, {"out": out}, params, label=label, kinds=kinds, axes=axes, ragged=ragged,
        formula=formula.define(element="i32") if whole else formula.wgsl, turns=QUADS_PER_THREAD,
    )  # fmt: skip


@lru_cache(maxsize=4096)
def _lay_out(
    shape: Shape, operand_shapes: tuple[Shape | None, ...]
) -> tuple[int, dict[str, float], tuple[str, ...], int, bool]:
    """The workgroups, the sizes, how each operand is read, the axes that take part, and whether rows are padded."""
    width = shape[-1] if shape else 1
    row_quads = padded(width) // 4
    quads = math.prod(shape[:-1]) * row_quads
    sizes: dict[str, float] = {"quads": quads, "row_quads": row_quads, "width": width}
    kinds, axes = [], 0
    for name, own in zip(NAMES, operand_shapes, strict=False):
        if own is None or own == shape:
            kinds.append("number" if own is None else "same")
            continue
        kinds.append("rows" if (own[-1] if own else 1) == width else "elements")  # what repeats
        axes = max(len(shape) - 1, 0)
        sizes |= numbered("size", shape[:-1]) | numbered(name, stored_strides(own, axes + 1)[:-1])
    return ceil_div(quads, THREADS * QUADS_PER_THREAD), sizes, tuple(kinds), axes, width % 8 != 0
