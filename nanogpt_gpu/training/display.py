"""What a user sees while a run goes on."""

import sys
from typing import Self

from tqdm import tqdm

from nanogpt_gpu.generation import LanguageModel
from nanogpt_gpu.training.notebook import LiveView, in_notebook
from nanogpt_gpu.training.run_folder import Metrics

BAR = "{percentage:3.0f}%|{bar}| {n_fmt}/{total_fmt} [{elapsed}, {remaining} left{postfix}]"


class Display:
    def __init__(self, model: LanguageModel, metrics: list[Metrics], step: int, steps: int, visible: bool) -> None:
        self.live = LiveView(model, steps) if visible and in_notebook() else None
        interval = 0.2 if sys.stderr.isatty() else 5
        self.bar = tqdm(
            initial=step, total=steps, bar_format=BAR, mininterval=interval, disable=not visible or bool(self.live)
        )
        self.metrics = metrics  # the run's own list, which grows
        self._held_out = ""
        self._first: Metrics | None = None

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.bar.close()
        if self.live:
            self.live.close()

    def advance(self, steps: int) -> None:
        if self.live:
            self.live.steps = steps
        self.bar.total = steps
        self.bar.update()

    def show(self, line: Metrics) -> None:
        if self.live:
            self.live.update(self.metrics)
        if "val_loss" in line:
            self._held_out = f", held-out {line['val_loss']:.4f}"
        # The host runs ahead of the GPU by a varying amount, so only a long average gives the speed.
        self._first = first = self._first or line  # which also leaves out compiling
        tokens, seconds = (line[key] - first[key] for key in ("tokens", "seconds"))
        speed = tqdm.format_sizeof(tokens / seconds if tokens and seconds else line["tokens"] / line["seconds"])
        self.bar.set_postfix_str(f"{speed} tokens/s, loss {line['train_loss']:.3f}{self._held_out}", refresh=False)
