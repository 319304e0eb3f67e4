"""The tensor: a shape, a dtype, a `packed_f16` flag, and its data on one device.

On a GPU each row (the last axis) is stored in whole octets, groups of eight elements, and filled
up with zeros. So every kernel reads and writes aligned vectors, whatever the shape.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from functools import partial
from typing import Any, TypeAlias
from weakref import ref

import numpy as np
from numpy.typing import ArrayLike

import nanogpt_gpu as ng
from nanogpt_gpu.errors import UserError
from nanogpt_gpu.runtime.devices import CPU, Device, current_device
from nanogpt_gpu.runtime.gpu import Gpu
from nanogpt_gpu.runtime.memory import Format, Storage

Shape: TypeAlias = tuple[int, ...]
Axes: TypeAlias = int | Sequence[int] | None
F32, F64, I32 = np.dtype(np.float32), np.dtype(np.float64), np.dtype(np.int32)
STORED_AS: dict[Format, np.dtype] = {"f32": F32, "f16": np.dtype(np.float16), "i32": I32}
MOST_SHOWN = 1 << 22  # elements that a repr reads back

in_float64: ContextVar[bool] = ContextVar("in_float64", default=False)


@contextmanager
def float64_oracle() -> Iterator[None]:
    """Run every op inside on NumPy in float64, with no rounding to f16, wherever its inputs live."""
    token = in_float64.set(True)
    try:
        yield
    finally:
        in_float64.reset(token)


def padded(width: int) -> int:
    return (width + 7) // 8 * 8


class Tensor:
    """An array on a device. Make one with `ng.tensor`; it changes only through `assign`."""

    __slots__ = (
        *("shape", "ndim", "rows", "width", "dtype", "packed_f16", "device", "data"),
        *("packed_copy", "known_ids", "_whole", "_version", "__weakref__"),
    )
    __array_ufunc__ = None  # so that `array + tensor` comes to __radd__

    def __init__(self, shape: Shape, dtype: np.dtype, packed_f16: bool, device: Device, data: Any) -> None:
        self.shape = shape
        self.ndim = len(shape)
        self.rows, self.width = (math.prod(shape[:-1]), shape[-1]) if shape else (1, 1)
        self.dtype = dtype
        self.packed_f16 = packed_f16
        self.device = device
        self.data = data  # a Storage on a GPU, an array on the CPU
        self.packed_copy: Tensor | None = None  # a weight's f16 twin, which packed products read
        self.known_ids: np.ndarray | None = None  # uploaded integers, so that a range check need not wait
        self._whole: Tensor | None = None
        self._version = 0

    @property
    def size(self) -> int:
        return self.rows * self.width

    @property
    def format(self) -> Format:
        return "f16" if self.packed_f16 else "i32" if self.dtype == I32 else "f32"

    @property
    def owner(self) -> Tensor:
        """The tensor that this is a view of, or else itself."""
        return self if self._whole is None else self._whole

    @property
    def version(self) -> int:
        return self.owner._version

    def new(self, shape: Shape | None = None, packed_f16: bool | None = None) -> Tensor:
        """An unwritten tensor for a kernel's output, like this one except as given."""
        return empty(
            self.shape if shape is None else shape,
            self.device,
            self.dtype,
            self.packed_f16 if packed_f16 is None else packed_f16,
        )

    def filled(self, value: Tensor | float) -> Tensor:
        """A new tensor of this shape and format that holds `value`. The tape sees nothing."""
        result = self.new()
        result.assign(value)
        return result

    def view(self, shape: Shape, start: int = 0) -> Tensor:
        """The stored elements from `start` on, under another shape. For kernels and flat buffers."""
        if isinstance(self.device, Gpu):
            item = STORED_AS[self.format].itemsize
            data = self.data.part(start * item, stored_size(shape, self.device) * item, self.format)
        else:
            data = self.data.reshape(-1)[start : start + math.prod(shape)].reshape(shape)
        view = Tensor(shape, self.dtype, self.packed_f16, self.device, data)
        view._whole = self.owner
        return view

    def mark_changed(self) -> None:
        """Note that a kernel wrote to this tensor in place, so that tapes which hold it can refuse it."""
        self.owner._version += 1
        self.known_ids = None
        if isinstance(self.device, Gpu) and self.device.recording:
            self.device.recording.host_effects.append(partial(_mark_again, ref(self.owner)))

    def numpy(self) -> np.ndarray:
        return self.numpy_later()()

    def numpy_later(self) -> Callable[[], np.ndarray]:
        """Start to read the present values back. Calling the result waits for them."""
        if not isinstance(self.device, Gpu):
            copy = np.array(self.data, order="C")
            return lambda: copy
        wait, stored_as, shape, width = self.device.read_later(self.data), self.format, self.shape, self.width

        def decode() -> np.ndarray:
            rows = np.frombuffer(wait(), STORED_AS[stored_as]).reshape(-1, padded(width))
            return np.ascontiguousarray(rows[:, :width], I32 if stored_as == "i32" else F32).reshape(shape)

        return decode

    def item(self) -> Any:
        if self.size != 1:
            raise UserError(f"item() needs a tensor of one element, not one of shape {self.shape}.")
        return self.numpy().item()

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> np.ndarray:
        return np.asarray(self.numpy(), dtype)

    def __float__(self) -> float:
        return float(self.item())

    def __int__(self) -> int:
        return int(self.item())

    def __format__(self, spec: str) -> str:
        return format(self.item(), spec) if spec else repr(self)

    def __eq__(self, other: object) -> bool:
        if other is not self and isinstance(other, Tensor | np.ndarray | np.number | int | float):
            raise UserError("Tensors have no `==`. Compare their values, as in `x.numpy() == y`, or use `is`.")
        return other is self

    __hash__ = object.__hash__

    def __lt__(self, other: object) -> bool:
        raise UserError("Tensors have no comparisons. Compare their values, as in `x.numpy() > 0` or `x.item() > 0`.")

    __le__ = __gt__ = __ge__ = __lt__

    def __setitem__(self, index: object, value: object) -> None:
        raise UserError("A tensor changes only as a whole. Edit `values = x.numpy()`, and then `x.assign(values)`.")

    def __bool__(self) -> bool:
        return bool(self.item())

    def __len__(self) -> int:
        if not self.shape:
            raise TypeError("A scalar tensor has no length.")
        return self.shape[0]

    def __iter__(self) -> Iterator[Tensor]:
        return (self[i] for i in range(len(self)))

    def __repr__(self) -> str:
        kind = "packed f16" if self.packed_f16 else self.dtype.name
        heading = f"Tensor({self.shape}, {kind}, on {self.device.name})"
        if self.size > MOST_SHOWN or not self._has_values():
            return heading
        return heading + ("\n" if self.shape else " ") + np.array2string(self.numpy(), precision=4, threshold=100)

    def _has_values(self) -> bool:
        if not isinstance(self.device, Gpu):
            return self.data is not None
        return not self.device.recording and isinstance(self.data, Storage) and self.data.span[0].handle is not None

    # The methods below are ops. They stand here so that `x @ w + b` reads as it does in NumPy.

    def assign(self, value: Tensor | ArrayLike) -> None:
        ng.ops.assign(self, value)

    def __copy__(self) -> Tensor:
        return ng.ops.copy(self)

    def __deepcopy__(self, memo: object) -> Tensor:
        return ng.ops.copy(self)

    def reshape(self, *shape: int | Sequence[int]) -> Tensor:
        return ng.ops.reshape(self, _spread(shape))

    def transpose(self, *axes: int | Sequence[int]) -> Tensor:
        return ng.ops.transpose(self, _spread(axes) or None)

    @property
    def T(self) -> Tensor:
        return self.transpose()

    def __getitem__(self, index: Any) -> Tensor:
        return ng.ops.index(self, index)

    def sum(self, axis: Axes = None, keepdims: bool = False) -> Tensor:
        return ng.ops.reduce_sum(self, axis, keepdims)

    def mean(self, axis: Axes = None, keepdims: bool = False) -> Tensor:
        return ng.ops.reduce_mean(self, axis, keepdims)

    def max(self, axis: Axes = None, keepdims: bool = False) -> Tensor:
        return ng.ops.reduce_max(self, axis, keepdims)

    def __neg__(self) -> Tensor:
        return self * -1

    def __add__(self, other: Operand) -> Tensor:
        return ng.ops.add(self, other)

    def __sub__(self, other: Operand) -> Tensor:
        return ng.ops.subtract(self, other)

    def __mul__(self, other: Operand) -> Tensor:
        return ng.ops.multiply(self, other)

    def __truediv__(self, other: Operand) -> Tensor:
        return ng.ops.divide(self, other)

    def __pow__(self, other: Operand) -> Tensor:
        return ng.ops.power(self, other)

    def __matmul__(self, other: Tensor) -> Tensor:
        return ng.ops.matmul(self, other)

    __radd__ = __add__
    __rmul__ = __mul__

    def __rsub__(self, other: Operand) -> Tensor:
        return ng.ops.subtract(other, self)

    def __rtruediv__(self, other: Operand) -> Tensor:
        return ng.ops.divide(other, self)

    def __rmatmul__(self, other: np.ndarray) -> Tensor:
        return ng.ops.matmul(tensor(other, device=self.device), self)

    def __rpow__(self, other: Operand) -> Tensor:
        return ng.ops.power(other, self)


Operand: TypeAlias = Tensor | float | np.ndarray


def _mark_again(reference: ref[Tensor]) -> None:
    if (x := reference()) is not None:
        x.mark_changed()


def _spread(values: tuple[Any, ...]) -> tuple[int, ...]:
    """Accept both f(2, 3) and f((2, 3))."""
    return tuple(values[0]) if len(values) == 1 and isinstance(values[0], Sequence | np.ndarray) else values


def stored_size(shape: Shape, device: Device) -> int:
    """How many elements a tensor of this shape takes up, padding included."""
    if isinstance(device, Gpu):
        return math.prod(shape[:-1]) * padded(shape[-1] if shape else 1)
    return math.prod(shape)


def empty(shape: Shape, device: Device, dtype: np.dtype = F32, packed_f16: bool = False) -> Tensor:
    if 0 in shape:
        raise UserError(f"A tensor needs at least one element, and shape {shape} has none.")
    if in_float64.get():
        return Tensor(shape, I32 if dtype == I32 else F64, packed_f16, CPU, None)
    result = Tensor(shape, dtype, packed_f16, device, None)
    if isinstance(device, Gpu):
        result.data = device.allocate(result.rows * padded(result.width) * (2 if packed_f16 else 4), result.format)
    return result


def tensor(values: Tensor | ArrayLike, *, device: Device | None = None) -> Tensor:
    """Copy `values` to the current device. Floats become f32 and integers i32."""
    array = host_array(values)
    device = CPU if in_float64.get() else device or current_device()
    if not isinstance(device, Gpu):
        return Tensor(array.shape, array.dtype, False, device, array.copy())
    result = Tensor(array.shape, array.dtype, False, device, None)
    stored = in_octets(array)
    result.data = device.upload(stored, result.format)
    result.known_ids = array.copy() if array.dtype == I32 else None
    if device.recording:
        device.recording.uploads.append((ref(result), result.data, stored.copy()))
    return result


def host_array(values: Tensor | ArrayLike) -> np.ndarray:
    """`values` as an array of the dtype that their tensor has."""
    array = np.asarray(values)
    if array.size == 0:
        raise UserError(f"A tensor needs at least one element, and shape {array.shape} has none.")
    if array.dtype.kind == "f":
        return array.astype(F64 if in_float64.get() else F32, copy=False)
    if array.dtype.kind not in "iub":
        raise UserError(f"A tensor holds floats or integers, not {array.dtype}.")
    if not np.can_cast(array.dtype, I32) and not -(2**31) <= array.min() <= array.max() < 2**31:
        raise UserError("A tensor's integers must fit in 32 bits.")
    return array.astype(I32, copy=False)


def in_octets(array: np.ndarray) -> np.ndarray:
    """`array` as a GPU stores it."""
    rows = array.reshape(-1, array.shape[-1] if array.ndim else 1)
    if rows.shape[1] % 8 == 0:
        return np.ascontiguousarray(rows)
    stored = np.zeros((len(rows), padded(rows.shape[1])), array.dtype)
    stored[:, : rows.shape[1]] = rows
    return stored
