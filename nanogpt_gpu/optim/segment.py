"""Neighbouring weights that one update rule treats as a single flat tensor."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Literal

import numpy as np

from nanogpt_gpu.tensors import Shape, Tensor, tensor
from nanogpt_gpu.weights import CHUNK, Bank


@dataclass(frozen=True)
class Setting:
    """How one weight learns."""

    learning_rate: float
    weight_decay: float = 0.0
    rule: Literal["adamw", "muon"] = "adamw"


@dataclass(frozen=True)
class Segment:
    values: Tensor  # (chunks, CHUNK), like `packed` and `gradients`
    packed: Tensor | None
    gradients: Tensor
    rates: Tensor  # (chunks, 2): the learning rate and the weight decay
    places: dict[str, tuple[range, Shape]]  # each weight's chunks and shape

    @classmethod
    def of(cls, bank: Bank, settings: Mapping[str, Setting], gradients: Tensor) -> "Segment":
        spans = [bank.chunks[name] for name in settings]
        first = spans[0].start
        rates = [[float(s.learning_rate), float(s.weight_decay)] for s in settings.values()]
        return cls(
            bank.values.view(gradients.shape, first * CHUNK),
            None if bank.packed is None else bank.packed.view(gradients.shape, first * CHUNK),
            gradients,
            tensor(np.repeat(rates, [len(span) for span in spans], axis=0), device=gradients.device),
            {n: (range(s.start - first, s.stop - first), bank.shapes[n]) for n, s in zip(settings, spans, strict=True)},
        )

    def views(self, flat: Tensor, prefix: str = "") -> dict[str, Tensor]:
        """Each weight's part of a tensor that is laid out as this segment."""
        return {prefix + name: flat.view(shape, chunks.start * CHUNK) for name, (chunks, shape) in self.places.items()}
