"""How much arithmetic a run can afford."""

import math
import time
from dataclasses import dataclass

from nanogpt_gpu import ops
from nanogpt_gpu.config import GPTConfig
from nanogpt_gpu.runtime.devices import Device
from nanogpt_gpu.runtime.gpu import Gpu
from nanogpt_gpu.tensors import empty

# FLOP/s in training on an ordinary machine of each kind, without and with matrix units. These are not measured on
# the spot, so that a seed gives the same model every time.
TYPICAL_SPEEDS = {"discrete": (4e12, 2e13), "integrated": (5e11, 2e12), "other": (5e11, 2e12), "software": (5e9, 5e9)}
NUMPY_SPEED = 6e10
PATIENCE, PATIENCE_WITHOUT_GPU = 300.0, 60.0  # seconds, on such a machine
SHARE_OF_PRODUCT_SPEED = 0.5  # that a whole step reaches


@dataclass(frozen=True)
class Budget:
    speed: float
    seconds: float

    @classmethod
    def of(cls, device: Device, packed_f16: bool, time_limit: float | None) -> "Budget":
        if time_limit is not None:
            return cls(SHARE_OF_PRODUCT_SPEED * _product_speed(device, packed_f16), time_limit)
        if not isinstance(device, Gpu):
            return cls(NUMPY_SPEED, PATIENCE_WITHOUT_GPU)
        speed = TYPICAL_SPEEDS[device.adapter.kind][bool(device.matrix_unit and packed_f16)]
        return cls(speed, PATIENCE if device.is_hardware_gpu else PATIENCE_WITHOUT_GPU)

    @property
    def flops(self) -> float:
        return self.speed * self.seconds

    def tokens(self, config: GPTConfig, block_size: int) -> float:
        """How many a model can be trained on."""
        return self.flops / (3 * forward_flops(config, block_size))


def forward_flops(config: GPTConfig, block_size: int) -> int:
    """For one token."""
    blocks = sum(math.prod(shape) for name, shape in config.weight_shapes().items() if name.startswith("blocks."))
    attention = config.n_layer * config.n_head * config.head_size * block_size
    return 2 * (blocks + attention + config.n_embd * config.vocab_size)


def _product_speed(device: Device, packed_f16: bool, repeats: int = 8) -> float:
    """From products that grow until they are long enough to time."""
    for n in (128, 256, 512, 1024, 2048):
        x, weight = (empty((rows, n), device, packed_f16=packed_f16).filled(0.01) for rows in (4 * n, n))
        for count in (1, repeats):  # the first compiles
            start = time.perf_counter()
            for _ in range(count):
                y = ops.linear(x, weight)
            y.view((1, n)).numpy()
            seconds = time.perf_counter() - start
        if seconds > 0.01:
            break
    return repeats * 8 * n**3 / seconds
