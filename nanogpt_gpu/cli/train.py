import os
import shlex
import subprocess
import sys
from dataclasses import dataclass
from pathlib import Path
from shutil import which
from typing import Annotated

from tyro.conf import Positional, arg

from nanogpt_gpu.training.options import TrainOptions

SAMPLE_TOKENS = 400


@dataclass(frozen=True, kw_only=True)
class Options(TrainOptions):
    """Train a GPT on text. An option left out is chosen from the text and the device."""

    data: Annotated[Positional[tuple[str, ...]], arg(metavar="[DATA ...]")] = ()
    """Text files, or folders of them. With none, Python's built-in documentation."""


def run(options: Options) -> None:
    from nanogpt_gpu.training.loop import run_training

    result = run_training(list(options.data), options)
    print(result.model.generate(max_new_tokens=SAMPLE_TOKENS, seed=options.seed).strip("\n"))
    print(f"\nHeld-out loss {result.val_loss:.4f}. The model is in {result.out_dir}. To sample more:")
    print(f"  {_shell_line([*_launcher(), 'sample', str(result.out_dir)])}")


def _launcher() -> list[str]:
    """What starts this installation from the user's shell, whose PATH may not hold it."""
    script = which("nanogpt-gpu")
    if script and Path(script).parent == Path(sys.executable).parent:
        return ["nanogpt-gpu"]
    python = Path(sys.executable)
    return [str(python.relative_to(Path.cwd()) if python.is_relative_to(Path.cwd()) else python), "-m", "nanogpt_gpu"]


def _shell_line(words: list[str]) -> str:
    return subprocess.list2cmdline(words) if os.name == "nt" else shlex.join(words)
