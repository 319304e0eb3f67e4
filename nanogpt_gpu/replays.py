"""`replay`: record a function's launches once, then run them again without its Python."""

from collections.abc import Callable, Hashable
from dataclasses import dataclass
from typing import Any, Generic, TypeVar

import numpy as np

from nanogpt_gpu import ops
from nanogpt_gpu.errors import UserError
from nanogpt_gpu.runtime.devices import Device, current_device
from nanogpt_gpu.runtime.gpu import Gpu
from nanogpt_gpu.runtime.recording import Plan
from nanogpt_gpu.tape import is_taping
from nanogpt_gpu.tensors import Tensor, empty, host_array, in_float64, in_octets, tensor

Result = TypeVar("Result")
MAX_RECORDINGS = 32  # each holds memory, so a function whose arguments keep changing forgets the oldest


@dataclass(frozen=True)
class Recorded:
    plan: Plan
    inputs: list[Tensor]
    assigned_inputs: list[int]
    result: Any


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
        # NumPy has no launches to keep, and an open tape or recording must see each op.
        if not isinstance(device, Gpu) or device.recording or is_taping() or in_float64.get():
            args, kwargs = _map((args, kwargs), lambda x: x if isinstance(x, Tensor) else tensor(x, device=device))
            return self.function(*args, **kwargs)

        recorded = self.recordings.get((device, signature))
        if recorded is None:
            if len(self.recordings) >= MAX_RECORDINGS:
                del self.recordings[next(iter(self.recordings))]
            recorded = self.recordings[device, signature] = self._record(device, values, args, kwargs)
        for slot, value in zip(recorded.inputs, values, strict=True):
            if isinstance(value, Tensor):
                slot.assign(value)
            else:
                device.write(slot.data, in_octets(host_array(value)))
        device.replay(recorded.plan)
        for i in recorded.assigned_inputs:
            if isinstance(values[i], Tensor):
                values[i].assign(recorded.inputs[i])
        result: Result = _map(recorded.result, lambda x: ops.copy(x) if isinstance(x, Tensor) else x)
        return result

    def _record(self, gpu: Gpu, values: list[Any], args: Any, kwargs: Any) -> Recorded:
        inputs = [x.new() if isinstance(x, Tensor) else empty(x.shape, gpu, host_array(x).dtype) for x in values]
        slot_of = {id(value): slot for value, slot in zip(values, inputs, strict=True)}
        args, kwargs = _map((args, kwargs), lambda x: slot_of[id(x)])
        with gpu.record() as recording:
            result = self.function(*args, **kwargs)
        _refuse_hidden_tensors(result)
        assigned = [i for i, slot in enumerate(inputs) if slot.version]
        return Recorded(gpu.plan(recording), inputs, assigned, result)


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


def _refuse_hidden_tensors(result: Any) -> None:
    """Each call returns copies of the result's tensors, so it must be able to find them."""
    if isinstance(result, list | tuple | dict):
        for item in result.values() if isinstance(result, dict) else result:
            _refuse_hidden_tensors(item)
    elif any(isinstance(x, Tensor) for x in getattr(result, "__dict__", {}).values()):
        raise UserError(
            f"A replayed function returned a {type(result).__name__}, whose tensors the next call would overwrite. "
            "Return them in a tuple, a NamedTuple, a list or a dict."
        )


def _map(value: Any, change: Callable[[Any], Any]) -> Any:
    """`value` with `change` applied to each tensor and array in its lists, tuples and dicts."""
    if isinstance(value, Tensor | np.ndarray):
        return change(value)
    if isinstance(value, list | tuple):
        return getattr(value, "_make", type(value))([_map(item, change) for item in value])
    if isinstance(value, dict):
        return {key: _map(item, change) for key, item in value.items()}
    return value
