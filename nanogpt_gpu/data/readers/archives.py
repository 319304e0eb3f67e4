"""zip and gzip. Nothing is unpacked under its own name, only into temporary files."""

import gzip
import zipfile
import zlib
from collections import defaultdict
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from tempfile import SpooledTemporaryFile
from typing import IO

from nanogpt_gpu.data.readers import limits
from nanogpt_gpu.data.readers.files import CHUNK, File, suffix_of
from nanogpt_gpu.data.readers.folders import Skip, reason_to_skip
from nanogpt_gpu.data.spool import IN_MEMORY, needing_room
from nanogpt_gpu.errors import UserError


@contextmanager
def seekable_copy(read: Callable[[int], bytes]) -> Iterator[IO[bytes]]:
    with SpooledTemporaryFile(IN_MEMORY) as copy:
        while data := read(CHUNK):
            with needing_room():
                copy.write(data)
                copy.flush()
        yield copy


@contextmanager
def gunzipped(file: File) -> Iterator[File]:
    file.stream.seek(0)
    unpacked = gzip.GzipFile(fileobj=file.stream, mode="rb")
    so_far = limits.Allowance(file.name, 0)  # grows with the part read, so that a large bomb is also refused soon

    def read(size: int) -> bytes:
        before = file.stream.tell()
        with _unpacking(file):
            data = unpacked.read(size)
        so_far.spend(len(data) - limits.EXPANSION * (file.stream.tell() - before))
        file.allowance.spend(len(data))
        return data

    inner = _inside(file, file.name, suffix_of(file.name.lower().removesuffix(".gz")))
    with seekable_copy(read) as copy:
        yield replace(inner, stream=copy)


def open_zip(file: File) -> zipfile.ZipFile:
    """The archive, if what it claims to hold is within the limits. The library reads no more than is claimed."""
    with _unpacking(file):
        archive = zipfile.ZipFile(file.stream)
    members = archive.infolist()
    if any(member.flag_bits & 1 for member in members):
        raise UserError(f"{file.name} has a password. Unpack it, and name the folder.")
    # The other methods are unpacked with no bound on memory.
    if any(member.compress_type not in (zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED) for member in members):
        raise UserError(
            f"{file.name} is not compressed in the usual way, with deflate. Unpack it, and name the folder."
        )
    file.allowance.spend(sum(member.file_size for member in members))
    return archive


def members_of(file: File, archive: zipfile.ZipFile, skip: Skip) -> Iterator[zipfile.ZipInfo]:
    """Those that would be read from the unpacked folder, in the same order."""
    members = [(tuple(member.filename.removeprefix("./").split("/")), member) for member in archive.infolist()]
    if any(len(parts) > limits.NESTING for parts, _ in members):
        raise UserError(f"{file.name} has folders more than {limits.NESTING} deep. Unpack the part that you want.")
    inside: dict[tuple[str, ...], set[str]] = defaultdict(set)
    for parts, _ in members:
        for depth, name in enumerate(parts):
            inside[parts[:depth]].add(name)
    for parts, member in sorted(members, key=lambda pair: pair[0]):
        for depth, name in enumerate(parts, 1):
            if reason := reason_to_skip(name, inside[parts[:depth]] if depth < len(parts) else None):
                skip(reason, "/".join([file.name, *parts[:depth]]) + "/" * (depth < len(parts)))
                break
        else:
            if not member.is_dir():
                yield member


@contextmanager
def unzipped(file: File, archive: zipfile.ZipFile, member: zipfile.ZipInfo) -> Iterator[File]:
    inner = _inside(file, f"{file.name}/{member.filename}", suffix_of(member.filename))
    with _unpacking(inner):
        unpacked = archive.open(member)

    def read(size: int) -> bytes:
        with _unpacking(inner):
            return unpacked.read(size)

    with unpacked, seekable_copy(read) as copy:
        yield replace(inner, stream=copy)


def _inside(file: File, name: str, suffix: str) -> File:
    if file.depth >= limits.ARCHIVE_NESTING:
        raise UserError(f"{file.name} has archives more than {limits.ARCHIVE_NESTING} deep. Unpack it yourself.")
    return replace(file, name=name, suffix=suffix, depth=file.depth + 1)


@contextmanager
def _unpacking(file: File) -> Iterator[None]:
    try:
        yield
    except (zipfile.BadZipFile, zlib.error, EOFError, OSError, ValueError, NotImplementedError) as error:
        raise UserError(f"{file.name} is damaged, or is not what its name says ({error}). Get a new copy.") from None
