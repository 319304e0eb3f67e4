"""Decoding with a KV cache: the prompt in one pass, then one replayed step for each token.

The last token, its position and the random seed all stay on the device, so steps queue up with no
word from the host, which collects the tokens a handful at a time.
"""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from itertools import chain, pairwise
from time import perf_counter
from typing import NamedTuple

import numpy as np

from nanogpt_gpu import ops
from nanogpt_gpu.generation.context import Context
from nanogpt_gpu.ops.sampling import NO_TOKEN, check_count, check_sampling
from nanogpt_gpu.registry import kernel, launch, run
from nanogpt_gpu.replays import replay
from nanogpt_gpu.runtime.gpu import Gpu
from nanogpt_gpu.runtime.programs import Program
from nanogpt_gpu.tensors import Tensor, tensor

ADVANCE = Program("generation/advance.wgsl", "scalar")
RING = 32  # the most tokens in one read
SECONDS_PER_READ = 0.03  # text flows to the eye, and reads cost little
MOST_BEAMS = 1024


@dataclass(frozen=True)
class Sampling:
    """How tokens are chosen. With several `beams` nothing is drawn at random, and the rest plays no part."""

    temperature: float = 0.8
    top_k: int = 0
    top_p: float = 1.0
    beams: int = 1

    def __post_init__(self) -> None:
        check_sampling(self.temperature, self.top_k, self.top_p)
        check_count("beams", self.beams, 1, MOST_BEAMS)

    @property
    def is_random(self) -> bool:
        return self.temperature > 0 and self.top_k != 1 and self.beams == 1


class State(NamedTuple):
    last: Tensor  # (B, 1): drawn, but not yet in the cache
    recent: Tensor  # (B, RING), indexed by the count of draws
    past_len: Tensor
    seed: Tensor  # the seed, and the count of draws


def _draw(
    context: Context, state: State, vocab_size: int, sampling: Sampling, pieces: Sequence[Tensor] = (), start: int = 0
) -> None:
    """Feed a text's `pieces` from position `start`, or else the last token drawn, and draw the next."""
    logits = context.fill(pieces, start) if pieces else context.logits(state.last, state.past_len)
    drawn = ops.sample(logits, state.seed, sampling.temperature, sampling.top_k, sampling.top_p, vocab_size=vocab_size)
    run("Advance", (), *state, drawn, fed=pieces[-1].width if pieces else 1)
    for x in state:
        x.mark_changed()


class Decoder:
    def __init__(self, context: Context, vocab_size: int) -> None:
        self.context, device = context, context.gpt.device
        shapes = ((context.batch, 1), (context.batch, RING), (2,))
        last, recent, seed = (tensor(np.zeros(shape, int), device=device) for shape in shapes)
        self._state = State(last, recent, context.past_len, seed)
        self._draw = partial(_draw, context, self._state, vocab_size)
        self._replayed = replay(self._draw, device=device)
        self._runs_ahead = isinstance(device, Gpu)  # NumPy computes nothing that has not been asked for
        self._per_read = 1
        self._cached = np.zeros((context.batch, 0), int)

    def continue_(
        self, prompt: np.ndarray, count: int, sampling: Sampling, seed: int, reuse_cache: bool = False
    ) -> Iterator[np.ndarray]:
        """`count` new tokens for each row of `prompt`, as arrays (B, some).

        `reuse_cache` skips as much of the prompt as the last call left in the cache.
        """
        context = self.context
        self._state.seed.assign([int(seed) % 2**31, 0])
        kept, done, self._per_read = prompt[:, -context.capacity :], 0, 1
        while done < count:
            reuses = reuse_cache and context.splits_prompts and not done
            start = _shared_length(self._cached, kept[:, :-1]) if reuses else 0
            self._cached = kept[:, :start]
            if done:  # the kept half always has one length, so unlike a prompt it is worth recording
                self._replayed(sampling, context.in_pieces(kept))
            else:
                self._draw(sampling, context.uploaded(kept[:, start:]), start)
            end = min(count, done + context.capacity - kept.shape[1] + 1)
            for tokens in self._draw_until(done, end, sampling):
                if tokens.min() == NO_TOKEN:
                    yield tokens[:, : tokens.min(0).argmin()]
                    raise context.not_finite()
                kept = np.concatenate([kept, tokens], axis=1)
                self._cached = kept[:, :-1]
                yield tokens
            kept, done = context.later_half(kept), end

    def _draw_until(self, first: int, end: int, sampling: Sampling) -> Iterator[np.ndarray]:
        """The tokens from draw number `first`, which has been made, up to `end`."""
        reads = self._queue_until(first, end, sampling)
        if first == 0:  # the first token does not wait for the step to be recorded and compiled
            yield next(reads)()
        if self._runs_ahead:  # each read waits until the next is queued, so the GPU has work meanwhile
            reads = (read for read, _ in pairwise(chain(reads, [None])) if read)
        for read in reads:
            yield read()

    def _queue_until(self, first: int, end: int, sampling: Sampling) -> Iterator[Callable[[], np.ndarray]]:
        start = first + 1
        yield self._read_later(first, start)
        while start < end:
            began, stop = perf_counter(), min(start + self._per_read, end)
            for _ in range(start, stop):
                self._replayed(sampling)
            yield self._read_later(start, stop)
            if self._runs_ahead:
                fitting = (stop - start) * SECONDS_PER_READ / max(perf_counter() - began, 1e-9)
                self._per_read = max(1, min(int(fitting), 2 * self._per_read, RING))
            start = stop

    def _read_later(self, start: int, stop: int) -> Callable[[], np.ndarray]:
        read = self._state.recent.numpy_later()
        return lambda: read().take(np.arange(start, stop), axis=1, mode="wrap")


def _shared_length(a: np.ndarray, b: np.ndarray) -> int:
    length = min(a.shape[1], b.shape[1])
    return int((a[:, :length] == b[:, :length]).all(0).cumprod().sum())


@kernel("Advance", "cpu")
def _advance_numpy(
    last: np.ndarray, recent: np.ndarray, past_len: np.ndarray, seed: np.ndarray, drawn: np.ndarray, *, fed: int
) -> tuple[()]:
    last[...] = drawn.clip(0)
    recent[:, seed[1] % RING] = drawn[:, 0]
    past_len += fed
    seed[1] += 1
    return ()


@kernel("Advance", "webgpu")
def _advance_wgsl(last: Tensor, recent: Tensor, past_len: Tensor, seed: Tensor, drawn: Tensor, *, fed: int) -> None:
    writes = {"last": last, "recent": recent, "past_len": past_len, "seed": seed}
    params = {"batch": len(last), "ring": RING, "fed": fed}
    launch(ADVANCE, 1, {"drawn": drawn}, writes, params, label="Advance", threads=64)
