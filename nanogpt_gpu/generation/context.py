"""The tokens that a model has in view, as a KV cache of the size that the job needs."""

from collections.abc import Sequence

import numpy as np

from nanogpt_gpu.errors import UserError
from nanogpt_gpu.model import GPT
from nanogpt_gpu.registry import power_of_two
from nanogpt_gpu.tensors import Tensor, tensor

SMALLEST_CAPACITY = 256
TOKENS_PER_PASS = 1024  # a long prompt goes in pieces, so that only the cache grows with it


class Context:
    def __init__(self, gpt: GPT, batch: int, length: int) -> None:
        """Room for `batch` sequences that grow to `length` tokens, or else for the model's whole context."""
        self.gpt, self.batch, self.revision = gpt, batch, gpt.revision
        self.capacity = min(gpt.config.block_size, max(SMALLEST_CAPACITY, power_of_two(length)))
        self.cache = gpt.new_cache(batch, self.capacity)
        self.past_len = tensor(0, device=gpt.device)
        # Dynamic RoPE takes its angles from the length that a pass reaches, so there a prompt must go in whole.
        self.splits_prompts = not (gpt.rope and gpt.rope.dynamic)

    def serves(self, gpt: GPT, batch: int, length: int) -> bool:
        """Whether this, and what was recorded with it, will do for another job."""
        same = gpt is self.gpt and gpt.revision == self.revision and batch == self.batch
        return same and self.capacity >= min(length, gpt.config.block_size)

    def logits(self, tokens: Tensor, past_len: Tensor) -> Tensor:
        """Add `tokens` (B, T) after the first `past_len`, and give the logits (B, V) of the token that follows."""
        logits = self.gpt(tokens, cache=self.cache, past_len=past_len, last_only=tokens.width > 1)
        return logits.view((self.batch, logits.width))

    def fill(self, pieces: Sequence[Tensor], start: int = 0) -> Tensor:
        """The same for a text `in_pieces`, from position `start`. `past_len` is left at the last piece's start."""
        for piece in pieces:
            self.past_len.assign(start)
            logits = self.logits(piece, self.past_len)
            start += piece.width
        return logits

    def in_pieces(self, tokens: np.ndarray) -> list[np.ndarray]:
        each = TOKENS_PER_PASS if self.splits_prompts else self.capacity
        return [tokens[:, start : start + each] for start in range(0, tokens.shape[1], each)]

    def uploaded(self, tokens: np.ndarray) -> list[Tensor]:
        return [tensor(piece, device=self.gpt.device) for piece in self.in_pieces(tokens)]

    def later_half(self, tokens: np.ndarray) -> np.ndarray:
        """What is run again from position 0 when the context is full.

        So each token is drawn from the logits of a full pass over the tokens that were kept.
        """
        return tokens[:, -max(1, self.capacity // 2) :]

    def not_finite(self) -> UserError:
        cure = "It may overflow f16: try `--precision f32`." if self.gpt.packed_f16 else "Its weights may be damaged."
        return UserError(f"The model's logits are not finite, so no token can be drawn. {cure}")
