"""The clock that the benchmarks share."""

import math
import time
from collections.abc import Callable
from functools import partial

from nanogpt_gpu.runtime.devices import Device
from nanogpt_gpu.runtime.gpu import Gpu
from nanogpt_gpu.runtime.profiling import seconds_by_pass

Call = Callable[[], object]
clock = time.perf_counter


def seconds(call: Call, finish: Call, least: float) -> float:
    """One call's share of the faster of two runs, which each last `least` seconds or more and end in `finish`."""

    def run(calls: int) -> float:
        start = clock()
        for _ in range(calls):
            call()
        finish()
        return clock() - start

    wait_until_idle()
    run(1)  # compiles and allocates
    calls = 1
    while (elapsed := run(calls)) < least or (elapsed := min(elapsed, run(calls))) < least:
        calls = math.ceil(calls * min(16, 1.5 * least / max(elapsed, 1e-9)))
    return elapsed / calls


def wait_until_idle() -> None:
    """The threads of BLAS and of PyTorch spin after their work, and would take cores from whatever is timed next."""
    for _ in range(100):
        before = time.process_time()
        time.sleep(0.004)
        if time.process_time() - before < 0.001:
            return


def wait_for(device: Device) -> None:
    if isinstance(device, Gpu):
        device.read(device.fault)


def replayed_seconds(device: Device, call: Call, least: float) -> float:
    """On a GPU, the time of the launches of `call` alone. It is by the GPU's clock, as a read-back takes long."""
    if not isinstance(device, Gpu):
        return seconds(call, lambda: None, least)
    with device.record() as recording:
        call()
    plan = device.plan(recording)
    if "timestamp-query" not in device.device.features:
        return seconds(partial(device.replay, plan), partial(wait_for, device), max(least, 0.1))
    device.flush()
    launches = device.prepare(plan)
    calls = math.ceil(least / max(seconds_by_pass(device, [launches] * 2).min(), 1e-5))
    return float(seconds_by_pass(device, [launches * calls] * 2).min()) / calls
