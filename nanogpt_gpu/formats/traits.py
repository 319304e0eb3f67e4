"""Whether another program's model computes what ours does.

An exporter writes the nearest config that the format has, reads it back, and asks what was lost on the way.
"""

from dataclasses import fields
from typing import Any

from nanogpt_gpu.config import GPTConfig
from nanogpt_gpu.ops.rope_cache import TRAINED_LENGTH

# A field that is not named here must survive, so that a new one is never dropped in silence.
NOT_COMPARED = (
    *("dropout", "attention_dropout", "layer_drop", "wide_residual"),  # they change no logit
    *("block_size", "bias"),  # a longer context and a bias of zero change none either
    "window_layers",  # it is compared with the window
)


def lacking(ours: GPTConfig, theirs: GPTConfig) -> list[str]:
    """What `ours` has and `theirs` has not, each as `field = value`."""
    other = _traits(theirs)
    return [f"{name} = {value}" for name, value in _traits(ours).items() if value != other[name]]


def _traits(config: GPTConfig) -> dict[str, Any]:
    """The fields, with one spelling for each meaning."""
    windowed = [i for i in range(config.n_layer) if config.window_of(i)]
    scaling = dict(config.rope_scaling or {})
    if scaling.get("rope_type") == "linear":
        del scaling[TRAINED_LENGTH]
    return {field.name: getattr(config, field.name) for field in fields(config) if field.name not in NOT_COMPARED} | {
        "n_kv_head": config.kv_heads,
        "head_dim": config.head_size,
        "n_hidden": config.hidden_size,
        "rope_theta": f"{config.rope_theta:.9g}" if config.position == "rope" else None,
        "rotary_share": round(config.rotary_dim / config.head_size, 3),
        "rope_scaling": scaling or None,
        "window": f"{config.window} in layers {windowed}" if windowed else None,
        "window_rope_theta": config.window_rope_theta if windowed else None,
    }
