"""Tokens a second of `sample`'s streaming, with each piece of text written out as it comes.

    python benchmarks/decoding.py [MODEL]

The clock starts after a first sample, which compiles the kernels.
"""

import os
import sys
import time
from pathlib import Path
from statistics import median

import nanogpt_gpu as ng
from nanogpt_gpu.generation import LanguageModel
from nanogpt_gpu.generation.decoder import Sampling


def tokens_per_second(model: LanguageModel, samples: int) -> float:
    count = 8 * model.gpt.config.block_size
    start = time.perf_counter()
    with Path(os.devnull).open("w", encoding="utf-8") as screen:
        for pieces in model.stream("", count, Sampling(), seed=1, num_samples=samples):
            print(pieces[0], end="", file=screen, flush=True)
    return count / (time.perf_counter() - start)


def main(path: str | None) -> None:
    print("| Kernels | Samples | Tokens/s, each | Tokens/s, all |\n| --- | ---: | ---: | ---: |")
    for kernels in ("auto", "portable"):
        model = ng.load(path, kernels=kernels)
        for samples in (1, 8):
            tokens_per_second(model, samples)
            speed = median(tokens_per_second(model, samples) for _ in range(3))
            print(f"| {model.gpt.device.kernels} | {samples} | {speed:,.0f} | {speed * samples:,.0f} |")


if __name__ == "__main__":
    main(sys.argv[1] if len(sys.argv) > 1 else None)
