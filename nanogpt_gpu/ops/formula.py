"""A function of a few numbers, written in WGSL and in NumPy. Elementwise ops and the product's epilogue apply them."""

import re
import sys
from collections.abc import Callable
from functools import partial, wraps
from typing import Any

import numpy as np

from nanogpt_gpu.blocks import blockwise
from nanogpt_gpu.errors import UserError
from nanogpt_gpu.registry import leaving_float64, run
from nanogpt_gpu.runtime import user_code
from nanogpt_gpu.tensors import F64, empty, tensor

MOST_OPERANDS = 7  # every device binds eight buffers, and one is the result


class Formula:
    """`Formula("x, dy", "select(0, dy, x > 0)", lambda x, dy: dy * (x > 0))`.

    The WGSL sees each operand as one f32. It is an expression, or statements that end in a `return`.
    The NumPy twin takes whole arrays, in the same order. Without it the formula needs a WebGPU device.
    """

    def __init__(self, operands: str, wgsl: str, numpy: Callable[..., Any] | None = None) -> None:
        if not isinstance(operands, str) or not isinstance(wgsl, str) or not (numpy is None or callable(numpy)):
            raise UserError('Formula takes names, WGSL and a function, as in `Formula("x", "x * x", np.square)`.')
        self.operands = tuple(operands.replace(",", " ").split())
        if not all(map(str.isidentifier, self.operands)) or len(set(self.operands)) != len(self.operands):
            raise UserError(f'Formula: the operands must be distinct names, such as "x, dy", not {operands!r}.')
        if not 1 <= len(self.operands) <= MOST_OPERANDS:
            raise UserError(f"Formula: there must be 1 to {MOST_OPERANDS} operands, not {len(self.operands)}.")
        self.text = wgsl.strip()
        self.numpy: Callable[..., Any] = partial(blockwise, numpy) if numpy else self._no_twin
        bare = re.sub("//.*", "", wgsl).strip().rstrip(";")
        self._is_expression = not re.search(r"\breturn\b", bare)
        if self._is_expression and (not bare or ";" in bare):
            raise UserError("Formula: the WGSL must be one expression, or statements that end in `return ...;`.")
        self._code = wgsl.rstrip().rstrip(";") if self._is_expression else wgsl
        caller = sys._getframe(1)
        if user_code.is_users(caller):
            self._code = user_code.marked(self._code, caller.f_code.co_filename, caller.f_lineno)
            self.numpy = guarded_twin(numpy or self._no_twin)
        self.wgsl = self.define()

    def define(self, name: str = "formula", element: str = "f32") -> str:
        """WGSL for a function `name` of quads. It needs formula.wgsl beside it."""
        body = f"return {element}({self._code});" if self._is_expression else self._code
        count = range(len(self.operands))
        scalars = ", ".join(f"{operand}: {element}" for operand in self.operands)
        quads = ", ".join(f"v{i}: vec4<{element}>" for i in count)
        lanes = ", ".join(f"{name}_of_one({', '.join(f'v{i}.{lane}' for i in count)})" for lane in "xyzw")
        return (
            f"fn {name}_of_one({scalars}) -> {element} {{ {body} }}\n"
            f"fn {name}({quads}) -> vec4<{element}> {{\n  return vec4({lanes});\n}}"
        )

    def _no_twin(self, *operands: Any) -> np.ndarray:
        with leaving_float64(f"The formula `{self.text}`") as gpu:
            y = empty(np.broadcast_shapes(*map(np.shape, operands)), gpu)
            tensors = [tensor(x, device=gpu) for x in operands]
            return run("Elementwise", y, *tensors, formula=self, shape=y.shape, label="Elementwise").numpy().astype(F64)

    def __repr__(self) -> str:
        return f"Formula({', '.join(self.operands)!r}, {self.text!r})"


def guarded_twin(twin: Callable[..., Any]) -> Callable[..., Any]:
    """A user's twin, kept from changing its inputs and from sharing their memory with its results."""

    def read_only(x: Any) -> Any:
        if isinstance(x, np.ndarray):
            x = x.view()
            x.flags.writeable = False
        return x

    def own(result: Any) -> Any:
        return None if result is None else np.require(result, requirements=["W", "O"])

    @wraps(twin)
    def guarded(*inputs: Any, **attributes: Any) -> Any:
        results = twin(*map(read_only, inputs), **attributes)
        if results is None:
            raise UserError("A NumPy twin must return its result, and this one returned None.")
        return tuple(map(own, results)) if isinstance(results, tuple) else own(results)

    return guarded
