"""Cutting tokens into batches, for training and for scoring."""

from collections.abc import Iterator
from itertools import chain, count

import numpy as np

from nanogpt_gpu.data.tokens import Tokens, Turns

IGNORED = -1  # a target that does not count


def training_batches(
    tokens: Tokens, batch_size: int, block_size: int, seed: int, first_step: int = 0
) -> Iterator[tuple[np.ndarray, np.ndarray]]:
    """Endless inputs and targets (B, T), less the first `first_step` batches. Each pass visits every window once.

    A text is cut at a new offset for each pass. Conversations are cut where they start.
    """
    fixed = None if tokens.turns is None else _conversation_windows(tokens.turns, block_size)[0]
    # Every pass has as many windows, so that any step's place can be worked out.
    windows = max(1, len(tokens) // block_size - 1) if fixed is None else len(fixed)
    first_pass, done = divmod(first_step * batch_size, windows)

    def starts_of_pass(number: int) -> np.ndarray:
        rng = np.random.default_rng([seed, number])
        offset = rng.integers(max(1, len(tokens) - windows * block_size))
        order = rng.permutation(windows)[done if number == first_pass else 0 :]
        return np.asarray(offset + order * block_size if fixed is None else fixed[order])

    starts = chain.from_iterable(map(starts_of_pass, count(first_pass)))
    while True:
        yield _windows_at(tokens, np.fromiter(starts, np.int64, batch_size), block_size)


def scoring_batches(
    tokens: Tokens, batch_size: int, block_size: int, most_tokens: int | None = None
) -> Iterator[tuple[np.ndarray, np.ndarray, int]]:
    """Inputs and targets (B, T) that score each counted token once, and the bytes of text that the targets spell.

    A text is cut into consecutive windows. Past `most_tokens`, the windows are an evenly spaced sample.
    """
    if tokens.turns is None:
        starts = np.arange(0, len(tokens) - 1, block_size)
        windows = np.stack([starts, starts + 1, starts + 1 + block_size])
    else:
        windows = _conversation_windows(tokens.turns, block_size)
    if most_tokens is not None:
        windows = windows[:, :: -(-len(tokens) // most_tokens)]
    batch_size = min(batch_size, windows.shape[1])
    windows = np.pad(windows, [(0, 0), (0, -windows.shape[1] % batch_size)])  # with windows that score nothing
    for starts, firsts, ends in windows.T.reshape(-1, batch_size, 3).transpose(0, 2, 1):
        inputs, targets = _windows_at(tokens, starts, block_size)
        places = starts[:, None] + np.arange(1, block_size + 1)
        targets[(places < firsts[:, None]) | (places >= ends[:, None])] = IGNORED
        yield inputs, targets, int(tokens.tokenizer.token_bytes[targets[targets != IGNORED]].sum())


def _windows_at(tokens: Tokens, starts: np.ndarray, block_size: int) -> tuple[np.ndarray, np.ndarray]:
    places = starts[:, None] + np.arange(block_size + 1)  # (B, T + 1)
    ids = tokens.ids.take(places, mode="clip")
    inputs, targets = ids[:, :-1].astype(np.int32), ids[:, 1:].astype(np.int32)
    if tokens.turns is not None:
        targets[~tokens.turns.counts(places[:, 1:])] = IGNORED
    elif starts.max() + block_size >= len(tokens):
        targets[places[:, 1:] >= len(tokens)] = IGNORED
    return inputs, targets


def _conversation_windows(turns: Turns, block_size: int) -> np.ndarray:
    """(3, windows): where each starts, and the first and the end of the targets that no other window scores.

    A window starts with a conversation and runs on into the next ones. The one that it cuts short starts the next
    window. A conversation too long for one window goes on in others, each with half a window of what came before.
    """
    windows: list[int] = []
    start, done = -1, 1
    while (edge := int(turns.edges.searchsorted(done, "right"))) < len(turns.edges):
        first = done if edge % 2 else int(turns.edges[edge])
        opening = int(turns.starts[turns.starts.searchsorted(first - 1, "right") - 1])
        sees_opening = start < opening and first - opening <= block_size
        start = opening if sees_opening else max(opening, first - (block_size + 1) // 2)
        done = start + block_size + 1
        cut_short = int(turns.starts[turns.starts.searchsorted(done, "right") - 1])
        if first <= cut_short:
            done = min(done, cut_short + 1)
        windows += start, first, done
    return np.array(windows, np.int64).reshape(-1, 3).T
