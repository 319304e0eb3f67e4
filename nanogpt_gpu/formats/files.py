"""What every format needs of files: writes that are whole or absent, and one message for a damaged file."""

import glob
import json
import os
import shutil
import time
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

import numpy as np
from safetensors import SafetensorError
from safetensors.numpy import save_file

from nanogpt_gpu.data.wording import printable
from nanogpt_gpu.errors import UserError

LARGEST_JSON = 2**26  # bytes. A tokenizer with 250,000 tokens has half of this
RENAME_PAUSES = (0.05, 0.2, 1, 4)  # seconds


class Damaged(ValueError):
    """A file contradicts itself. `reading` adds its name."""


@contextmanager
def reading(source: object) -> Iterator[None]:
    """Name `source` in whatever goes wrong while its content is interpreted."""
    try:
        yield
    except UserError as error:
        problem = f"cannot be loaded. {error}"
    except Damaged as error:
        problem = f"is damaged: {error}. Copy or download it again."
    except (
        SafetensorError,
        ArithmeticError,
        AttributeError,
        LookupError,
        RecursionError,
        TypeError,
        ValueError,
    ) as error:
        cause = f"{error} is missing" if isinstance(error, KeyError) else error
        problem = f"is damaged, or is not a model file ({cause}). Copy or download it again."
    else:
        return
    raise UserError(printable(f"{source} {problem}")) from None  # it may quote the file


def refuse_if_larger(name: str, size: int, limit: int) -> None:
    if size > limit:
        raise UserError(f"Its {name} has {size:,} bytes, and the limit is {limit:,}.")


def read_json(path: Path) -> Any:
    refuse_if_larger(path.name, path.stat().st_size, LARGEST_JSON)
    return json.loads(path.read_bytes())


def save_arrays(path: Path, arrays: Mapping[str, np.ndarray], metadata: dict[str, str]) -> None:
    """Write a safetensors file straight from the arrays' own memory."""
    path.touch()
    mode = path.stat().st_mode  # the library would make it private to this user
    try:
        save_file({name: np.asarray(array, order="C") for name, array in arrays.items()}, path, metadata)
    except SafetensorError as error:  # such as a full disk
        raise OSError(f"Cannot write {path.name}: {error}") from None
    path.chmod(mode)


@contextmanager
def replacing(path: Path) -> Iterator[Path]:
    """Gives a place to write a file, which then replaces `path` in one step."""
    for left_by_a_kill in path.parent.glob(glob.escape(_draft_prefix(path)) + "*"):
        shutil.rmtree(left_by_a_kill, ignore_errors=True)
    with _draft_of(path) as draft:
        yield draft


@contextmanager
def creating(path: Path) -> Iterator[Path]:
    """Gives a place to write a file or a folder, which then appears at `path` in one step. Nothing is overwritten."""
    refuse_if_taken(path)
    path.parent.mkdir(parents=True, exist_ok=True)
    with _draft_of(path) as draft:
        yield draft
        refuse_if_taken(path)  # writing may have taken minutes


def refuse_if_taken(path: Path) -> None:
    if os.path.lexists(path):
        raise UserError(f"{path} already exists, and is never overwritten. Choose another path.")


def _draft_prefix(path: Path) -> str:
    return f".{path.name}.partial-"


@contextmanager
def _draft_of(path: Path) -> Iterator[Path]:
    # Beside `path`, since only a rename within one file system is atomic.
    draft = path.with_name(_draft_prefix(path) + os.urandom(4).hex()) / path.name
    draft.parent.mkdir()  # on Windows, what is made in a folder from `tempfile` stays private to this user
    try:
        yield draft
        for written in draft.iterdir() if draft.is_dir() else [draft]:
            with written.open("r+b") as file:
                os.fsync(file.fileno())
        _rename(draft, path)
    finally:
        shutil.rmtree(draft.parent, ignore_errors=True)


def _rename(draft: Path, path: Path) -> None:
    """Windows refuses while either is open elsewhere, as in `sample` or a virus scanner."""
    for pause in RENAME_PAUSES:
        with suppress(PermissionError):
            draft.replace(path)
            return
        time.sleep(pause)
    draft.replace(path)
