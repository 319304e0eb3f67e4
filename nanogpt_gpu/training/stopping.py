"""Ctrl-C and SIGTERM, held back until a step has ended and the run can be saved."""

import signal
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass


@dataclass
class StopRequest:
    signal: int = 0  # 0 until one comes


@contextmanager
def stop_requests() -> Iterator[StopRequest]:
    """A second Ctrl-C is not held back."""
    request = StopRequest()

    def note(number: int, _frame: object) -> None:
        if request.signal == number == signal.SIGINT:
            raise KeyboardInterrupt
        request.signal = number

    numbers = (signal.SIGINT, signal.SIGTERM) if threading.current_thread() is threading.main_thread() else ()
    earlier = {number: signal.signal(number, note) for number in numbers}
    try:
        yield request
    finally:
        for number, handler in earlier.items():
            signal.signal(number, handler)
