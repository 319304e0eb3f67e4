"""Timing an entry point on a tenth of its usual input, on the usual one, and on ten times that."""

import gc
import tracemalloc
from collections.abc import Sequence
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory

import timing
import torch
import transformers
from timing import Call, wait_for

from nanogpt_gpu.runtime.devices import Device
from nanogpt_gpu.runtime.gpu import Gpu
from survey.entry_table import FIXED, SCALED, Job
from survey.report import Report, Row

SCALES = {"small": 0.1, "usual": 1.0, "tenfold": 10.0}
PATIENCE = 0.4  # seconds. A longer call is not repeated, once its kernels have been compiled on the small input


def time_entries(device: Device, names: Sequence[str], report: Report) -> None:
    transformers.logging.disable_progress_bar()
    transformers.logging.set_verbosity_error()
    gc.freeze()  # or a collection walks all of transformers in the middle of a call
    with TemporaryDirectory() as folder:
        for name in (*SCALED, *FIXED):
            if names and name.split()[0] not in names:
                continue
            with report.surviving(name):
                if name in FIXED:
                    report.add(Row(name, "", True, _once(device, partial(FIXED[name], *_device_options(device)))))
                else:
                    _time_scales(name, device, Path(folder), report)
    gc.unfreeze()


def _time_scales(name: str, device: Device, folder: Path, report: Report) -> None:
    last = None
    for label, scale in SCALES.items():
        ours, theirs = SCALED[name](Job(device, folder, scale))
        first, peak = _first_call(device, ours)
        if theirs and last is None:
            theirs()
        peer = theirs and _fastest(device, theirs)
        floor, growth = (10 * last.seconds, last.peak_bytes and peak / last.peak_bytes) if last else (None, None)
        taken = first if last and first > PATIENCE else _fastest(device, ours)
        last = Row(name, label, label != "tenfold", taken, peer, floor, peak, growth)
        report.add(last)


def _device_options(device: Device) -> list[str]:
    name = str(device.adapter) if isinstance(device, Gpu) else "cpu"
    return ["--device", name, "--kernels", "portable" if device.kernels == "portable" else "auto"]


def _fastest(device: Device, call: Call) -> float:
    times = [_once(device, call)]
    while len(times) < 3 and sum(times) < 0.1:
        times.append(_once(device, call))
    return min(times)


def _once(device: Device, call: Call) -> float:
    start = timing.clock()
    call()
    wait_for(device)
    if torch.cuda.is_initialized():
        torch.cuda.synchronize()
    return timing.clock() - start


def _first_call(device: Device, call: Call) -> tuple[float, int]:
    """Its seconds, or 0 if it was traced, and the bytes that it adds: GPU buffers, or else arrays and objects."""
    if isinstance(device, Gpu):
        device.reset_peak()
        before = device.pool.meter.current
        return _once(device, call), device.pool.meter.peak - before
    tracemalloc.start()
    try:
        call()
        return 0, tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
