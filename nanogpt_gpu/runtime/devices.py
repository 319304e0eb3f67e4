"""Choosing where tensors live: a GPU through WebGPU, or the CPU through NumPy."""

import sys
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cache
from typing import TypeAlias

import numpy as np

from nanogpt_gpu.errors import UserError
from nanogpt_gpu.runtime import dawn
from nanogpt_gpu.runtime.adapters import Adapter, wgpu_adapters
from nanogpt_gpu.runtime.gpu import Gpu
from nanogpt_gpu.runtime.known_answer import multiplies_correctly, packs_overflow

DRIVER_ADVICE = (
    "If this machine has one, install its Vulkan driver and loader "
    "(Debian, Ubuntu: `apt install libvulkan1`, and `mesa-vulkan-drivers` for AMD or Intel)."
    if sys.platform == "linux"
    else "If this machine has one, update its graphics driver."
)
SOFTWARE_ADVICE = "Install Mesa's lavapipe (Debian, Ubuntu: `apt install libvulkan1 mesa-vulkan-drivers`)."


class Cpu:
    """The NumPy backend."""

    name = "CPU"
    kernels = "numpy"
    is_hardware_gpu = False

    def __repr__(self) -> str:
        return "CPU with NumPy"


CPU = Cpu()
Device: TypeAlias = Cpu | Gpu


@dataclass(frozen=True)
class Choice:
    device: Device
    reason: str


OPENED: list[Gpu] = []
_current: Device | None = None


def set_device(device: str = "auto", kernels: str = "auto") -> Device:
    """Put new tensors on `device`: auto, gpu, software, cpu, or part of an adapter's name."""
    global _current
    _current = open_device(device, kernels)
    return _current


def current_device() -> Device:
    return _current or set_device()


def open_device(request: str | None, kernels: str = "auto", notices: list[str] | None = None, turn: int = 0) -> Device:
    """The device that `request` names, or with None the one that new tensors go to.

    If `auto` finds no GPU, a line that says why goes to `notices`, or else to standard error.
    Processes that each pass their own `turn` spread over the adapters that are equally good.
    """
    if request is None and _current is not None and kernels in ("auto", _current.kernels):
        return _current
    if request is None:
        request = str(_current.adapter) if isinstance(_current, Gpu) else "cpu" if _current else "auto"
    choice = choose(request, kernels, turn)
    if choice.device is CPU:
        # glibc returns freed memory to the system, and each step would fault it in again, until it has
        # once seen a block this large freed. Nothing touches the block, so elsewhere it costs nothing.
        np.empty(31 << 20, np.uint8)
        if request.lower() == "auto" and notices is not None:
            notices.append(choice.reason)
        elif request.lower() == "auto":
            print(choice.reason, file=sys.stderr)
    return choice.device


@contextmanager
def lost_devices_explained() -> Iterator[None]:
    """A lost device fails whichever call comes next, with an error that seldom says so."""
    try:
        yield
    except Exception as error:
        if not isinstance(error, UserError) and (lost := next((gpu for gpu in OPENED if gpu.is_lost()), None)):
            raise UserError(
                f"The GPU ({lost.name}) was lost: its driver was reset, it ran out of memory, or the machine slept."
            ) from error
        raise


def packs_f16(device: Device, precision: str | None) -> bool:
    """Whether activations are packed. Left open, they are on WebGPU; NumPy would only be slowed by it."""
    if precision not in (None, "f16", "f32"):
        raise UserError(f"precision must be f16 or f32, not {precision!r}.")
    return isinstance(device, Gpu) if precision is None else precision == "f16"


def choose(request: str, kernels: str, turn: int = 0) -> Choice:
    if kernels not in ("auto", "portable"):
        raise UserError(f"kernels must be auto or portable, not {kernels!r}.")
    request = request.lower()
    if request == "cpu":
        return Choice(CPU, "The CPU was asked for.")
    matrix = _with_matrix_kernels(request, turn) if kernels == "auto" else "they were asked for"
    if isinstance(matrix, Gpu):
        return Choice(matrix, "Matrix kernels: its subgroup matrices passed a known-answer product.")
    if adapter := _best(wgpu_adapters(), request, turn):
        return Choice(_open(adapter), f"Portable kernels: {matrix}.")
    if request == "auto":
        return Choice(CPU, f"No GPU found, so NumPy runs on the CPU. {DRIVER_ADVICE}")
    if request == "gpu":
        raise UserError(f"No GPU found. {DRIVER_ADVICE} `--device cpu` runs without one.")
    if request == "software":
        raise UserError(f"No software adapter found. {SOFTWARE_ADVICE}")
    found = "; ".join(map(str, wgpu_adapters())) or "none"
    raise UserError(
        f"No adapter's name contains {request!r}. "
        f"Give auto, gpu (any make, with no CUDA), software, cpu or part of a name (found: {found})."
    )


def _best(adapters: list[Adapter], request: str, turn: int) -> Adapter | None:
    named = [adapter for adapter in adapters if adapter.answers_to(request)]
    equals = [x for x in named if (x.kind, x.api) == (named[0].kind, named[0].api)]  # another API's are the same GPUs
    return equals[turn % len(equals)] if equals else None


def _with_matrix_kernels(request: str, turn: int) -> Gpu | str:
    """The requested adapter with its matrix unit in use, or the reason why it cannot be."""
    if not dawn.installed():
        return 'matrix kernels need the `fast` extra (`pip install ".[fast]"` in the checkout)'
    adapter = _best(dawn.dawn_adapters(), request, turn)
    return _checked(adapter) if adapter else "Dawn, which runs the matrix kernels, does not accept this adapter"


@cache
def _checked(adapter: Adapter) -> Gpu | str:
    if adapter.matrix_unit is None:
        return "this adapter has no subgroup matrices that multiply f16 into f32"
    try:
        gpu = _open(adapter)
        correct = multiplies_correctly(gpu, adapter.matrix_unit)
    except Exception as error:  # whatever an experimental driver path raises, the portable set still runs
        return f"this adapter's subgroup matrices failed ({str(error).strip().splitlines()[0]})"
    return gpu if correct else "this adapter's subgroup matrices gave a wrong product"


@cache  # WebGPU devices leak, so each adapter is opened once
def _open(adapter: Adapter) -> Gpu:
    gpu = Gpu(adapter)
    gpu.compiler.packs_overflow = packs_overflow(gpu)
    OPENED.append(gpu)
    return gpu
