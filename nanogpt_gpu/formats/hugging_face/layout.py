"""Where each of our weights lies in a checkpoint, and its conversion in both directions."""

from dataclasses import dataclass

import numpy as np

from nanogpt_gpu.formats.files import Damaged
from nanogpt_gpu.formats.hugging_face.configs import Described
from nanogpt_gpu.ops.copying import transpose_numpy

HEAD = "lm_head.weight"
SUFFIXES = {"": "weight", "gain": "weight", "shift": "bias", "bias": "bias"}


@dataclass(frozen=True, eq=False)
class Part:
    """A tensor of theirs, which is these `columns` of a weight of ours."""

    name: str
    columns: slice
    transposed: bool
    order: np.ndarray | None  # for each of our columns, its place there

    def take(self, tensor: np.ndarray, weight: np.ndarray) -> None:
        place = weight[..., self.columns]
        if tensor.shape != (shape := place.shape[::-1] if self.transposed else place.shape):
            raise Damaged(f"the weight {self.name} has shape {tensor.shape}, where its config gives {shape}")
        if self.order is not None:  # only a transposed family has one, and whole rows are quick to move
            tensor = tensor[self.order]
        place[...] = self._turned(tensor)

    def give(self, weight: np.ndarray) -> np.ndarray:
        tensor = self._turned(weight[..., self.columns])
        return tensor if self.order is None else tensor[np.argsort(self.order)]

    def _turned(self, array: np.ndarray) -> np.ndarray:
        return transpose_numpy(array, axes=(1, 0)) if self.transposed and array.ndim == 2 else array


def layout(described: Described) -> dict[str, list[Part]]:
    """By our name. A bias that the checkpoint lacks has no parts."""
    return {name: _parts(described, name) for name in described.config.weight_shapes()}


def _parts(described: Described, name: str) -> list[Part]:
    family, config = described.family, described.config
    if name == "head":
        return [Part(HEAD, slice(None), True, None)]
    *block, last = name.split(".")
    kind, _, role = last.partition("_")
    if role == "bias" and kind not in described.biases:
        return []
    modules = family.modules[kind].format(block=".".join([family.block, *block[1:]])).split()
    names = [f"{family.body}{module}.{SUFFIXES[role]}" for module in modules]
    transposed = family.transposed and bool(block)
    if len(names) == 1:
        return [Part(names[0], slice(None), transposed, described.head_order() if kind in ("q", "k") else None)]

    def heads(count: int) -> np.ndarray:
        return np.arange(count * config.head_size).reshape(count, -1)[:, described.head_order()].ravel()

    queries, keys = heads(config.n_head), heads(config.kv_heads)
    ends = np.cumsum([0, len(queries), len(keys), len(keys)])
    return [Part(names[i], slice(*ends[i : i + 2]), transposed, order) for i, order in enumerate((queries, keys, None))]
