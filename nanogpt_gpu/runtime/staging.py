"""The buffers through which values reach the host. Making one costs more than filling it, so a few are kept."""

from collections.abc import Callable
from functools import cache
from threading import Lock
from typing import Any

import numpy as np

from nanogpt_gpu.blocks import copied

MOST_SPARES, MOST_SPARE_BYTES = 32, 64 << 20


class Staging:
    def __init__(self, device: Any) -> None:
        self.device = device
        self.spares: list[Any] = []  # oldest first
        self.lock = Lock()

    def take(self, size: int) -> Any:
        with self.lock:
            for i, spare in enumerate(self.spares):
                if spare.size == size:
                    return self.spares.pop(i)
        return self.device.create_buffer(size=size, usage="COPY_DST|MAP_READ")

    def fetch_later(self, buffer: Any) -> Callable[[], np.ndarray]:
        """Calling the result waits for what has been submitted, and gives the words that `buffer` then holds."""
        mapping = buffer.map_async("READ")

        @cache  # by a second call, the buffer may hold another read's values
        def wait() -> np.ndarray:
            mapping.sync_wait()
            words = copied(np.frombuffer(buffer.read_mapped(copy=False), np.int32))
            self._give_back(buffer)
            return words

        return wait

    def _give_back(self, buffer: Any) -> None:
        if buffer.size > MOST_SPARE_BYTES:
            buffer.destroy()
            return
        buffer.unmap()
        with self.lock:
            self.spares.append(buffer)
            while len(self.spares) > MOST_SPARES or sum(spare.size for spare in self.spares) > MOST_SPARE_BYTES:
                self.spares.pop(0).destroy()
