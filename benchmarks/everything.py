"""Time every op, command and Python entry point beside its peer, and sort them by the gap.

    python benchmarks/everything.py [ops] [commands] [--device cpu] [--names softmax load] [--out FILE]

The gap is our time over that of PyTorch or transformers, or over the floor where there is no peer. An op's floor is
its bytes at the speed of a copy, or its FLOPs at the speed of PyTorch's large product. An entry point's is ten times
its time on a tenth of the input, so a gap above 1 there means that it grows faster than its job.

PyTorch runs eagerly, in bf16 beside packed tensors and without TF32 beside f32. Where it would give a view, it copies.
"""

import time
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

import timing
import tyro
from survey.op_timing import OpTimer
from survey.report import HEADING, Report

import nanogpt_gpu as ng
from nanogpt_gpu.training.options import DeviceOptions

SHOWN = 25


@dataclass(frozen=True, kw_only=True)
class Options(DeviceOptions):
    parts: tyro.conf.Positional[tuple[Literal["ops", "commands"], ...]] = ("ops", "commands")
    precision: Literal["f16", "f32"] | None = None
    """Of the ops. By default both."""
    sizes: tuple[Literal["large", "odd", "tiny"], ...] = ("large", "odd", "tiny")
    """Of the ops."""
    names: tuple[str, ...] = ()
    """Only the rows that start with one of these words."""
    cpu_time: bool = False
    """Count this process's time on the CPU. With OMP_NUM_THREADS=1, that is fair to NumPy on a busy machine."""
    out: Path | None = None
    """A file for the whole sorted table. The terminal shows its top."""


def main(options: Options) -> int:
    start, report = time.perf_counter(), Report()
    if options.cpu_time:
        timing.clock = time.process_time
    device = ng.set_device(options.device or "auto", options.kernels)
    formats = [name == "f16" for name in ("f16", "f32") if options.precision in (None, name)]
    timer, sizes = OpTimer(device, formats, options.names), options.sizes if "ops" in options.parts else ()
    large = timer.compile_ahead([size for size in sizes if size != "tiny"])
    if "commands" in options.parts:
        from survey.entry_timing import time_entries  # transformers loads while the kernels compile
    print(device, HEADING, sep="\n", flush=True)
    try:
        timer.run(large, report)
        if "commands" in options.parts:
            time_entries(device, options.names, report)
        timer.run(timer.compile_ahead([size for size in sizes if size == "tiny"]), report)  # the least telling, so last
    finally:  # Ctrl-C keeps what has been measured
        if sizes and report.rows:
            bandwidth, (f32, best) = timer.ceilings
            report.notes.append(
                f"A copy moves {bandwidth / 1e9:,.0f} GB/s. "
                f"PyTorch's product reaches {f32 / 1e9:,.0f} GFLOP/s in f32, and {best / 1e9:,.0f} at best."
            )
        print(f"\n{report.tables(SHOWN)}\n{len(report.rows)} rows in {time.perf_counter() - start:.0f} s")
        if options.out:
            options.out.write_text(f"# {device}\n\n{report.tables()}\n", encoding="utf-8")
    return 1 if report.failures or not report.rows else 0


if __name__ == "__main__":
    raise SystemExit(main(tyro.cli(Options, description=__doc__)))
