"""An op that works element by element, made from a formula for its result and one for each gradient."""

import inspect
from collections.abc import Callable
from typing import Any, TypeAlias

import numpy as np

from nanogpt_gpu.errors import UserError
from nanogpt_gpu.ops.arguments import require_floats
from nanogpt_gpu.ops.elementwise import evaluate
from nanogpt_gpu.ops.formula import Formula
from nanogpt_gpu.ops.shapes import sum_like
from nanogpt_gpu.ops.shards import Sharded
from nanogpt_gpu.tape import Backward, Gradients, Needs, is_taping, record
from nanogpt_gpu.tensors import F32, I32, Operand, Tensor, empty, tensor

Gradient: TypeAlias = Formula | Callable[..., Tensor] | None


class Elementwise:
    """The inputs are the operands of `forward`, and they broadcast. The result is packed if any of them is.

    `gradients` has one entry for each input: a formula, a function of tensors, or None for a constant. Its operands
    may be any of the inputs, the result `y` and the result's gradient `dy`. Broadcast axes are summed afterwards.
    `keeps_zero` promises that the result and the gradient are 0 where all their operands are.
    """

    def __init__(
        self, name: str, forward: Formula, *gradients: Gradient, keeps_zero: bool = False, keeps_integers: bool = False
    ) -> None:
        if not isinstance(name, str) or not isinstance(forward, Formula):
            raise UserError('Elementwise takes a name and then formulas: `Elementwise("square", Formula(...), ...)`.')
        self.name = self.__name__ = name
        self.forward, self.gradients = forward, gradients
        self.keeps_zero, self.keeps_integers = keeps_zero, keeps_integers
        self.inputs = forward.operands
        if {"y", "dy"} & set(self.inputs):
            raise UserError(f"{name}: `y` and `dy` name the result and its gradient. Call the inputs something else.")
        if gradients and len(gradients) != len(self.inputs):
            raise UserError(f"{name} needs a gradient for each of {', '.join(self.inputs)}, and got {len(gradients)}.")
        self._reads = [self._operands_of(gradient) for gradient in gradients]

    def _operands_of(self, gradient: Gradient) -> tuple[str, ...]:
        if gradient is None:
            return ()
        if not isinstance(gradient, Formula) and not callable(gradient):
            raise UserError(f"{self.name}: a gradient is a Formula, a function of tensors or None, not {gradient!r}.")
        names = gradient.operands if isinstance(gradient, Formula) else tuple(inspect.signature(gradient).parameters)
        known = (*self.inputs, "y", "dy")
        if unknown := [name for name in names if name not in known]:
            raise UserError(f"{self.name}: a gradient takes `{unknown[0]}`, which is none of {', '.join(known)}.")
        return names

    def __repr__(self) -> str:
        return f"{self.name}({', '.join(self.inputs)}) = {self.forward.text}"

    def __call__(self, *inputs: Operand) -> Tensor:
        if len(inputs) != len(self.inputs):
            raise UserError(f"{self.name} takes ({', '.join(self.inputs)}), and got {len(inputs)} arguments.")
        for first in inputs:
            if isinstance(first, Tensor):
                break
        else:
            raise UserError(
                f"{self.name} takes tensors, not {type(inputs[0]).__name__}. Make one with `ng.tensor(...)`."
            )
        if len(inputs) == 1:
            require_floats(self.name, first)
        operands = [x if isinstance(x, (Tensor, int, float)) else tensor(x, device=first.device) for x in inputs]
        shape, packed, whole = first.shape, False, self.keeps_integers
        for x in operands:
            if isinstance(x, Tensor):
                shape = shape if x.shape == shape else self._broadcast(shape, x.shape)
                packed, whole = packed or x.packed_f16, whole and x.dtype == I32
            else:
                whole = whole and isinstance(x, int)
        if type(first) is Sharded and first.shape == shape:
            y = first.new(packed_f16=packed)
        else:
            y = empty(shape, first.device, I32 if whole else F32, packed)
        evaluate(self.forward, y, *operands, label=self.name)
        return record(y, operands, self._backward(operands, y)) if is_taping() else y

    def _broadcast(self, one: tuple[int, ...], other: tuple[int, ...]) -> tuple[int, ...]:
        try:
            return np.broadcast_shapes(one, other)
        except ValueError:
            raise UserError(
                f"{self.name}: shapes {one} and {other} do not broadcast. "
                "Counting from the last axis, sizes must be equal or 1."
            ) from None

    def _backward(self, operands: list[Any], y: Tensor) -> Backward:
        def backward(dy: Tensor, needs: Needs) -> Gradients:
            if not self.gradients:
                raise UserError(f"{self.name} was defined without a gradient. Give one after its forward formula.")
            values = dict(zip(self.inputs, operands, strict=True), y=y, dy=dy)
            return [
                self._gradient(x, gradient, [values[name] for name in reads], y) if x in needs else None
                for x, gradient, reads in zip(operands, self.gradients, self._reads, strict=True)
            ]

        backward.__qualname__ = self.name  # as a drawing of the tape shows it
        return backward

    def _gradient(self, x: Tensor, gradient: Gradient, operands: list[Any], y: Tensor) -> Tensor | None:
        if gradient is None:
            return None
        if isinstance(gradient, Formula):
            out = y.new(packed_f16=x.packed_f16 and x.shape == y.shape)  # what is still to be summed stays in f32
            return sum_like(x, evaluate(gradient, out, *operands, label=f"{self.name} gradient"))
        spread = gradient(*operands)
        if not isinstance(spread, Tensor) or spread.shape != y.shape:
            raise UserError(
                f"{self.name}: a gradient must be a tensor of the result's shape, {y.shape}, not {spread!r}."
            )
        return sum_like(x, spread)

    @property
    def saves_result(self) -> bool:
        """Whether the gradient reads the result and not the input, so that a fused op stores one tensor fewer."""
        return self._reads == [("y", "dy")]

    def fuses(self, width: int) -> bool:
        """Whether a product's epilogue can apply this and its gradient to rows of `width`. Padding must stay 0."""
        simple = len(self.inputs) == 1 and self._reads in ([("y", "dy")], [(self.inputs[0], "dy")])
        return simple and isinstance(self.gradients[0], Formula) and (self.keeps_zero or width % 8 == 0)
