from dataclasses import dataclass

from nanogpt_gpu.cli.generating import GenerationOptions, note_if_cut, prepare, show

SEPARATOR = "-" * 15


@dataclass(frozen=True, kw_only=True)
class Options(GenerationOptions):
    """Stream a prompt and its continuation."""

    start: str = ""
    """The prompt."""
    num_samples: int = 1
    """Samples, which are drawn as one batch. With --beams, the best so many."""
    max_documents: int | None = None
    """Stop when the model has ended this many documents. By default 1, but a random sample with no prompt goes on."""


def run(options: Options) -> None:
    model, sampling = prepare(options)
    start, count = options.start, options.num_samples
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
