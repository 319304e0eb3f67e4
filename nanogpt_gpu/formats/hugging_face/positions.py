"""RoPE and windows, between config.json and GPTConfig. The readers pop the fields that they understand."""

import math
from typing import Any

from nanogpt_gpu.config import GPTConfig
from nanogpt_gpu.errors import UserError
from nanogpt_gpu.formats.hugging_face.families import Family
from nanogpt_gpu.ops.rope_cache import DEFAULT_THETA, OTHER_KEYS, TRAINED_LENGTH, checked_scaling

Fields = dict[str, Any]

FULL, SLIDING = "full_attention", "sliding_attention"
# Our families rotate whole heads. With this type the slowest pairs stand still, which comes to partial rotation.
PROPORTIONAL = "proportional"
LARGEST_F32 = 3e38


def read_windows(rest: Fields, family: Family, n_layer: int) -> Fields:
    if family.windows == "none":
        return {}
    window = rest.pop("sliding_window", None)
    if family.windows == "all":
        return {"window": window}
    window = window if rest.pop("use_sliding_window", False) else None
    first = rest.pop("max_window_layers", 28)
    kinds = rest.pop("layer_types", None) or [SLIDING if window and i >= first else FULL for i in range(n_layer)]
    if unknown := set(kinds) - {FULL, SLIDING}:
        raise UserError(f"Its layer_types has {unknown.pop()!r}, which is not implemented.")
    layers = [i for i, kind in enumerate(kinds) if kind == SLIDING]
    if len(kinds) != n_layer or (layers and not window):
        raise UserError("Its layer_types disagree with num_hidden_layers or with use_sliding_window.")
    return {"window": window, "window_layers": layers} if layers else {}


def write_windows(config: GPTConfig, family: Family) -> Fields:
    kinds = [SLIDING if config.window_of(i) else FULL for i in range(config.n_layer)]
    if family.windows == "some":
        return {"sliding_window": config.window, "use_sliding_window": SLIDING in kinds, "layer_types": kinds}
    return {"sliding_window": config.window} if family.windows == "all" else {}


def read_rope(rest: Fields, config: GPTConfig) -> tuple[Fields, int]:
    """RoPE's fields, and how many of a head's features transformers splits into halves."""
    parameters, older = rest.pop("rope_parameters", {}), rest.pop("rope_scaling", {})
    outer = {"rope_theta": rest.pop("rope_theta", DEFAULT_THETA)}
    outer["partial_rotary_factor"] = rest.pop("partial_rotary_factor", 1.0)
    trained = present({TRAINED_LENGTH: rest.pop(TRAINED_LENGTH, None)})
    full, sliding = parameters, None
    if FULL in parameters or SLIDING in parameters:
        if unknown := parameters.keys() - {FULL, SLIDING}:
            raise UserError(f"Its rope_parameters has {unknown.pop()!r} beside the layer types.")
        full, sliding = parameters.get(FULL) or {}, parameters.get(SLIDING)
    given = outer | present(older) | present(full)
    theta, share = given["rope_theta"], given["partial_rotary_factor"]
    halved = rotated = int(config.head_size * share)

    if given.get("rope_type") == PROPORTIONAL and given.get("factor", 1) == 1:
        halved, scaling = config.head_size, None
        theta = float(f"{theta ** (rotated // 2 * 2 / halved):.12g}")
    else:
        stated = [one for each in (older, full) if (one := checked_scaling(each, config.block_size))]
        if len(stated) == 2 and stated[0] != stated[1]:
            raise UserError("Its rope_scaling and rope_parameters give different scalings. Keep one.")
        scaling = stated[0] if stated else None
    if not scaling and (unknown := given.keys() - {*OTHER_KEYS, "factor", TRAINED_LENGTH}):
        raise UserError(f"Its RoPE settings have {min(unknown)!r}, which is not implemented.")
    if halved % 2:
        raise UserError(f"Its heads would rotate {halved} features, and RoPE takes an even number.")
    fields = {"rope_theta": theta, "rotary_share": share, "rope_scaling": scaling}

    if sliding is not None and config.window:
        sliding = outer | {"rope_theta": theta} | present(sliding)
        own = checked_scaling(sliding, config.block_size)
        if (sliding["rope_theta"], own) != (theta, scaling):
            fields["window_rope_theta"] = sliding["rope_theta"]
        if sliding["partial_rotary_factor"] != share or (own and "window_rope_theta" in fields):
            raise UserError(f"In rope_parameters.{SLIDING}, only a rope_theta of its own is implemented.")

    if scaling and scaling["rope_type"] == "dynamic":  # it starts to act where max_position_embeddings ends
        scaling[TRAINED_LENGTH] = config.block_size
        fields["block_size"] = int(config.block_size * max(scaling["factor"], 1))
    elif scaling:
        scaling |= trained
    return fields, halved


def write_rope(config: GPTConfig) -> Fields:
    """In the older spelling, which more programs read."""
    fields: Fields = {"rope_theta": config.rope_theta}
    if scaling := dict(config.rope_scaling or {}):
        if scaling["rope_type"] in ("linear", "dynamic"):
            trained = scaling.pop(TRAINED_LENGTH)
            fields |= {"max_position_embeddings": trained} if scaling["rope_type"] == "dynamic" else {}
        fields["rope_scaling"] = scaling
    elif (stretch := config.head_size / config.rotary_dim) > 1 and (
        stretch * math.log(config.rope_theta) < math.log(LARGEST_F32)
    ):
        fields["rope_theta"] = config.rope_theta**stretch
        fields["rope_scaling"] = {"rope_type": PROPORTIONAL, "partial_rotary_factor": config.rotary_share}
    return fields


def present(fields: Fields) -> Fields:
    """A null is the same as no field."""
    return {key: value for key, value in fields.items() if value is not None}
