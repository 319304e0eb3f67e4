"""The decisions of a step: how far to clip, whether to skip, and the next loss scale.

They are made on the device, so that no step waits for a read-back.
"""

from collections.abc import Sequence

import numpy as np

from nanogpt_gpu.ops.rows import RowLayout
from nanogpt_gpu.registry import ceil_div, kernel, launch, run
from nanogpt_gpu.runtime.programs import THREADS, Program
from nanogpt_gpu.tensors import Tensor, tensor

SQUARES = Program("optim/squares.wgsl", exceptions={"squares": "scalar"})
DECIDE = Program("optim/control.wgsl", "scalar")
PARTIAL_SUMS = 1024  # for each flat buffer
LOG_LENGTH = 1024
CALM_STEPS = 1000  # without an overflow, after which the loss scale doubles
LARGEST_SCALE = 2.0**24


class Control:
    def __init__(
        self, gradients: Sequence[Tensor], betas: tuple[float, float], grad_clip: float, loss_scale: float | None
    ) -> None:
        device = gradients[0].device
        self.gradients = gradients
        self.options = {
            "beta1": betas[0],
            "beta2": betas[1],
            "clip": float(grad_clip),
            "dynamic": loss_scale is not None,
        }
        self.loss_scale = tensor(float(loss_scale or 1), device=device)
        # For the update rules: what multiplies a gradient (0 skips the step), the share of the
        # learning rate, and Adam's two bias corrections.
        self.orders = tensor(np.zeros(4), device=device)
        self.counters = tensor([0, 0], device=device)  # steps so far, and steps since the scale changed
        # A ring, with a row for each step: the loss, the gradient's norm, the loss scale, and 1 if skipped.
        self.log = tensor(np.zeros((LOG_LENGTH, 4)), device=device)
        self._squares = tensor(np.zeros((len(gradients), PARTIAL_SUMS)), device=device)

    @property
    def state(self) -> dict[str, Tensor]:
        return {"loss_scale": self.loss_scale, "orders": self.orders, "counters": self.counters}

    def decide(self, loss: Tensor, rate: Tensor) -> None:
        for i, flat in enumerate(self.gradients):
            run("SumSquares", self._squares.view((PARTIAL_SUMS,), i * PARTIAL_SUMS), flat, self.loss_scale)
        state = (self.orders, self.loss_scale, self.counters, self.log)
        run("Decide", (), *state, self._squares, loss, rate, **self.options)


@kernel("SumSquares", "cpu")
def _sum_squares_numpy(flat: np.ndarray, loss_scale: np.ndarray) -> np.ndarray:
    return np.pad([np.vecdot(flat, flat).sum(dtype=np.float64) / loss_scale**2], (0, PARTIAL_SUMS - 1))


@kernel("Decide", "cpu")
def _decide_numpy(
    orders: np.ndarray,
    loss_scale: np.ndarray,
    counters: np.ndarray,
    log: np.ndarray,
    squares: np.ndarray,
    loss: np.ndarray,
    rate: np.ndarray,
    *,
    beta1: float,
    beta2: float,
    clip: float,
    dynamic: bool,
) -> tuple[()]:
    norm = np.sqrt(squares.sum())
    finite = np.isfinite(norm)
    log[counters[0] % LOG_LENGTH] = loss, norm, loss_scale, not finite
    orders[:2] = 0, rate
    if finite:
        orders[0] = (min(1, clip / (norm + 1e-6)) if clip else 1) / loss_scale
        orders[2:] = beta1 * orders[2] + (1 - beta1), beta2 * orders[3] + (1 - beta2)
    counters += 1
    if dynamic and (not finite or counters[1] == CALM_STEPS):
        loss_scale[...] = np.clip(loss_scale * (2 if finite else 0.5), 1, LARGEST_SCALE)
        counters[1] = 0
    return ()


@kernel("SumSquares", "webgpu")
def _sum_squares_wgsl(squares: Tensor, flat: Tensor, loss_scale: Tensor) -> None:
    launch(
        SQUARES, min(PARTIAL_SUMS, ceil_div(len(flat), 4)), {"flat": flat, "loss_scale": loss_scale},
        {"squares": squares}, {"chunks": len(flat)}, label="SumSquares", layout=RowLayout(THREADS),
    )  # fmt: skip


@kernel("Decide", "webgpu")
def _decide_wgsl(
    orders: Tensor,
    loss_scale: Tensor,
    counters: Tensor,
    log: Tensor,
    squares: Tensor,
    loss: Tensor,
    rate: Tensor,
    *,
    beta1: float,
    beta2: float,
    clip: float,
    dynamic: bool,
) -> None:
    params = {"count": squares.size, "forget1": 1 - beta1, "forget2": 1 - beta2, "clip": clip}
    launch(
        DECIDE, 1, {"squares": squares, "loss": loss, "rate": rate},
        {"orders": orders, "loss_scale": loss_scale, "counters": counters, "ring": log}, params, label="Decide",
        layout=RowLayout(THREADS), dynamic=dynamic, log_length=LOG_LENGTH, calm_steps=CALM_STEPS,
        largest_scale=LARGEST_SCALE,
    )  # fmt: skip
