from dataclasses import dataclass
from typing import Annotated

from tyro.conf import Positional, arg

from nanogpt_gpu.errors import UserError
from nanogpt_gpu.training.options import DeviceOptions


@dataclass(frozen=True, kw_only=True)
class Options(DeviceOptions):
    """Check every op and its gradient on this device against float64 NumPy, and print a table for a bug report."""

    ops: Annotated[Positional[tuple[str, ...]], arg(metavar="[OP ...]")] = ()
    """Check only these ops, as the table names them."""


def run(options: Options) -> None:
    from nanogpt_gpu.checks.selftest import selftest
    from nanogpt_gpu.runtime.devices import set_device
    from nanogpt_gpu.training.device_checks import CHECKS

    device = set_device(options.device or "auto", options.kernels)
    if failures := selftest(device, CHECKS, options.ops, options.precision):
        advice = " `--kernels portable` may still work." if device.kernels == "matrix" else ""
        raise UserError(f"{failures} of the checks failed. Please report it with the text above.{advice}")
