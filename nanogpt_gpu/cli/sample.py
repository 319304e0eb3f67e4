from dataclasses import dataclass
from typing import Annotated

from tyro.conf import Positional, arg

from nanogpt_gpu.training.options import DeviceOptions

SEPARATOR = "-" * 15


@dataclass(frozen=True, kw_only=True)
class Options(DeviceOptions):
    """Stream a prompt and its continuation."""

    model: Annotated[Positional[str | None], arg(metavar="[MODEL]")] = None
    """A run's folder or a model file. By default the newest run under runs/."""
    start: str = ""
    """The prompt."""
    max_new_tokens: int = 500
    """The length of each sample."""
    num_samples: int = 1
    """Samples, which are drawn as one batch."""
    temperature: float = 0.8
    """Lower is safer, and 0 always takes the likeliest token."""
    top_k: int = 0
    """Draw only from this many of the likeliest tokens; 0 allows all."""
    top_p: float = 1.0
    """Draw only from the likeliest tokens that hold this share of the probability."""
    seed: int | None = None
    """Makes the samples repeatable."""


def run(options: Options) -> None:
    from nanogpt_gpu.formats.model_file import load
    from nanogpt_gpu.generation.decoder import Sampling

    sampling = Sampling(options.temperature, options.top_k, options.top_p)
    model = load(options.model, device=options.device, kernels=options.kernels, precision=options.precision)
    stream = model.stream(options.start, options.max_new_tokens, sampling, options.seed, options.num_samples)
    others: list[list[str]] = [[] for _ in range(options.num_samples - 1)]
    print(options.start, end="")
    for first, *rest in stream:
        print(first, end="", flush=True)
        for pieces, piece in zip(others, rest, strict=True):
            pieces.append(piece)
    print()
    for pieces in others:
        print(f"{SEPARATOR}\n{options.start}{''.join(pieces)}")
