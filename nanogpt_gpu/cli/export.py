import sys
from dataclasses import dataclass
from typing import Annotated, Literal

from tyro.conf import Positional, arg

from nanogpt_gpu.training.options import DeviceOptions


@dataclass(frozen=True, kw_only=True)
class Options(DeviceOptions):
    """Write a model in another program's format. This needs no GPU."""

    model: Annotated[Positional[str | None], arg(metavar="[MODEL]")] = None
    """A run's folder, a model file, a genai zip, a Hugging Face folder or a hub name. By default the newest run."""
    format: Literal["hf", "genai"]
    """hf is a folder for transformers, and genai is a zip for @genai-fi/nanogpt."""
    out: Annotated[str, arg(metavar="PATH")]
    """The folder or zip to make. It must not exist."""


def run(options: Options) -> None:
    from nanogpt_gpu.formats.loading import note_on_choice
    from nanogpt_gpu.formats.saving import export

    for note in note_on_choice(options.model) + export(options.model, options.format, options.out):
        print(note, file=sys.stderr)
    print(f"Wrote {options.out}")
