"""One training step, recorded once and replayed."""

from dataclasses import dataclass
from typing import Literal

import numpy as np

from nanogpt_gpu.model import GPT
from nanogpt_gpu.optim import Optimizer, Setting
from nanogpt_gpu.registry import power_of_two
from nanogpt_gpu.replays import replay
from nanogpt_gpu.tape import Tape
from nanogpt_gpu.tensors import Tensor

# The embedding's and the head's learning rates, as multiples of the block matrices'. Both use AdamW.
TABLE_RATES = {"muon": {"embedding": 4.0, "head": 0.16}, "adamw": {"embedding": 50.0, "head": 2.0}}


@dataclass(frozen=True)
class Recipe:
    optimizer: Literal["muon", "adamw"]
    learning_rate: float
    weight_decay: float
    grad_clip: float


class Trainer:
    def __init__(self, model: GPT, recipe: Recipe, tokens_per_step: int, seed: int) -> None:
        self.model, self.seed = model, seed % 2**31
        blocks = Setting(recipe.learning_rate, recipe.weight_decay, recipe.optimizer)
        tables = {name: Setting(recipe.learning_rate * n) for name, n in TABLE_RATES[recipe.optimizer].items()}
        # The loss is a mean, so a logit's gradient is a probability over the tokens. This lifts even
        # a large vocabulary's probabilities out of f16's subnormal range.
        loss_scale = 16.0 * power_of_two(tokens_per_step) if model.packed_f16 else None
        settings = dict.fromkeys(model.weights, blocks) | tables
        optimizer = Optimizer(model.weights, settings, grad_clip=recipe.grad_clip, loss_scale=loss_scale)

        def learn(tokens: Tensor, targets: Tensor, seed: Tensor, rate: Tensor) -> None:
            with Tape() as tape:
                loss = model.loss(tokens, targets, seed)
            optimizer.step(tape, loss, rate)

        self.optimizer = optimizer
        self.learn = replay(learn, device=model.device)

    def step(self, windows: np.ndarray, step: int, rate: float) -> None:
        """Learn from `windows` (B, T + 1) of token ids, at `rate` times the full learning rate."""
        self.learn(windows[:, :-1], windows[:, 1:], np.array([self.seed, step], np.int32), np.array(rate, np.float32))
