"""A model's weights, side by side in a few flat buffers, so that an optimizer step is a few launches."""

from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass

import numpy as np

from nanogpt_gpu.errors import UserError
from nanogpt_gpu.ops.shards import joined, shard_shapes, shards_of
from nanogpt_gpu.registry import ceil_div
from nanogpt_gpu.runtime.devices import Device
from nanogpt_gpu.runtime.gpu import Gpu
from nanogpt_gpu.tensors import F32, Shape, Tensor, empty, in_octets, stored_size

CHUNK = 1024  # each weight starts on a chunk, which meets every device's alignment and is one workgroup's share


@dataclass(frozen=True)
class Bank:
    """One flat buffer of shape (chunks, CHUNK), and where each weight, or shard of a weight, lies in it."""

    shapes: dict[str, Shape]
    chunks: dict[str, range]
    values: Tensor
    packed: Tensor | None

    def views(self) -> dict[str, Tensor]:
        views = {}
        for name, shape in self.shapes.items():
            start = self.chunks[name].start * CHUNK
            views[name] = self.values.view(shape, start)
            views[name].packed_copy = None if self.packed is None else self.packed.view(shape, start)
        return views


class Weights(Mapping[str, Tensor]):
    """f32 tensors by name. With `packed_f16`, each also has the packed copy that products read."""

    def __init__(
        self,
        arrays: Mapping[str, np.ndarray],
        device: Device,
        packed_f16: bool,
        shapes: Mapping[str, Shape] | None = None,
    ) -> None:
        """`arrays` may hold any kind of float, and may read each from a file: one at a time is asked for."""
        shapes = shapes or {name: np.shape(array) for name, array in arrays.items()}
        self.banks = [_bank(some, device, packed_f16) for some in _partition(shapes, device)]
        self._tensors = joined(bank.views() for bank in self.banks)
        self._write(self._checked(arrays))

    def __getitem__(self, name: str) -> Tensor:
        return self._tensors[name]

    def __iter__(self) -> Iterator[str]:
        return iter(self._tensors)

    def __len__(self) -> int:
        return len(self._tensors)

    def load(self, arrays: Mapping[str, np.ndarray]) -> None:
        """Overwrite every weight; or none, if one does not fit."""
        self._write(list(self._checked(arrays)))

    def _checked(self, arrays: Mapping[str, np.ndarray]) -> Iterator[tuple[Tensor, np.ndarray]]:
        for name, weight in self.items():
            if (array := arrays.get(name)) is None:
                raise UserError(f"There is no value for the weight {name}, of shape {weight.shape}.")
            if np.shape(array) != weight.shape:
                raise UserError(f"The weight {name} must have shape {weight.shape}, not {np.shape(array)}.")
            yield weight, np.asarray(array)

    def _write(self, values: Iterable[tuple[Tensor, np.ndarray]]) -> None:
        for weight, array in values:
            for rows, shard in shards_of(weight).items():
                _fill(shard, array.reshape(-1, weight.width)[rows.start : rows.stop])
        for bank in self.banks:
            bank.values.mark_changed()
            if bank.packed is not None:
                bank.packed.assign(bank.values)

    def numpy(self) -> dict[str, np.ndarray]:
        return self.numpy_later()()

    def numpy_later(self) -> Callable[[], dict[str, np.ndarray]]:
        """Start to read the present values back, a bank at a time. Calling the result waits for them."""
        reads = [(bank, bank.values.numpy_later()) for bank in self.banks]

        def wait() -> dict[str, np.ndarray]:
            found: dict[str, list[np.ndarray]] = {name: [] for name in self}
            for bank, read in reads:
                flat = read()
                for name, shape in bank.shapes.items():
                    stored = flat[bank.chunks[name].start :].ravel()[: stored_size(shape, bank.values.device)]
                    found[name].append(stored.reshape(*shape[:-1], -1)[..., : shape[-1]])
            return {name: np.concatenate(xs) if xs[1:] else np.ascontiguousarray(xs[0]) for name, xs in found.items()}

        return wait


def _fill(weight: Tensor, rows: np.ndarray) -> None:
    if isinstance(weight.device, Gpu):
        weight.device.write(weight.data, in_octets(np.asarray(rows, F32, order="C")))
    else:
        weight.data[...] = rows.reshape(weight.shape)


def _chunk_count(shape: Shape, device: Device) -> int:
    return ceil_div(stored_size(shape, device), CHUNK)


def _partition(shapes: Mapping[str, Shape], device: Device) -> list[dict[str, Shape]]:
    """The weights in order, cut wherever a bank would pass the device's binding limit."""
    room = device.limits.binding_bytes // (4 * CHUNK) if isinstance(device, Gpu) else float("inf")
    banks: list[dict[str, Shape]] = [{}]
    used = 0
    for name, whole in shapes.items():
        for shape in shard_shapes(whole, device):
            count = _chunk_count(shape, device)
            if name in banks[-1] or (used and used + count > room):
                banks.append({})
                used = 0
            banks[-1][name] = shape
            used += count
    return banks


def _bank(shapes: dict[str, Shape], device: Device, packed_f16: bool) -> Bank:
    chunks, end = {}, 0
    for name, shape in shapes.items():
        chunks[name] = range(end, end + _chunk_count(shape, device))
        end = chunks[name].stop
    values = empty((end, CHUNK), device)
    packed = values.new(packed_f16=True) if packed_f16 else None
    if isinstance(device, Gpu):
        for name, shape in shapes.items():  # only the gaps need zeros, since the weights fill the rest
            if gap := -stored_size(shape, device) % CHUNK:
                start = chunks[name].stop * CHUNK - gap
                device.write(values.view((gap,), start).data, np.zeros(gap, F32))
    else:
        for flat in (values, packed):
            if flat is not None:
                flat.data = np.zeros(flat.shape, flat.dtype)  # the system gives these pages only when they are used
    return Bank(shapes, chunks, values, packed)
