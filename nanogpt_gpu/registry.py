"""Kernels by name, each with one implementation per backend.

An op makes its outputs and calls `run`. A `cpu` kernel takes arrays and returns new arrays, or read-only
views, which are copied. A `webgpu` kernel takes the outputs and then the inputs, as tensors, and calls `launch`.
"""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any, Literal, TypeAlias, TypeVar

import numpy as np

from nanogpt_gpu.blocks import copied, copy_into
from nanogpt_gpu.errors import UserError
from nanogpt_gpu.rounding import rounded_to_f16
from nanogpt_gpu.runtime.devices import CPU
from nanogpt_gpu.runtime.gpu import Gpu
from nanogpt_gpu.runtime.programs import Program
from nanogpt_gpu.tensors import F32, F64, I32, Tensor, in_float64

Kernel = TypeVar("Kernel", bound=Callable[..., Any])
Outputs = TypeVar("Outputs", bound=Tensor | tuple[Tensor | None, ...])
Watcher: TypeAlias = Callable[[str, Sequence[Any], Sequence[Any], Mapping[str, Any]], None]

KERNELS: dict[tuple[str, str], Callable[..., Any]] = {}
USERS_KERNELS: set[str] = set()
COPYING_KERNELS: set[str] = set()  # they only move values, so on NumPy packed ones need no rounding again
# Each is told of every kernel that has run: its name, its outputs, its inputs and its attributes.
watchers: list[Watcher] = []
# In a gradient check, where the float64 oracle sends an op that has no twin.
stand_in: ContextVar[Gpu | None] = ContextVar("stand_in", default=None)


class NoTwin(UserError):
    """An op that exists only in WGSL was asked to run on NumPy."""

    def __init__(self, name: str) -> None:
        super().__init__(
            f"{name} has no NumPy twin, so it cannot run on the CPU. Give it one, "
            'or run its WGSL after `ng.set_device("gpu")` or `ng.set_device("software")`.'
        )


@contextmanager
def watching(watcher: Watcher) -> Iterator[None]:
    watchers.append(watcher)
    try:
        yield
    finally:
        watchers.remove(watcher)


@contextmanager
def leaving_float64(name: str) -> Iterator[Gpu]:
    """The device on which op `name`, which has no twin, may run in f32 for the oracle."""
    if (gpu := stand_in.get()) is None:
        raise NoTwin(name)
    token = in_float64.set(False)
    try:
        yield gpu
    finally:
        in_float64.reset(token)


def kernel(name: str, backend: Literal["cpu", "webgpu"], *, copies: bool = False) -> Callable[[Kernel], Kernel]:
    if copies:
        COPYING_KERNELS.add(name)

    def register(implementation: Kernel) -> Kernel:
        KERNELS[name, backend] = implementation
        return implementation

    return register


def run(name: str, outputs: Outputs, *inputs: Tensor | float | None, **attributes: Any) -> Outputs:
    """Fill `outputs` with kernel `name`, on their device. An output that is None is not wanted."""
    listed: tuple[Any, ...] = outputs if isinstance(outputs, tuple) else (outputs,)
    device = None
    for x in listed + inputs:
        if isinstance(x, Tensor) and x.device is not device:
            if device is None:
                device = x.device
            elif not in_float64.get():
                raise UserError(
                    f"{attributes.get('label', name)} got tensors on two devices: {device} and {x.device}. "
                    "Move one with `ng.tensor(x.numpy(), device=other.device)`."
                )
    implementation = KERNELS.get((name, "cpu" if device is CPU else "webgpu"))
    if implementation is None:
        raise _missing(name)
    if device is CPU:
        with np.errstate(all="ignore"):  # a GPU overflows in silence too
            results = implementation(*map(_as_array, inputs), **attributes)
            rounded = name in COPYING_KERNELS and _floats_are_packed(inputs)
            for output, result in zip(listed, results if isinstance(outputs, tuple) else (results,), strict=True):
                if output is not None:
                    _store(name, output, result, rounded)
    else:
        implementation(*listed, *inputs, **attributes)
    for watcher in watchers:
        watcher(name, listed, inputs, attributes)
    return outputs


def _missing(name: str) -> UserError:
    if (name, "webgpu") in KERNELS:
        return NoTwin(name)
    if (name, "cpu") in KERNELS:
        return UserError(f'{name} has no webgpu kernel. Register one, or run it after `ng.set_device("cpu")`.')
    return UserError(f'There is no kernel {name!r}. Register one with `@ng.kernel({name!r}, "webgpu")` or "cpu".')


def _floats_are_packed(inputs: Sequence[Tensor | float | None]) -> bool:
    return {x.format if isinstance(x, Tensor) else "f32" for x in inputs} - {"i32"} == {"f16"}


def _as_array(x: Tensor | float | None) -> Any:
    if not isinstance(x, Tensor):
        return x
    array = x.data if x.device is CPU else x.numpy()
    return array.astype(F64, copy=False) if x.dtype != I32 and in_float64.get() else array


def _store(name: str, output: Tensor, result: np.ndarray, rounded: bool) -> None:
    if name in USERS_KERNELS and np.squeeze(result).shape != tuple(size for size in output.shape if size != 1):
        raise UserError(f"{name}: its NumPy twin gave shape {np.shape(result)} for an output of shape {output.shape}.")
    result = rounded_to_f16(result) if output.packed_f16 and output.dtype == F32 and not rounded else np.asarray(result)
    if output.data is None:
        own = np.asarray(result, output.dtype) if result.flags.writeable else copied(result, output.dtype)
        output.data = own.reshape(output.shape)
    elif result is not output.data:
        copy_into(output.data, result.reshape(output.shape))


def gpu_of(x: Tensor) -> Gpu:
    assert isinstance(x.device, Gpu)
    return x.device


def fault_of(x: Tensor) -> Tensor:
    """Where a kernel on the device of `x` reports an id out of range; see ops/ids.wgsl."""
    return Tensor((4,), I32, False, x.device, gpu_of(x).fault)


def launch(
    program: Program,
    groups: int,
    reads: Mapping[str, Tensor | None],
    writes: Mapping[str, Tensor | None],
    params: Mapping[str, float],
    *,
    label: str,
    flops: int = 0,
    **constants: Any,
) -> None:
    """Run `groups` workgroups of `program`. An int in `params` becomes a u32, a float an f32."""
    inputs: Any = dict(reads)
    outputs: Any = dict(writes)
    for storages in (inputs, outputs):
        for name, x in storages.items():
            if x is not None:
                storages[name], gpu = x.data, x.device
    gpu.launch(program, groups, inputs, outputs, params, constants, label, flops)


def ceil_div(a: int, b: int) -> int:
    return -(-a // b)


def power_of_two(at_least: int) -> int:
    return 1 << max(0, at_least - 1).bit_length()
