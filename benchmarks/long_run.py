"""Memory after 10 training steps and after 10,000. The host's figure needs Linux.

python benchmarks/long_run.py [WORKLOAD]
"""

import resource
import sys

from nanogpt_gpu.runtime.devices import open_device
from nanogpt_gpu.training.benchmark import Workload
from nanogpt_gpu.training.presets import PRESETS

if __name__ == "__main__":
    workload = Workload(PRESETS[sys.argv[1] if sys.argv[1:] else "tiny"], open_device("gpu"), True, "muon")
    for steps in (10, 1000, 10_000):
        while workload.steps < steps:
            workload.run(min(20, steps - workload.steps))
        host = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1024
        print(f"Step {steps:,}: {workload.peak_bytes:,} bytes on the GPU and {host:.0f} MiB on the host, at most")
