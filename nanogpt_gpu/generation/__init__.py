"""A GPT with its tokenizer: text in, text out."""

from collections.abc import Iterator

import numpy as np
from numpy.typing import ArrayLike

from nanogpt_gpu.data.tokenizers.characters import CharTokenizer
from nanogpt_gpu.errors import UserError
from nanogpt_gpu.generation.decoder import Decoder, Sampling
from nanogpt_gpu.model import GPT
from nanogpt_gpu.tensors import Tensor, tensor


class LanguageModel:
    def __init__(self, gpt: GPT, tokenizer: CharTokenizer) -> None:
        self.gpt = gpt
        self.tokenizer = tokenizer
        self._idle_decoder: Decoder | None = None  # kept for its recordings

    def __repr__(self) -> str:
        return f"LanguageModel({self.gpt.parameter_count:,} parameters, {self.gpt.config}, on {self.gpt.device})"

    def logits(self, ids: Tensor | ArrayLike) -> Tensor:
        """(batch, time) token ids give (batch, time, vocabulary) logits."""
        tokens = ids if isinstance(ids, Tensor) else tensor(ids, device=self.gpt.device)
        if tokens.ndim != 2 or tokens.width > self.gpt.config.block_size:
            raise UserError(
                f"logits takes ids of shape (batch, time), with time at most {self.gpt.config.block_size}, "
                f"not {tokens.shape}."
            )
        return self.gpt(tokens)

    def generate(
        self,
        prompt: str = "",
        max_new_tokens: int = 500,
        temperature: float = 0.8,
        top_k: int | None = 0,
        top_p: float = 1.0,
        seed: int | None = None,
    ) -> str:
        """The text that follows `prompt`. A `temperature` of 0 always takes the likeliest token."""
        pieces = self.stream(prompt, max_new_tokens, Sampling(temperature, top_k or 0, top_p), seed)
        return "".join(texts[0] for texts in pieces)

    def stream(
        self, prompt: str, max_new_tokens: int, sampling: Sampling, seed: int | None = None, num_samples: int = 1
    ) -> Iterator[list[str]]:
        """The continuations as they grow: each item holds the next piece of every sample."""
        if max_new_tokens < 0 or num_samples < 1:
            raise UserError(
                f"max_new_tokens must be 0 or more and num_samples 1 or more, not {max_new_tokens} and {num_samples}."
            )
        # A model needs one token to start from. After a newline, text starts afresh.
        ids = self.tokenizer.encode(prompt) or [max(0, self.tokenizer.characters.find("\n"))]
        return self._pieces(np.tile(ids, (num_samples, 1)), max_new_tokens, sampling, seed)

    def _pieces(self, ids: np.ndarray, count: int, sampling: Sampling, seed: int | None) -> Iterator[list[str]]:
        decoder, self._idle_decoder = self._idle_decoder, None
        if decoder is None or decoder.batch != len(ids):
            decoder = Decoder(self.gpt, len(ids))
        seed = int(np.random.default_rng().integers(2**31)) if seed is None else seed
        for tokens in decoder.continue_(ids, count, sampling, seed):
            yield [self.tokenizer.decode(row) for row in tokens.tolist()]
        self._idle_decoder = decoder
