"""Timing training steps, whole and kernel by kernel."""

import time
import tracemalloc
from dataclasses import dataclass
from statistics import median
from typing import Literal

import numpy as np

from nanogpt_gpu import ops
from nanogpt_gpu.config import GPTConfig
from nanogpt_gpu.errors import UserError
from nanogpt_gpu.model import GPT
from nanogpt_gpu.runtime.devices import Device
from nanogpt_gpu.runtime.gpu import Gpu
from nanogpt_gpu.runtime.profiling import seconds_by_launch
from nanogpt_gpu.tensors import empty
from nanogpt_gpu.training import fitting
from nanogpt_gpu.training.presets import Preset
from nanogpt_gpu.training.ranks import ALONE, Ranks
from nanogpt_gpu.training.recipe import Recipe
from nanogpt_gpu.training.step import Trainer

RUNS, RUN_SECONDS = 5, 0.2
HOST_STEPS = 20
COPY_BYTES = 256 << 20


@dataclass
class KernelTime:
    label: str
    launches: int = 0
    seconds: float = 0.0
    flops: int = 0
    bytes: int = 0


class Workload:
    """Forward, backward, clipping and the optimizer, without dropout, on a fresh random batch each step."""

    def __init__(
        self,
        preset: Preset,
        device: Device,
        packed_f16: bool,
        optimizer: Literal["muon", "adamw"] = "adamw",
        warm_up: int = 3,
        model: GPT | None = None,
        max_memory: int | None = None,
        ranks: Ranks = ALONE,
    ) -> None:
        """`model` stands in for the preset's own."""
        self.preset, self.device, self.optimizer = preset, device, optimizer
        self.rng, self.steps = np.random.default_rng(0), 0
        self.tokens = preset.batch_size * preset.block_size
        if isinstance(device, Gpu):
            device.reset_peak()
        config = GPTConfig(preset.bench_vocab_size, preset.block_size, preset.n_layer, preset.n_head, preset.n_embd)
        recipe, shapes = Recipe(optimizer, 1e-3, 0.1, 1.0), config.weight_shapes()
        resting = fitting.resting_bytes(shapes, recipe.settings(shapes), packed_f16)
        room = fitting.Room.before_building(device, resting, max_memory)
        model = model or GPT(config, packed_f16=packed_f16, device=device)
        self.trainer = Trainer(model, recipe, (preset.batch_size, preset.block_size), 0, ranks)
        self.fit = fitting.fit(self.trainer, None, preset.batch_size, room)
        self.run(warm_up)  # compiles, and moves the weights that start at zero, since zeros can multiply faster

    def run(self, steps: int) -> tuple[float, float]:
        """Seconds a step: until a read-back that ends the run, and of that, until the host is done."""
        shape = (self.preset.batch_size, self.preset.block_size + 1)
        start = time.perf_counter()
        for _ in range(steps):
            windows = self.rng.integers(self.preset.bench_vocab_size, size=shape, dtype=np.int32)
            self.trainer.step(windows[:, :-1], windows[:, 1:], self.steps, 1.0)
            self.steps += 1
        if isinstance(self.device, Gpu):
            self.device.flush()
        submitted = time.perf_counter()
        self.trainer.optimizer.control.loss_scale.numpy()
        return (time.perf_counter() - start) / steps, (submitted - start) / steps

    def seconds_per_step(self) -> float:
        steps = self._steps_in_a_run()
        return median(self.run(steps)[0] for _ in range(RUNS))

    def host_seconds_per_step(self) -> float:
        """Over several steps, since the first after a wait also clears up; and few, so that no queue fills."""
        steps = min(HOST_STEPS, self._steps_in_a_run())
        return median(self.run(steps)[1] for _ in range(RUNS))

    def _steps_in_a_run(self) -> int:
        return self.trainer.ranks.agreed(min(200, max(1, round(RUN_SECONDS / self.run(1)[0]))))

    @property
    def peak_bytes(self) -> int:
        """In GPU buffers; or on the CPU in arrays, traced on a second model since tracing is slow."""
        if isinstance(self.device, Gpu):
            return self.device.pool.meter.peak
        tracemalloc.start()
        try:
            Workload(self.preset, self.device, self.trainer.model.packed_f16, self.optimizer, warm_up=1)
            return tracemalloc.get_traced_memory()[1]
        finally:
            tracemalloc.stop()

    def profile(self) -> str:
        """A table of GPU time by kernel, largest first."""
        if not isinstance(self.device, Gpu):
            raise UserError("--profile times WGSL kernels, so it needs a GPU or `--device software`.")
        plans = self.trainer.plans()
        times = [x for plan in plans for x in zip(plan.launches, seconds_by_launch(self.device, plan), strict=True)]
        kernels: dict[str, KernelTime] = {}
        for launch, seconds in times:
            entry = kernels.setdefault(launch.label, KernelTime(launch.label))
            entry.launches += 1
            entry.seconds += seconds
            entry.flops += launch.flops
            entry.bytes += sum(size for _, _, size in launch.spans)
        return profile_table(sorted(kernels.values(), key=lambda entry: -entry.seconds), copy_speed(self.device))


def copy_speed(gpu: Gpu) -> float:
    """Bytes a second, read and written, of a copy that is too large for the cache."""
    x = empty((min(gpu.limits.binding_bytes, COPY_BYTES) // 4096, 1024), gpu)
    x.assign(1.0)
    with gpu.record() as recording:
        ops.copy(x)
    return 2 * 4 * x.size / sum(seconds_by_launch(gpu, gpu.plan(recording)))


def profile_table(kernels: list[KernelTime], copy_bytes_per_second: float) -> str:
    total = sum(k.seconds for k in kernels)
    lines = [f"{'kernel':34} {'launches':>8} {'ms':>8} {'share':>6} {'us each':>8} {'TFLOP/s':>8} {'of copy':>8}"]
    for k in kernels:
        seconds = max(k.seconds, 1e-9)
        rate = f"{k.flops / seconds / 1e12:.3g}" if k.flops else ""
        lines.append(
            f"{k.label:34} {k.launches:8} {k.seconds * 1e3:8.3f} {k.seconds / total:6.1%} "
            f"{k.seconds / k.launches * 1e6:8.1f} {rate:>8} {k.bytes / seconds / copy_bytes_per_second:8.0%}"
        )
    lines.append(f"{'all':34} {sum(k.launches for k in kernels):8} {total * 1e3:8.3f}")
    lines.append("Each launch is timed alone, which adds a few microseconds to it.")
    return "\n".join(lines)
