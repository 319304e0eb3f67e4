"""Which text is trained on and which is held out. The split depends on nothing but the text."""

import math
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field

import numpy as np

from nanogpt_gpu.data.source import Messages, Source

HELD_OUT_SHARE = 0.1
# A document with more copies than this, and more of the text in them, is repeated so as to be learnt.
STRAY_COPIES, STRAY_SHARE = 3, 0.01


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
    """`source` less the documents that `held_out` has too, as when it lies in the same folder, unless that is all."""
    order, is_kept = _shuffled(source), ~_is_among(source.signatures, held_out.signatures)
    return Part(source, order[is_kept[order]] if is_kept.any() else order)


def split(source: Source) -> tuple[Part, Part]:
    """Hold out whole documents, but of a text that is larger than the whole held-out part, its end."""
    order, lengths = _shuffled(source), source.lengths
    is_large = ((lengths > HELD_OUT_SHARE * source.characters) & (lengths > 1) & ~source.is_conversation)[order]
    copies, originals = _copies(source, order)
    is_large[copies] = is_large[originals]
    cuts = {int(large): training_length(lengths[large]) for large in order[is_large]}

    weights = np.where(is_large, 0, lengths[order])
    np.add.at(weights, originals, weights[copies])  # a copy goes where its original goes
    weights[copies] = 0
    totals = weights.cumsum(out=weights)
    kept = _nearest_count(totals, totals[-1] * (1 - HELD_OUT_SHARE))
    if not cuts:  # each part needs a document
        kept = max(1, min(kept, int(totals.searchsorted(totals[-1]))))
    is_held_out = ~is_large
    is_held_out[:kept] = False
    is_held_out[copies] = is_held_out[originals]
    return (
        Part(source, order[~is_held_out], {large: (0, cut) for large, cut in cuts.items()}),
        Part(source, order[is_held_out | is_large], {large: (cut, int(lengths[large])) for large, cut in cuts.items()}),
    )


def share_also_trained_on(training: Part, held_out: Part) -> float:
    """Of the held-out text, in whole documents."""
    whole = np.setdiff1d(held_out.documents, list(held_out.spans), assume_unique=True)
    is_seen = _is_among(held_out.source.signatures[whole], training.source.signatures[training.documents])
    return float(held_out.source.lengths[whole[is_seen]].sum() / max(1, held_out.characters))


def training_length(length: int) -> int:
    return max(1, int(length * (1 - HELD_OUT_SHARE)))


def _shuffled(source: Source) -> np.ndarray:
    # Unlike those of its newer generators, NumPy promises this one's numbers for ever.
    return np.random.RandomState(0).permutation(source.documents)


def _nearest_count(totals: np.ndarray, wanted: float) -> int:
    """How many items come nearest to `wanted`, given their running totals."""
    place = int(totals.searchsorted(math.ceil(wanted)))
    return place + int(totals[place] - wanted < wanted - (totals[place - 1] if place else 0))


def _copies(source: Source, order: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The places in `order` of stray copies of an earlier document, and the place of that one for each."""
    ranked = np.sort(source.signatures)
    places = np.flatnonzero(_is_among(source.signatures, ranked[1:][ranked[1:] == ranked[:-1]])[order])
    documents = order[places]
    _, first, text, counts = np.unique(
        source.signatures[documents], return_index=True, return_inverse=True, return_counts=True
    )
    is_stray = (counts <= STRAY_COPIES) | (counts * source.lengths[documents[first]] <= STRAY_SHARE * source.characters)
    originals = places[first[text]]
    is_copy = is_stray[text] & (places != originals)
    return places[is_copy], originals[is_copy]


def _is_among(signatures: np.ndarray, others: np.ndarray) -> np.ndarray:
    """As `np.isin`, in a fraction of its memory."""
    if not len(others):
        return np.zeros(len(signatures), bool)
    others = np.sort(others)
    return np.asarray(others.take(others.searchsorted(signatures), mode="clip") == signatures)


def _between(pieces: Iterator[str | Messages], start: int, end: int) -> Iterator[str | Messages]:
    for piece in pieces:
        if start < len(piece):
            yield piece[max(0, start) : end]
        start, end = start - len(piece), end - len(piece)
        if end <= 0:
            return
