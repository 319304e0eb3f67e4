"""A real run of 20,000 steps in packed f16: its memory along the way, and whether every loss was finite.

    python benchmarks/long_run.py [DATA ...]

The host's figure is the resident memory that Linux reports.
"""

import math
import os
import sys
import tempfile
from pathlib import Path

import numpy as np

import nanogpt_gpu as ng
from nanogpt_gpu.runtime.gpu import Gpu
from nanogpt_gpu.training.step import Trainer

CHECKS = (10, 5000, 10_000, 15_000, 20_000)


def main(paths: list[str]) -> None:
    gpu, step, rows = ng.set_device("gpu"), Trainer.step, []
    assert isinstance(gpu, Gpu)

    def watched_step(trainer: Trainer, tokens: np.ndarray, targets: np.ndarray, number: int, rate: float) -> None:
        step(trainer, tokens, targets, number, rate)
        if number in CHECKS:
            host = int(Path("/proc/self/statm").read_text().split()[1]) * os.sysconf("SC_PAGE_SIZE")
            rows.append(f"| {number:,} | {gpu.pool.meter.current:,} | {host / 2**20:,.0f} |")

    Trainer.step = watched_step
    with tempfile.TemporaryDirectory() as folder:
        run = ng.train(*paths, preset="tiny", precision="f16", max_iters=CHECKS[-1], out_dir=folder)
    print("| Step | GPU, bytes | Host, MiB |\n| ---: | ---: | ---: |", *rows, sep="\n")
    print(f"Every figure in the metrics is finite: {all(math.isfinite(x) for m in run.metrics for x in m.values())}")


if __name__ == "__main__":
    main(sys.argv[1:])
