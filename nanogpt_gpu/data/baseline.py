"""What a model must beat: predicting each letter from how common it is."""

import numpy as np

from nanogpt_gpu.data.tokenizers.characters import code_points
from nanogpt_gpu.data.tokens import Tokens

STRETCH, MOST_STRETCHES = 1 << 12, 1 << 8  # a longer text than their product, in tokens, is sampled


def letter_count_bits_per_byte(training: Tokens, held_out: Tokens) -> float:
    (learnt, _), (scored, size) = _letters(training), _letters(held_out)
    counts = np.bincount(learnt, minlength=scored.max(initial=0) + 1)
    counts[counts > 0] += 1  # as if each letter had been seen once more, and those not seen, once
    counts[scored[counts[scored] == 0]] = 1
    return float(-np.log2(counts[scored] / counts.sum()).sum() / max(1, size))


def _letters(tokens: Tokens) -> tuple[np.ndarray, int]:
    """The code points that the counted tokens spell, and their size in bytes.

    A model pays to predict a document's end, which has no bytes. So does the baseline: NUL, which no text holds, stands
    for each special token.
    """
    tokenizer, letters, size = tokens.tokenizer, [np.empty(0, np.uint8)], 0
    special = list(tokenizer.special_tokens.values())
    starts = range(1, len(tokens), STRETCH)
    for start in starts[:: max(1, -(-len(starts) // MOST_STRETCHES))]:
        ids = tokens.ids[start : start + STRETCH]
        if tokens.turns is not None:
            ids = ids[tokens.turns.counts(start + np.arange(len(ids)))]
        is_special = np.isin(ids, special)
        letters += code_points(tokenizer.decode(ids[~is_special])), np.zeros(is_special.sum(), np.uint8)
        size += int(tokenizer.token_bytes[ids].sum())
    return np.concatenate(letters), size
