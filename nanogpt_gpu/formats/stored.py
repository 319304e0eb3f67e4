"""A model on the host, between a file and a device."""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace

import numpy as np

from nanogpt_gpu.blocks import on_threads
from nanogpt_gpu.config import GPTConfig
from nanogpt_gpu.data.tokenizers import Tokenizer
from nanogpt_gpu.data.tokenizers.characters import CharTokenizer
from nanogpt_gpu.errors import UserError
from nanogpt_gpu.formats.files import Damaged
from nanogpt_gpu.generation import LanguageModel
from nanogpt_gpu.lora import LoraConfig
from nanogpt_gpu.model import GPT
from nanogpt_gpu.runtime.devices import Device
from nanogpt_gpu.tensors import Shape

Arrays = Mapping[str, np.ndarray]

# A file's size bounds its weights, but not these two, which cost time and memory before any weight is looked at.
LONGEST_CONTEXT = 2**20
MOST_LAYERS = 2**12


@dataclass(frozen=True, eq=False)
class Stored:
    config: GPTConfig
    tokenizer: Tokenizer
    weights: Arrays
    adapters: Mapping[str, tuple[LoraConfig, Arrays]] = field(default_factory=dict)
    attached: str | None = None
    gpt_class: str | None = None  # the name of the user's subclass of GPT, if these weights are for one

    @classmethod
    def of(cls, model: LanguageModel) -> "Stored":
        gpt = model.gpt
        adapters = {name: (lora.config, lora.weights.numpy()) for name, lora in gpt.adapters.items()}
        return cls(gpt.config, model.tokenizer, gpt.weights.numpy(), adapters, gpt.attached, class_name(type(gpt)))

    def build(self, device: Device, packed_f16: bool, gpt_class: type[GPT] = GPT) -> LanguageModel:
        if self.gpt_class and gpt_class is GPT:
            raise UserError(
                f"This model is a {self.gpt_class}, a subclass of GPT whose code is not in the file. "
                f"Open it in Python, with ng.load(MODEL, gpt_class={self.gpt_class})."
            )
        gpt = gpt_class(self.config, self.weights, packed_f16=packed_f16, device=device)
        for name, (config, arrays) in self.adapters.items():
            gpt.add_lora(name, config, arrays)
        if self.attached is not None:
            gpt.attach(self.attached)
        return LanguageModel(gpt, self.tokenizer)

    def merged(self) -> "Stored":
        """The same function with no adapters: the attached one is added to the weights."""
        weights = dict(self.weights)
        if self.attached is not None:
            config, arrays = self.adapters[self.attached]
            for name in config.adapted(self.config):
                weights[name] = weights[name] + config.scale * arrays[f"{name}.a"] @ arrays[f"{name}.b"]
        return replace(self, weights=weights, adapters={}, attached=None)

    def notes_on_merging(self) -> list[str]:
        """What `merged` does to each adapter, for the user."""
        return [
            f"The adapter {name!r} is {'merged into the weights' if name == self.attached else 'left out'}."
            for name in self.adapters
        ]

    def checked(self) -> "Stored":
        """Itself, if its parts agree. Every reader ends with this."""
        _check_arrays(self.weights, self.config.weight_shapes())
        # Checkpoints pad the embedding with rows that no token has. We never do so for characters.
        spare_rows = self.config.vocab_size - self.tokenizer.vocab_size
        if spare_rows < 0 or (spare_rows and isinstance(self.tokenizer, CharTokenizer)):
            raise Damaged(f"its tokenizer has {self.tokenizer.vocab_size} tokens, not {self.config.vocab_size}")
        for config, arrays in self.adapters.values():
            _check_arrays(arrays, config.weight_shapes(self.config))
        if self.attached is not None and self.attached not in self.adapters:
            raise Damaged(f"its attached adapter, {self.attached!r}, is missing")
        return self


def class_name(gpt_class: type[GPT]) -> str | None:
    return None if gpt_class is GPT else gpt_class.__name__


def check_claims(n_layer: int, block_size: int) -> None:
    for what, size, limit in (("layers", n_layer, MOST_LAYERS), ("positions", block_size, LONGEST_CONTEXT)):
        if size > limit:
            raise UserError(f"It claims {size:,} {what}, and the limit is {limit:,}.")


def _check_arrays(arrays: Arrays, shapes: Mapping[str, Shape]) -> None:
    if unmatched := sorted(arrays.keys() ^ shapes.keys()):
        raise Damaged(f"the weight {unmatched[0]} is {'missing' if unmatched[0] in shapes else 'not in its config'}")

    def check(name: str) -> None:
        array = arrays[name]
        if array.shape != shapes[name]:
            raise Damaged(f"the weight {name} has shape {array.shape}, where its config gives {shapes[name]}")
        if array.dtype.kind != "f" or not np.isfinite(array).all():
            raise Damaged(f"the weight {name} holds values that are not finite real numbers")

    on_threads(check, list(arrays))
