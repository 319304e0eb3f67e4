"""A quick product with a known answer: subgroup matrices are experimental, so they must earn their use."""

import numpy as np

from nanogpt_gpu.runtime.adapters import MatrixUnit
from nanogpt_gpu.runtime.gpu import Gpu
from nanogpt_gpu.runtime.programs import Program

PROGRAM = Program("runtime/known_answer.wgsl", access="octet")


def multiplies_correctly(gpu: Gpu, unit: MatrixUnit) -> bool:
    # Small whole numbers make the right answer exact.
    a = (np.arange(2 * unit.m * unit.k) % 7 - 3).reshape(-1, unit.k).astype(np.float16)
    b = (np.arange(unit.n * unit.k) % 5 - 2).reshape(-1, unit.k).astype(np.float16)
    expected = (a @ b.T).astype(np.float32)
    c = gpu.allocate(expected.nbytes, "f32")
    reads = {"a": gpu.upload(a, "f16"), "b": gpu.upload(b, "f16")}
    gpu.launch(PROGRAM, 1, reads, {"c": c}, {}, {"threads": 2 * unit.lanes, "unit": unit})
    return np.array_equal(np.frombuffer(gpu.read(c), np.float32), expected.ravel())
