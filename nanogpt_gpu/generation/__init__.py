"""A GPT with its tokenizer: text in, text out."""

import math
from collections.abc import Generator, Iterator
from contextlib import closing, suppress

import numpy as np
from numpy.typing import ArrayLike

from nanogpt_gpu.data.tokenizers import Tokenizer
from nanogpt_gpu.data.tokenizers.chat import PLAIN_TEMPLATE
from nanogpt_gpu.errors import UserError
from nanogpt_gpu.generation.beams import beam_search
from nanogpt_gpu.generation.context import Context
from nanogpt_gpu.generation.decoder import Decoder, Sampling
from nanogpt_gpu.generation.transcript import Transcript
from nanogpt_gpu.generation.turns import Messages, fit_turns
from nanogpt_gpu.model import GPT
from nanogpt_gpu.ops.sampling import check_count
from nanogpt_gpu.tensors import Tensor, tensor

__all__ = ["LanguageModel", "Sampling"]
MOST_SAMPLES = 65536


class LanguageModel:
    def __init__(self, gpt: GPT, tokenizer: Tokenizer) -> None:
        self.gpt = gpt
        self.tokenizer = tokenizer
        self._idle_decoder: Decoder | None = None  # kept for its recordings

    def __repr__(self) -> str:
        return f"LanguageModel({self.gpt!r}, {type(self.tokenizer).__name__} of {self.tokenizer.vocab_size:,} tokens)"

    def logits(self, ids: Tensor | ArrayLike) -> Tensor:
        """(batch, time) token ids give (batch, time, vocabulary) logits."""
        return self.gpt(ids if isinstance(ids, Tensor) else tensor(ids, device=self.gpt.device))

    def generate(
        self,
        prompt: str = "",
        max_new_tokens: int = 500,
        temperature: float = 0.8,
        top_k: int | None = 0,
        top_p: float | None = 1.0,
        seed: int | None = None,
        *,
        beams: int = 1,
        max_documents: int | None = None,
    ) -> str:
        """The text that follows `prompt`. A `temperature` of 0 always takes the likeliest token.

        It stops where the model ends its document. Without a prompt, a random sample goes on to further
        documents, a blank line apart. `max_documents` sets their number in either case.
        """
        sampling = _sampling(temperature, top_k, top_p, beams)
        pieces = self.stream(prompt, max_new_tokens, sampling, seed, max_documents=max_documents)
        return "".join(texts[0] for texts in pieces)

    def chat(
        self,
        messages: Messages | str,
        max_new_tokens: int = 500,
        temperature: float = 0.8,
        top_k: int | None = 0,
        top_p: float | None = 1.0,
        seed: int | None = None,
        *,
        beams: int = 1,
    ) -> str:
        """The answer to `messages`, each like `{"role": "user", "content": "Hello"}`, or to one question."""
        return "".join(self.stream_chat(messages, max_new_tokens, _sampling(temperature, top_k, top_p, beams), seed))

    def stream(
        self,
        prompt: str = "",
        max_new_tokens: int = 500,
        sampling: Sampling = Sampling(),  # noqa: B008 (it is frozen)
        seed: int | None = None,
        num_samples: int = 1,
        *,
        max_documents: int | None = None,
    ) -> Iterator[list[str]]:
        """The continuations as they grow: each item holds the next piece of every sample."""
        if not isinstance(prompt, str):
            raise UserError(f"The prompt must be a string, not a {type(prompt).__name__}. For messages, use `chat`.")
        _check_job(max_new_tokens, sampling, seed)
        check_count("num_samples", num_samples, 1, MOST_SAMPLES)
        if 1 < sampling.beams < num_samples:
            raise UserError(
                f"{sampling.beams} beams give no more samples than that. Lower num_samples, or raise beams."
            )
        if max_documents is not None:
            check_count("max_documents", max_documents, 1)
            if max_documents > 1 and sampling.beams > 1:
                raise UserError("Beam search ends with its document. Leave out max_documents, or beams.")
        # With nothing random each document would be the same, and what follows a chat model's answer is a question.
        goes_on = not prompt and sampling.is_random and not self.tokenizer.has_chat
        ids, documents = self.tokenizer.prompt_ids(prompt), max_documents or (math.inf if goes_on else 1)
        transcripts = [Transcript(self.tokenizer, ids if prompt else (), documents) for _ in range(num_samples)]
        return self._pieces(ids, transcripts, max_new_tokens, sampling, seed)

    def stream_chat(
        self,
        messages: Messages | str,
        max_new_tokens: int = 500,
        sampling: Sampling = Sampling(),  # noqa: B008 (it is frozen)
        seed: int | None = None,
        *,
        reuse_cache: bool = False,
    ) -> Iterator[str]:
        """The answer as it grows. The oldest turns are left out if the context cannot hold them.

        `reuse_cache` runs only what the last call has not seen, and is right while no weight has changed.
        """
        _check_job(max_new_tokens, sampling, seed)
        messages = [{"role": "user", "content": messages}] if isinstance(messages, str) else messages
        ids = fit_turns(self.tokenizer, messages, self.gpt.config.block_size, max_new_tokens).ids
        ids = ids or self.tokenizer.start_ids()
        pieces = self._pieces(ids, [Transcript(self.tokenizer)], max_new_tokens, sampling, seed, reuse_cache)
        answer = (texts[0] for texts in pieces)
        return _after_the_space(answer) if (self.tokenizer.chat_template or "").endswith(PLAIN_TEMPLATE) else answer

    def _pieces(
        self,
        ids: list[int],
        transcripts: list[Transcript],
        count: int,
        sampling: Sampling,
        seed: int | None,
        reuse_cache: bool = False,
    ) -> Iterator[list[str]]:
        if count == 0:
            return
        if sampling.beams > 1:
            context = Context(self.gpt, sampling.beams, len(ids) + count)
            search = beam_search(context, np.array(ids), count, self.tokenizer.vocab_size, self.tokenizer.stop_ids)
            for best in search:  # noqa: B007 (the last is the result)
                yield [""] * len(transcripts)  # nothing is certain yet, but the reader may want to stop
            yield [transcript.add(best[i]) if i < len(best) else "" for i, transcript in enumerate(transcripts)]
        else:
            prompts = np.broadcast_to(ids, (len(transcripts), len(ids)))
            with closing(self._draws(prompts, count, sampling, seed, reuse_cache)) as draws:
                for tokens in draws:
                    yield [transcript.add(row) for transcript, row in zip(transcripts, tokens.tolist(), strict=True)]
                    if all(transcript.has_ended for transcript in transcripts):
                        break
        if any(held_back := [transcript.end_document() for transcript in transcripts]):
            yield held_back

    def _draws(
        self, prompts: np.ndarray, count: int, sampling: Sampling, seed: int | None, reuse_cache: bool
    ) -> Generator[np.ndarray, None, None]:
        """A decoder serves one stream at a time, and one that has failed is not used again."""
        job = (self.gpt, len(prompts), prompts.shape[1] + count)
        if self._idle_decoder and not self._idle_decoder.context.serves(*job):
            self._idle_decoder = None  # its memory is freed first
        decoder, self._idle_decoder = self._idle_decoder or Decoder(Context(*job), self.tokenizer.vocab_size), None
        seed = int(np.random.default_rng().integers(2**31)) if seed is None else seed
        with suppress(GeneratorExit):  # the reader has had enough
            yield from decoder.continue_(prompts, count, sampling, seed, reuse_cache)
        self._idle_decoder = decoder


def _after_the_space(pieces: Iterator[str]) -> Iterator[str]:
    """The model writes the space after `Assistant:`, which belongs to the format and not to the answer."""
    for piece in pieces:
        yield piece.removeprefix(" ")
        if piece:
            yield from pieces


def _sampling(temperature: float, top_k: int | None, top_p: float | None, beams: int) -> Sampling:
    """As in nanoGPT and transformers, None turns a filter off."""
    return Sampling(temperature, top_k or 0, 1.0 if top_p is None else top_p, beams)


def _check_job(max_new_tokens: int, sampling: Sampling, seed: int | None) -> None:
    check_count("max_new_tokens", max_new_tokens, 0)
    if not isinstance(sampling, Sampling):
        raise UserError(f"sampling must be like Sampling(temperature=0.8, top_k=40), not {sampling!r}.")
    if not isinstance(seed, int | np.integer | None):
        raise UserError(f"seed must be a whole number, not {seed!r}.")
