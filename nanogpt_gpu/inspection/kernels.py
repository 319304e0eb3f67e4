"""Watching kernels: the WGSL that an op generates, and the first op that makes a NaN."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any

import numpy as np

from nanogpt_gpu import registry
from nanogpt_gpu.errors import UserError
from nanogpt_gpu.runtime.devices import current_device
from nanogpt_gpu.runtime.gpu import Gpu
from nanogpt_gpu.tensors import I32, Tensor


class Source(str):
    """Text that a notebook shows as it is."""

    def __repr__(self) -> str:
        return str(self)


def wgsl(function: Callable[..., object], *arguments: Any, **options: Any) -> Source:
    """The WGSL of each distinct kernel that `function(*arguments)` would launch. None of them is run."""
    gpu = next((x.device for x in arguments if isinstance(x, Tensor)), None) or current_device()
    if not isinstance(gpu, Gpu):
        raise UserError(
            'On the CPU ops run in NumPy, with no WGSL. Make the tensors after `ng.set_device("gpu")`, '
            'or without a GPU after `ng.set_device("software")`.'
        )
    with gpu.record() as recording:
        function(*arguments, **options)
    labels = {launch.pipeline.source: launch.label for launch in recording.launches if launch.label != "Blanks"}
    return Source("\n\n".join(f"// ======== {label} ========\n{source.strip()}" for source, label in labels.items()))


class NotFinite(UserError, FloatingPointError):
    """Raised in `debug` mode."""


@contextmanager
def debug(*, infinities: bool = False) -> Iterator[None]:
    """Read back the results of each op inside, and raise at the first NaN. With `infinities`, those count too."""
    overflowed: list[str] = []

    def check(kernel: str, outputs: Sequence[Any], inputs: Sequence[Any], attributes: Mapping[str, Any]) -> None:
        name = attributes.get("label", kernel)
        for y in outputs:
            if y is None or y.dtype == I32 or (isinstance(y.device, Gpu) and y.device.recording):
                continue
            values = y.numpy()
            wrong = ~np.isfinite(values) if infinities else np.isnan(values)
            if wrong.any():
                raise NotFinite(_report(name, values, wrong, inputs, overflowed))
            if not overflowed and np.isinf(values).any():
                overflowed.append(name + ", whose result is packed, so that 65,504 is the most it holds" * y.packed_f16)

    with registry.watching(check):
        yield


def _report(name: str, values: np.ndarray, wrong: np.ndarray, inputs: Sequence[Any], overflowed: list[str]) -> str:
    at = tuple(np.argwhere(wrong)[0].tolist())
    lines = [f"{name} gave {values[at]} at element {at} of shape {values.shape}, and at {wrong.sum() - 1} more."]
    arrays = [np.asarray(x) for x in inputs if x is not None]
    for i, x in enumerate(arrays):
        nans = int(np.isnan(x).sum())
        span = f"from {np.nanmin(x):.4g} to {np.nanmax(x):.4g}" if nans < x.size else "no number"
        there = f", {x[at]:.6g} at that element" if x.shape == values.shape else ""
        lines.append(f"  input {i}: shape {x.shape}, {span}{there}{f', {nans} NaN' if nans else ''}")
    if any(np.isnan(x).any() for x in arrays):
        lines.append("It was given a NaN, which no op made inside `debug`. Look at your data and your weights.")
    elif overflowed and any(np.isinf(x).any() for x in arrays):
        lines.append(f"It was given an infinity. The first op to make one was {overflowed[0]}.")
    return "\n".join(lines)
