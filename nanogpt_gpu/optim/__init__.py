"""The optimizer: clipping and loss scaling, then AdamW or Muon, all on the device."""

from collections.abc import Mapping
from dataclasses import dataclass
from itertools import groupby

from nanogpt_gpu.optim.adamw import AdamW
from nanogpt_gpu.optim.control import Control
from nanogpt_gpu.optim.muon import Muon
from nanogpt_gpu.optim.segment import Segment, Setting
from nanogpt_gpu.tape import Tape
from nanogpt_gpu.tensors import Tensor
from nanogpt_gpu.weights import Weights

__all__ = ["Optimizer", "Schedule", "Setting"]


@dataclass(frozen=True)
class Schedule:
    """The share of the full learning rate: a linear warm-up, a plateau, and a linear decay towards zero."""

    steps: int
    warmup: int
    decay_share: float = 0.7

    def __call__(self, step: int) -> float:
        return min(1.0, (step + 1) / max(self.warmup, 1), (1 - step / self.steps) / self.decay_share)


class Optimizer:
    def __init__(
        self,
        weights: Weights,
        settings: Mapping[str, Setting],
        *,
        betas: tuple[float, float] = (0.9, 0.99),
        grad_clip: float = 1.0,
        loss_scale: float | None = None,
    ) -> None:
        """`loss_scale` is where a dynamic scale starts; None leaves the loss unscaled, which suits f32."""
        self.weights = weights
        self.flat_gradients = [bank.values.filled(0.0) for bank in weights.banks]
        self.gradients: dict[str, Tensor] = {}
        self.rules: list[AdamW | Muon] = []
        for bank, flat in zip(weights.banks, self.flat_gradients, strict=True):
            self.gradients |= bank.views(flat)
            for rule, names in groupby(bank.shapes, key=lambda name: settings[name].rule):
                segment = Segment.of(bank, flat, {name: settings[name] for name in names})
                self.rules.append(Muon(segment) if rule == "muon" else AdamW(segment, betas))
        self.control = Control(self.flat_gradients, betas, grad_clip, loss_scale)

    def step(self, tape: Tape, loss: Tensor, rate: Tensor) -> None:
        """Move the weights down the gradient of `loss`, at `rate` times each one's learning rate."""
        into = [self.gradients[name] for name in self.weights]
        tape.gradient(loss, list(self.weights.values()), upstream=self.control.loss_scale, into=into)
        self.apply(loss, rate)

    def apply(self, loss: Tensor, rate: Tensor) -> None:
        """Update from what `gradients` holds, or skip the step if any of that is not finite."""
        self.control.decide(loss, rate)
        for rule in self.rules:
            rule.update(self.control.orders)
