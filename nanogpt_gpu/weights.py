"""A model's weights, side by side in a few flat buffers, so that an optimizer step is a few launches."""

from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass

import numpy as np

from nanogpt_gpu.registry import ceil_div
from nanogpt_gpu.runtime.devices import Device
from nanogpt_gpu.runtime.gpu import Gpu
from nanogpt_gpu.tensors import F32, Shape, Tensor, empty, stored_size

CHUNK = 1024  # each weight starts on a chunk, which meets every device's alignment and is one workgroup's share


@dataclass(frozen=True)
class Bank:
    """One flat buffer of shape (chunks, CHUNK), and where each weight lies in it."""

    shapes: dict[str, Shape]
    chunks: dict[str, range]
    values: Tensor
    packed: Tensor | None

    def views(self, flat: Tensor) -> dict[str, Tensor]:
        return {name: flat.view(shape, self.chunks[name].start * CHUNK) for name, shape in self.shapes.items()}


class Weights(Mapping[str, Tensor]):
    """f32 tensors by name. With `packed_f16`, each also has the packed copy that products read."""

    def __init__(
        self,
        arrays: Mapping[str, np.ndarray],
        device: Device,
        packed_f16: bool,
        shapes: Mapping[str, Shape] | None = None,
    ) -> None:
        arrays = {name: arrays[name] for name in shapes or arrays}
        self.banks = [_bank(shapes, device, packed_f16) for shapes in _partition(arrays, device)]
        views: dict[str, Tensor] = {}
        for bank in self.banks:
            views |= bank.views(bank.values)
            for name, copy in (bank.views(bank.packed) if bank.packed is not None else {}).items():
                views[name].packed_copy = copy
        self._tensors = {name: views[name] for name in arrays}
        self.load(arrays)

    def __getitem__(self, name: str) -> Tensor:
        return self._tensors[name]

    def __iter__(self) -> Iterator[str]:
        return iter(self._tensors)

    def __len__(self) -> int:
        return len(self._tensors)

    def load(self, arrays: Mapping[str, np.ndarray]) -> None:
        """Overwrite every weight, with one upload for each bank."""
        for bank in self.banks:
            flat = np.zeros(bank.values.shape, F32)
            for name, place in self._places(bank, flat).items():
                place[...] = arrays[name]
            bank.values.assign(flat)
            if bank.packed is not None:
                bank.packed.assign(bank.values)

    def numpy(self) -> dict[str, np.ndarray]:
        return self.numpy_later()()

    def numpy_later(self) -> Callable[[], dict[str, np.ndarray]]:
        """Start to read the present values back. Calling the result waits for them."""
        reads = [(bank, bank.values.numpy_later()) for bank in self.banks]

        def wait() -> dict[str, np.ndarray]:
            arrays = {name: x for bank, read in reads for name, x in self._places(bank, read()).items()}
            return {name: np.ascontiguousarray(arrays[name]) for name in self}

        return wait

    @staticmethod
    def _places(bank: Bank, flat: np.ndarray) -> dict[str, np.ndarray]:
        places = {}
        for name, shape in bank.shapes.items():
            stored = flat[bank.chunks[name].start :].ravel()[: stored_size(shape, bank.values.device)]
            places[name] = stored.reshape(*shape[:-1], -1)[..., : shape[-1]]
        return places


def _chunk_count(shape: Shape, device: Device) -> int:
    return ceil_div(stored_size(shape, device), CHUNK)


def _partition(arrays: Mapping[str, np.ndarray], device: Device) -> list[dict[str, Shape]]:
    """The weights in order, cut wherever a bank would pass the device's binding limit."""
    room = device.limits.binding_bytes // (4 * CHUNK) if isinstance(device, Gpu) else float("inf")
    banks: list[dict[str, Shape]] = [{}]
    used = 0
    for name, array in arrays.items():
        count = _chunk_count(array.shape, device)
        if used and used + count > room:
            banks.append({})
            used = 0
        banks[-1][name] = array.shape
        used += count
    return banks


def _bank(shapes: dict[str, Shape], device: Device, packed_f16: bool) -> Bank:
    chunks, end = {}, 0
    for name, shape in shapes.items():
        chunks[name] = range(end, end + _chunk_count(shape, device))
        end = chunks[name].stop
    values = empty((end, CHUNK), device)
    packed = values.new(packed_f16=True) if packed_f16 else None
    for flat in (values, packed):
        if flat is not None:
            flat.assign(0.0)
    return Bank(shapes, chunks, values, packed)
