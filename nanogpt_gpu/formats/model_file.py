"""model.safetensors: the weights and adapters in f32, with the config and the tokenizer in its metadata."""

import json
from collections.abc import Callable, Mapping
from contextlib import suppress
from dataclasses import asdict
from pathlib import Path
from typing import Any

import numpy as np
from safetensors import SafetensorError, safe_open

from nanogpt_gpu.config import GPTConfig
from nanogpt_gpu.data.tokenizers import Tokenizer
from nanogpt_gpu.data.tokenizers.characters import CharTokenizer
from nanogpt_gpu.data.tokenizers.genai import GenaiTokenizer
from nanogpt_gpu.data.tokenizers.library import LibraryTokenizer
from nanogpt_gpu.errors import UserError
from nanogpt_gpu.formats.files import Damaged, reading, replacing, save_arrays
from nanogpt_gpu.formats.no_tokenizer import NoTokenizer
from nanogpt_gpu.formats.stored import Arrays, Stored, check_claims
from nanogpt_gpu.lora import LoraConfig

FORMAT_VERSION = 2
METADATA_KEY = "nanogpt_gpu"  # one key, since the order of several varies and equal models should be equal files
MODEL_FILE, STATE_FILE = "model.safetensors", "state.safetensors"
RUNS = Path("runs")
ADAPTERS, EXTRAS = "adapters/", "extra/"  # a tensor with neither prefix is a weight
NO_EXTRAS: Mapping[str, Any] = {}
MODEL_FIELDS = frozenset({"config", "tokenizer", "adapters", "attached", "gpt_class"})
TOKENIZERS: dict[str, Callable[[Mapping[str, Any]], Tokenizer]] = {
    "char": CharTokenizer.from_json,
    "genai": GenaiTokenizer.from_json,
    "none": NoTokenizer.from_json,
    "library": LibraryTokenizer.from_json,
}


def write_tensors(path: Path, header: Mapping[str, Any], arrays: Arrays) -> None:
    """Replace `path` in one step, so that it is always whole."""
    text = json.dumps({**header, "format_version": FORMAT_VERSION}, sort_keys=True)
    with replacing(path) as draft:
        save_arrays(draft, arrays, {METADATA_KEY: text})


def read_header(path: Path) -> dict[str, Any]:
    with reading(path), safe_open(path, "numpy") as file:
        return _header(file.metadata() or {})


def _header(metadata: Mapping[str, str]) -> dict[str, Any]:
    if METADATA_KEY not in metadata:
        raise UserError("It was not written by nanogpt-gpu. Name a Hugging Face model by its folder, with config.json.")
    header: dict[str, Any] = json.loads(metadata[METADATA_KEY])
    if (version := header.pop("format_version")) > FORMAT_VERSION:
        raise UserError(
            f"It has format version {version}, and this release reads up to {FORMAT_VERSION}. Upgrade nanogpt-gpu."
        )
    return header


def is_model_file(path: Path) -> bool:
    """Hugging Face's weights have the same name as ours."""
    with suppress(OSError, SafetensorError), safe_open(path, "numpy") as file:
        return METADATA_KEY in (file.metadata() or {})
    return False


def save_model(
    path: Path, stored: Stored, extra_header: Mapping[str, Any] = NO_EXTRAS, extra_arrays: Arrays = NO_EXTRAS
) -> None:
    if taken := MODEL_FIELDS & extra_header.keys():
        raise ValueError(f"The model itself uses the header fields {sorted(taken)}.")
    header = {
        "config": asdict(stored.config),
        "tokenizer": stored.tokenizer.to_json(),
        "adapters": {name: asdict(config) for name, (config, _) in stored.adapters.items()},
        "attached": stored.attached,
        "gpt_class": stored.gpt_class,
    }
    groups = {f"{ADAPTERS}{name}/": arrays for name, (_, arrays) in stored.adapters.items()}
    groups |= {"": stored.weights, EXTRAS: extra_arrays}
    tensors = {prefix + name: array for prefix, arrays in groups.items() for name, array in arrays.items()}
    write_tensors(path, {**header, **extra_header}, tensors)


def read_model(path: Path) -> tuple[Stored, dict[str, Any], dict[str, np.ndarray]]:
    """The model, and the extra header and arrays that were saved with it."""
    with reading(path), safe_open(path, "numpy") as file:
        header, tensors = _header(file.metadata() or {}), file.get_tensors()
    if "config" not in header and path.name == STATE_FILE:
        raise UserError(
            f"The run in {path.parent} has saved no weights yet. "
            "Wait for it or, if it has stopped, go on with `train --resume`."
        )
    with reading(path):
        check_claims(header["config"]["n_layer"], header["config"]["block_size"])
        try:
            config = GPTConfig(**header["config"])
        except UserError as error:
            raise Damaged(str(error).rstrip(".")) from None
        adapters: dict[str, tuple[LoraConfig, dict[str, np.ndarray]]] = {
            name: (LoraConfig(**fields), {}) for name, fields in header.get("adapters", {}).items()
        }
        weights, extras = {}, {}
        for name, array in tensors.items():
            if name.startswith(EXTRAS):
                extras[name.removeprefix(EXTRAS)] = array
            elif name.startswith(ADAPTERS):
                adapter, _, matrix = name.removeprefix(ADAPTERS).rpartition("/")
                adapters[adapter][1][matrix] = array
            else:
                weights[name] = array
        tokenizer = TOKENIZERS[header["tokenizer"]["type"]](header["tokenizer"])
        stored = Stored(config, tokenizer, weights, adapters, header.get("attached"), header.get("gpt_class"))
        return stored.checked(), {key: header[key] for key in header if key not in MODEL_FIELDS}, extras
