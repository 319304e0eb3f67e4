"""A GPT's shape and architecture, and the weights that follow from them."""

import math
from collections.abc import Callable, Collection
from dataclasses import KW_ONLY, dataclass, field
from typing import Any, Literal, get_args

import numpy as np

from nanogpt_gpu.errors import UserError
from nanogpt_gpu.ops.attention import LARGEST_HEAD
from nanogpt_gpu.ops.matmul import ACTIVATIONS
from nanogpt_gpu.ops.rope_cache import checked_scaling
from nanogpt_gpu.tensors import Shape

_CLASSIC = {"embedding_norm": False, "qk_norm": "none", "norm_gain": True}
# The fields in which each architecture differs from the default.
ARCHITECTURES: dict[str, dict[str, Any]] = {
    "default": {},
    "gpt2": {
        **_CLASSIC,
        **{"norm": "layer", "norm_eps": 1e-5, "activation": "gelu", "bias": "all"},
        **{"tied_head": True, "position": "learned"},
    },
    "llama": {**_CLASSIC, "norm_eps": 1e-5, "activation": "silu", "gated": True},
    "genai-v1": {**_CLASSIC, "activation": "gelu", "tied_head": True},
    "genai-v2": {"embedding_norm": False, "tied_head": True},
}


@dataclass(frozen=True)
class GPTConfig:
    vocab_size: int
    block_size: int
    n_layer: int
    n_head: int
    n_embd: int
    dropout: float = 0.0
    attention_dropout: float = 0.0
    norm_eps: float = 1e-8
    rope_theta: float = 10000.0
    _: KW_ONLY
    n_kv_head: int | None = None  # None leaves these three to `kv_heads`, `head_size` and `hidden_size`
    head_dim: int | None = None
    n_hidden: int | None = None
    norm: Literal["rms", "layer"] = "rms"
    norm_gain: bool = False  # and for LayerNorm a shift
    embedding_norm: bool = True
    qk_norm: Literal["none", "plain", "gain"] = "plain"  # RMSNorm on each query and key, before RoPE
    activation: str = "relu2"
    gated: bool = False  # the MLP is activation(x @ gate) * (x @ up)
    bias: Literal["none", "qkv", "all"] = "none"  # the head never has one
    tied_head: bool = False
    position: Literal["rope", "alibi", "learned"] = "rope"
    rotary_share: float = 1.0  # of a head's features
    rope_scaling: dict[str, Any] | None = field(default=None, hash=False)  # a Hugging Face `rope_parameters` dict
    window: int | None = None  # the keys that a query sees, itself included
    window_layers: tuple[int, ...] | None = None  # None: all
    window_rope_theta: float | None = None  # given this, windowed layers rotate by it, with no scaling
    logit_softcap: float | None = None
    layer_drop: float = 0.0  # the chance that a sequence skips a block in training
    wide_residual: bool = False  # with packed f16, the residual stream stays in f32

    def __post_init__(self) -> None:
        self._check_each_field()
        if self.head_dim is None and self.n_embd % self.n_head:
            raise UserError(
                f"n_embd ({self.n_embd}) must be a multiple of n_head ({self.n_head}), since the heads share "
                f"the width equally. Try n_embd {-(-self.n_embd // self.n_head) * self.n_head}."
            )
        if not 2 <= self.head_size <= LARGEST_HEAD:
            source = "n_embd / n_head" if self.head_dim is None else "head_dim"
            raise UserError(f"A head's size, {source}, must be from 2 to {LARGEST_HEAD}, not {self.head_size}.")
        if self.n_head % self.kv_heads:
            raise UserError(
                f"n_head ({self.n_head}) must be a multiple of n_kv_head ({self.kv_heads}), "
                "since each key head serves the same number of query heads."
            )
        self._check_positions()

    def _check_each_field(self) -> None:
        def check(names: str, rule: str, holds: Callable[[Any], bool], kind: type) -> None:
            accepted = {int: int | np.integer, float: int | float | np.integer | np.floating, bool: bool | np.bool_}
            for name in names.split():
                value = getattr(self, name)
                if value is None and self.__dataclass_fields__[name].default is None:
                    continue
                if not isinstance(value, accepted.get(kind, kind)) or not holds(value):
                    raise UserError(f"{name} must be {rule}, not {repr(value) if isinstance(value, str) else value}.")
                object.__setattr__(self, name, kind(value))  # a NumPy scalar would not go into JSON

        sizes = "vocab_size block_size n_layer n_head n_embd n_kv_head head_dim n_hidden window"
        check(sizes, "a whole number of at least 1", lambda n: n >= 1, int)
        check("dropout attention_dropout layer_drop", "at least 0 and below 1", lambda x: 0 <= x < 1, float)
        check("rope_theta window_rope_theta logit_softcap", "a positive number", lambda x: 0 < x < math.inf, float)
        check("norm_eps", "0 or a positive number", lambda x: 0 <= x < math.inf, float)
        check("rotary_share", "above 0 and at most 1", lambda x: 0 < x <= 1, float)
        check("norm_gain embedding_norm gated tied_head wide_residual", "True or False", lambda _: True, bool)
        for name in ("norm", "qk_norm", "bias", "position", "activation"):
            choices: Collection[str] = get_args(self.__dataclass_fields__[name].type) or ACTIVATIONS
            check(name, f"one of {', '.join(choices)}", choices.__contains__, str)

    def _check_positions(self) -> None:
        scaling = checked_scaling(self.rope_scaling, self.block_size)
        for key, name in (("rope_theta", "rope_theta"), ("partial_rotary_factor", "rotary_share")):
            if (self.rope_scaling or {}).get(key) not in (None, getattr(self, name)):
                raise UserError(f"The {key} in rope_scaling differs from {name}. Give it as {name}.")
        object.__setattr__(self, "rope_scaling", scaling)
        if self.position != "rope" and (scaling or self.rotary_share < 1 or self.window_rope_theta):
            raise UserError(
                f"rope_scaling, rotary_share and window_rope_theta need position rope, not {self.position}."
            )
        if self.rotary_dim < 2:
            raise UserError(
                f"A rotary_share of {self.rotary_share} leaves no pair of a head's {self.head_size} features "
                "to rotate. Raise it."
            )
        if self.window is None and (self.window_layers or self.window_rope_theta):
            raise UserError("window_layers and window_rope_theta need a window.")
        if (layers := self.window_layers) is not None:
            if not isinstance(layers, list | tuple | range) or not all(i in range(self.n_layer) for i in layers):
                raise UserError(f"window_layers must list layers from 0 to {self.n_layer - 1}, not {layers}.")
            object.__setattr__(self, "window_layers", tuple(sorted({int(i) for i in layers})))

    @property
    def kv_heads(self) -> int:
        return self.n_kv_head or self.n_head

    @property
    def head_size(self) -> int:
        return self.head_dim or self.n_embd // self.n_head

    @property
    def hidden_size(self) -> int:
        """A gated MLP has three matrices, so it is narrower, for about the same number of weights."""
        return self.n_hidden or (math.ceil(8 * self.n_embd / 3 / 32) * 32 if self.gated else 4 * self.n_embd)

    @property
    def rotary_dim(self) -> int:
        return int(self.head_size * self.rotary_share) // 2 * 2

    def window_of(self, layer: int) -> int | None:
        return self.window if self.window_layers is None or layer in self.window_layers else None

    def weight_shapes(self) -> dict[str, Shape]:
        """Matrices are (in, out). Those of one kind are neighbours, so an optimizer can take them together."""
        C, V, D, F = self.n_embd, self.vocab_size, self.head_size, self.hidden_size
        tables: dict[str, Shape] = {"embedding": (V, C)}
        if self.position == "learned":
            tables["positions"] = (self.block_size, C)
        if not self.tied_head:
            tables["head"] = (C, V)

        matrices = {"qkv": (C, (self.n_head + 2 * self.kv_heads) * D), "out": (self.n_head * D, C)}
        matrices |= {**({"gate": (C, F)} if self.gated else {}), "up": (C, F), "down": (F, C)}
        parts = () if not self.norm_gain else ("gain", "shift") if self.norm == "layer" else ("gain",)
        block: dict[str, Shape] = {f"{norm}_{part}": (C,) for norm in ("attention", "mlp") for part in parts}
        if self.qk_norm == "gain":
            block |= {"q_gain": (D,), "k_gain": (D,)}
        block |= {f"{kind}_bias": shape[1:] for kind, shape in matrices.items() if self.bias in (kind, "all")}
        block |= matrices

        blocks = {f"blocks.{i}.{kind}": shape for kind, shape in block.items() for i in range(self.n_layer)}
        return {**tables, **{f"final_{part}": (C,) for part in parts}, **blocks}
