"""Pack16 and Unpack16: between f32 and pairs of f16 in a u32, the even element in the low half."""

import operator

import numpy as np

from nanogpt_gpu.errors import UserError
from nanogpt_gpu.ops.arguments import require_floats
from nanogpt_gpu.ops.copying import whole
from nanogpt_gpu.ops.elementwise import SCALE, evaluate
from nanogpt_gpu.ops.shapes import pad
from nanogpt_gpu.registry import ceil_div, kernel, run
from nanogpt_gpu.tape import Gradients, Needs, record
from nanogpt_gpu.tensors import Tensor


def pack16(x: Tensor, scaling: float = 1.0, padding: int = 0) -> Tensor:
    """`x * scaling` rounded to f16. `padding` rounds the last two axes up to its multiple, with zeros."""
    require_floats("pack16", x)
    padding = operator.index(padding)
    if padding < 0 or padding % 4:
        raise UserError(f"pack16: padding must be 0 or a positive multiple of 4, not {padding}.")
    y = _convert(x, scaling, packed_f16=True)
    shape = (*x.shape[:-2], *(ceil_div(size, padding or 1) * (padding or 1) for size in x.shape[-2:]))
    return y if shape == x.shape else pad(y, shape, whole(x.shape))


def unpack16(x: Tensor, scaling: float = 1.0) -> Tensor:
    """`x * scaling` in f32."""
    require_floats("unpack16", x)
    return _convert(x, scaling, packed_f16=False)


def _convert(x: Tensor, scaling: float, packed_f16: bool) -> Tensor:
    y = run("Pack16" if packed_f16 else "Unpack16", x.new(packed_f16=packed_f16), x, scaling=float(scaling))

    def backward(dy: Tensor, needs: Needs) -> Gradients:
        return (_convert(dy, scaling, x.packed_f16),)

    backward.__qualname__ = "pack16" if packed_f16 else "unpack16"
    return record(y, (x,), backward)


@kernel("Pack16", "cpu")
@kernel("Unpack16", "cpu")
def _convert_numpy(x: np.ndarray, *, scaling: float) -> np.ndarray:
    """`run` rounds a packed output."""
    return np.broadcast_to(x, x.shape) if scaling == 1 else np.asarray(SCALE.numpy(x, scaling))


@kernel("Pack16", "webgpu")
@kernel("Unpack16", "webgpu")
def _convert_wgsl(y: Tensor, x: Tensor, *, scaling: float) -> None:
    evaluate(SCALE, y, x, scaling)  # the tensors' accessors do the packing
