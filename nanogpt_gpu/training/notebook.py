"""Training as a notebook shows it: a loss curve and a sample that change in place, and the finished run."""

import base64
import sys
import time
from collections.abc import Callable, Mapping, Sequence
from html import escape
from typing import TYPE_CHECKING, Any

from nanogpt_gpu.errors import UserError
from nanogpt_gpu.generation import LanguageModel
from nanogpt_gpu.inspection.pictures import can_plot, png

if TYPE_CHECKING:
    from nanogpt_gpu.training.run import Run

Lines = Sequence[Mapping[str, float]]
SAMPLE_TOKENS = 160
SHORTEST_PAUSE, SHARE = 0.5, 0.1  # seconds between two drawings or samples, and the most of a run's time for each


def in_notebook() -> bool:
    ipython = sys.modules.get("IPython")
    return ipython is not None and hasattr(ipython.get_ipython(), "kernel")


class Throttle:
    """Lets an action take only a small share of the time."""

    def __init__(self) -> None:
        self._next_time = 0.0

    def run(self, action: Callable[[], None], force: bool) -> None:
        if (start := time.perf_counter()) >= self._next_time or force:
            action()
            self._next_time = start + max(SHORTEST_PAUSE, (time.perf_counter() - start) / SHARE)


class LiveView:
    def __init__(self, model: LanguageModel, steps: int) -> None:
        self.model, self.steps = model, steps
        self._metrics: Lines = []
        self._handle: Any = None
        self._sampled_step, self._sample = 0.0, ""
        self._sampling, self._drawing = Throttle(), Throttle()

    def update(self, metrics: Lines) -> None:
        self._metrics = metrics
        if "val_loss" in metrics[-1]:
            self._sampling.run(self._take_sample, force=metrics[-1]["step"] >= self.steps)
        self._drawing.run(self._draw, force=False)

    def close(self) -> None:
        """Draw what the throttle held back. It runs no model, since the device may be what ended the run."""
        if self._metrics:
            self._draw()

    def _take_sample(self) -> None:
        self._sampled_step = self._metrics[-1]["step"]
        try:
            self._sample = self.model.generate(max_new_tokens=SAMPLE_TOKENS, seed=0)
        except UserError as error:  # training goes on, or says for itself why it cannot
            self._sample = f"(none: {error})"

    def _draw(self) -> None:
        from IPython.display import display

        last = self._metrics[-1]
        html = f"<p>Step {last['step']:,} of {self.steps:,}: training loss {last['train_loss']:.4f}</p>"
        html += _curve(self._metrics, self.steps)
        if self._sample:
            html += f"<p>A sample at step {self._sampled_step:,}:</p>{_verbatim(self._sample)}"
        if self._handle is None:
            self._handle = display({"text/html": html}, raw=True, display_id=True)
        else:
            self._handle.update({"text/html": html}, raw=True)


def run_html(run: "Run") -> str:
    return _verbatim("\n".join([repr(run), repr(run.model), *run.verdict()])) + _curve(run.metrics, run.steps)


def _curve(metrics: Lines, steps: int) -> str:
    if not can_plot():
        return "<p>For a loss curve, <code>pip install matplotlib</code>.</p>"
    from nanogpt_gpu.training.curve import loss_figure

    figure = loss_figure(metrics)
    figure.set_size_inches(6.5, 3)
    figure.axes[0].set_xlim(0, 1.02 * max(steps, metrics[-1]["step"]))
    return f'<img alt="The loss by step" src="data:image/png;base64,{base64.b64encode(png(figure)).decode()}">'


def _verbatim(text: str) -> str:
    """Notebooks leave `pre` alone when they look for formulas, so a `$` stays text."""
    shown = "".join(c if c.isprintable() or c in "\n\t" else repr(c)[1:-1] for c in text)
    return f'<pre style="white-space: pre-wrap">{escape(shown)}</pre>'
