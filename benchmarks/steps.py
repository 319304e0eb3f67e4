"""A training step here and in PyTorch, on the same model in the same run, as a Markdown table.

    python benchmarks/steps.py [WORKLOAD ...]

PyTorch runs bf16 on CUDA: eagerly, compiled, and compiled inside a CUDA graph. Without a GPU, NumPy
is timed beside eager PyTorch in f32.
"""

import sys
import time
from collections.abc import Callable
from statistics import median

import torch
from torch_model import TorchGPT

from nanogpt_gpu.config import GPTConfig
from nanogpt_gpu.runtime.devices import open_device
from nanogpt_gpu.training.benchmark import RUN_SECONDS, RUNS, Workload
from nanogpt_gpu.training.presets import PRESETS, Preset

CUDA = torch.cuda.is_available()


def ours(preset: Preset, kernels: str) -> tuple[float, int]:
    workload = Workload(preset, open_device("gpu" if CUDA else "cpu", kernels), packed_f16=CUDA)
    return workload.seconds_per_step(), workload.peak_bytes


def pytorch(preset: Preset, compiled: bool) -> list[tuple[float, int]]:
    """Seconds a step and peak bytes; if `compiled`, also for the same step inside a CUDA graph."""
    device = "cuda" if CUDA else "cpu"
    torch.compiler.reset()
    config = GPTConfig(preset.bench_vocab_size, preset.block_size, preset.n_layer, preset.n_head, preset.n_embd)
    model = TorchGPT(config).to(device)
    optimizer = torch.optim.AdamW(model.parameters(), 1e-3, fused=True, capturable=compiled)

    def loss(windows: torch.Tensor) -> torch.Tensor:
        with torch.autocast(device, torch.bfloat16, enabled=CUDA, cache_enabled=False):
            return model(windows[:, :-1], windows[:, 1:])

    forward = torch.compile(loss) if compiled else loss

    def step() -> None:
        optimizer.zero_grad()
        forward(torch.randint(config.vocab_size, (preset.batch_size, preset.block_size + 1), device=device)).backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()

    if not CUDA:
        return [(timed(step), 0)]
    with torch.cuda.stream(torch.cuda.Stream()):  # a graph is captured after warming up on a side stream
        seconds = timed(step)
        torch.cuda.reset_peak_memory_stats()
        step()
    results = [(seconds, torch.cuda.max_memory_allocated())]
    if compiled:
        torch.cuda.synchronize()
        with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
            step()
        results.append((timed(graph.replay), 0))
    return results


def timed(step: Callable[[], None]) -> float:
    def run(steps: int) -> float:
        start = time.perf_counter()
        for _ in range(steps):
            step()
        if CUDA:
            torch.cuda.synchronize()
        return (time.perf_counter() - start) / steps

    run(3)
    steps = min(200, max(1, round(RUN_SECONDS / run(1))))
    return median(run(steps) for _ in range(RUNS))


def main(names: list[str]) -> None:
    columns = []
    for name in names:
        preset = PRESETS[name]
        if CUDA:
            here = [ours(preset, "auto"), ours(preset, "portable")]
            columns.append([*here, *pytorch(preset, False), *pytorch(preset, True)])
        else:
            columns.append([ours(preset, "auto"), *pytorch(preset, False)])
    rows = ["Matrix kernels", "Portable kernels"] if CUDA else ["NumPy"]
    rows += ["PyTorch, eager", "`torch.compile`", "`torch.compile` in a CUDA graph"]
    print(f"{open_device('gpu' if CUDA else 'cpu')}; PyTorch {torch.__version__}")
    for title, field, scale, digits in (("ms a step", 0, 1e3, 2), ("Peak MiB", 1, 2**-20, 0)):
        print(f"\n| {title} | {' | '.join(names)} |\n| --- |{' ---: |' * len(names)}")
        for row, results in zip(rows, zip(*columns, strict=True), strict=False):
            if results[0][field]:
                print(f"| {row} | {' | '.join(f'{result[field] * scale:,.{digits}f}' for result in results)} |")


if __name__ == "__main__":
    main(sys.argv[1:] or (list(PRESETS) if CUDA else ["tiny"]))
