"""Handing work to the driver, in order.

Encoding a launch is Python, but finishing and submitting it is native code that takes as long again and
needs no interpreter lock. So a second thread does that while the first encodes what comes next.
"""

from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any

import numpy as np

from nanogpt_gpu.runtime.recording import Dispatch

WORTH_A_THREAD = 32  # dispatches; fewer are submitted sooner than the thread wakes
LARGEST_HELD_WRITE = 1 << 20  # bytes; a write that waits for its submit must be copied

Write = tuple[Any, int, bytes]


class Submitter:
    def __init__(self, device: Any) -> None:
        self.device = device
        self._thread = ThreadPoolExecutor(1, thread_name_prefix="submit")
        self._running: Future[None] | None = None
        self._writes: list[Write] = []

    def write(self, handle: Any, offset: int, array: np.ndarray) -> None:
        """Write to a buffer after all that has been submitted, and before all that will be."""
        if self._running and array.nbytes <= LARGEST_HELD_WRITE and len(self._writes) < WORTH_A_THREAD:
            self._writes.append((handle, offset, array.tobytes()))
        else:
            self.wait()
            self.device.queue.write_buffer(handle, offset, array)

    def encoder_with(self, dispatches: list[Dispatch]) -> Any:
        encoder = self.device.create_command_encoder()
        if dispatches:
            encode(encoder.begin_compute_pass(), dispatches)
        return encoder

    def submit(self, dispatches: list[Dispatch]) -> None:
        encoder = self.encoder_with(dispatches)
        if len(dispatches) < WORTH_A_THREAD:
            self.submit_now(encoder)
        else:
            writes = self._take_writes()
            self._running = self._thread.submit(self._send, writes, encoder)

    def submit_now(self, encoder: Any) -> None:
        self._send(self._take_writes(), encoder)

    def wait(self) -> None:
        """Until the driver has everything, which is not to say that the GPU has done it."""
        self._send(self._take_writes(), None)

    def _take_writes(self) -> list[Write]:
        if self._running:
            self._running.exception()  # an interrupt in here must leave the job in its place
            running, self._running = self._running, None
            running.result()
        writes, self._writes = self._writes, []
        return writes

    def _send(self, writes: list[Write], encoder: Any) -> None:
        for write in writes:
            self.device.queue.write_buffer(*write)
        if encoder is not None:
            self.device.queue.submit([encoder.finish()])


def encode(compute_pass: Any, dispatches: list[Dispatch]) -> None:
    current = None
    for pipeline, bind_group, (width, height), _ in dispatches:
        if pipeline is not current:
            compute_pass.set_pipeline(pipeline.handle)
            current = pipeline
        compute_pass.set_bind_group(0, bind_group)
        compute_pass.dispatch_workgroups(width, height)
    compute_pass.end()
