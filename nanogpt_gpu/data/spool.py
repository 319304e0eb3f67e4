"""Bytes that stay in memory while they are few, and go to a temporary file when they are many."""

import mmap
import tempfile
import weakref
from collections.abc import Iterator
from contextlib import contextmanager
from typing import IO

import numpy as np
from numpy.typing import DTypeLike

from nanogpt_gpu.errors import UserError

IN_MEMORY = 32 << 20  # bytes


class NoRoomError(UserError):
    """The machine's fault, not that of the file being read."""


@contextmanager
def needing_room() -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise NoRoomError(
            f"Cannot write a temporary file in {tempfile.gettempdir()}: {error.strerror}. "
            "Make room there, or set TMPDIR to a folder that has room."
        ) from None


class Spool:
    def __init__(self, file: IO[bytes] | None = None) -> None:
        """Empty, or else the contents of `file`, which it then owns."""
        self._memory, self._file = bytearray(), file
        self.size = file.seek(0, 2) if file else 0
        if file:
            weakref.finalize(self, file.close)

    def append(self, data: bytes) -> None:
        if self._file is None and self.size + len(data) <= IN_MEMORY:
            self._memory += data
            self.size += len(data)
            return
        with needing_room():
            if self._file is None:
                # Unbuffered, as a buffer would be refilled for each of the short, scattered reads.
                self._file = tempfile.TemporaryFile(buffering=0)  # noqa: SIM115
                weakref.finalize(self, self._file.close)
                data, self._memory, self.size = bytes(self._memory) + data, bytearray(), 0
            self._file.seek(self.size)
            self.size += len(data)
            while data:  # a write may be partial
                data = data[self._file.write(data) :]

    def truncate(self, size: int) -> None:
        self.size = size
        del self._memory[size:]

    def read(self, start: int, end: int) -> bytes:
        if self._file is None:
            return bytes(self._memory[start:end])
        self._file.seek(start)
        return self._file.read(end - start)

    def array(self, dtype: DTypeLike) -> np.ndarray:
        """All of it, not copied. A file is mapped anew each time: the pages touched are given back with the array."""
        if self._file is None:
            return np.frombuffer(self._memory, dtype)
        return np.frombuffer(mmap.mmap(self._file.fileno(), self.size, access=mmap.ACCESS_READ), dtype)
