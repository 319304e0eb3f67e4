"""Functions of one tensor, each defined once for its own op and for the product's epilogue."""

import numpy as np

from nanogpt_gpu.ops.elementwise_op import Elementwise
from nanogpt_gpu.ops.formula import Formula

GELU_SCALE, GELU_CUBIC = 0.7978845608028654, 0.044715  # the first is sqrt(2 / pi)


def _positive_part(x: np.ndarray) -> np.ndarray:
    return x.clip(0, np.inf)  # three times as fast as `maximum` with a number


def _gelu_tanh(x: np.ndarray) -> np.ndarray:
    return np.asarray(np.tanh(GELU_SCALE * x * (1 + GELU_CUBIC * x * x)))


def _gelu_backward(x: np.ndarray, dy: np.ndarray) -> np.ndarray:
    t = _gelu_tanh(x)
    return np.asarray(dy * 0.5 * (1 + t + x * (1 - t * t) * GELU_SCALE * (1 + 3 * GELU_CUBIC * x * x)))


def _silu_backward(x: np.ndarray, dy: np.ndarray) -> np.ndarray:
    sigmoid = 1 / (1 + np.exp(-x))
    return np.asarray(((1 - sigmoid) * x + 1) * sigmoid * dy)


relu = Elementwise(
    "relu",
    Formula("x", "positive_part(x)", _positive_part),
    Formula("y, dy", "select(0.0, dy, y > 0)", lambda y, dy: dy * (y > 0)),
    keeps_zero=True,
)
relu2 = Elementwise(
    "relu2",
    Formula("x", "positive_part(x) * positive_part(x)", lambda x: _positive_part(x) ** 2),
    Formula("y, dy", "2 * sqrt(y) * dy", lambda y, dy: np.sqrt(y) * 2 * dy),
    keeps_zero=True,
)
gelu = Elementwise(  # in its tanh form
    "gelu",
    Formula("x", "x * gelu_gate(x)", lambda x: 0.5 * x * (1 + _gelu_tanh(x))),
    Formula("x, dy", "gelu_slope(x) * dy", _gelu_backward),
    keeps_zero=True,
)
silu = Elementwise(
    "silu",
    Formula("x", "x * sigmoid(x)", lambda x: x / (1 + np.exp(-x))),
    Formula("x, dy", "sigmoid(x) * (1 + x * sigmoid(-x)) * dy", _silu_backward),
    keeps_zero=True,
)
tanh = Elementwise(
    "tanh",
    Formula("x", "safe_tanh(x)", np.tanh),
    Formula("y, dy", "(1 - y * y) * dy", lambda y, dy: (1 - y * y) * dy),
    keeps_zero=True,
)
exp = Elementwise("exp", Formula("x", "exp(x)", np.exp), Formula("y, dy", "y * dy", np.multiply))
log = Elementwise("log", Formula("x", "log(x)", np.log), Formula("dy, x", "dy / x", np.divide))
sqrt = Elementwise("sqrt", Formula("x", "sqrt(x)", np.sqrt), Formula("y, dy", "dy / y / 2", lambda y, dy: dy / y / 2))
