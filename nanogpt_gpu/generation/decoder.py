"""Decoding with a KV cache: the prompt in one pass, then several tokens for each replay."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial

import numpy as np

from nanogpt_gpu import ops
from nanogpt_gpu.model import GPT
from nanogpt_gpu.ops.sampling import check_sampling
from nanogpt_gpu.replays import replay
from nanogpt_gpu.tensors import Tensor, tensor

TOKENS_PER_REPLAY = 8


@dataclass(frozen=True)
class Sampling:
    temperature: float = 0.8
    top_k: int = 0
    top_p: float = 1.0

    def __post_init__(self) -> None:
        check_sampling(self.temperature, self.top_k, self.top_p)


def _draw(
    gpt: GPT, cache: list[ops.KVCache], tokens: Tensor, past_len: Tensor, seed: Tensor, count: int, sampling: Sampling
) -> tuple[Tensor, Tensor]:
    """Feed `tokens` (B, T), and draw `count` more. Gives the last of those (B, 1), and all (B, count)."""
    drawn = []
    for i in range(count):
        logits = gpt(tokens, cache=cache, past_len=past_len + i if i else past_len)
        last = logits.view((len(logits), logits.width)) if tokens.width == 1 else logits[:, -1]
        tokens = ops.sample(last, seed, sampling.temperature, sampling.top_k, sampling.top_p, offset=i)
        drawn.append(tokens)
    return tokens, ops.concat(drawn, axis=1)


class Decoder:
    def __init__(self, gpt: GPT, batch: int) -> None:
        self.batch, self.device, self.capacity = batch, gpt.device, gpt.config.block_size
        self._eager = partial(_draw, gpt, gpt.new_cache(batch))
        self._replayed = replay(self._eager, device=gpt.device)

    def continue_(self, prompt: np.ndarray, count: int, sampling: Sampling, seed: int) -> Iterator[np.ndarray]:
        """`count` new tokens for each row of `prompt`, as arrays (B, some).

        When the cache is full, the later half of its tokens is run again from position 0. So each token
        is drawn from the logits of a full pass over the tokens that were kept.
        """
        context, done = prompt[:, -self.capacity :], 0
        while done < count:
            wanted = min(count - done, self.capacity - context.shape[1] + 1)
            for tokens in self._fill_cache(context, wanted, sampling, seed % 2**31, done):
                context = np.concatenate([context, tokens], axis=1)
                yield tokens
            context, done = context[:, -max(1, self.capacity // 2) :], done + wanted

    def _fill_cache(
        self, context: np.ndarray, count: int, sampling: Sampling, seed: int, step: int
    ) -> Iterator[np.ndarray]:
        first = [tensor(x, device=self.device) for x in (context, np.array(0), np.array([seed, step]))]
        # A prompt may have any length, but the kept half always has the same, so that pass is worth recording.
        last, tokens = (self._replayed if step else self._eager)(*first, count=1, sampling=sampling)
        waiting: Callable[[], np.ndarray] = tokens.numpy_later()
        done = 1
        while done < count:
            size = TOKENS_PER_REPLAY if count - done >= TOKENS_PER_REPLAY else 1
            past_len, clock = np.array(context.shape[1] + done - 1), np.array([seed, step + done])
            last, tokens = self._replayed(last, past_len, clock, size, sampling)
            # The tokens before are read only now, so the GPU has work while the host waits.
            waiting, earlier = tokens.numpy_later(), waiting
            yield earlier()
            done += size
        yield waiting()
