"""AdamW, as one launch over a flat segment."""

import numpy as np

from nanogpt_gpu.blocks import by_rows
from nanogpt_gpu.optim.segment import Segment
from nanogpt_gpu.registry import kernel, launch, run
from nanogpt_gpu.rounding import rounded_to_f16
from nanogpt_gpu.runtime.programs import Program
from nanogpt_gpu.tensors import Tensor

PROGRAM = Program("optim/adamw.wgsl")
EPS = 1e-8


class AdamW:
    def __init__(self, segment: Segment, betas: tuple[float, float]) -> None:
        self.segment, self.betas = segment, betas
        self.mean, self.square = segment.values.filled(0.0), segment.values.filled(0.0)
        self.state = segment.views(self.mean, "mean.") | segment.views(self.square, "square.")

    def update(self, orders: Tensor) -> None:
        s = self.segment
        run("AdamW", (), s.values, s.packed, self.mean, self.square, s.gradients, s.rates, orders, betas=self.betas)
        s.values.mark_changed()


@kernel("AdamW", "cpu")
def _adamw_numpy(
    values: np.ndarray,
    packed: np.ndarray | None,
    mean: np.ndarray,
    square: np.ndarray,
    gradients: np.ndarray,
    rates: np.ndarray,
    orders: np.ndarray,
    *,
    betas: tuple[float, float],
) -> tuple[()]:
    factor, share, correction1, correction2 = orders

    @by_rows
    def update(values: np.ndarray, mean: np.ndarray, square: np.ndarray, g: np.ndarray, rates: np.ndarray) -> None:
        g, rate = g * factor, rates[:, :1] * share
        mean += (1 - betas[0]) * (g - mean)
        square += (1 - betas[1]) * (g * g - square)
        values *= 1 - rate * rates[:, 1:]
        values -= rate / correction1 * mean / (np.sqrt(square / correction2) + EPS)

    if factor == 0:
        return ()
    update(values, mean, square, gradients, rates)
    if packed is not None:
        packed[...] = rounded_to_f16(values)
    return ()


@kernel("AdamW", "webgpu")
def _adamw_wgsl(
    values: Tensor,
    packed: Tensor | None,
    mean: Tensor,
    square: Tensor,
    gradients: Tensor,
    rates: Tensor,
    orders: Tensor,
    *,
    betas: tuple[float, float],
) -> None:
    launch(
        PROGRAM, len(values), {"gradients": gradients, "rates": rates, "orders": orders},
        {"values": values, "halves": packed, "mean": mean, "square": square},
        {"forget1": 1 - betas[0], "forget2": 1 - betas[1], "eps": EPS}, label="AdamW",
    )  # fmt: skip
