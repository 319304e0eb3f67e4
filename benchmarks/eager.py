"""The host's time for an eager op, and a small hand-written training step run eagerly and replayed.

python benchmarks/eager.py [DEVICE [auto|portable]]
"""

import runpy
import sys
import time
from collections.abc import Callable
from pathlib import Path

import numpy as np

import nanogpt_gpu as ng
from nanogpt_gpu import ops

CALLS, ROUNDS = 2000, 7


def microseconds(function: Callable[[], ng.Tensor], calls: int, wait: bool) -> float:
    """The median of some rounds. With `wait` the clock runs until the device has finished."""
    times = []
    for _ in range(ROUNDS + 1):
        start = time.perf_counter()
        for _ in range(calls):
            result = function()
        queued = time.perf_counter()
        result.numpy()
        times.append(((time.perf_counter() if wait else queued) - start) / calls * 1e6)
    return float(np.median(times[1:]))  # the first round compiles


def eager_ops() -> dict[str, Callable[[], ng.Tensor]]:
    x, bias = ng.tensor(np.ones((32, 32))), ng.tensor(np.ones(32))
    batch, weight = ng.tensor(np.ones((1, 32, 32))), ng.tensor(np.ones((32, 96)))
    return {
        "x + x": lambda: x + x,
        "x + bias": lambda: x + bias,
        "x * 2.0": lambda: x * 2.0,
        "gelu(x)": lambda: ops.gelu(x),
        "rms_norm(x)": lambda: ops.rms_norm(x),
        "softmax(x)": lambda: ops.softmax(x),
        "x @ x": lambda: x @ x,
        "x.mean(0)": lambda: x.mean(0),
        "argmax(x)": lambda: ops.argmax(x),
        "dropout(x, 0.1)": lambda: ops.dropout(x, 0.1),
        "qkv(x, w, 4)": lambda: ops.qkv(batch, weight, 4)[0],
    }


def classifier_step() -> None:
    example = runpy.run_path(str(Path(__file__).parents[1] / "examples" / "classifier.py"))
    step, batch = example["step"], (example["points"][:64], example["labels"][:64])
    fast_step = ng.replay(step)
    eager = microseconds(lambda: step(*map(ng.tensor, batch)), 100, wait=True)
    replayed = microseconds(lambda: fast_step(*batch), 100, wait=True)
    print(f"\nThe classifier's step: {eager:.0f} us eagerly, {replayed:.0f} us replayed ({eager / replayed:.1f} times)")


if __name__ == "__main__":
    print(ng.set_device(*sys.argv[1:] or ["gpu"]))
    print("| Eager op on 32 x 32 | us on the host |\n| --- | ---: |")
    for name, op in eager_ops().items():
        print(f"| `{name}` | {microseconds(op, CALLS, wait=False):.1f} |")
    classifier_step()
