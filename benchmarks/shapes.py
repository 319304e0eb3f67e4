"""TFLOP/s of whole training steps, on the presets and on shapes that the kernels were not tuned to.

python benchmarks/shapes.py
"""

from nanogpt_gpu.runtime.devices import open_device
from nanogpt_gpu.training.benchmark import Workload
from nanogpt_gpu.training.presets import PRESETS, Preset

SHAPES = {
    "classroom": PRESETS["classroom"],
    "width 320, 5 heads, context 200, batch 24, vocabulary 1,000": Preset(6, 5, 320, 200, 24, 1000),
    "baby": PRESETS["baby"],
    "width 512, 8 heads, context 2,048, batch 4, vocabulary 1,000": Preset(6, 8, 512, 2048, 4, 1000),
}


def flops_per_step(p: Preset) -> float:
    """Forwards and backwards: 6 for each weight of a matrix and token, and the causal half of attention."""
    weights = 12 * p.n_layer * p.n_embd**2 + p.n_embd * p.bench_vocab_size
    return 6 * (weights + p.n_layer * p.n_embd * p.block_size) * p.batch_size * p.block_size


def main() -> None:
    print("| Shape (6 layers) | TFLOP a step | Matrix, TFLOP/s | Portable, TFLOP/s |\n| --- | ---: | ---: | ---: |")
    for name, preset in SHAPES.items():
        teraflop = flops_per_step(preset) / 1e12
        times = [Workload(preset, open_device("gpu", k), True).seconds_per_step() for k in ("auto", "portable")]
        print(f"| {name} | {teraflop:.2f} | {' | '.join(f'{teraflop / seconds:.1f}' for seconds in times)} |")


if __name__ == "__main__":
    main()
