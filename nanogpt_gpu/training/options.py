"""What a user can say about a run. This module loads nothing heavy, since `--help` reads it."""

import math
import os
import re
from dataclasses import dataclass, fields, replace
from numbers import Integral, Real
from typing import Any, Literal, Self, get_args

from nanogpt_gpu.errors import UserError
from nanogpt_gpu.training.presets import PresetName


@dataclass(frozen=True, kw_only=True)
class DeviceOptions:
    device: str | None = None
    """auto (the default), gpu, software, cpu, or part of an adapter's name."""
    kernels: Literal["auto", "portable"] = "auto"
    """portable does without subgroup matrices."""
    precision: Literal["f16", "f32"] | None = None
    """Of the activations. By default f16 on a GPU and f32 on the CPU."""


@dataclass(frozen=True, kw_only=True)
class ReadingOptions:
    field: str | None = None
    """The column or key that holds the text, or two for a prompt and its response: question,answer."""
    encoding: str | None = None
    """Of the text files. By default UTF-8, or what a byte order mark says."""


@dataclass(frozen=True, kw_only=True)
class TrainOptions(ReadingOptions, DeviceOptions):
    # An option that is left out is None, so that --resume can tell it from one that is given.
    kernels: Literal["auto", "portable"] | None = None  # type: ignore[assignment]
    """auto (the default), or portable to do without subgroup matrices."""
    val_data: str | None = None
    """Text to hold out, in place of a tenth of DATA."""
    tokenizer: str | None = None
    """char, bpe, the path of a tokenizer.json, or a model whose tokenizer to take."""
    vocab_size: int | None = None
    """Tokens that bpe learns."""

    out_dir: str | None = None
    """The run's folder. By default a new one under runs/."""
    resume: bool = False
    """Go on with the run in --out-dir, or else the newest one under runs/."""
    max_iters: int | None = None
    """Steps."""
    time_limit: str | None = None
    """Fit the whole run into this time, such as 90s, 10m or 2h."""
    max_memory: str | None = None
    """Stay within this much of the device's memory, such as 2GiB."""

    preset: PresetName | None = None
    """A shape and a batch size, which the options for those override."""
    n_layer: int | None = None
    """Transformer blocks."""
    n_head: int | None = None
    """Attention heads in a block."""
    n_kv_head: int | None = None
    """Key and value heads, which the query heads share."""
    n_embd: int | None = None
    """The width."""
    block_size: int | None = None
    """The context, in tokens."""
    batch_size: int | None = None
    """Sequences that are run at once."""
    gradient_accumulation_steps: int | None = None
    """Such batches in a step. By default 1."""

    arch: Literal["default", "gpt2", "llama", "genai-v1", "genai-v2"] | None = None
    """The architecture."""
    position: Literal["rope", "alibi", "learned"] | None = None
    """How the model knows where a token is. By default the architecture's way."""
    rotary_share: float | None = None
    """The share of a head's features that RoPE rotates."""
    window: int | None = None
    """The keys that a query sees, itself included."""
    rope_scaling: Literal["linear", "dynamic", "yarn", "llama3"] | None = None
    """How RoPE is stretched over a longer context."""
    rope_factor: float | None = None
    """How far it is stretched. By default --block-size over the context of --init-from."""

    init_from: str | None = None
    """A model to fine-tune: anything that `sample` takes."""
    freeze: str | None = None
    """Weights that do not learn, as globs between commas: embedding,blocks.0.*"""
    lora_rank: int | None = None
    """Train only a LoRA adapter of this rank."""
    lora_alpha: float | None = None
    """The adapter's scale, times its rank. By default twice the rank."""
    lora_targets: str | None = None
    """The matrices that it adapts, as globs between commas. By default blocks.*"""
    lora_name: str | None = None
    """Its name in the model file. By default lora."""

    optimizer: Literal["muon", "adamw"] | None = None
    """For the blocks' matrices. By default Muon, or AdamW if a learning rate or --init-from is given."""
    learning_rate: float | None = None
    """The peak rate of the blocks' matrices. The other weights' rates scale with it."""
    weight_decay: float | None = None
    """Of the blocks' matrices."""
    dropout: float | None = None
    """On the embedding and on each block's outputs."""
    attention_dropout: float | None = None
    """On the attention probabilities."""
    layer_drop: float | None = None
    """The chance that a sequence skips a block."""
    label_smoothing: float | None = None
    """The share of each target that is spread over the whole vocabulary."""
    grad_clip: float | None = None
    """The largest norm of the gradient, by default 1; 0 turns clipping off."""

    eval_interval: int | None = None
    """Steps between scorings of the held-out text."""
    save_interval: str | None = None
    """Time between saves of the state that --resume goes on from. By default 30s."""
    seed: int | None = None
    """One seed on one device gives the same weights every time. By default 1337."""

    def checked(self) -> Self:
        """The same options as plain values, or an error that names the one at fault."""
        given = {f: value for f in fields(TrainOptions) if (value := getattr(self, f.name)) is not None}
        options = replace(self, **{f.name: _checked(f.name, f.type, value) for f, value in given.items()})
        for name, needed in NEEDS.items():
            if getattr(options, name) is not None and getattr(options, needed) is None:
                raise UserError(f"{flag(name)} means nothing without {flag(needed)}.")
        return options


COUNTS = {"seed": 0} | dict.fromkeys(
    (
        *("n_layer", "n_head", "n_kv_head", "n_embd", "block_size", "batch_size", "gradient_accumulation_steps"),
        *("vocab_size", "window", "lora_rank", "max_iters", "eval_interval"),
    ),
    1,
)
POSITIVE = ("learning_rate", "rotary_share", "rope_factor", "lora_alpha")
SHARES = ("dropout", "attention_dropout", "layer_drop", "label_smoothing")
NEEDS = {"lora_rank": "init_from", "rope_factor": "rope_scaling"} | dict.fromkeys(
    ("lora_alpha", "lora_targets", "lora_name"), "lora_rank"
)
TIME_UNITS = {"": 1, "s": 1, "sec": 1, "m": 60, "min": 60, "h": 3600, "d": 86400}
SIZE_UNITS = {"b": 1} | {
    f"{prefix}{unit}": base**power
    for power, prefix in enumerate("kmgt", 1)
    for unit, base in (("", 1024), ("ib", 1024), ("b", 1000))
}


def flag(name: str) -> str:
    return "--" + name.replace("_", "-")


def seconds_in(name: str, text: str) -> float:
    parts = re.split(r"(?<=[a-zA-Z])\s*(?=\d)", text)  # 1h30m
    return sum(_amount(name, part, TIME_UNITS, "a time such as 90s, 10m or 2h") for part in parts)


def bytes_in(name: str, text: str) -> int:
    return int(_amount(name, text, SIZE_UNITS, "a size such as 500MiB or 2GiB"))


def globs_in(text: str | None) -> tuple[str, ...]:
    return tuple(filter(None, map(str.strip, (text or "").split(","))))


def _amount(name: str, text: str, units: dict[str, int], example: str) -> float:
    match = re.fullmatch(r"\s*(\d+\.?\d*|\.\d+)\s*([a-z]*)\s*", text.lower())
    if not match or match[2] not in units or not float(match[1]):
        raise UserError(f"{name} must be {example}, above 0, not {text!r}.")
    return float(match[1]) * units[match[2]]


def _checked(name: str, kind: Any, value: Any) -> Any:
    def require(holds: bool, rule: str) -> None:
        if not holds:
            raise UserError(f"{name} must be {rule}, not {value!r} ({flag(name)} {value}).")

    if isinstance(value, Real) and name != "resume":  # a sweep in a notebook gives NumPy's numbers
        value = int(value) if isinstance(value, Integral) else float(value)
    is_number = isinstance(value, int | float) and math.isfinite(value)
    if name in COUNTS:
        require(isinstance(value, int) and value >= COUNTS[name], f"a whole number of at least {COUNTS[name]}")
    elif name in POSITIVE:
        require(is_number and value > 0, "a number above 0")
    elif name in SHARES:
        require(is_number and 0 <= value < 1, "at least 0 and below 1")
    elif name in ("weight_decay", "grad_clip"):
        require(is_number and value >= 0, "a number, 0 or more")
    elif name == "max_memory":
        bytes_in(name, value := f"{value:.0f}B" if is_number else str(value))
    elif name in ("time_limit", "save_interval"):
        seconds_in(name, value := f"{value:f}s" if is_number else str(value))
    elif choices := [x for part in (kind, *get_args(kind)) for x in get_args(part) if isinstance(x, str)]:
        require(value in choices, f"one of {', '.join(choices)}")
    elif name in ("freeze", "lora_targets", "field") and isinstance(value, list | tuple):
        value = ",".join(value)
    elif name == "resume":
        require(isinstance(value, bool), "True or False")
    else:
        require(isinstance(value, str | os.PathLike), "a string or a path")
        value = os.fspath(value)
    return value
