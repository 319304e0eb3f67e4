import os
import shlex
import subprocess
import sys
from dataclasses import dataclass
from pathlib import Path
from shutil import which
from typing import Annotated

from tyro.conf import Positional, arg

from nanogpt_gpu.cli.generating import show
from nanogpt_gpu.training.options import TrainOptions
from nanogpt_gpu.training.ranks import join_ranks

SAMPLE_TOKENS = 400
SAMPLE_WORK = 8_000_000_000  # tokens times parameters, so that a large model on a CPU is not waited for


@dataclass(frozen=True, kw_only=True)
class Options(TrainOptions):
    """Train a GPT on text. An option left out is chosen from the text and the device."""

    data: Annotated[Positional[tuple[str, ...]], arg(metavar="[DATA ...]")] = ()
    """Files, folders, globs, or - for standard input. With none, Python's built-in documentation."""


def run(options: Options) -> int:
    ranks = join_ranks()
    from nanogpt_gpu.training.launching import run_training

    result = run_training(list(options.data), options, ranks)
    if not ranks.leads:
        return 0
    folder, verdict = str(result.out_dir), "\n".join(result.verdict())
    if result.stopped_by:
        print(f"{verdict}\nStopped after step {result.steps:,}, and saved in {folder}. To go on:")
        pipe = "(the same text) | " * ("-" in options.data)
        mpiexec = ["mpiexec", "-n", str(ranks.count)] * (ranks.count > 1)
        print(f"  {pipe}{_shell_line([*mpiexec, *_launcher(), 'train', '--resume', '--out-dir', folder])}")
        return 128 + result.stopped_by
    command = "chat" if result.model.tokenizer.has_chat else "sample"
    length = min(SAMPLE_TOKENS, SAMPLE_WORK // result.model.gpt.parameter_count)
    show(result.model.generate(max_new_tokens=length, seed=options.seed or 0).strip("\n") + "\n")
    print(f"\n{verdict}\nThe model is in {folder}. To {'talk to it' if command == 'chat' else 'sample more'}:")
    print(f"  {_shell_line([*_launcher(), command, folder])}")
    return 0


def _launcher() -> list[str]:
    """What starts this installation from the user's shell, whose PATH may not hold it."""
    script = which("nanogpt-gpu")
    if script and Path(script).parent == Path(sys.executable).parent:
        return ["nanogpt-gpu"]
    python = Path(sys.executable)
    return [str(python.relative_to(Path.cwd()) if python.is_relative_to(Path.cwd()) else python), "-m", "nanogpt_gpu"]


def _shell_line(words: list[str]) -> str:
    return subprocess.list2cmdline(words) if os.name == "nt" else shlex.join(words)
