"""The GPT, written with public ops only.

B is the batch, T the time, C the width, H the heads, D a head's size, and V the vocabulary.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from nanogpt_gpu import ops
from nanogpt_gpu.checkpointing import checkpoint
from nanogpt_gpu.config import GPTConfig
from nanogpt_gpu.errors import UserError
from nanogpt_gpu.lora import Adaptable
from nanogpt_gpu.ops.sequence_loss import loss_by_sequence
from nanogpt_gpu.runtime.devices import Device, current_device
from nanogpt_gpu.tensors import Shape, Tensor, tensor
from nanogpt_gpu.weights import Weights


@dataclass(frozen=True)
class Call:
    """What one pass through the model is for. Training has a `seed`; decoding a `cache` of `past_len` tokens."""

    seed: Tensor | None = None
    cache: Sequence[ops.KVCache] | None = None
    past_len: Tensor | None = None

    def dropout(self, rate: float, site: int) -> ops.Dropout | None:
        return None if self.seed is None else ops.Dropout(rate, self.seed, site)


class GPT(Adaptable):
    """Pre-norm blocks; by default with RMSNorm, RoPE, normed queries and keys, ReLU squared, and no biases.

    `w.get(name)` is None for a weight that the architecture lacks, and the ops then leave it out.
    """

    def __init__(
        self,
        config: GPTConfig,
        weights: Mapping[str, np.ndarray] | None = None,
        *,
        packed_f16: bool = False,
        device: Device | None = None,
        seed: int = 0,
    ) -> None:
        super().__init__()
        self.config = config
        self.packed_f16 = packed_f16
        self.device = device or current_device()
        self.weights = Weights(
            weights or initial_weights(config, seed), self.device, packed_f16, config.weight_shapes()
        )
        self.checkpoint = False  # whether the backward pass runs each block again, to save memory
        self.rope = self.window_rope = None
        if config.position == "rope":
            size = (config.rotary_dim, config.block_size)
            self.rope = ops.RopeCache(*size, config.rope_theta, config.rope_scaling)
            self.window_rope = ops.RopeCache(*size, config.window_rope_theta) if config.window_rope_theta else self.rope

    def __call__(
        self,
        tokens: Tensor,
        seed: Tensor | None = None,
        cache: Sequence[ops.KVCache] | None = None,
        past_len: Tensor | None = None,
        *,
        last_only: bool = False,
    ) -> Tensor:
        """The logits (B, T, V) of the token that follows each of `tokens` (B, T); with `last_only`, (B, 1, V).

        Training passes `seed`, which turns dropout on. Decoding passes a `cache` that holds `past_len` tokens.
        """
        x = self.residual_stream(tokens, Call(seed, cache, past_len))
        return self.unembed(x[:, -1:] if last_only and tokens.width > 1 else x)

    def residual_stream(self, tokens: Tensor, call: Call) -> Tensor:
        config = self.config
        self._check(tokens, call)
        x = self.embed(tokens, call)  # (B, T, C), which each block adds to
        for layer in range(config.n_layer):
            y = (checkpoint(self.block) if self.checkpoint else self.block)(x, layer, call)
            skip = config.layer_drop and call.dropout(config.layer_drop, 3 * config.n_layer + 1 + layer)
            x = x + ops.drop_sequences(y - x, skip) if skip else y
        return x

    def embed(self, tokens: Tensor, call: Call) -> Tensor:
        config = self.config
        x = ops.embedding(self.layer("embedding"), tokens, packed_f16=self.packed_f16 and not config.wide_residual)
        if config.position == "learned":
            positions = tensor(np.arange(tokens.width), device=self.device)  # (T,)
            x = x + ops.embedding(
                self.layer("positions"), positions if call.past_len is None else positions + call.past_len
            )
        if config.embedding_norm:
            x = ops.rms_norm(x, eps=config.norm_eps)
        return ops.dropout(x, call.dropout(config.dropout, 0))  # (B, T, C)

    def block(self, x: Tensor, layer: int, call: Call) -> Tensor:
        return self.mlp(self.attend(x, layer, call), layer, call)

    def attend(self, x: Tensor, layer: int, call: Call) -> Tensor:
        """Each position gathers from those before it, and adds that to `x`."""
        config, w, block = self.config, self.weights, f"blocks.{layer}."
        q, k, v = ops.qkv(self.norm(x, block + "attention"), self.layer(block + "qkv"), config.n_head, config.kv_heads)
        # q is (B, H, T, D). Groups of its heads may share a head of k and v.

        if config.qk_norm == "gain":
            q, k = (ops.rms_norm(y, w[block + gain], config.norm_eps) for y, gain in ((q, "q_gain"), (k, "k_gain")))
        eps = config.norm_eps if config.qk_norm == "plain" else None  # without a gain, the norm rides in the rotation
        alibi, window = config.position == "alibi", config.window_of(layer)
        rope = self.window_rope if window else self.rope

        if call.cache is None or call.past_len is None:
            q, k = ops.rope_qk(q, k, rope, norm_eps=eps)
            dropout = call.dropout(config.attention_dropout, 3 * layer + 1)
            y = ops.attention(q, k, v, alibi=alibi, window=window, dropout=dropout, merge_heads=True)  # (B, T, H D)
        else:  # the same, with earlier k and v
            y = call.cache[layer].attend(q, k, v, rope, call.past_len, eps, alibi=alibi, window=window)

        dropout = call.dropout(config.dropout, 3 * layer + 2)
        return ops.linear(y, self.layer(block + "out"), dropout=dropout, residual=x, packed_f16=x.packed_f16)

    def mlp(self, x: Tensor, layer: int, call: Call) -> Tensor:
        """Each position works on what it has gathered, and adds the result to `x`."""
        config, block = self.config, f"blocks.{layer}."
        return ops.mlp(
            self.norm(x, block + "mlp"),
            self.layer(block + "up"),  # to (B, T, hidden)
            self.layer(block + "down"),  # and back to (B, T, C)
            config.activation,
            gate=self.layer(block + "gate") if config.gated else None,
            dropout=call.dropout(config.dropout, 3 * layer + 3),
            residual=x,
            packed_f16=x.packed_f16,
        )

    def unembed(self, x: Tensor) -> Tensor:
        config = self.config
        head = self.layer("embedding")._replace(transposed=True) if config.tied_head else self.layer("head")
        logits = ops.linear(self.norm(x, "final"), head)  # (B, T, V)
        return ops.softcap(logits, config.logit_softcap) if config.logit_softcap else logits

    def norm(self, x: Tensor, name: str) -> Tensor | ops.Normed:
        w, eps = self.weights, self.config.norm_eps
        if self.config.norm == "layer":
            return ops.layer_norm(x, w.get(f"{name}_gain"), w.get(f"{name}_shift"), eps, packed_f16=self.packed_f16)
        return ops.Normed(x, eps, w.get(f"{name}_gain"), self.packed_f16)  # RMSNorm, left to the product that takes it

    def layer(self, name: str) -> ops.Affine:
        """A matrix, with its bias and what the attached adapter adds to it."""
        return ops.Affine(self.weights[name], self.weights.get(f"{name}_bias"), self.low_rank(name))

    def loss(
        self, tokens: Tensor, targets: Tensor, seed: Tensor | None = None, *, label_smoothing: float = 0.0
    ) -> Tensor:
        """The mean cross-entropy in nats, over the targets that are not -1."""
        logits_outweigh_a_block = self.config.vocab_size > 4 * self.config.hidden_size
        if self.checkpoint and logits_outweigh_a_block and type(self).__call__ is GPT.__call__:
            return loss_by_sequence(self.unembed, self.residual_stream(tokens, Call(seed)), targets, label_smoothing)
        return ops.cross_entropy(self(tokens, seed), targets, label_smoothing=label_smoothing)

    def score(self, tokens: Tensor, targets: Tensor) -> tuple[Tensor, Tensor]:
        """The loss, and the likeliest token at each position, (B, T)."""
        logits = self(tokens)
        return ops.cross_entropy(logits, targets), ops.argmax(logits)

    def new_cache(self, batch: int, capacity: int | None = None) -> list[ops.KVCache]:
        """Room for the keys and values of `capacity` tokens; by default, of a whole context."""
        config = self.config
        shape = (batch, config.kv_heads, min(capacity or config.block_size, config.block_size), config.head_size)
        return [ops.KVCache(shape, self.device, self.packed_f16) for _ in range(config.n_layer)]

    @property
    def parameter_count(self) -> int:
        return sum(weight.size for weight in self.weights.values())

    def __repr__(self) -> str:
        c = self.config
        adapters = "".join(f", LoRA {name!r}{' attached' * (name == self.attached)}" for name in self.adapters)
        return (
            f"{type(self).__name__}({c.n_layer} layers, {c.n_head} heads, width {c.n_embd}, context {c.block_size}, "
            f"vocabulary {c.vocab_size}, {self.parameter_count:,} parameters, "
            f"{'packed f16' if self.packed_f16 else 'f32'} on {self.device.name}{adapters})"
        )

    def _check(self, tokens: Tensor, call: Call) -> None:
        if not isinstance(tokens, Tensor) or tokens.ndim != 2:
            raise UserError("A GPT takes token ids as a tensor (batch, time). Make one with `ng.tensor([ids])`.")
        if tokens.width > self.config.block_size and self.config.position != "alibi":
            raise UserError(f"The model sees at most {self.config.block_size} tokens at once, and got {tokens.width}.")
        if (call.cache is None) != (call.past_len is None):
            raise UserError("A cache and its past_len go together: give both or neither.")


def initial_weights(config: GPTConfig, seed: int) -> dict[str, np.ndarray]:
    """What writes to the residual stream or the logits starts at zero, so each block starts as the identity.

    A tied head cannot start at zero. It starts small, as GPT-2's does, and the blocks then write enough to
    keep the model from predicting the token that it has just read.
    """
    rng = np.random.default_rng(seed)
    table_std = 1.0 if not config.tied_head else 1 / config.n_embd if config.embedding_norm else 0.02

    def draw(name: str, shape: Shape) -> np.ndarray:
        if name in ("embedding", "positions"):
            return rng.standard_normal(shape, np.float32) * table_std
        if name.endswith(("qkv", "gate", "up")):
            return np.asarray((2 * rng.random(shape, np.float32) - 1) * shape[0] ** -0.5)
        if name.endswith(("out", "down")) and config.tied_head:
            return np.asarray(rng.standard_normal(shape, np.float32) * (0.02 / (2 * config.n_layer) ** 0.5))
        return np.full(shape, name.endswith("gain"), np.float32)

    return {name: draw(name, shape) for name, shape in config.weight_shapes().items()}
