"""The clock that the benchmarks share."""

import math
import time
from collections.abc import Callable
from functools import partial

from nanogpt_gpu.runtime.devices import Device
from nanogpt_gpu.runtime.gpu import Gpu

Call = Callable[[], object]
clock = time.perf_counter


def seconds(call: Call, wait: Call, least: float) -> float:
    """One call's share of a run that lasts `least` seconds or more and ends in `wait`. The faster of two counts."""

    def run(calls: int) -> float:
        start = clock()
        for _ in range(calls):
            call()
        wait()
        return clock() - start

    run(1)  # compiles and allocates
    calls, idle = 1, min(run(0), run(0))
    while (elapsed := run(calls)) < least + idle:
        calls = math.ceil(calls * min(16, 1.3 * (least + idle) / max(elapsed, 1e-9)))
    return (min(elapsed, run(calls)) - idle) / calls


def wait_for(device: Device) -> None:
    if isinstance(device, Gpu):
        device.read(device.fault)


def replayed_seconds(device: Device, call: Call, least: float) -> float:
    """On a GPU the launches of `call` are replayed, so its Python is not timed."""
    if isinstance(device, Gpu):
        with device.record() as recording:
            call()
        call = partial(device.replay, device.plan(recording))
    return seconds(call, partial(wait_for, device), least)
