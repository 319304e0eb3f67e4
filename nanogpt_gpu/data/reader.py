"""Reading the text to train on or to score."""

from collections.abc import Sequence
from pathlib import Path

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
