"""A Hugging Face folder to a model."""

import math
import operator
from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
from safetensors import safe_open

from nanogpt_gpu.blocks import on_threads
from nanogpt_gpu.config import GPTConfig
from nanogpt_gpu.data.tokenizers import Tokenizer
from nanogpt_gpu.data.tokenizers.library import LibraryTokenizer
from nanogpt_gpu.errors import UserError
from nanogpt_gpu.formats.files import LARGEST_JSON, Damaged, read_json, reading, refuse_if_larger
from nanogpt_gpu.formats.hugging_face.configs import Described, read_config
from nanogpt_gpu.formats.hugging_face.layout import HEAD, Part, layout
from nanogpt_gpu.formats.no_tokenizer import NoTokenizer
from nanogpt_gpu.formats.stored import Stored

CONFIG, TOKENIZER = "config.json", "tokenizer.json"
WEIGHTS, INDEX = "model.safetensors", "model.safetensors.index.json"
BESIDE_TOKENIZER = ("tokenizer_config.json", "special_tokens_map.json", "generation_config.json", "chat_template.jinja")
BUFFERS = (".attn.bias", ".attn.masked_bias", "rotary_emb.inv_freq")  # older checkpoints hold these beside the weights
FLOATS = ("F64", "F32", "F16", "BF16")


def read_folder(folder: Path, name: object) -> Stored:
    """`name` stands for the folder in messages."""
    import ml_dtypes  # noqa: F401 (it teaches NumPy bf16)

    with reading(name), ExitStack() as stack:
        described = read_config(read_json(folder / CONFIG))
        files = [stack.enter_context(safe_open(_existing(folder / shard), "numpy")) for shard in weight_files(folder)]
        tensors = _Tensors(files, described.family.body)
        tensors.check_size(described.config)
        described = _with_true_head(described, tensors)
        config, places = described.config, layout(described)
        tensors.check_names([part.name for parts in places.values() for part in parts])
        shapes = config.weight_shapes()

        def convert(weight: str, parts: list[Part]) -> np.ndarray:
            array = np.zeros(shapes[weight], np.float32)
            for part in parts:
                part.take(tensors.read(part.name), array)
            return array

        def read_tokenizer() -> Tokenizer:
            return _tokenizer(folder) if (folder / TOKENIZER).exists() else NoTokenizer(config.vocab_size)

        # NumPy lets go of the interpreter while it widens and transposes.
        jobs: list[Callable[[], Any]] = [read_tokenizer, *(partial(convert, *place) for place in places.items())]
        tokenizer, *weights = on_threads(operator.call, jobs)
        return Stored(config, tokenizer, dict(zip(places, weights, strict=True))).checked()


def weight_files(folder: Path) -> list[str]:
    if (folder / WEIGHTS).exists() or not (folder / INDEX).exists():
        return [WEIGHTS]
    shards = sorted(set(read_json(folder / INDEX)["weight_map"].values()))
    for shard in shards:
        if Path(shard).name != shard or not shard.endswith(".safetensors") or set(shard) & set("*?["):
            raise Damaged(f"{INDEX} names {shard!r}, which is not a safetensors file beside it")
    return shards


def _existing(path: Path) -> Path:
    if not path.is_file():
        raise UserError(
            f"It has no {path.name}. Weights are read only from safetensors files, since a pickle such as "
            "pytorch_model.bin can run code. `save_pretrained` in transformers writes them."
        )
    return path


def _tokenizer(folder: Path) -> LibraryTokenizer:
    for name in (TOKENIZER, *BESIDE_TOKENIZER):
        if (folder / name).exists():
            refuse_if_larger(name, (folder / name).stat().st_size, LARGEST_JSON)
    return LibraryTokenizer.from_folder(folder)


class _Tensors:
    """The tensors of all shards, by full name: a model's body that was saved alone lacks the prefix."""

    def __init__(self, files: list[Any], body: str) -> None:
        self.places = {
            key if key == HEAD else body + key.removeprefix(body): (file, key)
            for file in files
            for key in file.keys()  # noqa: SIM118 (not a dict)
            if not key.endswith(BUFFERS)
        }
        for name, (file, key) in self.places.items():
            if (dtype := file.get_slice(key).get_dtype()) not in FLOATS:
                raise UserError(f"Its weight {name} is {dtype}, and only {', '.join(FLOATS)} are implemented.")

    def read(self, name: str) -> np.ndarray:
        file, key = self.places[name]
        return np.asarray(file.get_tensor(key))

    def check_size(self, config: GPTConfig) -> None:
        """Before any memory is taken on the config's word. A smaller difference is found later, and named."""
        held = sum(math.prod(file.get_slice(key).get_shape()) for file, key in self.places.values())
        if (claimed := sum(map(math.prod, config.weight_shapes().values()))) > 2 * held:
            raise Damaged(f"its config claims {claimed:,} parameters, and it holds {held:,}")

    def check_names(self, names: list[str]) -> None:
        if missing := [name for name in names if name not in self.places]:
            raise Damaged(f"the weight {missing[0]} is missing")
        if extra := self.places.keys() - set(names):
            raise UserError(f"It has a weight {min(extra)}, which its config does not account for.")


def _with_true_head(described: Described, tensors: _Tensors) -> Described:
    """A tied head may be stored under either name or both. If the two differ, transformers unties them too."""
    embedding = layout(described)["embedding"][0].name
    if described.config.tied_head and HEAD in tensors.places:
        tensors.places.setdefault(embedding, tensors.places[HEAD])
        if not np.array_equal(tensors.read(HEAD), tensors.read(embedding)):
            return replace(described, config=replace(described.config, tied_head=False))
        del tensors.places[HEAD]
    return described
