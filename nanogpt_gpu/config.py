"""A GPT's shape and architecture, and the weights that follow from them."""

from dataclasses import dataclass

import numpy as np

from nanogpt_gpu.errors import UserError
from nanogpt_gpu.ops.attention import LARGEST_HEAD
from nanogpt_gpu.tensors import Shape


@dataclass(frozen=True)
class GPTConfig:
    vocab_size: int
    block_size: int
    n_layer: int
    n_head: int
    n_embd: int
    dropout: float = 0.0
    attention_dropout: float = 0.0
    norm_eps: float = 1e-8
    rope_theta: float = 10000.0

    def __post_init__(self) -> None:
        for name in ("vocab_size", "block_size", "n_layer", "n_head", "n_embd"):
            size = getattr(self, name)
            if not isinstance(size, int | np.integer) or size < 1:
                raise UserError(f"{name} must be a whole number of at least 1, not {size}.")
            object.__setattr__(self, name, int(size))
        for name in ("dropout", "attention_dropout"):
            if not 0 <= getattr(self, name) < 1:
                raise UserError(f"{name} must be at least 0 and below 1, not {getattr(self, name)}.")
        if self.n_embd % self.n_head:
            raise UserError(
                f"n_embd ({self.n_embd}) must be a multiple of n_head ({self.n_head}), since the heads share "
                f"the width equally. Try n_embd {-(-self.n_embd // self.n_head) * self.n_head}."
            )
        if not 2 <= self.head_size <= LARGEST_HEAD:
            raise UserError(f"A head's size, n_embd / n_head, must be from 2 to {LARGEST_HEAD}, not {self.head_size}.")

    @property
    def head_size(self) -> int:
        return self.n_embd // self.n_head

    def weight_shapes(self) -> dict[str, Shape]:
        """Matrices are (in, out). Those of one kind are neighbours, so an optimizer can take them together."""
        C, V = self.n_embd, self.vocab_size
        block = {"qkv": (C, 3 * C), "out": (C, C), "up": (C, 4 * C), "down": (4 * C, C)}
        blocks = {f"blocks.{i}.{kind}": shape for kind, shape in block.items() for i in range(self.n_layer)}
        return {"embedding": (V, C), "head": (C, V), **blocks}
