"""GPU buffers, and the pool that hands them out again."""

from collections import defaultdict
from dataclasses import dataclass
from functools import lru_cache
from heapq import heappop, heappush
from itertools import count
from typing import Any, Literal, TypeAlias

from nanogpt_gpu.errors import OutOfMemory

Format: TypeAlias = Literal["f32", "f16", "i32"]
USAGE = "STORAGE|UNIFORM|COPY_SRC|COPY_DST"
MIN_IDLE_BYTES = 256 << 20
MOST_ROUNDING = 1 << 20

_serials = count()


@dataclass
class Meter:
    """Bytes held in buffers, now and at most."""

    current: int = 0
    peak: int = 0

    def add(self, size: int) -> None:
        self.current += size
        self.peak = max(self.peak, self.current)


class Buffer:
    """A whole WebGPU buffer. One made during a recording has no handle until the recording is planned."""

    __slots__ = ("__weakref__", "handle", "meter", "serial", "size")

    def __init__(self, size: int) -> None:
        self.size = size
        self.handle: Any = None
        self.meter: Meter | None = None
        self.serial = next(_serials)

    def __del__(self) -> None:
        if self.meter:
            self.meter.add(-self.size)


@lru_cache(maxsize=4096)
def _rounded(size: int, largest: int) -> int:
    """Eight sizes to each doubling, so that tensors of nearly one size share buffers."""
    step = min(max(256, 1 << max(0, size.bit_length() - 4)), MOST_ROUNDING)
    return min(-(-size // step) * step, largest)


class Pool:
    def __init__(self, device: Any, largest: int) -> None:
        self.device = device
        self.largest = largest
        self.meter = Meter()
        # The oldest is taken first, so that a repeated computation meets the same buffers, whose bind groups exist.
        self.idle: defaultdict[int, list[tuple[int, Buffer]]] = defaultdict(list)
        self.idle_bytes = 0
        # Held here too, or the collector would destroy a buffer along with a cycle that holds its tensor.
        self.lent: set[Buffer] = set()

    def take(self, size: int) -> Buffer:
        size = _rounded(size, self.largest)
        if not (idle := self.idle[size]):
            return self.create(Buffer(size))
        self.idle_bytes -= size
        return heappop(idle)[1]

    def create(self, buffer: Buffer) -> Buffer:
        try:
            buffer.handle = self.device.create_buffer(size=buffer.size, usage=USAGE)
        except MemoryError:
            raise OutOfMemory(
                f"The GPU is out of memory: with {self.meter.current / 2**20:,.0f} MiB in use here, it could not give "
                f"{buffer.size / 2**20:,.0f} MiB more. Use a smaller batch or model, or close other programs."
            ) from None
        buffer.meter = self.meter
        self.meter.add(buffer.size)
        return buffer

    def give_back(self, buffer: Buffer) -> None:
        self.lent.discard(buffer)
        if buffer.handle is not None:
            heappush(self.idle[buffer.size], (buffer.serial, buffer))
            self.idle_bytes += buffer.size

    def is_bloated(self) -> bool:
        return self.idle_bytes > max(MIN_IDLE_BYTES, self.meter.current // 2)

    def drop_idle(self) -> None:
        self.idle.clear()
        self.idle_bytes = 0


Span: TypeAlias = tuple[Buffer, int, int]  # a buffer, an offset and a size in bytes


class Storage:
    """A tensor's bytes. The buffer returns to its pool when the storage and all parts of it have died."""

    __slots__ = ("__weakref__", "format", "pool", "span", "whole")

    def __init__(self, pool: Pool, span: Span, format: Format, whole: "Storage | None" = None) -> None:
        self.pool = pool
        self.span = span
        self.format = format
        self.whole = whole
        if whole is None:
            pool.lent.add(span[0])

    def part(self, offset: int, size: int, format: Format) -> "Storage":
        buffer, start, _ = self.span
        return Storage(self.pool, (buffer, start + offset, size), format, self.whole or self)

    def __del__(self) -> None:
        if self.whole is None:
            self.pool.give_back(self.span[0])
