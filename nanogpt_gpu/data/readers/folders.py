"""Which files a path stands for, and which files of a folder are left alone."""

import glob
import re
from collections.abc import Callable, Collection, Iterator
from pathlib import Path

from nanogpt_gpu.data.readers import limits
from nanogpt_gpu.data.readers.files import suffix_of
from nanogpt_gpu.errors import UserError

Skip = Callable[[str, str], None]  # takes the reason and the name

TOOLS_FOLDERS = {"__pycache__", "__MACOSX", "node_modules", "site-packages"}
WORD_IS_EDITING = "~$"  # and the rest of the document's name
GENERATED = re.compile(
    r".*(\.lock|-lock\.(json|yaml)|\.min\.(js|css)|\.(js|css)\.map|\.egg-info|~)|go\.sum|desktop\.ini|Thumbs\.db"
    r"|nohup\.out|slurm-[\d_]+\.out"  # these two catch our own output
)
# A model can learn its text by heart, and models are passed around.
SECRET = re.compile(r".*\.(pem|key|env)|id_(rsa|dsa|ecdsa|ed25519)|(credentials|secrets?)\.(json|ya?ml|toml)")
# These are written in text, but most of it is not what their authors wrote.
MARKUP = {".svg", ".eps", ".ps", ".rtf", ".ipynb"}
RUN_FILES = {"model.safetensors", "state.safetensors", "metrics.jsonl", "loss.png"}


def is_run(names: Collection[str]) -> bool:
    """Whether a folder that holds these is one of our runs, or a model."""
    ours = RUN_FILES.intersection(names)
    just_begun = "metrics.jsonl" in ours and all(name in ours or name.endswith(".lock") for name in names)
    return just_begun or len(ours) > 1 or any(name.endswith(".safetensors") for name in ours)


def reason_to_skip(name: str, inside: Collection[str] | None = None) -> str | None:
    """Why a file is not read, or a folder that holds `inside`."""
    if name.startswith("."):
        return "hidden"
    if GENERATED.fullmatch(name) or name.startswith(WORD_IS_EDITING):
        return "made by tools"
    if inside is None:
        return "perhaps secret" if SECRET.fullmatch(name) else "not plain text" if suffix_of(name) in MARKUP else None
    if name in TOOLS_FOLDERS or any(mark in inside for mark in ("pyvenv.cfg", "conda-meta", "CACHEDIR.TAG")):
        return "made by tools"
    return "runs and models" if is_run(inside) else None


def matches(pattern: Path, skip: Skip) -> Iterator[Path]:
    """The files that a glob stands for. What only its wildcards found is skipped as inside any folder."""
    found = sorted(map(Path, glob.glob(str(pattern), recursive=True)), key=lambda path: path.parts)  # noqa: PTH207
    if not found:
        raise UserError(f"No file matches {pattern}. Check the pattern.")
    spelt = next(place for place, part in enumerate(pattern.parts) if glob.has_magic(part))
    reasons: dict[Path, str | None] = {}
    for path in found:
        for folder in [*reversed(path.parents), path][spelt + (not path.anchor) :]:
            if folder not in reasons:
                reasons[folder] = reason_to_skip(folder.name, _names(folder)) if folder.is_dir() else None
                if reason := reasons[folder]:
                    skip(reason, f"{folder}/")
            if reasons[folder]:
                break
        else:
            if path.is_dir():
                yield from files_under(path, skip)
            elif (pattern.name.endswith("*") or path.name.startswith(WORD_IS_EDITING)) and (
                reason := reason_to_skip(path.name)
            ):
                skip(reason, str(path))
            else:
                yield path


def files_under(folder: Path, skip: Skip, depth: int = 0) -> Iterator[Path]:
    names = _names(folder)
    if is_run(names):  # it was named, so it may be data with a run written into it
        for name in sorted(names & RUN_FILES):
            skip("runs and models", str(folder / name))
        names -= RUN_FILES
    for name in sorted(names):
        path = folder / name
        try:
            if not path.is_dir():
                if reason := reason_to_skip(name):
                    skip(reason, str(path))
                else:
                    yield path
            elif reason := "links to folders" if path.is_symlink() else reason_to_skip(name, _names(path)):
                skip(reason, f"{path}/")
            elif depth >= limits.NESTING:
                skip(f"more than {limits.NESTING} folders deep", f"{path}/")
            else:
                yield from files_under(path, skip, depth + 1)
        except OSError as error:
            skip(str(error.strerror).lower(), str(path))


def _names(folder: Path) -> set[str]:
    return {path.name for path in folder.iterdir()}
