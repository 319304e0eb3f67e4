"""Reading files, folders, globs and standard input, each file by its kind, in one pass."""

import glob
import hashlib
import re
import sys
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager
from dataclasses import dataclass, replace
from itertools import chain, islice
from pathlib import Path
from typing import IO

from nanogpt_gpu.data.progress import progress_bar
from nanogpt_gpu.data.readers import archives, extras, folders, limits
from nanogpt_gpu.data.readers.fields import Fields, Record, UnusableError, choose_fields, document_of
from nanogpt_gpu.data.readers.files import File, NoTextError, check_encoding, suffix_of, text_of
from nanogpt_gpu.data.readers.json_values import json_records
from nanogpt_gpu.data.readers.notes import MOST_SHOWN, Notes
from nanogpt_gpu.data.readers.prepared import prepared_files, read_prepared
from nanogpt_gpu.data.readers.tables import table_records
from nanogpt_gpu.data.source import Source
from nanogpt_gpu.data.spool import NoRoomError
from nanogpt_gpu.data.wording import counted, listed, printable
from nanogpt_gpu.errors import UserError
from nanogpt_gpu.paths import user_path

STANDARD_INPUT, NO_TEXT = "standard input", "no text that can be read"
SAMPLE_RECORDS, SAMPLE_CHARACTERS = 100, 1 << 22  # from which a file's fields are chosen
STARTS_AS_JSON = re.compile(r'(\[\s*)?\{\s*"')


def read(paths: Sequence[str | Path], *, field: str | None = None, encoding: str | None = None) -> Source:
    """The documents in `paths`, of which `-` is standard input. With none, the documentation inside Python."""
    check_encoding(encoding := encoding or "utf-8")
    places = [None if path == "-" else user_path(path, "DATA") for path in paths]
    names = [STANDARD_INPUT if path == "-" else str(path) for path in paths]
    source = Source(printable(listed(names, MOST_SHOWN)) or "Python's built-in documentation")
    if not paths:
        from pydoc_data.topics import topics

        with source.adding():
            source.add_text(["\n".join(topics[name] for name in sorted(topics))])
        return source
    reading = _Reading(source, field, encoding)
    with reading.bar:
        for path in places:
            try:
                reading.path(path, is_alone=len(paths) == 1)
            except OSError as error:
                raise UserError(f"Cannot read {error.filename or path}: {error.strerror}.") from None
    reading.finish()
    return source


@dataclass(frozen=True)
class _Found:
    """A file that nobody named: it was found in a folder or an archive, or by a glob."""

    name: str
    size: int
    opened: AbstractContextManager[File]


class _CopyError(Exception):
    """Holds the name of the earlier file with the same text."""


class _Reading:
    def __init__(self, source: Source, field: str | None, encoding: str) -> None:
        self.source, self.field, self.encoding = source, field, encoding
        self.bar = progress_bar("Reading", None, "bytes")
        self.has_records, self.files_with_text = False, 0
        self.originals: dict[bytes, str] = {}  # the name of the first file with each text
        self.notes = Notes()

    def path(self, path: Path | None, is_alone: bool) -> None:
        if path is None:
            if sys.stdin is None or not hasattr(sys.stdin, "buffer"):
                raise UserError("There is no standard input to read here. Name a file.")
            if sys.stdin.isatty():
                print("Reading standard input, up to its end. To read a file, pipe it in or name it.", file=sys.stderr)
            with self._piped(STANDARD_INPUT, sys.stdin.buffer, "") as file:
                self._file(replace(file, suffix=self._kind_of_input(file)))
        elif files := prepared_files(path):
            if not is_alone:
                raise UserError(f"{path} is prepared by nanoGPT, and cannot be mixed with other data. Name it alone.")
            read_prepared(self.source, files)
        elif path.is_dir():
            self._found(str(path), self._on_disk(folders.files_under(path, self.notes.skip)))
        elif not is_alone and path.name.startswith(folders.WORD_IS_EDITING):  # a shell has expanded *.docx
            self.notes.skip("made by tools", str(path))
        elif path.exists():
            with self._opened(path) as file:
                self._file(file)
        elif glob.has_magic(str(path)):
            self._found(str(path), self._on_disk(folders.matches(path, self.notes.skip)))
        else:
            raise UserError(f"{path} does not exist. Check the path.")

    def finish(self) -> None:
        source, notes = self.source, self.notes.lines()
        if self.field is not None and not self.has_records:
            if lacking := [message for message in self.notes.unread if "--field" in message]:  # it is mistyped, then
                raise UserError(lacking[0])
            notes.append(f"--field does not apply to {source.name}, which has no records.")
        source.notes += map(printable, notes)
        if not source.documents and not source.prepared:
            raise UserError(" ".join([f"{source.name} is empty: there is no text in it.", *source.notes]))

    def _on_disk(self, paths: Iterable[Path]) -> Iterator[_Found]:
        for path in paths:
            if path.is_file():
                yield _Found(str(path), path.stat().st_size, self._opened(path))
            else:
                self.notes.skip(NO_TEXT, str(path))

    @contextmanager
    def _opened(self, path: Path) -> Iterator[File]:
        with ExitStack() as stack:
            try:
                stream = stack.enter_context(path.open("rb"))
            except OSError as error:
                raise UserError(f"Cannot read {path}: {error.strerror}.") from None
            name, suffix = str(path), suffix_of(path.name)
            if stream.seekable():
                yield File(name, stream, suffix, self.encoding, limits.Allowance(name, path.stat().st_size))
            else:
                yield stack.enter_context(self._piped(name, stream, suffix))

    @contextmanager
    def _piped(self, name: str, stream: IO[bytes], suffix: str) -> Iterator[File]:
        with archives.seekable_copy(stream.read) as copy:
            yield File(name, copy, suffix, self.encoding, limits.Allowance(name, copy.tell()))

    def _kind_of_input(self, file: File) -> str:
        """Standard input has no name to go by."""
        with text_of(file) as text:
            start = text.read().lstrip()
        if STARTS_AS_JSON.match(start):
            return ".json"
        return "" if self.field is None else ".json" if start.startswith(("[", "{")) else ".csv"

    def _found(self, name: str, files: Iterable[_Found]) -> None:
        """Read what can be read. A stray file is skipped and named, but not the bulk of what was asked for."""
        read: list[int] = []
        failed: list[tuple[int, UserError]] = []
        no_text: list[UserError] = []
        for found in files:
            before = self.files_with_text
            try:
                with found.opened as file:
                    self._file(file)
            except NoRoomError:
                raise
            except NoTextError as error:
                no_text.append(error)
                self.notes.skip(NO_TEXT, found.name)
            except UserError as error:
                failed.append((found.size, error))
                self.notes.unread.append(str(error))
            else:
                if self.files_with_text > before:
                    read.append(found.size)
                else:
                    self.notes.skip("empty", found.name)
        lost = sum(size for size, _ in failed)
        if failed and (lost > 10 * sum(read) or (lost > sum(read) and len(failed) > len(read)) or not read):
            others = f" {counted(len(failed) - 1, 'more file')} of {name} could not be read." * (len(failed) > 1)
            raise UserError(f"{max(failed, key=lambda pair: pair[0])[1]}{others}")
        if not read and len(no_text) == 1:
            raise no_text[0]

    def _file(self, file: File) -> None:
        if file.suffix == ".gz":
            with archives.gunzipped(file) as inner:
                self._file(inner)
        elif file.suffix == ".zip":
            with self._adding(), archives.open_zip(file) as archive:
                found = (
                    _Found(f"{file.name}/{each.filename}", each.file_size, archives.unzipped(file, archive, each))
                    for each in archives.members_of(file, archive, self.notes.skip)
                )
                self._found(file.name, found)
        else:
            self._document_file(file)

    @contextmanager
    def _adding(self) -> Iterator[None]:
        """After an error, what was read inside this is forgotten."""
        known = len(self.originals)
        try:
            with self.source.adding():
                yield
        except Exception:
            while len(self.originals) > known:
                self.originals.popitem()
            raise

    def _document_file(self, file: File) -> None:
        """A copy of an earlier file is skipped, or its text would count twice."""
        first, notes = self.source.documents, list[str]()
        try:
            with self._adding():
                self._documents(file, notes.append)
                if self.source.documents > first:
                    self.files_with_text += 1
                    if (text := hashlib.sha256(self.source.signatures[first:].data).digest()) in self.originals:
                        raise _CopyError(self.originals[text])
                    self.originals[text] = file.name
        except _CopyError as original:
            self.notes.skip("copies", f"{file.name} of {original}")
        else:
            for what in notes:  # only now is the file known to be good
                self.notes.add(what, file.name)

    def _documents(self, file: File, note: Callable[[str], None]) -> None:
        match file.suffix:
            case ".csv" | ".tsv":
                self._records(file, table_records(file, self.field, note), note)
            case ".json" | ".jsonl" | ".ndjson":
                self._records(file, json_records(file, self.field), note)
            case ".parquet":
                self._records(file, extras.parquet_records(file), note)
            case ".pdf":
                self._text(extras.pdf_text(file))
            case ".docx":
                self._text(extras.docx_text(file))
            case _:
                if file.suffix in folders.MARKUP | {".html", ".htm"}:
                    note("Took the markup for text too")
                with text_of(file) as text:
                    self._text(text.chunks())

    def _text(self, parts: Iterable[str]) -> None:
        def shown(part: str) -> str:
            self._show_progress()
            return part

        self.source.add_text(map(shown, parts))

    def _records(self, file: File, records: Iterator[Record], note: Callable[[str], None]) -> None:
        sample, size = [], 0
        for record in islice(records, SAMPLE_RECORDS):
            sample.append(record)
            if (size := size + len(str(record))) > SAMPLE_CHARACTERS:
                break
        if not sample:
            return
        fields = choose_fields(file.name, sample, self.field)
        unusable, conversations = Counter[str](), 0
        for number, record in enumerate(chain(sample, records)):
            try:
                document = document_of(record, fields)
            except UnusableError as reason:
                unusable[str(reason)] += 1
                continue
            if isinstance(document, str):
                self.source.add_text([document])
            else:
                self.source.add_conversation(document)
                conversations += 1
            if not number % 256:
                self._show_progress()
        self.has_records = True
        note(_took(fields, bool(conversations)))
        for why, number in unusable.items():
            note(f"Skipped {counted(number, 'record')} {why}")

    def _show_progress(self) -> None:
        self.bar.update(max(0, self.source.bytes - self.bar.n))


def _took(fields: Fields, conversations: bool) -> str:
    *prompts, last = (repr(name[:60]) for name in fields)
    if prompts:
        return f"Took {' and '.join(prompts)} as the prompt and {last} as the answer, which alone is learnt"
    return f"Took the field {last}" + " as conversations, of which only the answers are learnt" * conversations
