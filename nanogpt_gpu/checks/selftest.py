"""The op table on one device, as a report that a user can paste into a bug report."""

import math
import platform
import re
import time
from collections.abc import Sequence
from contextlib import suppress
from importlib.metadata import PackageNotFoundError, version

from nanogpt_gpu.checks.cases import CASES, Case
from nanogpt_gpu.checks.compare import F32_TOLERANCE, PACKED_TOLERANCE, check_case, compile_ahead
from nanogpt_gpu.errors import UserError
from nanogpt_gpu.runtime.devices import Device
from nanogpt_gpu.runtime.gpu import Gpu


def selftest(device: Device, ops: Sequence[str] = (), precision: str | None = None) -> int:
    """Print the report, and return the number of checks that failed."""
    start, by_op = time.perf_counter(), _cases_by_op(ops)
    formats = [name for name in ("f32", "f16") if precision in (None, name)]
    print(*_about(device), sep="\n", end="\n\n", flush=True)
    checks = [(case, name) for cases in by_op.values() for name in formats for case in cases]
    if isinstance(device, Gpu):
        for case, name in checks:
            with suppress(Exception):  # the check itself meets it again, and reports it
                compile_ahead(case, device, name == "f16")

    failures: list[str] = []

    def error_of(case: Case, name: str) -> float:
        try:
            return check_case(case, device, name == "f16")
        except Exception as error:  # a driver's refusal is a finding too
            failures.append(f"{case.name} ({name}): {str(error).removeprefix(f'{case.name}: ')}")
            return math.inf

    print(f"{'op':18}{'cases':>6}" + "".join(f"{f'{name} error':>12}" for name in formats))
    for op, cases in by_op.items():
        errors = [max(error_of(case, name) for case in cases) for name in formats]
        cells = "".join(f"{'FAILED':>12}" if error == math.inf else f"{error:12.1e}" for error in errors)
        print(f"{op:18}{len(cases):6}{cells}", flush=True)
    print(
        f"\nAn error is a share of the result's largest element. The limit is {F32_TOLERANCE:g}, "
        f"or {PACKED_TOLERANCE:g} where anything is packed.",
        *failures,
        f"{len(checks) - len(failures)} of {len(checks)} checks passed in {time.perf_counter() - start:.0f} s.",
        sep="\n",
    )
    return len(failures)


def _cases_by_op(wanted: Sequence[str]) -> dict[str, list[Case]]:
    by_op: dict[str, list[Case]] = {}
    for case in CASES:
        by_op.setdefault(re.split("[ ,]", case.name)[0], []).append(case)
    if unknown := [op for op in wanted if op not in by_op]:
        raise UserError(f"There is no op {unknown[0]!r} to check. There are: {', '.join(by_op)}.")
    return {op: cases for op, cases in by_op.items() if not wanted or op in wanted}


def _about(device: Device) -> list[str]:
    packages = []
    for name in ("nanogpt-gpu", "numpy", "wgpu", "wgpudawn"):
        with suppress(PackageNotFoundError):
            packages.append(f"{name} {version(name)}")
    lines = [", ".join(packages), f"Python {platform.python_version()} on {platform.platform()}", f"Device: {device}"]
    if isinstance(device, Gpu):
        info = device.adapter.handle.info
        lines += [f"Driver: {info['vendor']} {info['description']}", f"{device.limits}, {device.matrix_unit}"]
    return lines
