"""From the options to the config of a new model, or of one that is fine-tuned."""

from dataclasses import replace
from typing import Any

from nanogpt_gpu.config import ARCHITECTURES, GPTConfig
from nanogpt_gpu.errors import UserError
from nanogpt_gpu.training.options import TrainOptions, flag
from nanogpt_gpu.training.presets import Preset

SIZES = ("n_layer", "n_head", "n_kv_head", "n_embd")
POSITIONS = ("position", "rotary_share", "window")


def new_config(options: TrainOptions, preset: Preset, vocab_size: int) -> GPTConfig:
    shape = {name: getattr(preset, name) for name in ("n_layer", "n_head", "n_embd", "block_size")}
    fields = ARCHITECTURES[options.arch or "default"] | shape | _given(options, *SIZES, *POSITIONS, "block_size")
    if options.rope_scaling:
        if options.rope_factor is None:
            raise UserError("--rope-scaling stretches a trained model's context. Give --init-from, or --rope-factor.")
        fields["rope_scaling"] = _scaling(
            options, options.rope_factor, round(fields["block_size"] / options.rope_factor)
        )
    return GPTConfig(vocab_size, **fields)


def tuned_config(options: TrainOptions, base: GPTConfig) -> GPTConfig:
    """`base`, with whatever can change while its weights keep their shapes."""
    own = {"n_kv_head": base.kv_heads, **{name: getattr(base, name) for name in ("n_layer", "n_head", "n_embd")}}
    for name, value in _given(options, *SIZES, "arch", "position", "rotary_share").items():
        if value != own.get(name, getattr(base, name, None)):
            raise UserError(f"{flag(name)} {value} does not go with --init-from, whose model sets it. Leave it out.")

    context = max(base.block_size, options.block_size or round(base.block_size * (options.rope_factor or 1)))
    changes: dict[str, Any] = _given(options, "window") | {"block_size": context}
    if context > base.block_size and base.position == "learned":
        raise UserError(f"This model has learnt {base.block_size} positions, so --block-size cannot be more.")
    if options.rope_scaling:
        if context == base.block_size:
            raise UserError(f"--rope-scaling needs a --block-size above the model's {context}, or a --rope-factor.")
        if base.rope_scaling:
            raise UserError(f"This model's RoPE is already scaled ({base.rope_scaling['rope_type']}).")
        changes["rope_scaling"] = _scaling(options, options.rope_factor or context / base.block_size, base.block_size)
    return replace(base, **changes)


def _scaling(options: TrainOptions, factor: float, trained_length: int) -> dict[str, Any]:
    if factor <= 1:
        raise UserError(f"--rope-factor must be above 1, not {factor}.")
    return {"rope_type": options.rope_scaling, "factor": factor, "original_max_position_embeddings": trained_length}


def _given(options: TrainOptions, *names: str) -> dict[str, Any]:
    return {name: value for name in names if (value := getattr(options, name)) is not None}
