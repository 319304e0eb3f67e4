"""LoRA: a frozen matrix W acts as `W + alpha / rank * a @ b`, and only the thin `a` and `b` learn."""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from fnmatch import fnmatchcase

import numpy as np

from nanogpt_gpu.config import GPTConfig
from nanogpt_gpu.errors import UserError
from nanogpt_gpu.runtime.devices import Device
from nanogpt_gpu.tensors import Shape
from nanogpt_gpu.weights import Weights


@dataclass(frozen=True)
class LoraConfig:
    rank: int = 8
    alpha: float = 16.0
    targets: tuple[str, ...] = ("blocks.*",)  # globs over the names of the model's matrices

    def __post_init__(self) -> None:
        if not isinstance(self.rank, int | np.integer) or self.rank < 1:
            raise UserError(f"A LoRA's rank must be a whole number of at least 1, not {self.rank}.")
        if not isinstance(self.alpha, int | float | np.number) or not 0 < self.alpha < math.inf:
            raise UserError(f"A LoRA's alpha must be a positive number, not {self.alpha}.")
        targets = (self.targets,) if isinstance(self.targets, str) else self.targets
        if not isinstance(targets, list | tuple) or not targets or not all(isinstance(glob, str) for glob in targets):
            raise UserError(f'A LoRA\'s targets must be globs such as "blocks.*.qkv", not {self.targets!r}.')
        for name, value in (("rank", int(self.rank)), ("alpha", float(self.alpha)), ("targets", tuple(targets))):
            object.__setattr__(self, name, value)

    @property
    def scale(self) -> float:
        return self.alpha / self.rank

    def adapted(self, model: GPTConfig) -> dict[str, Shape]:
        """The model's matrices that the targets name."""
        matrices = {name: shape for name, shape in model.weight_shapes().items() if len(shape) == 2}
        for glob in self.targets:
            if not any(fnmatchcase(name, glob) for name in matrices):
                kinds = dict.fromkeys("blocks.*." + name.split(".")[2] if "." in name else name for name in matrices)
                raise UserError(f"The LoRA target {glob!r} names no matrix. This model has {', '.join(kinds)}.")
        return {name: shape for name, shape in matrices.items() if any(fnmatchcase(name, g) for g in self.targets)}

    def weight_shapes(self, model: GPTConfig) -> dict[str, Shape]:
        shapes: dict[str, Shape] = {}
        for name, (rows, columns) in self.adapted(model).items():
            shapes |= {f"{name}.a": (rows, self.rank), f"{name}.b": (self.rank, columns)}
        return shapes


@dataclass(frozen=True)
class Lora:
    config: LoraConfig
    weights: Weights

    @classmethod
    def build(
        cls,
        config: LoraConfig,
        model: GPTConfig,
        arrays: Mapping[str, np.ndarray] | None,
        device: Device,
        packed_f16: bool,
        seed: int,
    ) -> "Lora":
        """Without `arrays`, each `b` starts at zero, so that a new adapter changes nothing."""
        shapes, rng = config.weight_shapes(model), np.random.default_rng(seed)
        if arrays is None:
            arrays = {
                name: rng.uniform(-1, 1, shape) * shape[0] ** -0.5 if name.endswith(".a") else np.zeros(shape)
                for name, shape in shapes.items()
            }
        return cls(config, Weights(arrays, device, packed_f16, shapes))

    def change(self, name: str) -> np.ndarray:
        """What the adapter adds to the matrix `name`."""
        return np.asarray(self.config.scale * self.weights[f"{name}.a"].numpy() @ self.weights[f"{name}.b"].numpy())
