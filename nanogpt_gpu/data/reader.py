"""Reading the text to train on or to score."""

from collections.abc import Iterator, Sequence
from itertools import chain, count
from pathlib import Path

import numpy as np

from nanogpt_gpu.errors import UserError
from nanogpt_gpu.paths import user_path

TEXT_SUFFIXES = (".txt", ".md")


def read_text(paths: Sequence[str | Path], encoding: str) -> str:
    """The files' text, joined by newlines. A folder stands for its text files; no path, for the built-in text."""
    if not paths:
        from pydoc_data.topics import topics

        return "\n".join(topics[name] for name in sorted(topics))
    text = "\n".join(_read_file(file, encoding) for path in paths for file in _files(user_path(path, "DATA")))
    if not text.strip():
        raise UserError(f"{describe(paths)} is empty: there is no text in it.")
    return text


def describe(paths: Sequence[str | Path]) -> str:
    return ", ".join(map(str, paths)) or "Python's built-in documentation"


def _files(path: Path) -> list[Path]:
    if not path.is_dir():
        return [path]
    files = sorted(file for file in path.rglob("*") if file.suffix.lower() in TEXT_SUFFIXES and file.is_file())
    if not files:
        raise UserError(f"The folder {path} holds no {' or '.join(TEXT_SUFFIXES)} file. Name the files themselves.")
    return files


def _read_file(path: Path, encoding: str) -> str:
    try:
        text = path.read_text(encoding)
    except FileNotFoundError:
        raise UserError(f"{path} does not exist. Check the path.") from None
    except OSError as error:
        raise UserError(f"Cannot read {path}: {error.strerror}.") from None
    except LookupError:
        raise UserError(f"There is no encoding called {encoding!r}. Try utf-8, utf-16 or cp1252.") from None
    except UnicodeError as error:
        raise UserError(
            f"{path} is not {encoding} text ({error}). Name its encoding, as in `--encoding utf-16` or `cp1252`."
        ) from None
    if "\0" in text:
        raise UserError(
            f"{path} holds NUL bytes, so it is not {encoding} text. If it is UTF-16, pass `--encoding utf-16`."
        )
    return text.removeprefix("\ufeff")


IGNORED = -1  # a target that does not count


def training_batches(ids: np.ndarray, batch_size: int, block_size: int, seed: int) -> Iterator[np.ndarray]:
    """Endless batches (B, T + 1). Each pass cuts the text at a new offset and visits every window once."""

    def one_pass(epoch: int) -> np.ndarray:
        rng = np.random.default_rng([seed, epoch])
        offset = rng.integers(min(block_size, len(ids) - block_size))
        return rng.permutation(np.arange(offset, len(ids) - block_size, block_size))

    starts, span = chain.from_iterable(map(one_pass, count())), np.arange(block_size + 1)
    while True:
        yield ids[np.fromiter(starts, np.int64, batch_size)[:, None] + span]


def scoring_batches(
    ids: np.ndarray, batch_size: int, block_size: int, most_tokens: int | None = None
) -> Iterator[tuple[np.ndarray, np.ndarray]]:
    """Tokens and targets (B, T) of consecutive windows, which score every token but the first once.

    Past `most_tokens`, the windows are an evenly spaced sample.
    """
    starts = np.arange(0, len(ids) - 1, block_size)
    if most_tokens is not None:
        starts = starts[:: -(-len(ids) // most_tokens)]
    batch_size = min(batch_size, len(starts))
    starts = np.pad(starts, (0, -len(starts) % batch_size), constant_values=len(ids))
    for batch in starts.reshape(-1, batch_size, 1):
        at = batch + np.arange(block_size)
        yield ids.take(at, mode="clip"), np.where(at + 1 < len(ids), ids.take(at + 1, mode="clip"), IGNORED)
