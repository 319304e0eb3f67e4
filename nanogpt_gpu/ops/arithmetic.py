"""The arithmetic operators, between tensors, arrays and numbers."""

from dataclasses import dataclass

import numpy as np

from nanogpt_gpu.errors import UserError
from nanogpt_gpu.ops.elementwise import SCALE, Formula, evaluate
from nanogpt_gpu.ops.shapes import sum_like
from nanogpt_gpu.tape import Gradients, Needs, record
from nanogpt_gpu.tensors import F32, I32, Operand, Tensor, empty, tensor


@dataclass(frozen=True)
class Binary:
    name: str
    forward: Formula
    # The gradient of each operand, from `a`, `b` and the result's gradient `c`. None: it is `c` itself.
    backward: tuple[Formula | None, Formula | None]
    keeps_integers: bool = True


ADD = Binary("add", Formula(np.add, "a + b"), (None, None))
SUBTRACT = Binary("subtract", Formula(np.subtract, "a - b"), (None, Formula(lambda a, b, c: -c, "-c")))
MULTIPLY = Binary("multiply", SCALE, (Formula(lambda a, b, c: b * c, "b * c"), Formula(lambda a, b, c: a * c, "a * c")))
DIVIDE = Binary(
    "divide",
    Formula(np.divide, "a / b"),
    (Formula(lambda a, b, c: c / b, "c / b"), Formula(lambda a, b, c: -(a / b) * c / b, "-(a / b) * c / b")),
    keeps_integers=False,
)
POWER = Binary(
    "power",
    Formula(lambda a, b: np.power(a, b * 1.0), "signed_pow(a, b)"),
    (
        Formula(lambda a, b, c: b * np.power(a, b - (b != 0)) * c, "b * signed_pow(a, b - vec4f(b != vec4f())) * c"),
        Formula(
            lambda a, b, c: np.power(a, b) * np.log(a + (a == 0)) * c,
            "signed_pow(a, b) * log(a + vec4f(a == vec4f())) * c",
        ),
    ),
    keeps_integers=False,
)


def add(a: Operand, b: Operand) -> Tensor:
    return _apply(ADD, a, b)


def subtract(a: Operand, b: Operand) -> Tensor:
    return _apply(SUBTRACT, a, b)


def multiply(a: Operand, b: Operand) -> Tensor:
    return _apply(MULTIPLY, a, b)


def divide(a: Operand, b: Operand) -> Tensor:
    return _apply(DIVIDE, a, b)


def power(a: Operand, b: Operand) -> Tensor:
    if isinstance(b, int | float) and b == 2 and isinstance(a, Tensor) and a.dtype != I32:
        return multiply(a, a)  # exact, where a GPU's logarithm and exponential are not
    return _apply(POWER, a, b)


def _apply(op: Binary, left: Operand, right: Operand) -> Tensor:
    """The result is packed if either operand is, and an integer only if both are."""
    first = left if isinstance(left, Tensor) else right
    if not isinstance(first, Tensor):
        raise UserError(f"{op.name} needs at least one tensor. Make one with `ng.tensor(...)`.")
    operands = [x if isinstance(x, Tensor | int | float) else tensor(x, device=first.device) for x in (left, right)]
    tensors = [x for x in operands if isinstance(x, Tensor)]
    shape = first.shape
    if tensors[0].shape != tensors[-1].shape:
        try:
            shape = np.broadcast_shapes(tensors[0].shape, tensors[1].shape)
        except ValueError:
            raise UserError(f"{op.name}: shapes {tensors[0].shape} and {tensors[1].shape} do not broadcast.") from None
    whole = op.keeps_integers and all(x.dtype == I32 if isinstance(x, Tensor) else isinstance(x, int) for x in operands)
    packed = tensors[0].packed_f16 or tensors[-1].packed_f16
    y = evaluate(op.forward, empty(shape, first.device, I32 if whole else F32, packed), *operands)

    def gradient(x: Tensor, formula: Formula | None, dy: Tensor) -> Tensor:
        # What is still to be summed stays in f32.
        spread = (
            dy if formula is None else evaluate(formula, y.new(shape, x.packed_f16 and x.shape == shape), *operands, dy)
        )
        return sum_like(x, spread)

    def backward(dy: Tensor, needs: Needs) -> Gradients:
        return [
            gradient(x, formula, dy) if isinstance(x, Tensor) and x in needs else None
            for x, formula in zip(operands, op.backward, strict=True)
        ]

    return record(y, operands, backward)
