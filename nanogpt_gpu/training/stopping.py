"""Ctrl-C, SIGTERM and a closed terminal, held back until a step has ended and the run can be saved."""

import math
import signal
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass

NAMES = ("SIGINT", "SIGTERM", "SIGHUP")
ONE_REQUEST = 0.5  # seconds


@dataclass
class StopRequest:
    signal: int = 0  # 0 until one comes


@contextmanager
def stop_requests() -> Iterator[StopRequest]:
    """A second signal is not held back, unless it comes with the first, as `timeout` and `mpiexec` send them."""
    request, first = StopRequest(), math.inf

    def note(number: int, _frame: object) -> None:
        nonlocal first
        if time.monotonic() > first + ONE_REQUEST:
            raise KeyboardInterrupt
        request.signal, first = number, min(first, time.monotonic())

    is_main = threading.current_thread() is threading.main_thread()
    # One that is ignored, as under `nohup`, stays so.
    numbers = [x for x in signal.Signals if x.name in NAMES and is_main and signal.getsignal(x) != signal.SIG_IGN]
    earlier = {number: signal.signal(number, note) for number in numbers}
    try:
        yield request
    finally:
        for number, handler in earlier.items():
            signal.signal(number, handler)
