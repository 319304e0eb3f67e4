"""What a failed gradient check says: the element, both values, and what the error looks like."""

import numpy as np

from nanogpt_gpu.checks.probing import Probe


class GradientError(AssertionError):
    """`input` is a name such as "input 0", `element` an index, and `actual` and `expected` the two slopes."""

    def __init__(self, probe: Probe, index: int, tolerance: float, notes: list[str]) -> None:
        self.input, self.element = probe.name, position(index, probe.gradient.shape)
        self.actual, self.expected = float(probe.gradient.flat[index]), probe.expected[index]
        found = ", found along a random direction" if index in probe.found_by_direction else ""
        super().__init__(
            f"gradcheck: {self.input}, element {self.element}{found}: the tape gives {self.actual:.6g}, finite "
            f"differences give {self.expected:.6g} (allowed difference {tolerance * probe.scale:.2g}).\n"
            + "\n".join([_pattern(probe, tolerance), *notes])
        )


def position(index: int, shape: tuple[int, ...]) -> tuple[int, ...]:
    return tuple(int(i) for i in np.unravel_index(index, shape))


def _pattern(probe: Probe, tolerance: float) -> str:
    gradient, indices = probe.gradient, np.array(sorted(probe.expected.keys() - probe.kinks))
    actual, expected = gradient.flat[indices], np.array([probe.expected[i] for i in indices])
    allowed = tolerance * probe.scale
    if not np.isfinite(expected).all():
        return "The function itself is not finite near this input, so it has no slope there."
    if unfit := int((~np.isfinite(gradient)).sum()):
        return (
            f"{unfit} of {gradient.size} elements are NaN or infinite. `with ng.debug():` names the op that made them."
        )
    if not gradient.any():
        return "The whole gradient is zero. Is the op recorded on the tape, and does its backward return this gradient?"
    if np.abs(actual + expected).max() <= allowed:
        return "The sign is wrong: every probed element is right when negated."
    factor = float(np.vdot(actual, expected) / (np.vdot(expected, expected) or 1))
    if (np.abs(expected) > allowed).sum() > 1 and np.abs(actual - factor * expected).max() <= allowed * abs(factor):
        return f"It looks like a constant factor: every probed element is {factor:.4g} times what it should be."
    square = gradient.ndim > 1 and gradient.shape[-1] == gradient.shape[-2]
    if square and np.abs(gradient.mT.flat[indices] - expected).max() <= allowed:
        return "It looks transposed: the gradient is right with its last two axes swapped."
    wrong = indices[np.abs(actual - expected) > allowed]
    count = f"{len(wrong)} of the {len(indices)} probed elements {'is' if len(wrong) == 1 else 'are'} wrong"
    if gradient.ndim > 1 and len(wrong) < len(indices):
        width = gradient.shape[-1]
        for kind, lines, last in (
            ("row", wrong // width, gradient.size // width - 1),
            ("column", wrong % width, width - 1),
        ):
            if last > 2 and (lines == last).all():
                return f"{count}, only in the last {kind}. Check the kernel's bounds, and the number of workgroups."
    if 2 * len(wrong) > len(indices):
        return f"{count}, and by no constant factor. Is a term missing, or a sum over a broadcast axis?"
    return f"{count}."
