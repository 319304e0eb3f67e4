"""Elementwise ops that language models use between their products."""

from typing import cast

import numpy as np

from nanogpt_gpu.ops.elementwise_op import Elementwise
from nanogpt_gpu.ops.formula import Formula
from nanogpt_gpu.ops.unary import silu

_silu_gradient = cast(Formula, silu.gradients[0])

gated_silu = Elementwise(
    "gated_silu",
    Formula("gate, x", "gate * sigmoid(gate) * x", lambda gate, x: silu.forward.numpy(gate) * x),
    Formula(
        "gate, x, dy",
        "sigmoid(gate) * (1 + gate * sigmoid(-gate)) * x * dy",
        lambda gate, x, dy: _silu_gradient.numpy(gate, x * dy),
    ),
    Formula("gate, dy", "gate * sigmoid(gate) * dy", lambda gate, dy: silu.forward.numpy(gate) * dy),
)
softcap = Elementwise(
    "softcap",
    Formula("x, cap", "cap * safe_tanh(x / cap)", lambda x, cap: cap * np.tanh(x / cap)),
    Formula("y, cap, dy", "(1 - y * y / (cap * cap)) * dy", lambda y, cap, dy: (1 - (y / cap) ** 2) * dy),
    Formula(
        "x, y, cap, dy",
        "(y - x * (1 - y * y / (cap * cap))) / cap * dy",
        lambda x, y, cap, dy: (y - x * (1 - (y / cap) ** 2)) / cap * dy,
    ),
)
