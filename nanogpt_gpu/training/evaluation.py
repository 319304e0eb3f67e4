"""Scoring text: the mean loss over consecutive windows, with dropout off."""

import math
from collections import deque
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from nanogpt_gpu.data.batches import IGNORED, scoring_batches
from nanogpt_gpu.errors import UserError
from nanogpt_gpu.generation import LanguageModel
from nanogpt_gpu.model import GPT
from nanogpt_gpu.replays import replay

IN_FLIGHT = 8  # batches that the host may run ahead
BATCH_ELEMENTS = 1 << 22  # in a batch's widest activation, unless training has shown that more fit


@dataclass(frozen=True)
class Score:
    loss: float
    bits_per_byte: float
    tokens: int


class Evaluator:
    def __init__(self, gpt: GPT, smallest_batch: int = 1) -> None:
        config = gpt.config
        widest = config.block_size * max(4 * config.n_embd, config.vocab_size)
        self.batch_size, self.block_size = max(smallest_batch, BATCH_ELEMENTS // widest), config.block_size
        self._loss = replay(gpt.loss, device=gpt.device)

    def mean_loss(self, ids: np.ndarray, most_tokens: int | None = None) -> float:
        nats, counted = 0.0, 0
        waiting: deque[tuple[Callable[[], np.ndarray], int]] = deque()
        for tokens, targets in scoring_batches(ids, self.batch_size, self.block_size, most_tokens):
            count = int((targets != IGNORED).sum())
            counted += count
            waiting.append((self._loss(tokens, targets).numpy_later(), count))
            if len(waiting) > IN_FLIGHT:
                read, count = waiting.popleft()
                nats += float(read()) * count
        return (nats + sum(float(read()) * count for read, count in waiting)) / counted


def score_text(model: LanguageModel, text: str) -> Score:
    """Score every token of `text` but the first, which nothing predicts."""
    ids = model.tokenizer.encode_array(text)
    if len(ids) < 2:
        raise UserError("The text is too short to score: it needs at least two tokens.")
    loss, tokens = Evaluator(model.gpt).mean_loss(ids), len(ids) - 1
    return Score(loss, loss * tokens / math.log(2) / len(text[1:].encode()), tokens)
