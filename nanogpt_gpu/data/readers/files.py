"""An open file, wherever it came from, and its bytes as text."""

import codecs
import io
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import PurePosixPath
from typing import IO

from nanogpt_gpu.data.readers import limits
from nanogpt_gpu.errors import UserError

TEXT_SUFFIXES = (".txt", ".md", ".csv", ".tsv", ".jsonl")
CHUNK = 1 << 18  # characters or bytes read at once
# UTF-32's mark comes before UTF-16's, which is how it starts.
BYTE_ORDER_MARKS = {
    codecs.BOM_UTF8: "utf-8",
    codecs.BOM_UTF32_LE: "utf-32-le",
    codecs.BOM_UTF16_LE: "utf-16-le",
    codecs.BOM_UTF16_BE: "utf-16-be",
}
# Bytes that do not decode become this, which is no character, so that their line can be told.
UNDECODED, MARK_UNDECODED = "\udc00", "nanogpt-gpu-mark"
codecs.register_error(MARK_UNDECODED, lambda error: (UNDECODED, getattr(error, "end", 0)))


class NoTextError(UserError):
    """The file is of a kind that holds no text. In a folder that is to be expected."""


@dataclass(frozen=True)
class File:
    name: str  # for messages
    stream: IO[bytes]  # seekable
    suffix: str  # which says how it is read
    encoding: str
    allowance: limits.Allowance
    depth: int = 0  # of the archives around it


def suffix_of(name: str) -> str:
    return PurePosixPath(name).suffix.lower()


def check_encoding(encoding: str) -> None:
    try:
        io.TextIOWrapper(io.BytesIO(), encoding)
    except (LookupError, ValueError):
        raise UserError(f"There is no encoding called {encoding!r}. Try utf-8, utf-16 or cp1252.") from None


class Text:
    """A file's text from its start, with every kind of line end as a newline."""

    def __init__(self, file: File) -> None:
        self.name, self.line = file.name, 1
        self._binary_error = UserError if file.suffix in TEXT_SUFFIXES else NoTextError
        file.stream.seek(0)
        start = file.stream.read(4)
        mark = next((mark for mark in BYTE_ORDER_MARKS if start.startswith(mark)), b"")
        file.stream.seek(len(mark))
        self.encoding = BYTE_ORDER_MARKS.get(mark, file.encoding)
        self.decoder = io.TextIOWrapper(file.stream, self.encoding, MARK_UNDECODED)

    def read(self, size: int = CHUNK) -> str:
        return self._checked(self.decoder.read(size))

    def chunks(self) -> Iterator[str]:
        return iter(self.read, "")

    def lines(self) -> Iterator[str]:
        while line := self.decoder.readline(limits.RECORD + 1):
            if len(line) > limits.RECORD:
                raise limits.record_too_long(self.name, self.line)
            yield self._checked(line)

    def _checked(self, text: str) -> str:
        if "\0" in text:
            raise self._binary_error(
                f"{self.name} holds NUL bytes, the first {self._place(text, chr(0))}, so it is not {self.encoding} "
                "text. If it is another program's file, save it as text, CSV or DOCX. "
                "If it is UTF-16, pass `--encoding utf-16-le`."
            )
        if UNDECODED in text:
            raise UserError(
                f"{self.name} is not {self.encoding} text {self._place(text, UNDECODED)}. Save it as UTF-8, or name "
                "its encoding, as in `--encoding cp1252`, if no other file is UTF-8."
            )
        self.line += text.count("\n")
        return text

    def _place(self, text: str, character: str) -> str:
        before = text[: text.index(character)]
        words = before.rpartition("\n")[2][-20:]
        line = self.line + before.count("\n")
        return f"at line {line:,}" + (f", after {words!r}" if words and words.isprintable() else "")


@contextmanager
def text_of(file: File) -> Iterator[Text]:
    text = Text(file)
    try:
        yield text
    except UnicodeError as error:  # what a codec says of the whole file
        raise UserError(
            f"{file.name} is not {text.encoding} text ({error}). Name its encoding with --encoding."
        ) from None
    finally:
        if not file.stream.closed:
            text.decoder.detach()  # or else it would close the file
