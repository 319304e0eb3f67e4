"""Following the steps through the optimizer's log, without making the GPU wait and without running far ahead of it."""

import math
import time
from collections import deque
from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np

from nanogpt_gpu.errors import UserError
from nanogpt_gpu.tensors import Tensor
from nanogpt_gpu.training.evaluation import Score
from nanogpt_gpu.training.plan import Plan
from nanogpt_gpu.training.run_folder import Metrics
from nanogpt_gpu.training.state import Position

POLL_SECONDS = 0.1  # reading the log back costs about as much as a small step
STEPS_PER_LINE, MOST_LINES = 20, 1000
DIVERGED = 10  # times the loss of guessing, or the first step's

Listener = Callable[[Metrics], None]  # takes each line


class Poll(NamedTuple):
    step: int
    seconds: float
    read: Callable[[], np.ndarray]


class Progress:
    def __init__(self, position: Position, log: Tensor, plan: Plan, listeners: Sequence[Listener]) -> None:
        self.position, self.log, self.tokens_per_step, self.listeners = position, log, plan.tokens_per_step, listeners
        self.seconds_per_step: float | None = None
        self.done = position.step  # the steps that are known to have finished
        self._start = time.perf_counter() - position.seconds
        self._origin: tuple[int, float] | None = None  # a step and its time, after compiling
        self._stride = 1
        self._poll: Poll | None = None
        self._lines_due: deque[tuple[int, float]] = deque()
        self._rows: list[np.ndarray] = []  # of the log, since the last line
        self._ceiling = DIVERGED * math.log(max(plan.config.vocab_size, 2))

    @property
    def elapsed(self) -> float:
        return time.perf_counter() - self._start

    def after_step(self, steps: int, may_end_line: bool) -> None:
        """Ask for the log now and then, and take in what was asked for last time."""
        step = self.position.step
        if step % (STEPS_PER_LINE * math.ceil(steps / STEPS_PER_LINE / MOST_LINES)) == 0 and may_end_line:
            self._lines_due.append((step, self.elapsed))
        if step - (self._poll.step if self._poll else self.done) >= self._stride:
            self._poll, earlier = Poll(step, self.elapsed, self.log.numpy_later()), self._poll
            if earlier:
                self._take(earlier)

    def catch_up(self) -> None:
        """Wait for every step so far."""
        self._poll = None
        if self.done < self.position.step:
            self._take(Poll(self.position.step, self.elapsed, self.log.numpy))
        self.position.seconds = self.elapsed

    def end_line(self, score: Score | None) -> None:
        """A line for the present step, with its held-out score if it has one."""
        self.catch_up()
        if score and not score.loss < self._ceiling:
            raise _diverged(self.position.step, score.loss)
        if self._rows:
            self._line(self.position.step, self.elapsed, score)

    def _take(self, poll: Poll) -> None:
        log = poll.read()
        for step in range(self.done + 1, poll.step + 1):
            self._rows.append(log[(step - 1) % len(log)])
            if self._lines_due and self._lines_due[0][0] == step:
                self._line(*self._lines_due.popleft(), None)
        if self.done == 0 and math.isfinite(log[0, 0]):
            self._ceiling = max(self._ceiling, DIVERGED * float(log[0, 0]))
        self.position.skipped += int(log[np.arange(self.done, poll.step) % len(log), 3].sum())
        self.done = poll.step

        if self._origin is None:
            self._origin = (self.position.step, self.elapsed)
        elif poll.step > self._origin[0]:
            self.seconds_per_step = (self.elapsed - self._origin[1]) / (poll.step - self._origin[0])
            self._stride = int(np.clip(POLL_SECONDS / self.seconds_per_step, 1, min(2 * self._stride, len(log) // 4)))

    def _line(self, step: int, seconds: float, score: Score | None) -> None:
        (losses, norms, scales, skipped), self._rows = np.array(self._rows, np.float64).T, []
        finite, applied = np.isfinite(losses), skipped == 0
        loss = float(losses[finite].mean()) if finite.any() else math.nan
        # Skipping steps cures an overflow only while the loss scale can still fall.
        if not loss < self._ceiling or (not applied.any() and scales.max() <= 1):
            raise _diverged(step, loss)
        line = {"step": step, "tokens": step * self.tokens_per_step, "seconds": seconds, "train_loss": loss}
        if applied.any():
            line["grad_norm"] = float(norms[applied].mean())
        if score:
            line |= {
                f"val_{name}": getattr(score, name) for name in ("loss", "bits_per_byte", "perplexity", "accuracy")
            }
        for listener in self.listeners:
            listener(line)


def _diverged(step: int, loss: float) -> UserError:
    what = f"the loss was {loss:.3g}" if math.isfinite(loss) else "the loss was no longer finite"
    return UserError(f"Training diverged: by step {step} {what}. Start again with a lower --learning-rate.")
