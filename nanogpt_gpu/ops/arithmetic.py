"""The arithmetic operators, between tensors, arrays and numbers."""

import numpy as np

from nanogpt_gpu.ops.elementwise import SCALE
from nanogpt_gpu.ops.elementwise_op import Elementwise
from nanogpt_gpu.ops.formula import Formula
from nanogpt_gpu.tensors import I32, Operand, Tensor


def _raised(a: np.ndarray, b: np.ndarray | float) -> np.ndarray:
    """NumPy's power is a hundred times slower on a negative base, so a whole power takes the sign apart."""
    if isinstance(b, np.ndarray) or b < 3 or b % 1:
        return np.asarray(np.power(a, b))
    if b == 3:
        return np.asarray(np.square(a, dtype=np.result_type(a, b)) * a)
    return np.asarray(np.abs(a) ** (b - 1) * a if b % 2 else np.abs(a) ** b)


add = Elementwise("add", Formula("a, b", "a + b", np.add), lambda dy: dy, lambda dy: dy, keeps_integers=True)
subtract = Elementwise(
    "subtract", Formula("a, b", "a - b", np.subtract), lambda dy: dy, lambda dy: -dy, keeps_integers=True
)
scaled_add = Elementwise(
    "scaled_add",
    Formula("a, b, scale", "a + scale * b", lambda a, b, scale: a + scale * b),
    lambda dy: dy,
    Formula("scale, dy", "scale * dy", np.multiply),
    Formula("b, dy", "b * dy", np.multiply),
)
multiply = Elementwise(
    "multiply",
    SCALE,
    Formula("b, dy", "b * dy", np.multiply),
    Formula("a, dy", "a * dy", np.multiply),
    keeps_integers=True,
)
divide = Elementwise(
    "divide",
    Formula("a, b", "a / b", np.divide),
    Formula("dy, b", "dy / b", np.divide),
    Formula("a, b, dy", "-(a / b) * dy / b", lambda a, b, dy: -(a / b) * dy / b),
)
_power = Elementwise(
    "power",
    Formula("a, b", "signed_pow(a, b)", lambda a, b: _raised(a, b * 1.0)),
    Formula("a, b, dy", "b * signed_pow(a, b - f32(b != 0)) * dy", lambda a, b, dy: b * _raised(a, b - (b != 0)) * dy),
    Formula(
        "a, b, dy",
        "signed_pow(a, b) * log(a + f32(a == 0)) * dy",
        lambda a, b, dy: np.power(a, b) * np.log(a + (a == 0)) * dy,
    ),
)


def power(a: Operand, b: Operand) -> Tensor:
    if isinstance(b, int | float) and b == 2 and isinstance(a, Tensor) and a.dtype != I32:
        return multiply(a, a)  # exact, where a GPU's logarithm and exponential are not
    return _power(a, b)
