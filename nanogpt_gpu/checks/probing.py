"""Judging the gradient of one input: which elements to probe, and whether a mismatch is a fault or a kink."""

from dataclasses import dataclass, field

import numpy as np

from nanogpt_gpu.checks.differences import Differences

# How far rounding may have moved a kink, as a share of the input's size: some tens of steps of f32 and of f16.
F32_REACH, PACKED_REACH = 3e-5, 3e-2
SHIFTS = np.linspace(-1, 1, 9)


@dataclass
class Probe:
    """The elements of one input that were compared, by flat index."""

    name: str
    gradient: np.ndarray
    differences: Differences
    expected: dict[int, float] = field(default_factory=dict)
    kinks: set[int] = field(default_factory=set)
    found_by_direction: set[int] = field(default_factory=set)
    scale: float = 0.0  # of the gradient, of which errors are shares
    rounding: float = 0.0  # how far rounding the output can move the slope of an element of size 1

    def __post_init__(self) -> None:
        self.sizes = self.differences.sizes(self.name)

    def measure(self, index: int) -> None:
        if index not in self.expected:
            self.expected[index] = self._slope(index)

    def error(self, index: int) -> float:
        error = abs(float(self.gradient.flat[index]) - self.expected[index]) - self.rounding / self.sizes.flat[index]
        return np.inf if np.isnan(error) else max(float(error), 0.0) / self.scale

    def worst_fault(self, tolerance: float, packed: bool) -> int | None:
        """The measured element that is furthest out, and that no kink excuses."""
        for index in sorted(self.expected.keys() - self.kinks, key=self.error, reverse=True):
            if self.error(index) <= tolerance:
                break
            if not self._is_at_kink(index, tolerance * self.scale, packed):
                return index
            self.kinks.add(index)
        return None

    def search(self, rng: np.random.Generator, tolerance: float) -> None:
        """Move all elements at once. If the slope is off, halve the moving ones until one is left, and measure it."""
        usual = float(np.median(self.sizes))
        direction = rng.choice([-1.0, 1.0], self.sizes.size) * rng.uniform(0.5, 1, self.sizes.size)
        direction *= np.minimum(self.sizes.ravel(), 10 * usual)
        direction[list(self.kinks)] = 0

        def mismatch(start: int, stop: int) -> float:
            part = np.zeros_like(direction)
            part[start:stop] = direction[start:stop]
            slope = self.differences.slope(self.name, part.reshape(self.sizes.shape))
            return float(np.vdot(self.gradient, part)) - slope

        start, stop = 0, len(direction)
        if abs(off := mismatch(start, stop)) <= tolerance * self.scale * usual / 2:
            return
        while stop - start > 1:
            middle = (start + stop) // 2
            first = mismatch(start, middle)
            in_first = np.isnan(first) or abs(first) >= abs(off - first)
            start, stop, off = (start, middle, first) if in_first else (middle, stop, off - first)
        if start not in self.expected:
            self.found_by_direction.add(start)
            self.measure(start)

    def _slope(self, index: int, shift: float = 0.0) -> float:
        direction = np.zeros(self.sizes.shape)
        size = direction.flat[index] = self.sizes.flat[index]
        return float(self.differences.slope(self.name, direction, shift / size) / size)

    def _is_at_kink(self, index: int, allowed: float, packed: bool) -> bool:
        """Whether the slope jumps nearby, and the tape's value lies within that jump.

        At ReLU's zero any value from 0 to 1 is right. Rounding can also put the device on the other side of a kink
        from float64. A smooth slope changes steadily, so only what departs from the steady change counts as a jump.
        """
        size = max(float(self.sizes.flat[index]), float(np.median(self.sizes)))
        reach = size * max(PACKED_REACH if packed else F32_REACH, 8 * self.differences.step)
        slopes = np.array([self._slope(index, shift * reach) if shift else self.expected[index] for shift in SHIFTS])
        changes = np.diff(slopes)
        jump = np.abs(changes - np.median(changes)).sum()
        around, value = slopes[SHIFTS != 0], self.gradient.flat[index]
        between = around.min() - allowed <= value <= around.max() + allowed
        return bool(between and abs(value - self.expected[index]) <= allowed + jump)
