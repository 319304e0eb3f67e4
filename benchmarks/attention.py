"""Non-causal attention on an audio model's shapes, against the causal kernel on the shapes that it was tuned to.

    python benchmarks/attention.py

Packed f16. FLOPs are those of the products that attention needs: two forwards and five backwards, of which a
causal mask halves each. The share is of the faster causal shape.
"""

import numpy as np
from timing import replayed_seconds

import nanogpt_gpu as ng
from nanogpt_gpu import ops
from nanogpt_gpu.runtime.gpu import Gpu

CAUSAL = {"baby": (64, 6, 256, 64), "gpt2": (8, 12, 1024, 64)}
NOT_CAUSAL = [(62, 8, 1101, 64), (62, 8, 1101, 72), (1101, 8, 62, 64)]
LEAST_SECONDS = 0.1


def teraflops(gpu: Gpu, shape: tuple[int, ...], causal: bool) -> np.ndarray:
    """A second, forwards and backwards."""
    rng = np.random.default_rng(0)
    q, k, v, dy = (ops.broadcast_to(ops.pack16(ng.tensor(rng.standard_normal(shape[1:]))), shape) for _ in range(4))
    with ng.Tape() as tape:
        y = ops.attention(q, k, v, causal=causal)
    forward = replayed_seconds(gpu, lambda: ops.attention(q, k, v, causal=causal), LEAST_SECONDS)
    backward = replayed_seconds(gpu, lambda: tape.gradient(y, [q, k, v], dy), LEAST_SECONDS)
    product = q.size * shape[2] * (1 if causal else 2)
    return np.array([2 / forward, 5 / backward]) * product / 1e12


def main() -> None:
    for kernels in ("auto", "portable"):
        gpu = ng.set_device("gpu", kernels)
        print(f"\n{gpu}\n\n| Batch, heads, time, head size | Forward TFLOP/s | Share | Backward TFLOP/s | Share |")
        print("| --- | ---: | ---: | ---: | ---: |")
        rates = {f"{shape}, causal ({name})": teraflops(gpu, shape, True) for name, shape in CAUSAL.items()}
        best = np.max(list(rates.values()), axis=0)
        rates |= {f"{shape}, not causal": teraflops(gpu, shape, False) for shape in NOT_CAUSAL}
        for name, rate in rates.items():
            cells = (f"{each:.1f} | {share:.0%}" for each, share in zip(rate, rate / best, strict=True))
            print(f"| {name} | {' | '.join(cells)} |")


if __name__ == "__main__":
    main()
