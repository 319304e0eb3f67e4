"""GPU time by launch, from timestamp queries."""

import numpy as np

from nanogpt_gpu.errors import UserError
from nanogpt_gpu.runtime.gpu import Gpu
from nanogpt_gpu.runtime.recording import Dispatch, Plan, encode

MAX_PASSES = 2048  # a query set holds 4,096 timestamps


def seconds_by_launch(gpu: Gpu, plan: Plan, repeats: int = 5) -> list[float]:
    """Replay `plan` with each launch in a timed pass of its own, and take the medians."""
    if "timestamp-query" not in gpu.device.features:
        raise UserError(f"{gpu.name} has no timestamp queries, so its kernels cannot be timed one by one.")
    dispatches = gpu.prepare(plan)
    gpu.flush()
    batches = [dispatches[i : i + MAX_PASSES] for i in range(0, len(dispatches), MAX_PASSES)]
    runs = [np.concatenate([seconds_by_pass(gpu, [[x] for x in batch]) for batch in batches]) for _ in range(repeats)]
    return [float(seconds) for seconds in np.median(runs, axis=0)]


def seconds_by_pass(gpu: Gpu, passes: list[list[Dispatch]]) -> np.ndarray:
    count = 2 * len(passes)
    queries = gpu.device.create_query_set(type="timestamp", count=count)
    stamps = gpu.device.create_buffer(size=8 * count, usage="QUERY_RESOLVE|COPY_SRC")
    encoder = gpu.device.create_command_encoder()
    for i, dispatches in enumerate(passes):
        writes = {"query_set": queries, "beginning_of_pass_write_index": 2 * i, "end_of_pass_write_index": 2 * i + 1}
        encode(encoder.begin_compute_pass(timestamp_writes=writes), dispatches)
    encoder.resolve_query_set(queries, 0, count, stamps, 0)
    gpu.device.queue.submit([encoder.finish()])
    nanoseconds = np.frombuffer(gpu.device.queue.read_buffer(stamps), np.int64)
    return (nanoseconds[1::2] - nanoseconds[::2]) / 1e9
