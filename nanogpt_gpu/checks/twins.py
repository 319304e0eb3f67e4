"""Comparing a user's WGSL with its NumPy twin, each time that it runs."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any

import numpy as np

from nanogpt_gpu import registry
from nanogpt_gpu.checks.diagnosis import position
from nanogpt_gpu.runtime.gpu import Gpu
from nanogpt_gpu.runtime.user_code import BEGIN
from nanogpt_gpu.tensors import Tensor, float64_oracle, in_float64

# Shares of the largest value in or out. A GPU's sin may be off by 5e-4 and still conform, and f16 rounds at 5e-4.
F32_TOLERANCE, PACKED_TOLERANCE = 1e-3, 4e-3


@contextmanager
def comparing_twins() -> Iterator[list[str]]:
    """Gives a list that gathers the disagreements."""
    disagreements: list[str] = []

    def compare(name: str, outputs: Sequence[Any], inputs: Sequence[Any], attributes: Mapping[str, Any]) -> None:
        is_users = name in registry.USERS_KERNELS or (name == "Elementwise" and BEGIN in attributes["formula"].wgsl)
        if not is_users or in_float64.get() or not any(y is not None and isinstance(y.device, Gpu) for y in outputs):
            return
        try:
            with float64_oracle():
                twins = tuple(None if y is None else y.new() for y in outputs)
                registry.run(name, twins if len(twins) > 1 else twins[0], *inputs, **attributes)  # type: ignore[type-var]
        except registry.NoTwin:
            return
        given = largest([x.numpy() for x in inputs if isinstance(x, Tensor)])
        for i, (y, twin) in enumerate(zip(outputs, twins, strict=True)):
            if twin is not None:
                scale = max(largest([twin.data]), 1e-3 * given)  # terms that cancel leave their rounding behind
                allowed = (PACKED_TOLERANCE if y.packed_f16 else F32_TOLERANCE) * scale
                if difference := _difference(y.numpy(), twin.data, allowed):
                    disagreements.append(f"{attributes.get('label', name)}, output {i}, {difference}")

    with registry.watching(compare):
        yield disagreements


def _difference(actual: np.ndarray, expected: np.ndarray, allowed: float) -> str:
    wrong = ~np.isclose(actual, expected, rtol=0, atol=allowed, equal_nan=True)
    if not wrong.any():
        return ""
    at = position(int(wrong.argmax()), wrong.shape)
    unwritten = " An element that a kernel never writes is NaN." if np.isnan(actual[at]) else ""
    return f"element {at}: the WGSL gives {actual[at]:.6g}, and its NumPy twin {expected[at]:.6g}.{unwritten}"


def largest(arrays: Sequence[np.ndarray]) -> float:
    return max((float(np.abs(x[np.isfinite(x)]).max(initial=0)) for x in arrays), default=0.0)
