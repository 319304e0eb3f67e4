"""Tokenizing documents as a stream, so that memory does not grow with the text."""

from array import array
from collections import deque
from collections.abc import Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass, field
from functools import partial

import numpy as np

from nanogpt_gpu.data.progress import progress_bar
from nanogpt_gpu.data.source import BATCH, Messages
from nanogpt_gpu.data.split import Part
from nanogpt_gpu.data.spool import Spool
from nanogpt_gpu.data.tokenizers import Tokenizer
from nanogpt_gpu.data.tokens import Tokens, Turns, id_type

# The library's threads run without the GIL. With a second batch in hand they do not wait while Python unpacks one.
AT_ONCE = 2
MOST_PIECES = 1 << 13  # in a batch, as each has a cost however short it is


@dataclass
class Batch:
    pieces: list[str | Messages] = field(default_factory=list)
    opens: list[bool] = field(default_factory=list)  # whether each piece opens a document
    characters: int = 0


@dataclass(frozen=True)
class Frame:
    """The ids that go around documents of text. A conversation's template brings its own."""

    first: list[int]  # before the first document
    opening: list[int]  # before each later one
    closing: list[int]  # after each

    @classmethod
    def of(cls, tokenizer: Tokenizer, documents: int) -> "Frame":
        if documents == 1:
            return cls([], [], [])
        if tokenizer.eos is None:
            return cls([], [] if tokenizer.unknown("\n") else tokenizer.encode("\n"), [])
        opening = [] if tokenizer.bos is None or tokenizer.bos == tokenizer.eos else [tokenizer.bos]
        return cls(opening or [tokenizer.eos], opening, [tokenizer.eos])


def tokenize_part(part: Part, tokenizer: Tokenizer, left_out: str = "") -> Tokens:
    """The tokens of `part` without the characters of `left_out`. The tokenizer must know all the others."""
    writer = _Writer(tokenizer, Frame.of(tokenizer, part.source.documents), part.source.has_conversations)
    encode = partial(_encode, tokenizer, dict.fromkeys(map(ord, left_out)))
    waiting: deque[tuple[Batch, Future[list[tuple[np.ndarray, np.ndarray | None]]]]] = deque()
    with ThreadPoolExecutor(AT_ONCE) as pool, progress_bar("Tokenizing", part.characters, "characters") as bar:

        def write_oldest() -> None:
            batch, encoded = waiting.popleft()
            writer.write(batch.opens, encoded.result())
            bar.update(batch.characters)

        for batch in _batches(part):
            waiting.append((batch, pool.submit(encode, batch.pieces)))
            if len(waiting) > AT_ONCE:
                write_oldest()
        while waiting:
            write_oldest()
    return writer.finish()


def _batches(part: Part) -> Iterator[Batch]:
    batch = Batch()
    for piece, opens in part:
        if batch.characters > BATCH or len(batch.pieces) > MOST_PIECES:
            yield batch
            batch = Batch()
        batch.pieces.append(piece)
        batch.opens.append(opens)
        batch.characters += len(piece) if isinstance(piece, str) else sum(len(turn["content"]) for turn in piece)
    yield batch


def _encode(
    tokenizer: Tokenizer, left_out: dict[int, None], pieces: list[str | Messages]
) -> list[tuple[np.ndarray, np.ndarray | None]]:
    """Each piece's ids, and for a conversation which of them count."""

    def kept(text: str) -> str:
        return text.translate(left_out) if left_out else text

    texts = iter(tokenizer.encode_texts([kept(piece) for piece in pieces if isinstance(piece, str)]))
    conversations = [
        [{**turn, "content": kept(turn["content"])} for turn in piece] for piece in pieces if isinstance(piece, list)
    ]
    masked = ((np.array(ids, np.int32), np.array(mask)) for ids, mask in tokenizer.encode_conversations(conversations))
    return [(next(texts), None) if isinstance(piece, str) else next(masked) for piece in pieces]


class _Writer:
    def __init__(self, tokenizer: Tokenizer, frame: Frame, has_conversations: bool) -> None:
        self.tokenizer, self.has_conversations = tokenizer, has_conversations
        self.first, self.opening, self.closing = (
            np.array(ids, np.int32) for ids in (frame.first, frame.opening, frame.closing)
        )
        self.spool, self.dtype = Spool(), id_type(tokenizer.vocab_size)
        self.length, self.in_text = 0, False
        self.starts, self.edges = array("q"), array("q")
        self.unwritten: list[np.ndarray] = []

    def write(self, opens: list[bool], encoded: list[tuple[np.ndarray, np.ndarray | None]]) -> None:
        for opens_document, (ids, mask) in zip(opens, encoded, strict=True):
            if opens_document:
                self._close()
                self._open(is_text=mask is None)
            if mask is not None:
                self.edges.extend((self.length + np.flatnonzero(np.diff(mask, prepend=False, append=False))).tolist())
            self._add(ids)
        self._flush()

    def finish(self) -> Tokens:
        self._close()
        self._flush()
        self.starts.append(self.length)
        turns = Turns(np.array(self.starts), np.array(self.edges)) if self.has_conversations else None
        return Tokens(self.spool, self.dtype, self.tokenizer, turns)

    def _open(self, is_text: bool) -> None:
        self.in_text = is_text
        if self.has_conversations:
            self.starts.append(self.length)
            self.edges.extend([self.length] * is_text)
        if is_text:
            self._add(self.opening if self.length else self.first)

    def _close(self) -> None:
        if self.in_text:
            self._add(self.closing)
            self.edges.extend([self.length] * self.has_conversations)

    def _add(self, ids: np.ndarray) -> None:
        if len(ids):
            self.unwritten.append(ids)
            self.length += len(ids)

    def _flush(self) -> None:
        if self.unwritten:
            self.spool.append(np.concatenate(self.unwritten, dtype=self.dtype, casting="unsafe").tobytes())
            self.unwritten.clear()
