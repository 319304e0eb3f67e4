"""Text that has been read: documents, kept as pieces of UTF-8 that can be fetched in any order."""

import builtins
import hashlib
import json
import re
import unicodedata
from array import array
from collections.abc import Iterable, Iterator
from contextlib import contextmanager

import numpy as np

from nanogpt_gpu.data.spool import Spool
from nanogpt_gpu.data.tokenizers import Tokenizer
from nanogpt_gpu.data.tokenizers.characters import code_points
from nanogpt_gpu.data.tokens import Tokens

Messages = list[dict[str, str]]

PIECE = 1 << 14  # characters. The tokenizer library works on many pieces in parallel.
BATCH = 1 << 20  # bytes of pieces that are handled at once
# Where a text can be cut without changing its tokens, as tokenizers split there first. The best is tried first:
# before a lone space, after a lone line end, before a word's punctuation. Each finds the last such place.
CUTS = [re.compile(f"(?s).*{cut}") for cut in (r"\S(?= \S)", r"\S\n(?=\S)", r"\w(?=[,.;:\u3001\u3002\uff0c])")]
BETWEEN_DOCUMENTS = b"\xff"  # which UTF-8 never holds
WHITE_SPACE = b" \t\n"  # which the same text has more or less of as a PDF, a DOCX or a cell


class Source:
    def __init__(self, name: str) -> None:
        self.name = name  # for messages
        self.notes: list[str] = []  # the fields taken, and what was skipped
        self.bytes = self.characters = 0
        self.alphabet: frozenset[str] = frozenset()
        self.prepared: list[Tokens] = []  # in place of documents: a nanoGPT folder's training and held-out ids
        self.hash = hashlib.sha256()
        self._text = Spool()
        # Running totals, so that item i lies between entries i and i + 1.
        self._piece_bytes, self._document_pieces = array("q", [0]), array("q", [0])
        self._lengths, self._signatures, self._is_conversation = array("q"), array("q"), bytearray()
        self._unwritten, self._unseen = bytearray(), bytearray()  # for the spool, and for the alphabet

    @property
    def documents(self) -> int:
        return len(self._lengths)

    @property
    def has_conversations(self) -> bool:
        return any(self._is_conversation)

    @property
    def fingerprint(self) -> str:
        return self.hash.hexdigest()

    @property
    def tokenizer(self) -> Tokenizer | None:
        return self.prepared[0].tokenizer if self.prepared else None

    @property
    def lengths(self) -> np.ndarray:
        """Of each document, in characters."""
        return np.frombuffer(self._lengths, np.int64)

    @property
    def signatures(self) -> np.ndarray:
        """A hash of each document, which is the same for its copies, whatever their white space."""
        return np.frombuffer(self._signatures, np.int64)

    @property
    def is_conversation(self) -> np.ndarray:
        return np.frombuffer(self._is_conversation, bool)

    def pieces(self, document: int) -> Iterator[str | Messages]:
        """A text in order, or a whole conversation."""
        for piece in range(self._document_pieces[document], self._document_pieces[document + 1]):
            text = self._text.read(*self._piece_bytes[piece : piece + 2]).removesuffix(BETWEEN_DOCUMENTS).decode()
            yield json.loads(text) if self._is_conversation[document] else text

    @contextmanager
    def adding(self) -> Iterator[None]:
        """Documents are added inside this: all of them, or after an error none."""
        documents, totals = self.documents, (self.bytes, self.characters, self.alphabet, self.hash.copy())
        try:
            yield
            self._write()
        except Exception:
            self._drop_from(documents)
            self.bytes, self.characters, self.alphabet, self.hash = totals
            raise

    def add_text(self, parts: Iterable[str]) -> None:
        """Add one document, unless it is blank."""
        length, signature = 0, hashlib.sha256()
        for piece in _in_pieces(parts):
            if not length and len(piece) < PIECE // 2 and piece.isspace():  # only the last piece is that short
                return
            text = unicodedata.normalize("NFC", piece)
            self._add_piece(data := text.encode())
            self._count(data, len(text))
            signature.update(data.translate(None, WHITE_SPACE))
            length += len(text)
        if length:
            self._end_document(length, signature.digest(), is_conversation=False)

    def add_conversation(self, messages: Messages) -> None:
        messages = [{**message, "content": unicodedata.normalize("NFC", message["content"])} for message in messages]
        text = "".join(message["content"] for message in messages)
        self._add_piece(json.dumps(messages).encode())
        self._count(text.encode(), len(text))
        turns = BETWEEN_DOCUMENTS.join(message["content"].encode() for message in messages)
        self._end_document(len(text), hashlib.sha256(turns.translate(None, WHITE_SPACE)).digest(), is_conversation=True)

    def _add_piece(self, data: builtins.bytes) -> None:
        if len(self._unwritten) > BATCH:
            self._write()
        self._unwritten += data
        self._piece_bytes.append(self._piece_bytes[-1] + len(data))

    def _end_document(self, length: int, signature: builtins.bytes, is_conversation: bool) -> None:
        self._unwritten += BETWEEN_DOCUMENTS  # for the fingerprint
        self._piece_bytes[-1] += len(BETWEEN_DOCUMENTS)
        self._document_pieces.append(len(self._piece_bytes) - 1)
        self._lengths.append(length)
        self._signatures.frombytes(signature[: self._signatures.itemsize])
        self._is_conversation.append(is_conversation)

    def _count(self, data: builtins.bytes, characters: int) -> None:
        self.bytes += len(data)
        self.characters += characters
        self._unseen += data

    def _write(self) -> None:
        self.hash.update(self._unwritten)
        self._text.append(bytes(self._unwritten))
        self._unwritten.clear()
        # Looking for each ASCII character and deleting it is quick, and leaves little of most texts.
        seen = bytes(code for code in range(128) if chr(code) in self.alphabet or code in self._unseen)
        rest = code_points((self._unseen.translate(None, seen) + seen).decode())
        self.alphabet = self.alphabet.union(map(chr, np.bincount(rest).nonzero()[0].tolist()))
        self._unseen.clear()

    def _drop_from(self, document: int) -> None:
        del self._lengths[document:], self._signatures[document:], self._is_conversation[document:]
        del self._document_pieces[document + 1 :]
        del self._piece_bytes[self._document_pieces[-1] + 1 :]
        self._text.truncate(self._piece_bytes[-1])
        self._unwritten.clear()
        self._unseen.clear()


def _in_pieces(parts: Iterable[str]) -> Iterator[str]:
    """The same text, cut only where that changes no token, unless half a piece goes by with no such place."""
    text = ""
    for part in parts:
        text, start = text + part, 0
        while len(text) - start > PIECE:
            found = (cut.match(text, start + PIECE // 2, start + PIECE) for cut in CUTS)
            end = next((match.end() for match in found if match), start + PIECE)
            yield text[start:end]
            start = end
        text = text[start:]
    if text:
        yield text
