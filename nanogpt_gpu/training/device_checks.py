"""What `selftest` checks beyond the op table: the kernels that have state, or whose results are token ids."""

from functools import partial
from typing import Literal

import numpy as np

from nanogpt_gpu import ops
from nanogpt_gpu.checks.selftest import Check
from nanogpt_gpu.optim import Optimizer, Setting
from nanogpt_gpu.runtime.devices import CPU, Device
from nanogpt_gpu.tensors import tensor
from nanogpt_gpu.weights import Weights

SHAPES = {"wide": (13, 50), "tall": (50, 13)}
# Shares of the update's norm. Muon chains fifteen products, each of which rounds at 6e-8, or packed at 5e-4.
F32_TOLERANCE, PACKED_TOLERANCE = 1e-4, 2e-2


def check_optimizer(rule: Literal["adamw", "muon"], device: Device, packed: bool) -> float:
    """Three clipped steps against NumPy's. The second overflows, and must be skipped."""

    def update(device: Device) -> np.ndarray:
        rng = np.random.default_rng(0)
        start = {name: rng.standard_normal(shape, np.float32) for name, shape in SHAPES.items()}
        weights = Weights(start, device, packed)
        optimizer = Optimizer(weights, dict.fromkeys(SHAPES, Setting(0.1, 0.2, rule)), loss_scale=64.0)
        for scale in (64, np.inf, 8):
            for gradient in optimizer.gradients.values():
                gradient.assign(scale * rng.standard_normal(gradient.shape))
            optimizer.apply(tensor(2.5, device=device), tensor(1.0, device=device))
        return np.concatenate([(after - start[name]).ravel() for name, after in weights.numpy().items()])

    actual, expected = update(device), update(CPU)
    error = float(np.linalg.norm(actual - expected) / np.linalg.norm(expected))
    if not error <= (PACKED_TOLERANCE if packed and rule == "muon" else F32_TOLERANCE):
        raise AssertionError(f"the update differs from NumPy's by {error:.2g} of its norm.")
    return error


def check_sampling(device: Device, packed: bool) -> float:
    """Greedy draws take the likeliest token, and the others vary among those that top-k leaves in."""
    ranks = np.random.default_rng(0).permuted(np.tile(np.arange(1031), (64, 1)), axis=1)
    logits, seed = tensor(ranks / -64, device=device), tensor([7, 3], device=device)  # f16 holds these exactly
    logits = ops.pack16(logits) if packed else logits
    for temperature, expected in ((0.0, {0}), (1.0, {0, 1, 2})):
        drawn = ranks[np.arange(64), ops.sample(logits, seed, temperature, top_k=3).numpy().ravel()]
        if set(drawn.tolist()) != expected:
            raise AssertionError(f"at temperature {temperature:g} it drew the ranks {np.unique(drawn)}.")
    return 0.0


CHECKS: dict[str, Check] = {
    "sample": check_sampling,
    "adamw": partial(check_optimizer, "adamw"),
    "muon": partial(check_optimizer, "muon"),
}
