"""What a user can say about a run. This module loads nothing heavy, since `--help` reads it."""

import math
from dataclasses import dataclass, fields
from numbers import Integral, Real
from typing import Literal

from nanogpt_gpu.errors import UserError
from nanogpt_gpu.training.presets import PRESETS, PresetName


@dataclass(frozen=True, kw_only=True)
class DeviceOptions:
    device: str | None = None
    """auto (the default), gpu, software, cpu, or part of an adapter's name."""
    kernels: Literal["auto", "portable"] = "auto"
    """portable does without subgroup matrices."""
    precision: Literal["f16", "f32"] | None = None
    """Of the activations. By default f16 on a GPU and f32 on the CPU."""


@dataclass(frozen=True, kw_only=True)
class TrainOptions(DeviceOptions):
    out_dir: str | None = None
    """The run's folder. By default a new one under runs/."""
    preset: PresetName | None = None
    """A shape and a batch size, which the next five options override."""
    n_layer: int | None = None
    """Transformer blocks."""
    n_head: int | None = None
    """Attention heads in a block."""
    n_embd: int | None = None
    """The width."""
    block_size: int | None = None
    """The context, in tokens."""
    batch_size: int | None = None
    """Sequences in a step."""
    max_iters: int | None = None
    """Steps."""
    optimizer: Literal["muon", "adamw"] | None = None
    """For the blocks' matrices. By default Muon, or AdamW if a learning rate is given."""
    learning_rate: float | None = None
    """The peak rate of the blocks' matrices. The embedding's and the head's scale with it."""
    weight_decay: float | None = None
    """Of the blocks' matrices."""
    dropout: float | None = None
    """On the embedding and on each block's outputs."""
    attention_dropout: float | None = None
    """On the attention probabilities."""
    grad_clip: float = 1.0
    """The largest norm of the gradient; 0 turns clipping off."""
    eval_interval: int | None = None
    """Steps between scorings of the held-out text."""
    encoding: str = "utf-8"
    """Of the text files."""
    seed: int = 1337
    """One seed on one device gives the same weights every time."""

    def __post_init__(self) -> None:
        for field in fields(self):
            name, value = field.name, getattr(self, field.name)
            if value is None:
                continue
            if isinstance(value, Real):  # a sweep in a notebook gives NumPy's numbers
                value = int(value) if isinstance(value, Integral) else float(value)
                object.__setattr__(self, name, value)
            if name in COUNTS and not (isinstance(value, int) and value >= COUNTS[name]):
                raise UserError(f"{name} must be a whole number of at least {COUNTS[name]}, not {value!r}.")
            if name in AMOUNTS and not (isinstance(value, int | float) and 0 <= value < math.inf):
                raise UserError(f"{name} must be a number, 0 or more, not {value!r}.")
            if name in CHOICES and value not in CHOICES[name]:
                raise UserError(f"{name} must be one of {', '.join(CHOICES[name])}, not {value!r}.")
        if self.learning_rate == 0:
            raise UserError("learning_rate must be above 0, or nothing is learnt.")


COUNTS = {"seed": 0} | dict.fromkeys(
    ("n_layer", "n_head", "n_embd", "block_size", "batch_size", "max_iters", "eval_interval"), 1
)
AMOUNTS = ("learning_rate", "weight_decay", "dropout", "attention_dropout", "grad_clip")
CHOICES = {"preset": tuple(PRESETS), "optimizer": ("muon", "adamw")}
