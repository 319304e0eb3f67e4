from dataclasses import dataclass

from nanogpt_gpu.cli.generating import GenerationOptions, note_if_cut, prepare, show
from nanogpt_gpu.errors import UserError
from nanogpt_gpu.paths import user_path

SEPARATOR = "-" * 15
FROM_FILE = "FILE:"


@dataclass(frozen=True, kw_only=True)
class Options(GenerationOptions):
    """Stream a prompt and its continuation."""

    start: str = ""
    """The prompt, or FILE:prompt.txt to read it."""
    num_samples: int = 1
    """Samples, which are drawn as one batch. With --beams, the best so many."""
    max_documents: int | None = None
    """Stop when the model has ended this many documents. By default 1, but a random sample with no prompt goes on."""


def run(options: Options) -> None:
    start, count = _prompt(options.start), options.num_samples
    model, sampling = prepare(options)
    stream = model.stream(
        start, options.max_new_tokens, sampling, options.seed, count, max_documents=options.max_documents
    )
    note_if_cut("The prompt", len(model.tokenizer.prompt_ids(start)), model.gpt.config.block_size)
    others: list[list[str]] = [[] for _ in range(count - 1)]
    show(start)
    try:
        for first, *rest in stream:
            show(first)
            for pieces, piece in zip(others, rest, strict=True):
                pieces.append(piece)
    finally:
        show("\n")
    for pieces in others:
        show(f"{SEPARATOR}\n{start}{''.join(pieces)}\n")


def _prompt(start: str) -> str:
    if not start.startswith(FROM_FILE):
        return start
    path = user_path(start.removeprefix(FROM_FILE), "--start's file")
    try:
        return path.read_text("utf-8-sig")
    except (OSError, UnicodeError) as error:
        raise UserError(f"Cannot read the prompt from {path} ({error}). Name a file of UTF-8 text.") from None
