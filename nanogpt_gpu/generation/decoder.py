"""Decoding with a KV cache: the prompt in one pass, then one replayed step for each token.

The last token, its position and the random seed all stay on the device, so steps queue up with no
word from the host, which collects the tokens a handful at a time.
"""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial

import numpy as np

from nanogpt_gpu import ops
from nanogpt_gpu.model import GPT
from nanogpt_gpu.ops.sampling import check_sampling
from nanogpt_gpu.registry import kernel, launch, run
from nanogpt_gpu.replays import replay
from nanogpt_gpu.runtime.programs import Program
from nanogpt_gpu.tensors import Tensor, tensor

ADVANCE = Program("generation/advance.wgsl", "scalar")
TOKENS_PER_READ = 32


@dataclass(frozen=True)
class Sampling:
    temperature: float = 0.8
    top_k: int = 0
    top_p: float = 1.0

    def __post_init__(self) -> None:
        check_sampling(self.temperature, self.top_k, self.top_p)


@dataclass(frozen=True)
class State:
    cache: list[ops.KVCache]
    last: Tensor  # (B, 1): drawn, but not yet in the cache
    recent: Tensor  # (B, TOKENS_PER_READ): a ring, indexed by the count of draws
    past_len: Tensor
    seed: Tensor  # the seed, and the count of draws


def _draw(gpt: GPT, state: State, sampling: Sampling, tokens: Tensor | None = None) -> None:
    """Feed `tokens` (B, T), or else the last one drawn, and draw the next."""
    tokens = state.last if tokens is None else tokens
    logits = gpt(tokens, cache=state.cache, past_len=state.past_len)
    final = logits.view((len(logits), logits.width)) if tokens.width == 1 else logits[:, -1]
    drawn = ops.sample(final, state.seed, sampling.temperature, sampling.top_k, sampling.top_p)
    changed = (state.last, state.recent, state.past_len, state.seed)
    run("Advance", (), *changed, drawn, fed=tokens.width)
    for x in changed:
        x.mark_changed()


class Decoder:
    def __init__(self, gpt: GPT, batch: int) -> None:
        self.batch, self.capacity = batch, gpt.config.block_size
        shapes = ((batch, 1), (batch, TOKENS_PER_READ), (), (2,))
        self._state = State(gpt.new_cache(batch), *(tensor(np.zeros(s, int), device=gpt.device) for s in shapes))
        self._draw = partial(_draw, gpt, self._state)
        self._replayed = replay(self._draw, device=gpt.device)

    def continue_(self, prompt: np.ndarray, count: int, sampling: Sampling, seed: int) -> Iterator[np.ndarray]:
        """`count` new tokens for each row of `prompt`, as arrays (B, some).

        When the cache is full, the later half of its tokens is run again from position 0. So each token
        is drawn from the logits of a full pass over the tokens that were kept.
        """
        self._state.seed.assign([int(seed) % 2**31, 0])
        context, done = prompt[:, -self.capacity :], 0
        while done < count:
            self._state.past_len.assign(0)
            if done:  # the kept half always has one length, so unlike a prompt it is worth recording
                self._replayed(sampling, context)
            else:
                self._draw(sampling, tensor(context, device=self._state.last.device))
            end = min(count, done + self.capacity - context.shape[1] + 1)
            for tokens in self._draw_until(done, end, sampling):
                context = np.concatenate([context, tokens], axis=1)
                yield tokens
            context, done = context[:, -max(1, self.capacity // 2) :], end

    def _draw_until(self, first: int, end: int, sampling: Sampling) -> Iterator[np.ndarray]:
        """The tokens from draw number `first`, which has been made, up to `end`."""
        waiting = self._read_later(first, first + 1)
        for start in range(first + 1, end, TOKENS_PER_READ):
            stop = min(start + TOKENS_PER_READ, end)
            for _ in range(start, stop):
                self._replayed(sampling)
            # The tokens before are read only now, so the GPU has work while the host waits.
            waiting, earlier = self._read_later(start, stop), waiting
            yield earlier()
        yield waiting()

    def _read_later(self, start: int, stop: int) -> Callable[[], np.ndarray]:
        read = self._state.recent.numpy_later()
        return lambda: read().take(np.arange(start, stop), axis=1, mode="wrap")


@kernel("Advance", "cpu")
def _advance_numpy(
    last: np.ndarray, recent: np.ndarray, past_len: np.ndarray, seed: np.ndarray, drawn: np.ndarray, *, fed: int
) -> tuple[()]:
    last[...] = drawn
    recent[:, seed[1] % TOKENS_PER_READ] = drawn[:, 0]
    past_len += fed
    seed[1] += 1
    return ()


@kernel("Advance", "webgpu")
def _advance_wgsl(last: Tensor, recent: Tensor, past_len: Tensor, seed: Tensor, drawn: Tensor, *, fed: int) -> None:
    writes = {"last": last, "recent": recent, "past_len": past_len, "seed": seed}
    params = {"batch": len(last), "ring": TOKENS_PER_READ, "fed": fed}
    launch(ADVANCE, 1, {"drawn": drawn}, writes, params, label="Advance", threads=64)
