"""Finite differences of a function of tensors, taken in float64 on the CPU."""

from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import numpy as np

from nanogpt_gpu import ops
from nanogpt_gpu.errors import UserError
from nanogpt_gpu.registry import NoTwin, stand_in
from nanogpt_gpu.runtime.devices import CPU
from nanogpt_gpu.runtime.gpu import Gpu
from nanogpt_gpu.tensors import I32, Tensor, float64_oracle

# Steps are shares of an element's size. In float64 this one leaves errors near 1e-10, and seldom crosses a kink.
STEP = 1e-6
# An op without a twin runs in f32. This step balances its rounding (6e-8 / step) with curvature (step squared).
F32_STEP = 3e-3


class Differences:
    """Slopes of `sum(weights * function())` against the named tensors, which `function` reads."""

    def __init__(
        self, function: Callable[[], Any], tensors: Mapping[str, Tensor], weights: list[np.ndarray], seed: int
    ) -> None:
        self.function, self.tensors, self.weights, self.seed = function, tensors, weights, seed
        self.values = {name: x.numpy().astype(I32 if x.dtype == I32 else np.float64) for name, x in tensors.items()}
        self.gpu: Gpu | None = None  # runs the ops that have no twin
        try:
            self.outputs()
        except NoTwin:
            self.gpu = next((x.device for x in tensors.values() if isinstance(x.device, Gpu)), None)
            self.outputs()
        self.step = F32_STEP if self.gpu else STEP

    def outputs(self, **changed: np.ndarray) -> list[np.ndarray]:
        ops.manual_seed(self.seed)
        token = stand_in.set(self.gpu)
        try:
            with float64_oracle(), _holding(self.tensors, self.values | changed):
                return [y.numpy() for y in as_list(self.function())]
        finally:
            stand_in.reset(token)

    def sizes(self, name: str) -> np.ndarray:
        """What each element's step is a share of. A longer step needs a floor that is nearer the usual size."""
        magnitudes = np.abs(np.nan_to_num(self.values[name], posinf=1, neginf=1))
        floor = (float(np.median(magnitudes)) or float(magnitudes.mean()) or 1.0) / 2 if self.gpu else 1e-2
        return np.asarray(np.maximum(magnitudes, floor))

    def slope(self, name: str, direction: np.ndarray, shift: float = 0.0) -> float:
        """The slope along `direction`, taken `shift` times that direction away from the inputs."""
        ahead, behind = (
            self.outputs(**{name: np.asarray(self.values[name] + (shift + side * self.step) * direction)})
            for side in (1, -1)
        )
        with np.errstate(invalid="ignore"):  # an output that stays infinite, as a masked score does, has no slope
            rises = [np.where(a == b, 0, a - b) for a, b in zip(ahead, behind, strict=True)]
        return float(sum(np.vdot(rise, w) for rise, w in zip(rises, self.weights, strict=True)) / (2 * self.step))


@contextmanager
def _holding(tensors: Mapping[str, Tensor], values: Mapping[str, np.ndarray]) -> Iterator[None]:
    """Make the tensors themselves float64 arrays for a while, since a model reaches its weights through no argument."""
    before = [(x, x.device, x.data, x.dtype, x.packed_f16) for x in tensors.values()]
    try:
        for name, x in tensors.items():
            x.device, x.data, x.dtype, x.packed_f16 = CPU, values[name], values[name].dtype, False
        yield
    finally:
        for x, *state in before:
            x.device, x.data, x.dtype, x.packed_f16 = state  # type: ignore[assignment]


def as_list(result: Any) -> list[Tensor]:
    several = isinstance(result, Iterable) and not isinstance(result, Tensor | np.ndarray)
    outputs = [y for y in result if y is not None] if several else [result]
    if not outputs or not all(isinstance(y, Tensor) for y in outputs):
        raise UserError(f"The function must return a tensor, or a tuple of them, not {type(result).__name__}.")
    return outputs
