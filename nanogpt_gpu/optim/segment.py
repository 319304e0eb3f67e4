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
    places: list[tuple[range, Shape]]  # each weight's chunks and shape

    @classmethod
    def of(cls, bank: Bank, gradients: Tensor, settings: Mapping[str, Setting]) -> "Segment":
        spans = [bank.chunks[name] for name in settings]
        first, shape = spans[0].start, (spans[-1].stop - spans[0].start, CHUNK)
        rates = [[float(s.learning_rate), float(s.weight_decay)] for s in settings.values()]
        return cls(
            bank.values.view(shape, first * CHUNK),
            None if bank.packed is None else bank.packed.view(shape, first * CHUNK),
            gradients.view(shape, first * CHUNK),
            tensor(np.repeat(rates, [len(span) for span in spans], axis=0), device=gradients.device),
            [(range(s.start - first, s.stop - first), bank.shapes[n]) for n, s in zip(settings, spans, strict=True)],
        )
