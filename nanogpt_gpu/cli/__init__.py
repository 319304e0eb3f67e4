"""The command line. Each command is a module with an `Options` dataclass and a `run` function,
which may return the exit status."""

import errno
import io
import os
import sys
from collections.abc import Sequence
from importlib import import_module

from nanogpt_gpu.errors import UserError

COMMANDS = {
    "train": "Train a GPT on text",
    "sample": "Continue a prompt",
    "eval": "Score a model on text",
    "chat": "Talk to a model",
    "export": "Write a model in another program's format",
    "devices": "List the adapters, and say which one is used and why",
    "selftest": "Check every kernel and gradient on this device",
    "bench": "Time training steps",
}
USAGE = (
    "usage: nanogpt-gpu COMMAND [OPTIONS]\n\n"
    + "".join(f"  {name:10}{purpose}\n" for name, purpose in COMMANDS.items())
    + "\n`nanogpt-gpu COMMAND --help` lists a command's options."
)


def main(arguments: Sequence[str] | None = None) -> int:
    name, *rest = (sys.argv[1:] if arguments is None else arguments) or ["--help"]
    if name in ("-h", "--help"):
        print(USAGE)
        return 0
    if name not in COMMANDS:
        print(f"error: there is no command {name!r}.\n\n{USAGE}", file=sys.stderr)
        return 2

    import tyro

    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="replace")  # a model may write what the console cannot show
    command = import_module(f"{__name__}.{name}")
    style = [tyro.conf.FlagCreatePairsOff, tyro.conf.DisallowNone]
    try:
        options = tyro.cli(command.Options, prog=f"nanogpt-gpu {name}", args=rest, config=style)
        status: int = command.run(options) or 0
        sys.stdout.flush()
    except (UserError, OSError, MemoryError) as error:
        if _is_closed_pipe(error):  # the reader, such as `head`, has had enough
            os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
            return 0
        print(f"error: {error}", file=sys.stderr)
        return 1
    except KeyboardInterrupt:
        print("\nStopped.", file=sys.stderr)
        return 130
    return status


def _is_closed_pipe(error: Exception) -> bool:
    if isinstance(error, OSError) and os.name == "nt" and (error.errno, error.filename) == (errno.EINVAL, None):
        return not sys.stdout.isatty()
    return isinstance(error, BrokenPipeError)
