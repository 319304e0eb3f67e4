"""The angles of RoPE, and the four ways of stretching them over more positions than a model was trained on."""

import math
from collections.abc import Mapping
from functools import cached_property
from numbers import Real
from typing import Any

import numpy as np

from nanogpt_gpu.errors import UserError
from nanogpt_gpu.runtime.devices import Device
from nanogpt_gpu.tensors import Tensor, tensor

DEFAULT_THETA = 10000.0
STRIDE = 256
TRAINED_LENGTH = "original_max_position_embeddings"
# What each scaling reads from a Hugging Face `rope_parameters` dict, besides `factor` and the trained length.
SCALINGS = {
    "linear": (),
    "dynamic": (),
    "yarn": ("attention_factor", "beta_fast", "beta_slow", "mscale", "mscale_all_dim", "truncate"),
    "llama3": ("low_freq_factor", "high_freq_factor"),
}
# These may stand in such a dict too, and say nothing about scaling.
OTHER_KEYS = ("rope_type", "type", "rope_theta", "partial_rotary_factor", "mrope_section", "mrope_interleaved")


def checked_scaling(scaling: Mapping[str, Any] | None, length: int) -> dict[str, Any] | None:
    """`scaling` in one spelling, or None if it scales nothing. Unless it says, a model was trained on `length`."""
    if not isinstance(scaling, Mapping | None):
        raise UserError(f'RoPE scaling is a dict such as {{"rope_type": "yarn", "factor": 4}}, not {scaling!r}.')
    given = {key: value for key, value in (scaling or {}).items() if value is not None}
    kinds = {"default" if given[key] == "mrope" else str(given[key]) for key in ("rope_type", "type") if key in given}
    if len(kinds) > 1:
        raise UserError(f"RoPE scaling has rope_type {given['rope_type']!r} but type {given['type']!r}. Give one.")
    if kinds == {"default"} or not (kinds or "factor" in given):
        return None
    kind = kinds.pop() if kinds else None
    if kind not in SCALINGS:
        raise UserError(f"RoPE scaling's rope_type must be one of {', '.join(SCALINGS)}, not {kind!r}.")

    given.setdefault(TRAINED_LENGTH, given.pop("max_position_embeddings", length))
    numbers = {key: value for key, value in given.items() if key not in OTHER_KEYS}
    known = ("factor", TRAINED_LENGTH, *SCALINGS[kind])
    for key, value in numbers.items():
        if key not in known:
            raise UserError(f"{kind} RoPE scaling has no setting {key!r}. It takes {', '.join(known)}.")
        lowest = 0 if key in ("mscale", "mscale_all_dim", "truncate") else math.ulp(0)
        if not isinstance(value, Real) or not lowest <= float(value) < math.inf:
            raise UserError(f"RoPE scaling's {key} must be a positive number, not {value!r}.")
    if kind == "yarn":
        numbers.setdefault("factor", length / numbers[TRAINED_LENGTH])
    if kind == "llama3":
        numbers = {"low_freq_factor": 1.0, "high_freq_factor": 4.0} | numbers
        if numbers["low_freq_factor"] >= numbers["high_freq_factor"]:
            raise UserError("llama3 RoPE scaling needs a high_freq_factor above its low_freq_factor.")
    if "factor" not in numbers:
        raise UserError(f"{kind} RoPE scaling needs a factor: how many times longer the context becomes.")
    return {"rope_type": kind, **numbers}


class RopeCache:
    """The cosine and sine of each pair's angle at each position, computed once, in float64.

    `scaling` is a Hugging Face `rope_parameters` dict, and means what it does in transformers.
    """

    def __init__(
        self, rotary_dim: int, length: int, theta: float = DEFAULT_THETA, scaling: Mapping[str, Any] | None = None
    ) -> None:
        if rotary_dim < 2 or rotary_dim % 2:
            raise UserError(f"RopeCache: rotary_dim must be even and positive, not {rotary_dim}.")
        self.scaling = checked_scaling(scaling, length) or {"rope_type": "default"}
        if (stated := (scaling or {}).get("rope_theta")) is not None:
            if theta not in (stated, DEFAULT_THETA):
                raise UserError(f"RopeCache: theta is {theta}, but the rope_theta in `scaling` is {stated}. Give one.")
            theta = stated
        if length < 1 or not theta > 0:
            raise UserError(f"RopeCache: length and theta must be positive, not {length} and {theta}.")
        self.rotary_dim, self.length, self.theta = rotary_dim, length, float(theta)
        # Whether the angles depend on the length that the text has reached.
        self.dynamic: bool = self.scaling["rope_type"] == "dynamic" and length > self.scaling[TRAINED_LENGTH]
        self.magnitude = _yarn_magnitude(self.scaling) if self.scaling["rope_type"] == "yarn" else 1.0
        self._tables: dict[Device, Tensor] = {}

    def frequencies(self, reached: int | np.ndarray = 0) -> np.ndarray:
        """Each pair's angle for one position, in a text that has `reached` this length."""
        s, pair = self.scaling, np.arange(self.rotary_dim // 2)
        theta: Any = self.theta
        if self.dynamic:
            stretch = s["factor"] * np.maximum(reached / s[TRAINED_LENGTH], 1) - s["factor"] + 1
            theta = theta * stretch ** (self.rotary_dim / max(self.rotary_dim - 2, 1))
        plain = np.asarray(theta ** (-2 * pair / self.rotary_dim))

        # The others slow a pair down by `factor`: all pairs, or only those that turned little in training.
        slowed: Any
        if s["rope_type"] == "linear":
            slowed = 1
        elif s["rope_type"] == "llama3":
            turns = s[TRAINED_LENGTH] * plain / math.tau
            slowed = np.interp(turns, (s["low_freq_factor"], s["high_freq_factor"]), (1, 0))
        elif s["rope_type"] == "yarn":
            first, last = self._pair_that_turns(s.get("beta_fast", 32)), self._pair_that_turns(s.get("beta_slow", 1))
            if s.get("truncate", True):
                first, last = math.floor(first), math.ceil(last)
            first, last = max(first, 0), min(last, self.rotary_dim - 1)
            slowed = np.clip((pair - first) / (last - first or 0.001), 0, 1)
        else:
            return plain
        return np.asarray(plain * (1 - slowed + slowed / s["factor"]))

    def _pair_that_turns(self, times: float) -> float:
        return self.rotary_dim / 2 * math.log(self.scaling[TRAINED_LENGTH] / (times * math.tau), self.theta)

    def turns(self, positions: np.ndarray) -> np.ndarray:
        """(..., pairs): cos + i sin, for positions that are rotated together."""
        if self.dynamic:
            return np.asarray(np.exp(1j * positions[..., None] * self.frequencies(positions.max() + 1)))
        whole_strides, rest = self._factors
        return np.asarray(whole_strides[positions // STRIDE] * rest[positions % STRIDE])

    @cached_property
    def _factors(self) -> tuple[np.ndarray, np.ndarray]:
        """Angles add as their turns multiply, so two short tables serve a context of any length."""
        coarse, fine = (np.outer(at, self.frequencies()) for at in (range(0, self.length, STRIDE), range(STRIDE)))
        return np.exp(1j * coarse), self.magnitude * np.exp(1j * fine)

    def table(self, device: Device) -> Tensor:
        """(length, rotary_dim): by position, cos, sin, cos, sin, ...

        If the angles are dynamic, it holds by length reached each frequency, in turns, as the sum of a
        multiple of 2^-24 and the rest. A kernel multiplies the first part by a position exactly.
        """
        if device not in self._tables:
            if self.dynamic:
                exact = self.frequencies(np.arange(1, self.length + 1)[:, None]) / math.tau % 1
                coarse = np.floor(exact * 2**24) / 2**24
                pairs = (coarse + 1j * (exact - coarse)).astype(np.complex64)
            else:
                whole_strides, rest = self._factors
                pairs = np.empty((len(whole_strides), *rest.shape), np.complex64)
                np.multiply(whole_strides[:, None], rest, out=pairs)
            table = pairs.view(np.float32).reshape(-1, self.rotary_dim)[: self.length]
            self._tables[device] = tensor(table, device=device)
        return self._tables[device]


def _yarn_magnitude(scaling: Mapping[str, Any]) -> float:
    """YaRN lengthens queries and keys, which keeps attention as sharp over the longer context."""

    def growth(weight: float) -> float:
        return 1 + 0.1 * weight * math.log(max(scaling["factor"], 1))

    weights = scaling.get("mscale"), scaling.get("mscale_all_dim")
    default = growth(weights[0]) / growth(weights[1]) if weights[0] and weights[1] else growth(1)
    return float(scaling.get("attention_factor", default))
