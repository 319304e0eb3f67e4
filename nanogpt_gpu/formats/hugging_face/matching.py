"""Finding the architecture of transformers that computes exactly what a model of ours does."""

from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from nanogpt_gpu.errors import UserError
from nanogpt_gpu.formats.hugging_face.configs import Described, read_config, write_config
from nanogpt_gpu.formats.hugging_face.families import ATTENTION, FAMILIES, MLP
from nanogpt_gpu.formats.hugging_face.positions import Fields
from nanogpt_gpu.formats.hugging_face.tokenizer_files import fits_qwen2
from nanogpt_gpu.formats.stored import Stored
from nanogpt_gpu.formats.traits import lacking


@dataclass(frozen=True)
class Match:
    stored: Stored
    fields: Fields  # config.json
    described: Described
    lacking: list[str]  # what the model has and the family has not
    added_biases: int


def match(stored: Stored) -> Match:
    config = stored.config
    if config.head_size % 2 and (config.position != "learned" or config.n_embd % config.n_head):
        raise UserError(f"transformers needs heads of an even size here, and this model's have {config.head_size}.")
    best = _nearest(stored)
    if best.lacking and config.norm == "rms" and config.position != "learned":
        best = min(best, _nearest(_as_llama(stored)), key=lambda found: len(found.lacking))
    if best.lacking:
        raise UserError(
            f"No architecture of transformers that we write can express this model. The nearest, "
            f"{best.fields['model_type']}, cannot have {' or '.join(best.lacking)}. Train without that to export."
        )
    return best


def _nearest(stored: Stored) -> Match:
    config, weights = stored.config, stored.weights
    biases = {
        kind
        for kind in (*ATTENTION, *MLP)
        if any(np.any(weights.get(f"blocks.{i}.{kind}_bias", 0)) for i in range(config.n_layer))
    }
    matches = []
    for model_type in FAMILIES:
        if not _would_load(stored, model_type):
            continue
        fields = write_config(config, model_type, biases)
        described = read_config(fields)
        lost = lacking(config, described.config) + [f"a bias on {kind}" for kind in sorted(biases - described.biases)]
        matches.append(Match(stored, fields, described, lost, len(described.biases - biases)))
    return min(matches, key=lambda found: (len(found.lacking), found.added_biases))


def _would_load(stored: Stored, model_type: str) -> bool:
    config = stored.config
    if model_type in ("gpt2", "llama") and config.n_embd % config.n_head:  # whatever head_dim is
        return False
    if model_type == "qwen2" and not fits_qwen2(stored.tokenizer):
        return False
    return model_type == "gpt2" or config.head_size % 2 == 0


def _as_llama(stored: Stored) -> Stored:
    """The same function with gains on its norms, a gated MLP and no norm on the embedding."""
    config, weights = stored.config, dict(stored.weights)
    changes: dict[str, Any] = {"norm_gain": True, "embedding_norm": False, "gated": True}
    changes |= {"n_hidden": config.hidden_size, "qk_norm": "none" if config.qk_norm == "none" else "gain"}
    if config.embedding_norm:  # each row can be normed beforehand, though the head then needs the old ones
        table = weights["embedding"]
        weights.setdefault("head", table.T)
        weights["embedding"] = table / np.sqrt(np.mean(table**2, axis=1, keepdims=True) + config.norm_eps)
        changes["tied_head"] = False
    if not config.gated:
        squared = config.activation == "relu2"
        changes |= {"activation": "relu"} if squared else {"bias": "all"}
        for block in (f"blocks.{i}" for i in range(config.n_layer)):
            weights[f"{block}.gate"] = weights[f"{block}.up"]
            if f"{block}.up_bias" in weights:
                weights[f"{block}.gate_bias"] = weights[f"{block}.up_bias"]
            if not squared:  # relu(h)^2 is relu(h) * h, and any other activation is itself times 1
                weights[f"{block}.up"] = np.zeros_like(weights[f"{block}.up"])
                weights[f"{block}.up_bias"] = np.ones(config.hidden_size, np.float32)
    config = replace(config, **changes)
    for name, shape in config.weight_shapes().items():
        if name not in weights:
            weights[name] = np.full(shape, name.endswith("gain"), np.float32)
    return replace(stored, config=config, weights=weights)
