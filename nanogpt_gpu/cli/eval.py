import json
import sys
from dataclasses import dataclass
from typing import Annotated

from tyro.conf import Positional, arg

from nanogpt_gpu.errors import UserError
from nanogpt_gpu.training.options import DeviceOptions, ReadingOptions


@dataclass(frozen=True, kw_only=True)
class Options(ReadingOptions, DeviceOptions):
    """Score a model on all of some text."""

    model: Annotated[Positional[str], arg(metavar="MODEL")]
    """A run's folder, a model file, a genai zip, a Hugging Face folder or a hub name."""
    data: Annotated[Positional[tuple[str, ...]], arg(metavar="DATA ...")]
    """Files, folders, globs, or - for standard input."""
    block_size: int | None = None
    """The length of the windows. By default the model's context."""
    json: bool = False
    """Print one JSON object."""


def run(options: Options) -> None:
    from nanogpt_gpu.data.corpus import read, tokenize_all
    from nanogpt_gpu.formats.loading import read as read_model
    from nanogpt_gpu.runtime.devices import open_device, packs_f16
    from nanogpt_gpu.training.evaluation import Evaluator

    if not options.data:
        raise UserError("Name the text to score: `nanogpt-gpu eval MODEL DATA`.")
    stored = read_model(options.model)
    context = stored.config.block_size
    window = context if options.block_size is None else options.block_size
    if not 1 <= window <= context:
        raise UserError(f"--block-size must be from 1 to the model's context, {context:,}, not {window}.")
    source = read(options.data, field=options.field, encoding=options.encoding)
    for note in source.notes:
        print(note, file=sys.stderr)
    text, device = tokenize_all(source, stored.tokenizer), open_device(options.device, options.kernels)
    score = Evaluator(stored.build(device, packs_f16(device, options.precision)).gpt, text, window).score()
    if options.json:
        print(json.dumps({name: getattr(score, name) for name in ("loss", "bits_per_byte", "tokens")}))
    else:
        print(
            f"Loss {score.loss:.4f} nats a token, {score.bits_per_byte:.4f} bits per byte, on {score.tokens:,} tokens. "
            f"Perplexity {score.perplexity:.4g}, accuracy {score.accuracy:.1%}."
        )
