"""LoRA: a frozen matrix W acts as `W + alpha / rank * a @ b`, and only the thin `a` and `b` learn."""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from fnmatch import fnmatchcase

import numpy as np

from nanogpt_gpu.config import GPTConfig
from nanogpt_gpu.errors import UserError
from nanogpt_gpu.ops import LowRank
from nanogpt_gpu.ops.matmul.kernel import product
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

    def low_rank(self, name: str) -> LowRank | None:
        """What the adapter adds to the matrix `name`."""
        a = self.weights.get(f"{name}.a")
        return None if a is None else LowRank(a, self.weights[f"{name}.b"], self.config.scale)


class Adaptable:
    """The part of a GPT that keeps adapters by name. One of them at most is attached, and acts."""

    config: GPTConfig
    weights: Weights
    device: Device
    packed_f16: bool

    def __init__(self) -> None:
        self.adapters: dict[str, Lora] = {}
        self.attached: str | None = None
        self.revision = 0  # changes whenever recorded launches would go stale

    def add_lora(
        self, name: str, config: LoraConfig, arrays: Mapping[str, np.ndarray] | None = None, seed: int = 0
    ) -> Lora:
        """A new adapter, not yet attached. Without `arrays` each `b` starts at zero, so that it changes nothing."""
        if not isinstance(name, str) or not name:
            raise UserError(f"An adapter's name must be some text, not {name!r}.")
        if name in self.adapters:
            raise UserError(f"The model already has an adapter named {name!r}. Choose another name.")
        shapes, rng = config.weight_shapes(self.config), np.random.default_rng(seed)
        if arrays is None:
            arrays = {
                part: rng.uniform(-1, 1, shape) * shape[0] ** -0.5 if part.endswith(".a") else np.zeros(shape)
                for part, shape in shapes.items()
            }
        self.adapters[name] = Lora(config, Weights(arrays, self.device, self.packed_f16, shapes))
        return self.adapters[name]

    def attach(self, name: str) -> None:
        if name not in self.adapters:
            raise UserError(f"The model has no adapter named {name!r}. It has {', '.join(self.adapters) or 'none'}.")
        self.attached = name
        self.revision += 1

    def detach(self) -> None:
        self.attached = None
        self.revision += 1

    def merge(self) -> None:
        """Add the attached adapter to the weights for good, and forget it. The model's results stay the same."""
        if self.attached is None:
            raise UserError("No adapter is attached, so there is nothing to merge. Call attach(name) first.")
        for name, weight in self.weights.items():
            if (change := self.low_rank(name)) is not None:
                a, b, scale = change
                weight.assign(product(weight.new(), a, b, addend=weight, scales=(scale, 1.0)))
        del self.adapters[self.attached]
        self.detach()

    def low_rank(self, name: str) -> LowRank | None:
        return None if self.attached is None else self.adapters[self.attached].low_rank(name)
