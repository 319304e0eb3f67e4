"""The progress bar and the metrics, fed from the optimizer's log without making the GPU wait."""

import math
import sys
import time
from collections.abc import Callable

import numpy as np
from tqdm import tqdm

from nanogpt_gpu.errors import UserError
from nanogpt_gpu.tensors import Tensor

BAR = "{percentage:3.0f}%|{bar}| {n_fmt}/{total_fmt} [{elapsed}, {remaining} left{postfix}]"


class Progress:
    def __init__(
        self, steps: int, tokens_per_step: int, log: Tensor, write: Callable[[dict[str, float]], None]
    ) -> None:
        self.tokens_per_step, self.log, self.write = tokens_per_step, log, write
        self.bar = tqdm(total=steps, bar_format=BAR, mininterval=0.2 if sys.stderr.isatty() else 5)
        self.skipped = 0
        self._start = time.perf_counter()
        self._reported_step = 0
        self._speed_origin = (0, 0.0)  # a step and its time: the first report's, to leave out compiling
        self._held_out = ""
        self._waiting: tuple[int, float, Callable[[], np.ndarray]] | None = None

    def note(self, step: int) -> None:
        """Ask for the losses up to `step`, and report those asked for last time, which are ready by now."""
        read = self.log.numpy_later()
        self.catch_up()
        self._waiting = (step, self._elapsed(), read)

    def note_evaluation(self, step: int, val_loss: float) -> None:
        self.catch_up()
        if not math.isfinite(val_loss):
            raise _diverged(step)
        self._held_out = f", held-out {val_loss:.4f}"
        self._report(step, self._elapsed(), self.log.numpy(), {"val_loss": val_loss})

    def catch_up(self) -> None:
        if self._waiting:
            (step, seconds, read), self._waiting = self._waiting, None
            self._report(step, seconds, read(), {})

    def _elapsed(self) -> float:
        return time.perf_counter() - self._start

    def _report(self, step: int, seconds: float, log: np.ndarray, extra: dict[str, float]) -> None:
        losses, _, _, skipped = log[np.arange(self._reported_step, step) % len(log)].T
        if not np.isfinite(losses).any():
            raise _diverged(step)
        loss = float(losses[np.isfinite(losses)].mean())
        self.skipped += int(skipped.sum())
        self.write(
            {"step": step, "tokens": step * self.tokens_per_step, "seconds": seconds, "train_loss": loss, **extra}
        )
        # The host runs ahead of the GPU by a varying amount, so only a long average gives the speed.
        since, then = self._speed_origin
        if not self._reported_step:
            self._speed_origin = (step, seconds)
        self._reported_step = step
        speed = tqdm.format_sizeof((step - since) * self.tokens_per_step / (seconds - then))
        self.bar.set_postfix_str(f"{speed} tokens/s, loss {loss:.3f}{self._held_out}", refresh=False)


def _diverged(step: int) -> UserError:
    return UserError(f"Training diverged: by step {step} the loss was no longer finite. Lower --learning-rate.")
