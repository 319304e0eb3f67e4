"""A run's folder: the best model, the metrics and the loss curve."""

import json
from collections.abc import Mapping
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import suppress
from importlib import import_module
from importlib.util import find_spec
from itertools import count
from pathlib import Path
from typing import Self

import numpy as np

from nanogpt_gpu.config import GPTConfig
from nanogpt_gpu.data.tokenizers.characters import CharTokenizer
from nanogpt_gpu.errors import UserError
from nanogpt_gpu.formats.model_file import MODEL_FILE, RUNS, save_model

METRICS_FILE, CURVE_FILE = "metrics.jsonl", "loss.png"


def refuse_if_taken(path: Path) -> None:
    if any((path / name).exists() for name in (MODEL_FILE, METRICS_FILE, CURVE_FILE)):
        raise UserError(f"{path} already holds a run, which is never overwritten. Choose another --out-dir.")


class RunFolder:
    def __init__(self, out_dir: Path | None, name: str) -> None:
        """Claim `out_dir`, or else the first free `runs/NAME-N`."""
        self.metrics: list[dict[str, float]] = []
        self._saver = ThreadPoolExecutor(1)
        self._saving: Future[None] | None = None
        for path in (RUNS / f"{name}-{n}" for n in count(1)) if out_dir is None else [out_dir]:
            self._is_new = not path.exists()
            if out_dir is None and not self._is_new:
                continue
            refuse_if_taken(path)
            try:
                path.mkdir(parents=True, exist_ok=True)
                self._file = (path / METRICS_FILE).open("x")  # only one of two processes can make it
            except OSError as error:
                if out_dir is None and (path / METRICS_FILE).exists():
                    continue
                raise UserError(
                    f"Cannot write the run to {path}: {error.strerror}. Choose another --out-dir."
                ) from None
            self.path = path
            break

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self._file.close()
        if not self.metrics:  # a run that never started must not hold the folder
            (self.path / METRICS_FILE).unlink()
            if self._is_new:
                with suppress(OSError):  # something else has been put there
                    self.path.rmdir()
        self._finish_saving()
        self._saver.shutdown()

    def log(self, entry: dict[str, float]) -> None:
        if not self.metrics and find_spec("matplotlib"):
            self._saver.submit(import_module, "matplotlib.figure")  # slow, so done while the GPU is busy
        self.metrics.append(entry)
        print(json.dumps(entry), file=self._file, flush=True)

    def save(self, weights: Mapping[str, np.ndarray], config: GPTConfig, tokenizer: CharTokenizer) -> None:
        """Write the model on another thread, while training goes on."""
        self._finish_saving()
        self._saving = self._saver.submit(save_model, self.path / MODEL_FILE, weights, config, tokenizer)

    def _finish_saving(self) -> None:
        if self._saving:
            self._saving.result()

    def draw_curve(self) -> None:
        if not find_spec("matplotlib"):
            return
        from matplotlib.figure import Figure

        figure = Figure(figsize=(7, 4), layout="constrained")
        axes = figure.subplots()
        for key, label, style in (("train_loss", "training", "-"), ("val_loss", "held-out", "o-")):
            entries = [entry for entry in self.metrics if key in entry]
            axes.plot([entry["step"] for entry in entries], [entry[key] for entry in entries], style, label=label)
        axes.set(xlabel="step", ylabel="loss (nats a token)")
        axes.grid(alpha=0.3)
        axes.legend()
        figure.savefig(self.path / CURVE_FILE, dpi=120)
