"""config.json to and from GPTConfig. Every field is implemented, known to have no effect, or refused by name."""

from collections.abc import Collection
from dataclasses import dataclass, replace
from fnmatch import fnmatchcase

import numpy as np

from nanogpt_gpu.config import GPTConfig
from nanogpt_gpu.data.wording import listed
from nanogpt_gpu.errors import UserError
from nanogpt_gpu.formats.hugging_face import positions
from nanogpt_gpu.formats.hugging_face.families import ACTIVATIONS, FAMILIES, SETTLED, WITHOUT_EFFECT, Family
from nanogpt_gpu.formats.hugging_face.positions import Fields, present
from nanogpt_gpu.formats.stored import check_claims

NANOCHAT = FAMILIES["nanochat"]
EXPLAINED = {
    "auto_map": "Its auto_map asks for code from the model's repository, which is never run.",
    "quantization_config": "Its quantization_config is not implemented. Use the model's unquantized weights.",
}


@dataclass(frozen=True)
class Described:
    """What a config.json says."""

    family: Family
    config: GPTConfig
    biases: frozenset[str]  # the kinds of matrix that have one in the checkpoint. Ours may have more, which are zero
    halved: int = 0  # the features of a head that RoPE pairs as (i, i + halved / 2)

    def head_order(self) -> np.ndarray:
        """For each feature of our query and key heads, its place in theirs."""
        halves = np.arange(self.halved).reshape(2, -1)
        pairs = (halves[::-1] if self.family is NANOCHAT else halves).T  # nanochat turns the other way
        return np.concatenate([pairs.ravel(), np.arange(self.halved, self.config.head_size)])


def read_config(given: Fields) -> Described:
    family = _family(given)
    rest = present({**family.defaults, **given})
    fields = {**family.fixed, **{ours: rest.pop(theirs) for ours, theirs in family.fields.items() if theirs in rest}}
    for name in ("vocab_size", "block_size", "n_layer", "n_head", "n_embd"):
        if name not in fields:
            raise KeyError(family.fields[name])
    check_claims(fields["n_layer"], fields["block_size"])
    if (activation := given.get(family.fields["activation"])) is not None:
        fields["activation"] = next((ours for ours, names in ACTIVATIONS.items() if activation in names), None)
        if fields["activation"] is None:
            raise UserError(f"Its {family.fields['activation']}, {activation!r}, is not implemented.")
    switched = (kind for switch, kinds in family.bias_switches.items() if rest.pop(switch, False) for kind in kinds)
    biases = frozenset([*family.biases, *switched])
    fields["bias"] = "none" if not biases else "qkv" if biases == {"qkv"} else "all"
    fields |= positions.read_windows(rest, family, fields["n_layer"])
    # These models were trained in bf16 or f32, and their residual streams come near the end of f16's range.
    config, halved = GPTConfig(**fields, wide_residual=True), 0

    if config.position == "rope":
        rope, halved = positions.read_rope(rest, config)
        if family is NANOCHAT and (rope["rope_scaling"] or {}).get("rope_type") == "yarn":
            rope["rope_scaling"]["attention_factor"] = 1.0  # it norms after rotating, which undoes YaRN's scale
        config = replace(config, **rope)
        check_claims(config.n_layer, config.block_size)
    _refuse_the_rest(rest)
    return Described(family, config, biases, halved)


def write_config(config: GPTConfig, model_type: str, biases: Collection[str]) -> Fields:
    """The nearest that this family comes to `config`. Reading the result shows how near that is."""
    family = FAMILIES[model_type]
    values = vars(config) | {
        "n_kv_head": config.kv_heads,
        "head_dim": config.head_size,
        "n_hidden": config.hidden_size,
        "activation": ACTIVATIONS[config.activation][0],
    }
    return {
        "model_type": model_type,
        "architectures": [_class_names(family)[0]],
        "dtype": "float32",
        **{theirs: values[ours] for ours, theirs in family.fields.items()},
        **{switch: any(kind in biases for kind in kinds) for switch, kinds in family.bias_switches.items()},
        **positions.write_windows(config, family),
        **({"embd_pdrop": config.dropout} if model_type == "gpt2" else positions.write_rope(config)),
    }


def _family(given: Fields) -> Family:
    if (model_type := given.get("model_type")) not in FAMILIES:
        raise UserError(f"Its model_type, {model_type!r}, is not implemented. These are: {', '.join(FAMILIES)}.")
    family = FAMILIES[model_type]
    for name in given.get("architectures") or ():
        if name not in _class_names(family):
            raise UserError(f"Its architecture, {name!r}, is not implemented. {_class_names(family)[0]} is.")
    return family


def _class_names(family: Family) -> tuple[str, str]:
    """The language model, and its body alone, which is all of it if the head is tied."""
    return family.title + ("LMHeadModel" if family.title == "GPT2" else "ForCausalLM"), f"{family.title}Model"


def _refuse_the_rest(rest: Fields) -> None:
    if explained := sorted(EXPLAINED.keys() & rest.keys()):
        raise UserError(EXPLAINED[explained[0]])
    harmless = ("model_type", "architectures", *WITHOUT_EFFECT)
    unknown = [
        f"{key} = {value!r:.40}"
        for key, value in rest.items()
        if value != SETTLED.get(key) and not any(fnmatchcase(key, glob) for glob in harmless)
    ]
    if unknown:
        raise UserError(
            f"Its config.json has {listed(unknown)}, which is not implemented. "
            "If that does not change what the model computes, remove it from a copy of the folder."
        )
