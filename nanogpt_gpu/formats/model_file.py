"""model.safetensors: the weights in f32, with the config and the tokenizer in its metadata."""

import json
import os
from collections.abc import Mapping
from dataclasses import asdict
from pathlib import Path

import numpy as np
from safetensors import SafetensorError, safe_open
from safetensors.numpy import save

from nanogpt_gpu.config import GPTConfig
from nanogpt_gpu.data.tokenizers.characters import CharTokenizer
from nanogpt_gpu.errors import UserError
from nanogpt_gpu.generation import LanguageModel
from nanogpt_gpu.model import GPT
from nanogpt_gpu.paths import user_path
from nanogpt_gpu.runtime.devices import open_device, packs_f16

FORMAT_VERSION = 1
METADATA_KEY = "nanogpt_gpu"  # one key, since the order of several varies and equal models should be equal files
MODEL_FILE = "model.safetensors"
RUNS = Path("runs")


def save_model(path: Path, weights: Mapping[str, np.ndarray], config: GPTConfig, tokenizer: CharTokenizer) -> None:
    """Replace `path` in one step, so that it always holds a whole model."""
    header = {
        "format_version": FORMAT_VERSION,
        "config": asdict(config),
        "tokenizer": {"type": "char", "characters": tokenizer.characters},
    }
    partial = path.with_name(path.name + ".partial")
    try:
        with partial.open("wb") as file:
            file.write(save(dict(weights), {METADATA_KEY: json.dumps(header)}))
            file.flush()
            os.fsync(file.fileno())
        partial.replace(path)
    finally:
        partial.unlink(missing_ok=True)


def load(
    model: str | Path | None = None, *, device: str | None = None, kernels: str = "auto", precision: str | None = None
) -> LanguageModel:
    """Open a run's folder or a model file; with none, the newest run under runs/."""
    config, tokenizer, weights = _read(find_model(model))
    opened = open_device(device, kernels)
    return LanguageModel(GPT(config, weights, packed_f16=packs_f16(opened, precision), device=opened), tokenizer)


def find_model(model: str | Path | None) -> Path:
    if model is None:
        newest = max(RUNS.glob(f"*/{MODEL_FILE}"), key=lambda path: path.stat().st_mtime, default=None)
        if newest is None:
            raise UserError(f"There is no run under {RUNS}/. Name a model, or make one with `nanogpt-gpu train`.")
        return newest
    path = user_path(model, "MODEL")
    path = path / MODEL_FILE if path.is_dir() else path
    if not path.is_file():
        raise UserError(f"{path} does not exist. Name a run's folder or a model file.")
    return path


def _read(path: Path) -> tuple[GPTConfig, CharTokenizer, dict[str, np.ndarray]]:
    try:
        with safe_open(path, "numpy") as file:
            if METADATA_KEY not in (file.metadata() or {}):
                raise UserError(f"{path} was not written by nanogpt-gpu.")
            header = json.loads(file.metadata()[METADATA_KEY])
            if header["format_version"] > FORMAT_VERSION:
                raise UserError(
                    f"{path} has format version {header['format_version']}, and this release reads up to "
                    f"{FORMAT_VERSION}. Upgrade nanogpt-gpu."
                )
            try:
                config = GPTConfig(**header["config"])
            except UserError as error:
                raise UserError(f"{path} is damaged: {error}") from None
            tokenizer = CharTokenizer(header["tokenizer"]["characters"])
            weights = {name: file.get_tensor(name) for name in file.keys()}  # noqa: SIM118 (not a dict)
    except UserError:
        raise
    except (SafetensorError, AttributeError, KeyError, TypeError, ValueError) as error:
        raise UserError(f"{path} is damaged, or is not a model file ({error}).") from None
    shapes = {name: array.shape for name, array in weights.items()}
    if config.n_layer > len(shapes) or shapes != config.weight_shapes() or tokenizer.vocab_size != config.vocab_size:
        raise UserError(f"{path} is damaged: its weights, config and tokenizer do not agree.")
    if not all(np.isfinite(array).all() for array in weights.values()):
        raise UserError(f"{path} is damaged: some of its weights are not finite.")
    return config, tokenizer, weights
