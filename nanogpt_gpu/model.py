"""The GPT, written with public ops only.

B is the batch, T the time, C the width, H the heads, D = C / H a head's size, and V the vocabulary.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from nanogpt_gpu import ops
from nanogpt_gpu.errors import UserError
from nanogpt_gpu.ops.attention import LARGEST_HEAD
from nanogpt_gpu.runtime.devices import Device, current_device
from nanogpt_gpu.tensors import Shape, Tensor
from nanogpt_gpu.weights import Weights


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


def initial_weights(config: GPTConfig, seed: int) -> dict[str, np.ndarray]:
    """What writes to the residual stream or the logits starts at zero, so each block starts as the identity."""
    rng = np.random.default_rng(seed)

    def draw(name: str, shape: Shape) -> np.ndarray:
        if name == "embedding":
            return rng.standard_normal(shape, np.float32)
        if name.endswith(("qkv", "up")):
            return np.asarray((2 * rng.random(shape, np.float32) - 1) * shape[0] ** -0.5)
        return np.zeros(shape, np.float32)

    return {name: draw(name, shape) for name, shape in config.weight_shapes().items()}


class GPT:
    """Pre-norm blocks with RMSNorm, RoPE, normed queries and keys, ReLU squared, and no biases."""

    def __init__(
        self,
        config: GPTConfig,
        weights: Mapping[str, np.ndarray] | None = None,
        *,
        packed_f16: bool = False,
        device: Device | None = None,
        seed: int = 0,
    ) -> None:
        self.config = config
        self.packed_f16 = packed_f16
        self.device = device or current_device()
        arrays = weights or initial_weights(config, seed)
        self.weights = Weights({name: arrays[name] for name in config.weight_shapes()}, self.device, packed_f16)
        self.rope = ops.RopeCache(config.head_size // 2 * 2, config.block_size, config.rope_theta)

    def __call__(
        self,
        tokens: Tensor,
        seed: Tensor | None = None,
        cache: Sequence[ops.KVCache] | None = None,
        past_len: Tensor | None = None,
    ) -> Tensor:
        """The logits (B, T, V) of the token that follows each of `tokens` (B, T).

        Training passes `seed`, which turns dropout on. Decoding passes a `cache` that holds `past_len` tokens.
        """
        config, w = self.config, self.weights

        def dropout(rate: float, site: int) -> ops.Dropout | None:
            return None if seed is None else ops.Dropout(rate, seed, site)

        def norm(x: Tensor) -> ops.Normed:
            return ops.Normed(x, config.norm_eps)  # RMSNorm, left to the product that takes it

        x = ops.embedding(w["embedding"], tokens, packed_f16=self.packed_f16)  # (B, T, C)
        x = ops.dropout(ops.rms_norm(x, eps=config.norm_eps), dropout(config.dropout, 0))

        for i in range(config.n_layer):
            qkv, out, up, down = (w[f"blocks.{i}.{kind}"] for kind in ("qkv", "out", "up", "down"))

            # Attention: each position gathers from those before it.
            q, k, v = ops.qkv(norm(x), qkv, config.n_head)  # each (B, H, T, D)
            if cache is None or past_len is None:
                q, k = ops.rope_qk(q, k, self.rope, norm_eps=config.norm_eps)
                y = ops.attention(q, k, v, dropout=dropout(config.attention_dropout, 3 * i + 1), merge_heads=True)
            else:
                y = cache[i].attend(q, k, v, self.rope, past_len, config.norm_eps)  # the same, with earlier k and v
            x = ops.linear(y, out, dropout=dropout(config.dropout, 3 * i + 2), residual=x)  # (B, T, C)

            # The MLP: each position works on what it has gathered.
            x = ops.mlp(norm(x), up, down, "relu2", dropout=dropout(config.dropout, 3 * i + 3), residual=x)

        return ops.linear(norm(x), w["head"])  # (B, T, V)

    def loss(self, tokens: Tensor, targets: Tensor, seed: Tensor | None = None) -> Tensor:
        """The mean cross-entropy in nats, over the targets that are not -1."""
        return ops.cross_entropy(self(tokens, seed), targets)

    def new_cache(self, batch: int) -> list[ops.KVCache]:
        shape = (batch, self.config.n_head, self.config.block_size, self.config.head_size)
        return [ops.KVCache(shape, self.device, self.packed_f16) for _ in range(self.config.n_layer)]

    @property
    def parameter_count(self) -> int:
        return sum(weight.size for weight in self.weights.values())
