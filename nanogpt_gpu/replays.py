"""`replay`: record a function's launches once, then run them again without its Python."""

import gc
from collections.abc import Callable, Hashable
from dataclasses import dataclass
from itertools import accumulate
from typing import Any, Generic, TypeVar

import numpy as np

from nanogpt_gpu import ops
from nanogpt_gpu.errors import UserError
from nanogpt_gpu.registry import ceil_div, watchers
from nanogpt_gpu.runtime.devices import Device, current_device
from nanogpt_gpu.runtime.gpu import Gpu
from nanogpt_gpu.runtime.recording import REBOUND, Plan
from nanogpt_gpu.tape import is_taping
from nanogpt_gpu.tensors import I32, Tensor, host_array, in_float64, in_octets, stored_size, tensor

Result = TypeVar("Result")
ALIGNMENT = 64  # words: the strictest that a device may ask of a binding's offset
MAX_RECORDINGS = 32  # each holds memory, so a function whose arguments keep changing forgets the oldest


class Inputs:
    """The tensors that stand for a recording's arguments. Those for arrays share a buffer, and one upload."""

    def __init__(self, gpu: Gpu, values: list[Any]) -> None:
        self.gpu = gpu
        arrays = {i: host_array(x) for i, x in enumerate(values) if not isinstance(x, Tensor)}
        sizes = [ceil_div(stored_size(x.shape, gpu), ALIGNMENT) * ALIGNMENT for x in arrays.values()]
        self.starts = dict(zip(arrays, accumulate(sizes, initial=0), strict=False))
        self.words = np.zeros(sum(sizes), I32)
        self.block = gpu.allocate(self.words.nbytes, "i32") if arrays else None
        self.slots = [self._slot(arrays[i], self.starts[i]) if i in arrays else x.new() for i, x in enumerate(values)]

    def _slot(self, array: np.ndarray, start: int) -> Tensor:
        assert self.block is not None
        slot = Tensor(array.shape, array.dtype, False, self.gpu, None)
        slot.data = self.block.part(4 * start, 4 * stored_size(array.shape, self.gpu), slot.format)
        return slot

    def fill(self, values: list[Any]) -> None:
        for i, start in self.starts.items():
            words = in_octets(host_array(values[i])).view(I32).ravel()
            self.words[start : start + len(words)] = words
        if self.block:
            self.gpu.write(self.block, self.words)
        for slot, value in zip(self.slots, values, strict=True):
            if isinstance(value, Tensor):
                slot.assign(value)


@dataclass(frozen=True)
class Recorded:
    plan: Plan
    inputs: Inputs
    assigned_inputs: list[int]
    result: Any

    def would_part(self, position: int, argument: Tensor) -> bool:
        """Whether the function also reaches `argument` from outside, and changes it or its copy."""
        buffer = argument.data.span[0]
        return buffer in self.plan.written or (position in self.assigned_inputs and buffer in self.plan.storages)


class Replayed(Generic[Result]):
    def __init__(self, function: Callable[..., Result], device: Device | None) -> None:
        self.function = function
        self.device = device
        self.recordings: dict[Hashable, Recorded] = {}

    def __call__(self, *args: Any, **kwargs: Any) -> Result:
        values: list[Any] = []
        signature = _signature((args, kwargs), values)
        tensors = (x.device for x in values if isinstance(x, Tensor))
        device = self.device or next(tensors, None) or current_device()
        # NumPy has no launches to keep, and an open tape, recording or watcher must see each op.
        if not isinstance(device, Gpu) or device.recording or is_taping() or in_float64.get() or watchers:
            return self._eagerly(device, args, kwargs)

        recorded = self.recordings.get((device, signature)) or self._record(device, signature, values, args, kwargs)
        if any(recorded.would_part(i, x) for i, x in enumerate(values) if isinstance(x, Tensor) and x.device is device):
            return self._eagerly(device, args, kwargs)
        recorded.inputs.fill(values)
        device.replay(recorded.plan)
        for i in recorded.assigned_inputs:
            if isinstance(values[i], Tensor):
                values[i].assign(recorded.inputs.slots[i])
        result: Result = _map(recorded.result, lambda x: ops.copy(x) if isinstance(x, Tensor) else x)
        return result

    def plan(self, *args: Any) -> Plan:
        """Record a call without running it, so that its memory can be counted first."""
        assert isinstance(self.device, Gpu)
        values: list[Any] = []
        signature = _signature((args, {}), values)
        return (
            self.recordings.get((self.device, signature)) or self._record(self.device, signature, values, args, {})
        ).plan

    def _eagerly(self, device: Device, args: Any, kwargs: Any) -> Result:
        args, kwargs = _map((args, kwargs), lambda x: x if isinstance(x, Tensor) else tensor(x, device=device))
        return self.function(*args, **kwargs)

    def _record(self, gpu: Gpu, signature: Hashable, values: list[Any], args: Any, kwargs: Any) -> Recorded:
        if len(self.recordings) >= MAX_RECORDINGS:
            del self.recordings[next(iter(self.recordings))]
        inputs = Inputs(gpu, values)
        slot_of = {id(value): slot for value, slot in zip(values, inputs.slots, strict=True)}
        args, kwargs = _map((args, kwargs), lambda x: slot_of[id(x)])
        with gpu.record() as recording:
            result = self.function(*args, **kwargs)
        returned: list[Any] = []
        _map(result, returned.append)
        expected = {x.data.span[0] for x in returned if isinstance(x, Tensor) and x.device is gpu}
        if recording.survivors() - expected:
            gc.collect()  # they may only be waiting in a cycle
            if recording.survivors() - expected:
                raise UserError(REBOUND)
        assigned = [i for i, slot in enumerate(inputs.slots) if slot.version]
        self.recordings[gpu, signature] = Recorded(gpu.plan(recording), inputs, assigned, result)
        return self.recordings[gpu, signature]


def replay(function: Callable[..., Result], *, device: Device | None = None) -> Replayed[Result]:
    """`function`, recorded once for each set of shapes and Python values, and from then on replayed.

    Tensors and arrays among the arguments, also in lists, tuples and dicts, are copied in on each call.
    Python code inside, such as a `print` or reading an object's attribute, runs only while it is recorded.
    """
    return Replayed(function, device)


def _signature(value: Any, found: list[Any]) -> Hashable:
    """All that a recording depends on. The distinct tensors and arrays in `value` go to `found`."""
    if isinstance(value, Tensor | np.ndarray):
        position = next((i for i, earlier in enumerate(found) if earlier is value), len(found))
        found[position : position + 1] = [value]
        return position, value.shape, value.dtype, isinstance(value, Tensor) and value.packed_f16
    if isinstance(value, list | tuple):
        return type(value), *[_signature(item, found) for item in value]
    if isinstance(value, dict):
        return dict, *[(key, _signature(item, found)) for key, item in value.items()]
    if not isinstance(value, Hashable):
        raise UserError(f"A replayed function cannot tell when a {type(value).__name__} argument changes.")
    return type(value), value


def _map(value: Any, change: Callable[[Any], Any]) -> Any:
    """`value` with `change` applied to each tensor and array in its lists, tuples and dicts."""
    if isinstance(value, Tensor | np.ndarray):
        return change(value)
    if isinstance(value, list | tuple):
        return getattr(value, "_make", type(value))([_map(item, change) for item in value])
    if isinstance(value, dict):
        return {key: _map(item, change) for key, item in value.items()}
    return value
