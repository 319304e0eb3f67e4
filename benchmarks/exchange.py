"""What summing the gradients over MPI costs a step, and from that a projection for several machines.

    mpiexec -n 2 python benchmarks/exchange.py [WORKLOAD ...]

The projection takes each machine to be this one. It divides a step's forward and backward pass among the machines,
keeps the optimizer, and adds the measured exchange and a ring all-reduce's 2 (n - 1) / n transfers of the gradients.
"""

import sys
import time
from collections.abc import Callable
from functools import partial
from statistics import median

from nanogpt_gpu.training.ranks import join_ranks

ranks = join_ranks()  # before NumPy loads

import numpy as np  # noqa: E402

from nanogpt_gpu.replays import replay  # noqa: E402
from nanogpt_gpu.runtime.devices import open_device, packs_f16  # noqa: E402
from nanogpt_gpu.training.benchmark import Workload  # noqa: E402
from nanogpt_gpu.training.presets import PRESETS  # noqa: E402

MACHINES, GIGABITS = (2, 4, 8, 16, 32, 64), (1, 10, 100)


def timed(work: Callable[[], None], wait: Callable[[], object], repeats: int = 1) -> float:
    def once() -> float:
        start = time.perf_counter()
        for _ in range(repeats):
            work()
        wait()
        return (time.perf_counter() - start) / repeats

    return median(once() for _ in range(5))


def measure(name: str) -> tuple[float, float, float, float, int]:
    """Seconds for a step alone, for its optimizer, for a shared step and for its exchange; and the gradients' bytes."""
    device = open_device("auto", turn=ranks.index_on_machine, notices=[])
    packed_f16, alone, update = packs_f16(device, None), 0.0, 0.0
    if ranks.leads:
        workload = Workload(PRESETS[name], device, packed_f16, "muon")
        alone, optimizer = workload.seconds_per_step(), workload.trainer.optimizer
        one = optimizer.control.loss_scale.filled(1e-3)
        apply = replay(partial(optimizer.apply, one, one), device=device)
        update = timed(apply, optimizer.control.loss_scale.numpy, repeats=20)
        del workload, optimizer, apply
    ranks.gather(None)
    workload = Workload(PRESETS[name], device, packed_f16, "muon", ranks=ranks)
    shared, optimizer = workload.seconds_per_step(), workload.trainer.optimizer
    exchange = timed(lambda: ranks.sum(optimizer.flat_gradients), optimizer.control.loss_scale.numpy)
    return alone, update, shared, exchange, 4 * sum(flat.size for flat in optimizer.flat_gradients)


def main(names: list[str]) -> None:
    results, show = {}, partial(print, flush=True) if ranks.leads else lambda line: None
    show(f"| Workload | Gradients, MiB | One rank, ms | Its optimizer | {ranks.count} ranks, ms | Their exchange |")
    show("| --- | ---: | ---: | ---: | ---: | ---: |")
    for name in names:  # a large workload takes long, so each row is shown as it comes
        *seconds, size = results[name] = measure(name)
        show(f"| {name} | {size / 2**20:,.0f} | {' | '.join(f'{1e3 * x:,.1f}' for x in seconds)} |")
    if not ranks.leads:
        return
    print(f"\n| Projected speed-up on machines | {' | '.join(map(str, MACHINES))} |")
    print(f"| --- |{' ---: |' * len(MACHINES)}")
    n = np.array(MACHINES)
    for name, (alone, update, _, exchange, size) in results.items():
        for batches in (1, 64):
            for gigabits in GIGABITS:
                passes, rows = batches * (alone - update), batches * PRESETS[name].batch_size
                wire = 2 * (n - 1) / n * 8 * size / (gigabits * 1e9)
                gains = (passes + update) / (passes * np.ceil(rows / n) / rows + update + exchange + wire)
                print(f"| {name}, {rows:,} sequences, {gigabits} Gbit/s | {' | '.join(f'{x:.2f}' for x in gains)} |")


if __name__ == "__main__":
    main(sys.argv[1:] or ["tiny"])
