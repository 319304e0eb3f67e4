"""The GPT, written with public ops only.

B is the batch, T the time, C the width, H the heads, D = C / H a head's size, and V the vocabulary.
"""

from collections.abc import Mapping, Sequence

import numpy as np

from nanogpt_gpu import ops
from nanogpt_gpu.config import GPTConfig
from nanogpt_gpu.runtime.devices import Device, current_device
from nanogpt_gpu.tensors import Shape, Tensor
from nanogpt_gpu.weights import Weights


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
