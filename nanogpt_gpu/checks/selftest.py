"""The op table on one device, as a report that a user can paste into a bug report."""

import math
import platform
import re
import time
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from functools import partial
from importlib.metadata import PackageNotFoundError, version
from itertools import product
from typing import TypeAlias

from nanogpt_gpu.checks.cases import CASES
from nanogpt_gpu.checks.compare import F32_TOLERANCE, PACKED_TOLERANCE, check_case, compile_ahead
from nanogpt_gpu.errors import UserError
from nanogpt_gpu.runtime.devices import Device
from nanogpt_gpu.runtime.gpu import Gpu

# Takes the device and whether to pack, and gives the worst error or raises.
Check: TypeAlias = Callable[[Device, bool], float]


def selftest(device: Device, others: Mapping[str, Check], ops: Sequence[str], precision: str | None) -> int:
    """Check the `ops`, or else the whole op table and the `others`. Print the report, and count the failures."""
    start, by_op = (
        time.perf_counter(),
        _by_op({case.name: partial(check_case, case) for case in CASES} | {**others}, ops),
    )
    formats = [name for name in ("f32", "f16") if precision in (None, name)]
    print(*_about(device), sep="\n", end="\n\n", flush=True)
    for case, format in product(CASES, formats):
        if isinstance(device, Gpu) and _op_of(case.name) in by_op:
            with suppress(Exception):  # the check itself meets it again, and reports it
                compile_ahead(case, device, format == "f16")

    failures: list[str] = []

    def error_of(name: str, check: Check, format: str) -> float:
        try:
            return check(device, format == "f16")
        except Exception as error:  # a driver's refusal is a finding too
            failures.append(f"{name} ({format}): {str(error).removeprefix(f'{name}: ')}")
            return math.inf

    print(f"{'op':18}{'cases':>6}" + "".join(f"{f'{format} error':>12}" for format in formats))
    for op, checks in by_op.items():
        errors = [max(error_of(name, check, format) for name, check in checks.items()) for format in formats]
        cells = "".join(f"{'FAILED':>12}" if error == math.inf else f"{error:12.1e}" for error in errors)
        print(f"{op:18}{len(checks):6}{cells}", flush=True)
    count = len(formats) * sum(map(len, by_op.values()))
    print(
        f"\nAn error is a share of the result's size. An op's limit is {F32_TOLERANCE:g}, "
        f"or {PACKED_TOLERANCE:g} where anything is packed.",
        *failures,
        f"{count - len(failures)} of {count} checks passed in {time.perf_counter() - start:.0f} s.",
        sep="\n",
    )
    return len(failures)


def _op_of(name: str) -> str:
    return re.split("[ ,]", name)[0]


def _by_op(checks: Mapping[str, Check], wanted: Sequence[str]) -> dict[str, dict[str, Check]]:
    by_op: dict[str, dict[str, Check]] = {}
    for name, check in checks.items():
        by_op.setdefault(_op_of(name), {})[name] = check
    if unknown := [op for op in wanted if op not in by_op]:
        raise UserError(f"There is no op {unknown[0]!r} to check. There are: {', '.join(by_op)}.")
    return {op: checks for op, checks in by_op.items() if not wanted or op in wanted}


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
