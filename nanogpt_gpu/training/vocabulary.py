"""Choosing the tokenizer, where the options leave that open."""

import re
from collections import Counter
from pathlib import Path
from typing import Literal

import numpy as np

from nanogpt_gpu.data.corpus import Source
from nanogpt_gpu.data.split import in_order
from nanogpt_gpu.data.tokenizers import Tokenizer
from nanogpt_gpu.errors import UserError
from nanogpt_gpu.formats import loading
from nanogpt_gpu.paths import user_path
from nanogpt_gpu.training.budget import Budget
from nanogpt_gpu.training.options import TrainOptions

LARGE_TEXT, SMALL_TEXT = 4_000_000, 100_000  # characters
FLOPS_TO_LEARN_A_CHARACTER = 1.5e7  # three passes of the smallest model
COMMON_WORDS, REPETITIVE = 500, 0.75  # in plays, sums and source code that many words make up about 0.55 of the text
LARGEST_IN_BROWSER = "\uffff"  # its characters are UTF-16 units


def is_for_browser(options: TrainOptions) -> bool:
    return options.arch in ("genai-v1", "genai-v2")


def choose_tokenizer(
    options: TrainOptions, source: Source, budget: Budget
) -> tuple[Tokenizer | Literal["char", "bpe"] | Path, int | None]:
    """The tokenizer, and the size of its vocabulary if it is still to be learnt."""
    kind = options.tokenizer and options.tokenizer.lower()
    if options.vocab_size and kind not in (None, "bpe"):
        raise UserError(f"--vocab-size is the size of a bpe tokenizer. --tokenizer {options.tokenizer} has its own.")
    if options.tokenizer and kind not in ("char", "bpe"):
        path = user_path(options.tokenizer, "--tokenizer")
        is_file = path.suffix.lower() == ".json" or (path / "tokenizer.json").exists()
        if not is_file and not path.exists() and len(path.parts) == 1:
            raise UserError(f"--tokenizer must be char, bpe, a tokenizer.json or a model, not {options.tokenizer!r}.")
        return path if is_file else loading.read(options.tokenizer).tokenizer, None
    if kind is None and not options.vocab_size:
        if source.tokenizer and not is_for_browser(options):
            return source.tokenizer, None
        kind = "bpe" if _gains_from_bpe(options, source, budget) else "char"
    if kind == "char":
        return "char", None
    # Each token should be seen some hundreds of times, and the head must not cost more than the blocks.
    by_text, by_budget = source.bytes / 500, budget.flops ** (1 / 3) / 12
    size = 2 ** int(np.log2(np.clip(min(by_text, by_budget), 2**9, 2**15)))
    least = len(source.alphabet) + 256 if is_for_browser(options) else 0  # its BPE starts from characters, not bytes
    return "bpe", options.vocab_size or max(size, least)


def _gains_from_bpe(options: TrainOptions, source: Source, budget: Budget) -> bool:
    """Characters do best where text is scarce and computing is not. BPE gets through more text, and sees further."""
    if is_for_browser(options) and max(source.alphabet, default="") > LARGEST_IN_BROWSER:
        return True
    if source.characters >= LARGE_TEXT:
        return True
    if source.characters < SMALL_TEXT or source.documents == 1:  # one text of a few megabytes is nanoGPT's own case
        return False
    return source.characters * FLOPS_TO_LEARN_A_CHARACTER > budget.flops or _share_of_common_words(source) > REPETITIVE


def _share_of_common_words(source: Source) -> float:
    counts = Counter(re.findall(r"\w+|\S", " ".join(in_order(source).sample(SMALL_TEXT))))
    common = sum(len(word) * n for word, n in counts.most_common(COMMON_WORDS) if len(word) > 1)
    return common / sum(len(word) * n for word, n in counts.items())
