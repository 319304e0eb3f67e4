"""The optimizer: clipping and loss scaling, then AdamW or Muon, all on the device."""

from collections.abc import Mapping
from dataclasses import dataclass
from itertools import groupby

from nanogpt_gpu.errors import UserError
from nanogpt_gpu.ops.shards import Sharded, joined
from nanogpt_gpu.optim.accumulating import accumulate
from nanogpt_gpu.optim.adamw import AdamW
from nanogpt_gpu.optim.control import Control
from nanogpt_gpu.optim.muon import Muon, stacks
from nanogpt_gpu.optim.segment import Segment, Setting
from nanogpt_gpu.tape import Tape
from nanogpt_gpu.tensors import Tensor
from nanogpt_gpu.weights import CHUNK, Bank, Weights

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
        """A weight without a setting is frozen: it gets no gradient and no state.

        `loss_scale` is where a dynamic scale starts; None leaves the loss unscaled, which suits f32.
        """
        for name, weight in weights.items():
            if isinstance(weight, Sharded) and name in settings and settings[name].rule == "muon":
                raise UserError(f"Muon needs all of {name} at once, more than this device can bind. Use adamw.")
        self.weights = weights
        self.flat_gradients: list[Tensor] = []
        self.rules: list[AdamW | Muon] = []
        for bank in weights.banks:
            for learns, names in groupby(bank.shapes, key=settings.__contains__):
                if learns:
                    self._add_neighbours(bank, {name: settings[name] for name in names}, betas)
        self.gradients = joined(rule.segment.views(rule.segment.gradients) for rule in self.rules)
        self.control = Control(self.flat_gradients, betas, grad_clip, loss_scale)

    def _add_neighbours(self, bank: Bank, settings: Mapping[str, Setting], betas: tuple[float, float]) -> None:
        flat = bank.values.new((sum(len(bank.chunks[name]) for name in settings), CHUNK))
        flat.assign(0.0)
        self.flat_gradients.append(flat)
        start = 0
        for rule, run_of_names in groupby(settings, key=lambda name: settings[name].rule):
            shapes = {name: bank.shapes[name] for name in run_of_names}
            for names in stacks(shapes) if rule == "muon" else [list(shapes)]:
                chunks = sum(len(bank.chunks[name]) for name in names)
                segment = Segment.of(bank, {n: settings[n] for n in names}, flat.view((chunks, CHUNK), start * CHUNK))
                self.rules.append(Muon(segment) if rule == "muon" else AdamW(segment, betas))
                start += chunks

    @property
    def state(self) -> dict[str, Tensor]:
        """All that the next step depends on, apart from the weights."""
        return self.control.state | joined(rule.state for rule in self.rules)

    def step(self, tape: Tape, loss: Tensor, rate: Tensor) -> None:
        """Move the weights down the gradient of `loss`, at `rate` times each one's learning rate."""
        self.gather(tape, loss)
        self.apply(loss, rate)

    def gather(self, tape: Tape, loss: Tensor, *, add: bool = False) -> None:
        """Put the gradient of the scaled `loss` in `gradients`, or `add` it to what they hold."""
        sources, into = [self.weights[name] for name in self.gradients], list(self.gradients.values())
        if not add:
            tape.gradient(loss, sources, upstream=self.control.loss_scale, into=into)
            return
        totals = dict(zip(sources, into, strict=True))
        tape.pass_gradients(loss, sources, self.control.loss_scale, to=lambda x, dx: accumulate(totals[x], dx))

    def apply(self, loss: Tensor, rate: Tensor) -> None:
        """Update from what `gradients` holds, or skip the step if any of that is not finite."""
        self.control.decide(loss, rate)
        for rule in self.rules:
            rule.update(self.control.orders)
