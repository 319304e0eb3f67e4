"""The default GPT in plain PyTorch: the reference for the `peers` tests, and the rival in speed comparisons."""

from collections.abc import Mapping
from typing import Self

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional as F

from nanogpt_gpu.config import GPTConfig


def norm(x: Tensor, eps: float) -> Tensor:
    return F.rms_norm(x, x.shape[-1:], eps=eps)


def rotate(x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
    """RoPE on neighbouring features of `x` (B, T, H, D). An odd last feature passes through."""
    rotary_dim = 2 * cos.shape[-1]
    even, odd = x[..., :rotary_dim].unflatten(-1, (-1, 2)).unbind(-1)
    rotated = torch.stack([even * cos - odd * sin, even * sin + odd * cos], -1).flatten(-2).type_as(x)
    return rotated if rotary_dim == x.shape[-1] else torch.cat([rotated, x[..., rotary_dim:]], -1)


class Block(nn.Module):
    def __init__(self, config: GPTConfig) -> None:
        super().__init__()
        self.config, width = config, config.n_embd
        self.qkv = nn.Linear(width, 3 * width, bias=False)
        self.out = nn.Linear(width, width, bias=False)
        self.up = nn.Linear(width, 4 * width, bias=False)
        self.down = nn.Linear(4 * width, width, bias=False)
        self.dropout = nn.Dropout(config.dropout)

    def forward(self, x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
        config, eps = self.config, self.config.norm_eps
        q, k, v = self.qkv(norm(x, eps)).unflatten(-1, (3, config.n_head, -1)).unbind(2)  # each (B, T, H, D)
        q, k = rotate(norm(q, eps), cos, sin).type_as(v), rotate(norm(k, eps), cos, sin).type_as(v)
        y = F.scaled_dot_product_attention(
            q.transpose(1, 2),
            k.transpose(1, 2),
            v.transpose(1, 2),
            dropout_p=config.attention_dropout if self.training else 0.0,
            is_causal=True,
        )
        x = x + self.dropout(self.out(y.transpose(1, 2).flatten(2)))
        return x + self.dropout(self.down(F.relu(self.up(norm(x, eps))).square()))


class TorchGPT(nn.Module):
    """Its modules carry the names of nanogpt-gpu's weights."""

    cos: Tensor
    sin: Tensor

    def __init__(self, config: GPTConfig) -> None:
        super().__init__()
        self.config = config
        self.embedding = nn.Embedding(config.vocab_size, config.n_embd)
        self.dropout = nn.Dropout(config.dropout)
        self.blocks = nn.ModuleList(Block(config) for _ in range(config.n_layer))
        self.head = nn.Linear(config.n_embd, config.vocab_size, bias=False)
        pairs = config.head_size // 2
        frequencies = config.rope_theta ** -(torch.arange(pairs, dtype=torch.float64) / pairs)
        angles = torch.arange(config.block_size)[:, None, None] * frequencies  # (T, 1, pairs)
        self.register_buffer("cos", angles.cos().float(), persistent=False)
        self.register_buffer("sin", angles.sin().float(), persistent=False)

    def forward(self, tokens: Tensor, targets: Tensor | None = None) -> Tensor:
        """The logits (B, T, V) or, given `targets`, the mean loss over those that are not -1."""
        time, eps = tokens.shape[1], self.config.norm_eps
        x = self.dropout(norm(self.embedding(tokens), eps))
        for block in self.blocks:
            x = block(x, self.cos[:time], self.sin[:time])
        logits = self.head(norm(x, eps))
        return logits if targets is None else F.cross_entropy(logits.flatten(0, 1), targets.flatten(), ignore_index=-1)

    def load_weights(self, weights: Mapping[str, np.ndarray]) -> Self:
        """Take the arrays of `GPT.weights.numpy()` or of `initial_weights`."""
        self.load_state_dict({f"{name}.weight": _swap_layout(name, torch.tensor(x)) for name, x in weights.items()})
        return self

    def arrays(self, *, gradients: bool = False) -> dict[str, np.ndarray]:
        """The weights, or their gradients, under nanogpt-gpu's names and in its layout."""
        named = {name.removesuffix(".weight"): x.grad if gradients else x for name, x in self.named_parameters()}
        return {name: _swap_layout(name, x).numpy(force=True).copy() for name, x in named.items()}


def _swap_layout(name: str, matrix: Tensor) -> Tensor:
    """`nn.Linear` keeps a matrix as (out, in), and nanogpt-gpu as (in, out)."""
    return matrix if name == "embedding" else matrix.T
