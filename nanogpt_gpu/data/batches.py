"""Cutting token ids into batches, for training and for scoring."""

from collections.abc import Iterator
from itertools import chain, count

import numpy as np

IGNORED = -1  # a target that does not count


def training_batches(ids: np.ndarray, batch_size: int, block_size: int, seed: int) -> Iterator[np.ndarray]:
    """Endless batches (B, T + 1). Each pass cuts the text at a new offset and visits every window once."""

    def one_pass(epoch: int) -> np.ndarray:
        rng = np.random.default_rng([seed, epoch])
        offset = rng.integers(min(block_size, len(ids) - block_size))
        return rng.permutation(np.arange(offset, len(ids) - block_size, block_size))

    starts, span = chain.from_iterable(map(one_pass, count())), np.arange(block_size + 1)
    while True:
        yield ids[np.fromiter(starts, np.int64, batch_size)[:, None] + span]


def scoring_batches(
    ids: np.ndarray, batch_size: int, block_size: int, most_tokens: int | None = None
) -> Iterator[tuple[np.ndarray, np.ndarray]]:
    """Tokens and targets (B, T) of consecutive windows, which score every token but the first once.

    Past `most_tokens`, the windows are an evenly spaced sample.
    """
    starts = np.arange(0, len(ids) - 1, block_size)
    if most_tokens is not None:
        starts = starts[:: -(-len(ids) // most_tokens)]
    batch_size = min(batch_size, len(starts))
    starts = np.pad(starts, (0, -len(starts) % batch_size), constant_values=len(ids))
    for batch in starts.reshape(-1, batch_size, 1):
        at = batch + np.arange(block_size)
        yield ids.take(at, mode="clip"), np.where(at + 1 < len(ids), ids.take(at + 1, mode="clip"), IGNORED)
