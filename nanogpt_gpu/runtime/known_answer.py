"""Quick launches with known answers, for what a driver may or may not do right."""

import numpy as np

from nanogpt_gpu.runtime.adapters import MatrixUnit
from nanogpt_gpu.runtime.gpu import Gpu
from nanogpt_gpu.runtime.programs import Program

PRODUCT = Program("runtime/known_product.wgsl", access="octet")
PACKING = Program("runtime/known_packing.wgsl")


def packs_overflow(gpu: Gpu) -> bool:
    """Whether `pack2x16float` overflows as IEEE 754 does, so that kernels need not see to it."""
    values = np.array([65504, 65519, 65520, -7e4, 3e38, np.inf, -np.inf, np.nan], np.float32)
    packed = gpu.allocate(16, "f16")
    gpu.launch(PACKING, 1, {"x": gpu.upload(values, "f32")}, {"y": packed}, {}, {"threads": 2})
    with np.errstate(over="ignore"):
        return np.array_equal(np.frombuffer(gpu.read(packed), np.float16), values.astype(np.float16), equal_nan=True)


def multiplies_correctly(gpu: Gpu, unit: MatrixUnit) -> bool:
    """Subgroup matrices are experimental, so they must earn their use."""
    # Small whole numbers make the right answer exact.
    a = (np.arange(2 * unit.m * unit.k) % 7 - 3).reshape(-1, unit.k).astype(np.float16)
    b = (np.arange(unit.n * unit.k) % 5 - 2).reshape(-1, unit.k).astype(np.float16)
    expected = (a @ b.T).astype(np.float32)
    c = gpu.allocate(expected.nbytes, "f32")
    reads = {"a": gpu.upload(a, "f16"), "b": gpu.upload(b, "f16")}
    gpu.launch(PRODUCT, 1, reads, {"c": c}, {}, {"threads": 2 * unit.lanes, "unit": unit})
    return np.array_equal(np.frombuffer(gpu.read(c), np.float32), expected.ravel())
