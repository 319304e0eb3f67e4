"""Which text is trained on and which is held out. The split depends on nothing but the text."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field

import numpy as np

from nanogpt_gpu.data.source import Messages, Source

HELD_OUT_SHARE = 0.1


@dataclass(frozen=True, eq=False)
class Part:
    """Some documents of a source, in an order."""

    source: Source
    documents: np.ndarray
    spans: Mapping[int, tuple[int, int]] = field(default_factory=dict)  # in characters, of those not taken whole

    @property
    def characters(self) -> int:
        lengths = self.source.lengths
        left_out = sum(lengths[document] - (end - start) for document, (start, end) in self.spans.items())
        return int(lengths[self.documents].sum() - left_out)

    def __iter__(self) -> Iterator[tuple[str | Messages, bool]]:
        """Pieces of text and whole conversations, each with whether it opens a document."""
        for document in map(int, self.documents):
            pieces = self.source.pieces(document)
            if document in self.spans:
                pieces = _between(pieces, *self.spans[document])
            for place, piece in enumerate(pieces):
                yield piece, not place

    def sample(self, most_characters: int) -> Iterator[str]:
        """Its text, or evenly spaced pieces of it."""
        share, passed, taken = most_characters / max(1, self.characters), 0, 0
        for piece, _ in self:
            for text in [piece] if isinstance(piece, str) else [message["content"] for message in piece]:
                if taken <= share * passed:
                    taken += len(text)
                    yield text
                passed += len(text)


def in_order(source: Source) -> Part:
    return Part(source, np.arange(source.documents))


def apart_from(source: Source, held_out: Source) -> Part:
    """All of `source` but the files that are held out, as when those lie in its folder."""
    is_kept = np.ones(source.documents, bool)
    for file in source.files.keys() & held_out.files.keys():
        is_kept[source.files[file].start : source.files[file].stop] = False
    order = _shuffled(source)
    return Part(source, order[is_kept[order]] if is_kept.any() else order)


def split(source: Source) -> tuple[Part, Part]:
    """Hold out whole documents, but of a text that is larger than the whole held-out part, its end."""
    order, lengths = _shuffled(source), source.lengths
    is_large = ((lengths > HELD_OUT_SHARE * source.characters) & (lengths > 1) & ~source.is_conversation)[order]
    cuts = {int(large): training_length(lengths[large]) for large in order[is_large]}

    small = np.flatnonzero(~is_large)
    totals = np.concatenate([[0], lengths[order[small]].cumsum()])
    kept = int(np.abs(totals - totals[-1] * (1 - HELD_OUT_SHARE)).argmin())
    if not cuts:
        kept = max(1, min(kept, len(small) - 1))
    is_held_out = np.zeros(len(order), bool)
    is_held_out[small[kept:]] = True
    return (
        Part(source, order[~is_held_out], {large: (0, cut) for large, cut in cuts.items()}),
        Part(source, order[is_held_out | is_large], {large: (cut, int(lengths[large])) for large, cut in cuts.items()}),
    )


def training_length(length: int) -> int:
    return max(1, int(length * (1 - HELD_OUT_SHARE)))


def _shuffled(source: Source) -> np.ndarray:
    # Unlike those of its newer generators, NumPy promises this one's numbers for ever.
    return np.random.RandomState(0).permutation(source.documents)


def _between(pieces: Iterator[str | Messages], start: int, end: int) -> Iterator[str | Messages]:
    for piece in pieces:
        if start < len(piece):
            yield piece[max(0, start) : end]
        start, end = start - len(piece), end - len(piece)
        if end <= 0:
            return
