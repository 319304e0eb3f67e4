"""state.safetensors: all that a run needs to go on exactly as if it had never stopped.

It is a model file of the latest weights, with the optimizer's state as extra arrays and the rest in its header.
Before the first step it holds only that header, since everything else then follows from the options.
"""

from collections.abc import Mapping
from dataclasses import asdict, dataclass, field, fields, replace
from pathlib import Path
from typing import Any

import numpy as np

from nanogpt_gpu.errors import UserError
from nanogpt_gpu.formats.files import reading
from nanogpt_gpu.formats.model_file import read_header, read_model, save_model, write_tensors
from nanogpt_gpu.formats.stored import Stored
from nanogpt_gpu.training.budget import Budget
from nanogpt_gpu.training.evaluation import Score
from nanogpt_gpu.training.options import TrainOptions, flag
from nanogpt_gpu.training.plan import Plan

KEY = "training"
# How a run is carried out, and for how long. Any other option would make it another run.
CHANGEABLE: tuple[str, ...] = (
    "device",
    "kernels",
    "precision",
    "max_memory",
    "save_interval",
    "max_iters",
    "time_limit",
)
CHANGEABLE += ("eval_interval", "field", "encoding")  # the text that the last two give is checked
LOCATIONS = ("val_data", "init_from", "tokenizer")  # these may move; what is in them is checked or already stored


@dataclass
class Position:
    """How far a run has come. The next batch and the next dropout masks follow from `step`."""

    step: int = 0
    seconds: float = 0.0
    skipped: int = 0
    evaluated_at: int = 0
    best_at: int = 0
    best: Score | None = None


@dataclass(frozen=True, eq=False)
class State:
    options: TrainOptions
    data: list[str]
    fingerprint: str
    budget: Budget
    plan: Plan
    packed_f16: bool
    gpt_class: str | None
    position: Position = field(default_factory=Position)
    model: Stored | None = None
    optimizer: Mapping[str, np.ndarray] = field(default_factory=dict)

    def write(self, path: Path) -> None:
        header = {name: getattr(self, name) for name in ("data", "fingerprint", "packed_f16", "gpt_class")}
        header |= {name: asdict(getattr(self, name)) for name in ("budget", "plan", "position")}
        header["options"] = _given(self.options)
        if self.model is None:
            write_tensors(path, {KEY: header}, {})
        else:
            save_model(path, self.model, {KEY: header}, self.optimizer)

    @classmethod
    def read(cls, path: Path) -> "State":
        header = read_header(path)
        if KEY not in header:
            raise UserError(f"{path} is a model, and not the state of a run. Start from it with --init-from.")
        model, _, optimizer = read_model(path) if "config" in header else (None, {}, {})
        with reading(path):
            saved, position = header[KEY], header[KEY]["position"]
            parts = {
                "options": TrainOptions(**saved["options"]).checked(),
                "budget": Budget(**saved["budget"]),
                "plan": Plan.from_json(saved["plan"]),
                "position": Position(**{**position, "best": position["best"] and Score(**position["best"])}),
            }
            return cls(**{**saved, **parts}, model=model, optimizer=optimizer)

    @staticmethod
    def step_of(path: Path) -> int:
        return int(read_header(path)[KEY]["position"]["step"]) if path.exists() else 0

    def options_with(self, newer: TrainOptions) -> TrainOptions:
        changes = _given(newer)
        for name, value in changes.items():
            saved = getattr(self.options, name)
            has_moved = name in LOCATIONS and saved is not None and Path(value).exists()
            if saved is None:  # then it was chosen
                chosen = (getattr(part, name, None) for part in (self.plan.recipe, self.plan, self.plan.config))
                saved = next((x for x in chosen if x is not None), None)
            if value != saved and name not in CHANGEABLE and not has_moved:
                was = "without it" if saved is None else f"with {flag(name)} {saved}"
                raise UserError(
                    f"{flag(name)} {value} cannot change a run that was started {was}. "
                    "Leave it out, or start a new run from this one with --init-from."
                )
        return replace(self.options, **changes)


def _given(options: TrainOptions) -> dict[str, Any]:
    values = {f.name: getattr(options, f.name) for f in fields(TrainOptions) if getattr(options, f.name) != f.default}
    return {name: value for name, value in values.items() if name not in ("out_dir", "resume")}
