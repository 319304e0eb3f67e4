"""Memory-bound kernels on large tensors against a plain copy, and the host's time for an eager op.

python benchmarks/bandwidth.py [auto|portable]
"""

import sys
import time
from collections.abc import Callable

import numpy as np

import nanogpt_gpu as ng
from nanogpt_gpu import ops
from nanogpt_gpu.optim import Optimizer, Setting
from nanogpt_gpu.runtime.gpu import Gpu
from nanogpt_gpu.weights import Weights

ROWS, WIDTH, REPEATS = 1 << 17, 1024, 50


def bytes_per_second(gpu: Gpu, function: Callable[[], object], passes: float) -> float:
    """`passes` is the bytes that `function` must move, in units of one packed tensor."""
    with gpu.record() as recording:
        function()
    plan, times = gpu.plan(recording), []
    for _ in range(4):
        start = time.perf_counter()
        for _ in range(REPEATS):
            gpu.replay(plan)
        gpu.read(gpu.fault)
        times.append((time.perf_counter() - start) / REPEATS)
    return passes * 2 * ROWS * WIDTH / min(times)


def bandwidth(gpu: Gpu) -> None:
    values = np.tile(np.random.default_rng(0).standard_normal((1024, WIDTH), np.float32), (ROWS // 1024, 1))
    wide = ng.tensor(values)
    x, y = ops.pack16(wide), ops.pack16(wide, 0.5)
    heads, rope = x.reshape(-1, 16, 1024, 64), ng.RopeCache(64, 1024)
    optimizer = Optimizer(Weights({"w": values}, gpu, True), {"w": Setting(1e-3)})
    optimizer.gradients["w"].assign(wide)
    one = ng.tensor(1.0)
    kernels = {
        "copy, f32": (lambda: ops.copy(wide), 4),
        "`pack16`": (lambda: ops.pack16(wide), 3),
        "`add`": (lambda: x + y, 3),
        "`gelu`": (lambda: ops.gelu(x), 2),
        "`rms_norm`": (lambda: ops.rms_norm(x), 2),
        "`rms_norm_grad`": (lambda: ops.rms_norm_grad(y, x), 3),
        "`rope`": (lambda: ops.rope(heads, rope), 2),
        "clipping and AdamW": (lambda: optimizer.apply(one, one), 17),
    }
    speeds = {name: bytes_per_second(gpu, *kernel) for name, kernel in kernels.items()}
    print("| Kernel | TB/s | Of a copy |\n| --- | ---: | ---: |")
    for name, speed in speeds.items():
        print(f"| {name} | {speed / 1e12:.2f} | {speed / speeds['copy, f32']:.0%} |")


if __name__ == "__main__":
    device = ng.set_device("gpu", *sys.argv[1:])
    print(device)
    bandwidth(device)
