"""What `sample` and `chat` share: their options, the model that these name, and showing its text."""

import sys
from dataclasses import dataclass
from typing import TYPE_CHECKING, Annotated

from tyro.conf import Positional, arg

from nanogpt_gpu.errors import UserError
from nanogpt_gpu.training.options import DeviceOptions

if TYPE_CHECKING:
    from nanogpt_gpu.generation import LanguageModel, Sampling

# With these a text could move the cursor, retitle the window or fill the clipboard.
CONTROLS = [code for code in (*range(0x20), *range(0x7F, 0xA0)) if chr(code) not in "\n\t"]
HARMLESS = {code: f"\\x{code:02x}" for code in CONTROLS} | {ord("\r"): ""}


@dataclass(frozen=True, kw_only=True)
class GenerationOptions(DeviceOptions):
    model: Annotated[Positional[str | None], arg(metavar="[MODEL]")] = None
    """A run's folder, a model file, a genai zip, a Hugging Face folder or a hub name. By default the newest run."""
    adapter: Annotated[str | None, arg(metavar="NAME")] = None
    """One of the model's LoRA adapters, or none. By default the one that was attached when it was saved."""
    max_new_tokens: int = 500
    """The most tokens in a sample or an answer."""
    temperature: float = 0.8
    """Lower is safer, and 0 always takes the likeliest token."""
    top_k: int = 0
    """Draw only from this many of the likeliest tokens; 0 allows all."""
    top_p: float = 1.0
    """Draw only from the likeliest tokens that hold this share of the probability."""
    beams: int = 1
    """With 2 or more, search for the likeliest text with that many beams, and draw nothing at random."""
    seed: int | None = None
    """Makes the text repeatable."""


def prepare(options: GenerationOptions) -> tuple["LanguageModel", "Sampling"]:
    from nanogpt_gpu.formats.loading import load, note_on_choice
    from nanogpt_gpu.generation import Sampling
    from nanogpt_gpu.ops.sampling import check_count

    check_count("max_new_tokens", options.max_new_tokens, 0)
    sampling = Sampling(options.temperature, options.top_k, options.top_p, options.beams)
    model = load(options.model, device=options.device, kernels=options.kernels, precision=options.precision)
    if options.adapter in model.gpt.adapters:
        model.gpt.attach(options.adapter)
    elif options.adapter == "none":
        model.gpt.detach()
    elif options.adapter is not None:
        names = ", ".join([*map(repr, model.gpt.adapters), "none"])
        raise UserError(f"The model has no LoRA adapter {options.adapter!r}. --adapter takes: {names}.")
    for text in note_on_choice(options.model):
        note(text)
    return model, sampling


def show(text: str) -> None:
    """Write a model's text now. A terminal gets control characters spelt out; a file or a pipe gets it as it is."""
    print(text.translate(HARMLESS) if sys.stdout.isatty() else text, end="", flush=True)


def note(text: str) -> None:
    print(text, file=sys.stderr)


def note_if_cut(what: str, tokens: int, block_size: int) -> None:
    if tokens > block_size:
        note(f"{what} has {tokens:,} tokens, and the model sees only the last {block_size:,}.")
