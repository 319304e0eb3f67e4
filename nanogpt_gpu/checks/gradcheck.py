"""Comparing the tape's gradients with finite differences of the float64 twin."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from nanogpt_gpu import ops
from nanogpt_gpu.errors import UserError
from nanogpt_gpu.tape import Tape
from nanogpt_gpu.tensors import I32, Tensor, float64_oracle, tensor

STEP = 1e-6  # in float64 this leaves errors near 1e-10, and seldom crosses a kink such as ReLU's
# Shares of the gradient's largest element. f32 keeps 7 digits and f16 keeps 3, less what a chain of ops loses.
F32_TOLERANCE, PACKED_TOLERANCE = 1e-4, 1e-2


def gradcheck(
    function: Callable[..., Any],
    inputs: Sequence[Tensor | ArrayLike],
    *,
    tolerance: float | None = None,
    elements: int = 64,
    seed: int = 0,
) -> None:
    """Raise AssertionError unless the gradient of `function` for each float input matches finite differences.

    The gradient is computed where the inputs live, and the differences on the CPU in float64. An input is
    probed at its first, its last and other `elements`, and along a random direction, which involves all.
    Each call of `function` follows `manual_seed(seed)`, so that its dropout masks stay the same.
    """
    if isinstance(inputs, Tensor | np.ndarray):
        raise UserError("gradcheck takes a list of inputs: write `gradcheck(function, [x])`.")
    (rng,) = np.random.default_rng(seed).spawn(1)  # not the stream that the caller drew the inputs from
    tensors = [ops.copy(x) if isinstance(x, Tensor) else tensor(x) for x in inputs]  # so that each is distinct
    floats = [i for i, x in enumerate(tensors) if x.dtype != I32]
    if not floats:
        raise UserError("gradcheck needs a float input: integers have no gradient.")

    # Random weights turn the outputs into one number, whose gradient involves every output.
    ops.manual_seed(seed)
    with Tape() as tape:
        outputs = as_list(function(*tensors))
        weights = [rng.standard_normal(y.shape).astype(np.float16).astype(np.float64) for y in outputs]
        terms = [(ops.unpack16(y) * w).sum() for y, w in zip(outputs, weights, strict=True)]
        total = sum(terms[1:], terms[0])
    gradients = [g.numpy().astype(np.float64) for g in tape.gradient(total, [tensors[i] for i in floats])]
    if tolerance is None:
        packed = any(y.packed_f16 for entry in tape.entries for y in entry.outputs)
        tolerance = PACKED_TOLERANCE if packed or any(x.packed_f16 for x in tensors) else F32_TOLERANCE
    values = [x.numpy() if x.dtype == I32 else x.numpy().astype(np.float64) for x in tensors]
    sizes = [np.maximum(np.abs(np.nan_to_num(x, posinf=1, neginf=1)), 1e-2) for x in values]  # steps are relative

    def moved(i: int, change: np.ndarray) -> list[np.ndarray]:
        ops.manual_seed(seed)
        return in_float64(function, [*values[:i], values[i] + change, *values[i + 1 :]])

    def slope(i: int, direction: np.ndarray) -> float:
        ahead, behind = moved(i, STEP * direction), moved(i, -STEP * direction)
        return float(sum(np.vdot(a - b, w) for a, b, w in zip(ahead, behind, weights, strict=True)) / (2 * STEP))

    # A gradient that is zero in truth comes out as rounding noise from terms the size of the others.
    largest_gradient, largest_output = _largest(gradients), _largest([y.numpy() for y in outputs]) or 1.0
    for i, gradient in zip(floats, gradients, strict=True):
        typical_slope = largest_output / float(np.median(sizes[i]))
        floor = 1e-2 * largest_gradient + 1e-5 * typical_slope  # the differences' own noise is 1e-10 of that slope
        _compare(f"input {i}", gradient, sizes[i], partial(slope, i), tolerance, floor, typical_slope, elements, rng)


def _largest(arrays: Sequence[np.ndarray]) -> float:
    return max(float(np.abs(x[np.isfinite(x)]).max(initial=0)) for x in arrays)


def _compare(
    name: str,
    gradient: np.ndarray,
    sizes: np.ndarray,
    slope: Callable[[np.ndarray], float],
    tolerance: float,
    floor: float,
    typical_slope: float,
    elements: int,
    rng: np.random.Generator,
) -> None:
    flat = gradient.ravel()
    picks = rng.choice(flat.size, min(elements, flat.size), replace=False)
    probed = np.unique([0, flat.size - 1, np.abs(flat).argmax(), *picks])  # argmax also finds a NaN
    expected = np.array(
        [slope(sizes * (np.arange(flat.size) == j).reshape(sizes.shape)) / sizes.flat[j] for j in probed]
    )
    if np.abs(expected).max() < 1e-8 * typical_slope:  # the function is constant, as a softmax's sum is
        floor = max(floor, 1e-2 * typical_slope)
    scale = max(np.abs(expected).max(), floor)
    errors = np.abs(flat[probed] - expected)
    worst = errors.argmax()
    if not errors[worst] <= tolerance * scale:
        element = tuple(int(c) for c in np.unravel_index(probed[worst], gradient.shape))
        raise AssertionError(
            f"gradcheck: {name}, element {element}: the tape gives {flat[probed[worst]]:.6g}, "
            f"finite differences give {expected[worst]:.6g} (allowed difference {tolerance * scale:.2g})."
        )
    direction = rng.choice([-1.0, 1.0], gradient.shape) * np.minimum(sizes, 10 * np.median(sizes))
    along, expected_along = np.vdot(gradient, direction), slope(direction)
    if not abs(along - expected_along) <= tolerance * max(
        np.linalg.norm(gradient * direction), floor * np.linalg.norm(direction)
    ):
        raise AssertionError(
            f"gradcheck: {name}, along a random direction: the tape gives {along:.6g}, finite differences "
            f"give {expected_along:.6g}. Pass `elements={flat.size}` to find the element."
        )


def in_float64(function: Callable[..., Any], arrays: Sequence[np.ndarray]) -> list[np.ndarray]:
    """The outputs of `function` by the NumPy twins, in float64."""
    with float64_oracle():
        return [y.numpy() for y in as_list(function(*map(tensor, arrays)))]


def as_list(result: Any) -> list[Tensor]:
    return [result] if isinstance(result, Tensor) else [y for y in result if y is not None]
