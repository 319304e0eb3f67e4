"""Functions of one tensor, each defined once for its own op and for the product's epilogue."""

from dataclasses import dataclass

import numpy as np

from nanogpt_gpu.ops.arguments import require_floats
from nanogpt_gpu.ops.elementwise import Formula, evaluate
from nanogpt_gpu.tape import Gradients, Needs, record
from nanogpt_gpu.tensors import Tensor

GELU_SCALE, GELU_CUBIC = 0.7978845608028654, 0.044715  # the first is sqrt(2 / pi)


@dataclass(frozen=True, eq=False)
class Unary:
    forward: Formula
    backward: Formula  # of `a`, the saved tensor, and `b`, the result's gradient
    saves_result: bool  # else the input; where the result will do, a fused op stores one tensor fewer


def _gelu_tanh(x: np.ndarray) -> np.ndarray:
    return np.asarray(np.tanh(GELU_SCALE * x * (1 + GELU_CUBIC * x * x)))


def _gelu_backward(x: np.ndarray, dy: np.ndarray) -> np.ndarray:
    t = _gelu_tanh(x)
    return np.asarray(dy * 0.5 * (1 + t + x * (1 - t * t) * GELU_SCALE * (1 + 3 * GELU_CUBIC * x * x)))


def _sigmoid(x: np.ndarray) -> np.ndarray:
    return np.asarray(1 / (1 + np.exp(-x)))


# These map 0 to 0, so an epilogue that applies one leaves a row's padding as it is.
ACTIVATIONS = {
    "relu": Unary(
        Formula(lambda x: np.maximum(x, 0), "positive_part(a)"),
        Formula(lambda y, dy: dy * (y > 0), "select(vec4f(), b, a > vec4f())"),
        saves_result=True,
    ),
    "relu2": Unary(
        Formula(lambda x: np.maximum(x, 0) ** 2, "positive_part(a) * positive_part(a)"),
        Formula(lambda y, dy: np.sqrt(y) * 2 * dy, "2 * sqrt(a) * b"),
        saves_result=True,
    ),
    "gelu": Unary(
        Formula(lambda x: 0.5 * x * (1 + _gelu_tanh(x)), "a * gelu_gate(a)"),
        Formula(_gelu_backward, "gelu_slope(a) * b"),
        saves_result=False,
    ),
    "silu": Unary(
        Formula(lambda x: x * _sigmoid(x), "a * sigmoid(a)"),
        Formula(lambda x, dy: _sigmoid(x) * (1 + x * _sigmoid(-x)) * dy, "sigmoid(a) * (1 + a * sigmoid(-a)) * b"),
        saves_result=False,
    ),
    "tanh": Unary(
        Formula(np.tanh, "safe_tanh(a)"),
        Formula(lambda y, dy: (1 - y * y) * dy, "(1 - a * a) * b"),
        saves_result=True,
    ),
}
UNARY = ACTIVATIONS | {
    "exp": Unary(Formula(np.exp, "exp(a)"), Formula(np.multiply, "a * b"), saves_result=True),
    "log": Unary(Formula(np.log, "log(a)"), Formula(lambda x, dy: dy / x, "b / a"), saves_result=False),
    "sqrt": Unary(Formula(np.sqrt, "sqrt(a)"), Formula(lambda y, dy: dy / y / 2, "b / a / 2"), saves_result=True),
}


def _apply(name: str, x: Tensor) -> Tensor:
    require_floats(name, x)
    function = UNARY[name]
    y = evaluate(function.forward, x.new(), x)

    def backward(dy: Tensor, needs: Needs) -> Gradients:
        return (evaluate(function.backward, x.new(), y if function.saves_result else x, dy),)

    return record(y, (x,), backward)


def relu(x: Tensor) -> Tensor:
    return _apply("relu", x)


def relu2(x: Tensor) -> Tensor:
    """ReLU, squared."""
    return _apply("relu2", x)


def gelu(x: Tensor) -> Tensor:
    """GELU in its tanh form."""
    return _apply("gelu", x)


def silu(x: Tensor) -> Tensor:
    return _apply("silu", x)


def tanh(x: Tensor) -> Tensor:
    return _apply("tanh", x)


def exp(x: Tensor) -> Tensor:
    return _apply("exp", x)


def log(x: Tensor) -> Tensor:
    return _apply("log", x)


def sqrt(x: Tensor) -> Tensor:
    return _apply("sqrt", x)
