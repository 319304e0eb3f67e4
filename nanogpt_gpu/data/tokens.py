"""A tokenized text: its ids, and for conversations where each starts and which tokens are answers."""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from nanogpt_gpu.data.spool import Spool
from nanogpt_gpu.data.tokenizers import Tokenizer

STRETCH = 1 << 20  # tokens that a pass over all of them takes at a time


def id_type(vocab_size: int) -> np.dtype:
    return np.dtype("<u1" if vocab_size <= 1 << 8 else "<u2" if vocab_size <= 1 << 16 else "<i4")


@dataclass(frozen=True, eq=False)
class Turns:
    starts: np.ndarray  # of the documents, and then the end of the last
    edges: np.ndarray  # tokens count from edges[0] up to edges[1], from edges[2] up to edges[3], and so on

    def counts(self, places: np.ndarray) -> np.ndarray:
        return np.asarray(self.edges.searchsorted(places, "right") % 2 == 1)


@dataclass(frozen=True, eq=False)
class Tokens:
    spool: Spool
    dtype: np.dtype
    tokenizer: Tokenizer
    turns: Turns | None = None  # None where every token counts

    def __len__(self) -> int:
        return self.spool.size // self.dtype.itemsize

    @property
    def ids(self) -> np.ndarray:
        return self.spool.array(self.dtype)

    @property
    def counted(self) -> np.ndarray | None:
        """Whether each token is in the loss, or None if all are."""
        return None if self.turns is None else self.turns.counts(np.arange(len(self)))

    @cached_property
    def targets(self) -> int:
        """How many tokens are in the loss. The first never is, as nothing predicts it."""
        if self.turns is None:
            return max(0, len(self) - 1)
        return int(np.diff(np.maximum(self.turns.edges, 1).reshape(-1, 2)).sum())

    def stretches(self) -> Iterator[np.ndarray]:
        return (self.ids[start : start + STRETCH] for start in range(0, len(self), STRETCH))
