"""The adapters that WebGPU finds on this machine, best first."""

import os
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cache
from typing import Any

KINDS = {"DiscreteGPU": "discrete", "IntegratedGPU": "integrated", "Unknown": "other", "CPU": "software"}


@dataclass(frozen=True)
class MatrixUnit:
    """A subgroup of `lanes` threads multiplies (m, k) by (k, n) in one instruction, f16 into f32."""

    m: int
    n: int
    k: int
    lanes: int


@dataclass(frozen=True, eq=False)
class Adapter:
    """One GPU, or software that imitates one, as one library and one graphics API reach it."""

    handle: Any
    name: str
    api: str
    kind: str
    matrix_unit: MatrixUnit | None = None
    features: tuple[str, ...] = ()

    @classmethod
    def of(cls, handle: Any, matrix_unit: MatrixUnit | None = None, features: tuple[str, ...] = ()) -> "Adapter":
        info = handle.info
        kind = KINDS.get(info["adapter_type"], "other")
        return cls(handle, info["device"], info["backend_type"], kind, matrix_unit, features)

    @property
    def slowest_flops(self) -> float:
        """About what the slowest GPUs of this kind compute in a second. WebGPU says nothing of speed."""
        if self.kind == "discrete":
            return 2e12 if self.matrix_unit else 2e11
        return 2e11 if self.matrix_unit else 5e10

    def __str__(self) -> str:
        return f"{self.name} via {self.api}"

    def answers_to(self, request: str) -> bool:
        if request in ("auto", "gpu"):
            return self.kind != "software"
        if request == "software":
            return self.kind == "software"
        return request.lower() in str(self).lower()


def best_first(adapters: list[Adapter]) -> list[Adapter]:
    order = list(KINDS.values())
    return sorted(adapters, key=lambda adapter: (order.index(adapter.kind), adapter.api == "OpenGL"))


@cache
def wgpu_adapters() -> list[Adapter]:
    import wgpu

    with silenced_drivers():
        return best_first([Adapter.of(handle) for handle in wgpu.gpu.enumerate_adapters_sync()])


@contextmanager
def silenced_drivers() -> Iterator[None]:
    """Hide what native libraries print while they probe for drivers, none of which a user can act on."""
    sys.stderr.flush()
    original = os.dup(2)
    null = os.open(os.devnull, os.O_WRONLY)
    try:
        os.dup2(null, 2)
        yield
    finally:
        os.dup2(original, 2)
        os.close(original)
        os.close(null)
