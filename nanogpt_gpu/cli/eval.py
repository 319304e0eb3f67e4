import json
from dataclasses import asdict, dataclass
from typing import Annotated

from tyro.conf import Positional, arg

from nanogpt_gpu.errors import UserError
from nanogpt_gpu.training.options import DeviceOptions


@dataclass(frozen=True, kw_only=True)
class Options(DeviceOptions):
    """Score a model on all of some text."""

    model: Annotated[Positional[str], arg(metavar="MODEL")]
    """A run's folder or a model file."""
    data: Annotated[Positional[tuple[str, ...]], arg(metavar="DATA ...")]
    """Text files, or folders of them."""
    encoding: str = "utf-8"
    """Of the text files."""
    json: bool = False
    """Print one JSON object."""


def run(options: Options) -> None:
    from nanogpt_gpu.data.reader import read_text
    from nanogpt_gpu.formats.model_file import load
    from nanogpt_gpu.training.evaluation import score_text

    if not options.data:
        raise UserError("Name the text to score: `nanogpt-gpu eval MODEL DATA`.")
    text = read_text(options.data, options.encoding)
    model = load(options.model, device=options.device, kernels=options.kernels, precision=options.precision)
    score = score_text(model, text)
    if options.json:
        print(json.dumps(asdict(score)))
    else:
        print(
            f"Loss {score.loss:.4f} nats a token, {score.bits_per_byte:.4f} bits per byte, on {score.tokens:,} tokens."
        )
