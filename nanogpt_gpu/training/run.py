"""What training gives back."""

import math
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import nanogpt_gpu as ng
from nanogpt_gpu.generation import LanguageModel
from nanogpt_gpu.training.evaluation import Score
from nanogpt_gpu.training.notebook import run_html
from nanogpt_gpu.training.run_folder import Metrics

USELESS = 0.98  # the bits per byte, over the baseline's
OVERFITTED = 1.01  # the last held-out loss, over the lowest
MEMORISED = 0.7  # the training loss, over the held-out one


@dataclass(frozen=True, repr=False)
class Run:
    model: LanguageModel  # with the weights that scored best on the held-out text
    metrics: list[Metrics]
    out_dir: Path
    score: Score  # of that model
    best_step: int
    baseline_bits_per_byte: float  # from letter counts
    stopped_by: int = 0  # the signal, if one cut it short
    initial_score: Score | None = None  # of a model before it was fine-tuned

    @property
    def val_loss(self) -> float:
        return self.score.loss

    @property
    def steps(self) -> int:
        return int(self.metrics[-1]["step"])

    def __fspath__(self) -> str:
        """So that a run can stand wherever a MODEL does."""
        return str(self.out_dir)

    def resume(self, max_iters: int | None = None, **options: Any) -> "Run":
        """Go on after an interrupt or, given a larger `max_iters`, past the end."""
        return ng.train(
            resume=True, out_dir=self.out_dir, max_iters=max_iters, gpt_class=type(self.model.gpt), **options
        )

    def verdict(self) -> list[str]:
        """How it went, in a few plain sentences."""
        score, last = self.score, self.metrics[-1]
        lines = [
            f"Held-out loss {score.loss:.4f}: {score.bits_per_byte:.3f} bits per byte, "
            f"where counting letters needs {self.baseline_bits_per_byte:.3f}."
        ]
        if self.initial_score:
            change = "only rose" if score.loss >= self.initial_score.loss else "fell"
            lines.append(f"In fine-tuning it {change} from {self.initial_score.loss:.4f}.")
        if not self.stopped_by and score.bits_per_byte >= USELESS * self.baseline_bits_per_byte:
            lines.append("So the model has learnt nothing that carries over. It needs more steps, or more text.")
        if last.get("val_loss", -math.inf) > OVERFITTED * score.loss and last["train_loss"] < score.loss:
            lines.append(
                f"The model overfitted: after step {self.best_step:,}, whose weights are the ones kept, it only "
                f"memorised, and the held-out loss rose to {last['val_loss']:.4f}. More text would help most."
            )
        elif self.best_step < self.steps:
            lines.append(f"That was at step {self.best_step:,}, whose weights are the ones kept.")
        elif not self.stopped_by and last["train_loss"] < MEMORISED * score.loss:
            lines.append(
                f"The model has overfitted in part: its loss on the training text is only {last['train_loss']:.4f}, "
                "so samples may copy that text. More text would help most."
            )
        return lines

    def _repr_html_(self) -> str | None:
        return run_html(self)

    def __repr__(self) -> str:
        stopped = ", stopped early" * bool(self.stopped_by)
        return f"Run({self.out_dir}, {self.steps} steps{stopped}, held-out loss {self.val_loss:.4f})"
