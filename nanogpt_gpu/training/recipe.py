"""Which weights learn, by which rule and how fast."""

from collections.abc import Mapping
from dataclasses import dataclass
from fnmatch import fnmatchcase
from typing import Literal

from nanogpt_gpu.errors import UserError
from nanogpt_gpu.optim import Setting
from nanogpt_gpu.tensors import Shape

# Weights outside the blocks' matrices use AdamW, at these multiples of the matrices' learning rate.
OTHER_RATES = {"muon": 0.16, "adamw": 2.0}
FRESH_EMBEDDING_RATES = {"muon": 4.0, "adamw": 50.0}  # an untied one starts 50 times as large


@dataclass(frozen=True)
class Recipe:
    optimizer: Literal["muon", "adamw"]
    learning_rate: float
    weight_decay: float
    grad_clip: float
    label_smoothing: float = 0.0
    freeze: tuple[str, ...] = ()  # globs over the weights' names
    fine_tuning: bool = False

    def settings(self, shapes: Mapping[str, Shape]) -> dict[str, Setting]:
        """A setting for each of these weights that is not frozen."""
        for glob in self.freeze:
            if not any(_names(glob, name) for name in shapes):
                kinds = dict.fromkeys(".".join("*" if x.isdigit() else x for x in name.split(".")) for name in shapes)
                raise UserError(f"--freeze {glob!r} names no weight. There are {', '.join(kinds)}.")
        learning = [name for name in shapes if not any(_names(glob, name) for glob in self.freeze)]
        if not learning:
            raise UserError("--freeze leaves no weight to learn.")
        return {name: self._setting(name, shapes) for name in learning}

    def _setting(self, name: str, shapes: Mapping[str, Shape]) -> Setting:
        if name.startswith("blocks.") and len(shapes[name]) == 2:
            return Setting(self.learning_rate, self.weight_decay, self.optimizer)
        if self.fine_tuning:
            return Setting(self.learning_rate * min(1, OTHER_RATES[self.optimizer]))
        rates = FRESH_EMBEDDING_RATES if name in ("embedding", "positions") and "head" in shapes else OTHER_RATES
        return Setting(self.learning_rate * rates[self.optimizer])


def _names(glob: str, name: str) -> bool:
    """`blocks.0` stands for all of that block."""
    return fnmatchcase(name, glob) or fnmatchcase(name, f"{glob}.*")
