"""One training step, recorded once and replayed."""

from typing import Any, NamedTuple

import numpy as np

from nanogpt_gpu.data.batches import IGNORED
from nanogpt_gpu.model import GPT
from nanogpt_gpu.optim import Optimizer
from nanogpt_gpu.registry import ceil_div, power_of_two
from nanogpt_gpu.replays import Replayed, replay
from nanogpt_gpu.runtime.recording import Plan
from nanogpt_gpu.tape import Tape
from nanogpt_gpu.tensors import Tensor, tensor
from nanogpt_gpu.training.ranks import ALONE, Ranks
from nanogpt_gpu.training.recipe import Recipe
from nanogpt_gpu.weights import Weights


class Call(NamedTuple):
    function: Replayed[None]
    arguments: tuple[Any, ...]


def learning_weights(model: GPT) -> Weights:
    return model.weights if model.attached is None else model.adapters[model.attached].weights


class Trainer:
    """Steps on batches of `shape` (B, T). However a batch is shared out and cut up, its gradient is the whole's."""

    def __init__(self, model: GPT, recipe: Recipe, shape: tuple[int, int], seed: int, ranks: Ranks = ALONE) -> None:
        self.model, self.recipe, self.shape, self.seed, self.ranks = model, recipe, shape, seed % 2**31, ranks
        weights = learning_weights(model)
        # The loss is a mean, so a logit's gradient is a probability over the tokens. This lifts even
        # a large vocabulary's probabilities out of f16's subnormal range.
        loss_scale = 16.0 * power_of_two(shape[0] * shape[1]) if model.packed_f16 else None
        settings = recipe.settings({name: weight.shape for name, weight in weights.items()})
        self.optimizer = Optimizer(weights, settings, grad_clip=recipe.grad_clip, loss_scale=loss_scale)
        self.share = ceil_div(shape[0], ranks.count)  # this rank's sequences
        self._loss = tensor(0.0, device=model.device)  # of the pieces so far
        self.split(self.share)

    @property
    def pieces(self) -> int:
        return ceil_div(self.share, self.rows)

    def split(self, most_rows: int, checkpoint: bool = False) -> None:
        """From now on, run equal pieces of at most `most_rows` sequences."""
        self.rows = ceil_div(self.share, ceil_div(self.share, most_rows))
        self.model.checkpoint = checkpoint
        # These close over the parts and not over `self`, so that a trainer's memory goes when it does.
        model, optimizer, smoothing = self.model, self.optimizer, self.recipe.label_smoothing
        total = self._loss

        def learn(tokens: Tensor, targets: Tensor, seed: Tensor, rate: Tensor) -> None:
            with Tape() as tape:
                loss = model.loss(tokens, targets, seed, label_smoothing=smoothing)
            optimizer.step(tape, loss, rate)

        def gather(tokens: Tensor, targets: Tensor, seed: Tensor, weight: Tensor, is_first: bool) -> None:
            with Tape() as tape:
                loss = model.loss(tokens, targets, seed, label_smoothing=smoothing) * weight
            if is_first and model.checkpoint:  # adding to zeros needs less memory for a weight that is used often
                for flat in optimizer.flat_gradients:
                    flat.assign(0.0)
            optimizer.gather(tape, loss, add=not is_first or model.checkpoint)
            total.assign(loss if is_first else total + loss)

        self._learn, self._gather = (replay(f, device=model.device) for f in (learn, gather))
        self._apply = replay(lambda rate: optimizer.apply(total, rate), device=model.device)

    def step(self, tokens: np.ndarray, targets: np.ndarray, step: int, rate: float) -> None:
        """Learn from the whole batch, at `rate` times the full learning rate."""
        *gathering, updating = self._calls(tokens, targets, step, rate)
        for function, arguments in gathering:
            function(*arguments)
        self.ranks.sum([*self.optimizer.flat_gradients, self._loss])
        updating.function(*updating.arguments)

    def plans(self) -> list[Plan]:
        """What a step will run on a GPU. Asking for it runs nothing, and takes no memory for activations."""
        tokens, targets = np.zeros((2, *self.shape), np.int32)
        return [function.plan(*arguments) for function, arguments in self._calls(tokens, targets, 0, 0.0)]

    def _calls(self, tokens: np.ndarray, targets: np.ndarray, step: int, rate: float) -> list[Call]:
        """The replays that make up a step. The last one moves the weights."""
        share_of_rate = np.array(rate, np.float32)
        if self.pieces == self.ranks.count == 1 and not self.model.checkpoint:
            return [Call(self._learn, (tokens, targets, np.array([self.seed, step], np.int32), share_of_rate))]

        calls: list[Call] = []
        counted, start = max(1, int((targets != IGNORED).sum())), self.ranks.index * self.share
        for first in range(start, start + self.share, self.rows):
            rows = np.arange(first, first + self.rows)
            is_ours = rows < min(
                start + self.share, len(tokens)
            )  # the last piece is filled with rows that do not count
            labels = np.where(is_ours[:, None], targets.take(rows, 0, mode="clip"), IGNORED)
            weight = np.array((labels != IGNORED).sum() / counted, np.float32)
            seed = np.array([self.seed, step, first], np.int32)
            calls.append(Call(self._gather, (tokens.take(rows, 0, mode="clip"), labels, seed, weight, not calls)))
        return [*calls, Call(self._apply, (share_of_rate,))]
