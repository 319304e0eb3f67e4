"""Paths as users type them."""

import os
from pathlib import Path

from nanogpt_gpu.errors import UserError

LONGEST_PATH = 4096


def user_path(path: str | os.PathLike[str], purpose: str) -> Path:
    """`path` with `~` expanded, which a shell does not do after `=`."""
    if not isinstance(path, str | os.PathLike):
        raise UserError(f"{purpose} must be a path, not a {type(path).__name__}.")
    if path == "":  # pathlib would take an unset shell variable for the current folder
        raise UserError(f"The path of {purpose} is empty.")
    if isinstance(path, str) and (len(path) > LONGEST_PATH or "\n" in path):
        raise UserError(f"{purpose} must be a path, and this looks like text. Save it to a file, and name that.")
    return Path(os.path.expanduser(path))  # noqa: PTH111 (pathlib raises for a file such as Word's ~$essay.docx)
