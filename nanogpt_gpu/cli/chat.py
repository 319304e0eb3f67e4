import io
import signal
import sys
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from importlib import import_module
from threading import Event

from nanogpt_gpu.cli.generating import GenerationOptions, note, note_if_cut, prepare, show
from nanogpt_gpu.errors import UserError

PROMPT = ">>> "
TO_LEAVE = "Ctrl-Z and Enter" if sys.platform == "win32" else "Ctrl-D"


@dataclass(frozen=True, kw_only=True)
class Options(GenerationOptions):
    """Talk to a model that was trained on conversations. Each line of input is one message."""

    system: str | None = None
    """A system message, which stays at the start of the conversation."""


def run(options: Options) -> None:
    from nanogpt_gpu.generation.turns import fit_turns

    model, sampling = prepare(options)
    block_size, count = model.gpt.config.block_size, options.max_new_tokens
    history: list[Mapping[str, str]] = [] if options.system is None else [{"role": "system", "content": options.system}]
    # A model with no chat format, or a system message that it cannot take, is refused before anything is typed.
    fit_turns(model.tokenizer, [*history, {"role": "user", "content": ""}], block_size, count)

    has_forgotten = False
    for turn, line in enumerate(_typed_lines() if sys.stdin.isatty() else _piped_lines()):
        try:
            asked, ids = fit_turns(model.tokenizer, [*history, {"role": "user", "content": line}], block_size, count)
        except UserError as error:
            note(f"error: {error}")
            continue
        if len(asked) <= len(history) and not has_forgotten:
            note(f"The context of {block_size:,} tokens is full, so from here on the oldest turns are forgotten.")
            has_forgotten = True
        note_if_cut("This turn", len(ids), block_size)
        seed = None if options.seed is None else options.seed + turn
        answer = _show_answer(model.stream_chat(asked, count, sampling, seed, reuse_cache=True))
        history = [*asked, {"role": "assistant", "content": answer}]


def _show_answer(pieces: Iterator[str]) -> str:
    answer = ""
    with _interrupts_noted() as interrupted:
        try:
            for piece in pieces:
                show(piece)
                answer += piece
                if interrupted.is_set():
                    break
        finally:
            show("\n")
    return answer


@contextmanager
def _interrupts_noted() -> Iterator[Event]:
    """At a keyboard, a first Ctrl-C only sets the event, so that it breaks off no call to the driver."""
    interrupted, before = Event(), signal.getsignal(signal.SIGINT)

    def interrupt(*_: object) -> None:
        interrupted.set()
        signal.signal(signal.SIGINT, before)

    if sys.stdin.isatty():
        signal.signal(signal.SIGINT, interrupt)
    try:
        yield interrupted
    finally:
        signal.signal(signal.SIGINT, before)


def _piped_lines() -> Iterator[str]:
    if isinstance(sys.stdin, io.TextIOWrapper):
        sys.stdin.reconfigure(encoding="utf-8-sig", errors="replace")
    return (line.rstrip("\r\n") for line in sys.stdin if line.strip())


def _typed_lines() -> Iterator[str]:
    with suppress(ImportError):
        import_module("readline")  # gives `input` editing and history, where the console has none of its own
    note(f"Ctrl-C ends an answer, and {TO_LEAVE} the conversation.")
    while True:
        try:
            if not sys.stdout.isatty():
                print(PROMPT, end="", file=sys.stderr, flush=True)
            if (line := input(PROMPT if sys.stdout.isatty() else "")).strip():
                yield line
        except KeyboardInterrupt:  # it may have been meant for an answer that had just ended
            note(f"\nTo leave, press {TO_LEAVE}.")
        except EOFError:
            note("")
            return
