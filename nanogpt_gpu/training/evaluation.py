"""Scoring text: the mean loss over consecutive windows, with dropout off."""

import math
from collections import deque
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from itertools import islice

import numpy as np

from nanogpt_gpu.data.batches import IGNORED, scoring_batches
from nanogpt_gpu.data.corpus import Tokens
from nanogpt_gpu.model import GPT
from nanogpt_gpu.replays import replay
from nanogpt_gpu.runtime.recording import Plan
from nanogpt_gpu.training.ranks import ALONE, Ranks

IN_FLIGHT = 8  # batches that the host may run ahead
BATCH_ELEMENTS = 1 << 22  # in a batch's widest activation, unless training has shown that more fit


@dataclass(frozen=True)
class Score:
    loss: float  # in nats a token
    bits_per_byte: float
    tokens: int
    accuracy: float  # the share of tokens that the model found likeliest

    @property
    def perplexity(self) -> float:
        return math.exp(min(self.loss, 700))  # the most that a float holds


class Evaluator:
    def __init__(
        self, gpt: GPT, text: Tokens, block_size: int, most_tokens: int | None = None, ranks: Ranks = ALONE
    ) -> None:
        self.gpt, self.text, self.most_tokens, self.ranks = gpt, text, most_tokens, ranks
        self.block_size = min(block_size, len(text) - 1)
        self.resize(1, may_exceed=True)

    def resize(self, rows: int, may_exceed: bool) -> None:
        """Take `rows` windows at a time or, if they are small and that `may_exceed`, more."""
        widest = self.block_size * max(self.gpt.config.hidden_size, self.gpt.config.vocab_size)
        self.rows = max(rows, BATCH_ELEMENTS // widest) if may_exceed else rows
        self._score = replay(self.gpt.score, device=self.gpt.device)

    def plan(self) -> Plan:
        return self._score.plan(*next(self._batches(self.rows))[:2])

    def score(self) -> Score:
        """Every token that counts but the first, which nothing predicts."""
        batches = self._batches(min(self.ranks.gather(self.rows)))
        waiting: deque[Callable[[], np.ndarray]] = deque()
        totals = np.zeros(4)
        for batch in islice(batches, self.ranks.index, None, self.ranks.count):
            waiting.append(self._start(*batch))
            if len(waiting) > IN_FLIGHT:
                totals += waiting.popleft()()
        nats, tokens, right, size = np.sum(self.ranks.gather(sum((read() for read in waiting), totals)), 0).tolist()
        return Score(nats / tokens, nats / math.log(2) / max(size, 1), int(tokens), right / tokens)

    def _batches(self, rows: int) -> Iterator[tuple[np.ndarray, np.ndarray, int]]:
        return scoring_batches(self.text, rows, self.block_size, self.most_tokens)

    def _start(self, tokens: np.ndarray, targets: np.ndarray, size: int) -> Callable[[], np.ndarray]:
        loss, guesses = (x.numpy_later() for x in self._score(tokens, targets))
        counted = targets != IGNORED

        def totals() -> np.ndarray:
            right = guesses().reshape(targets.shape) == targets
            return np.array([float(loss()) * counted.sum(), counted.sum(), right[counted].sum(), size])

        return totals
