"""Checks that many ops make of their arguments."""

import numpy as np

from nanogpt_gpu.errors import UserError
from nanogpt_gpu.runtime.gpu import Gpu
from nanogpt_gpu.tensors import I32, Tensor


def mismatch(op: str, rule: str, **tensors: Tensor) -> UserError:
    shapes = " and ".join(f"{name} {x.shape}" for name, x in tensors.items())
    return UserError(f"{op}: {rule}, but got {shapes}.")


def require_floats(op: str, *tensors: Tensor | None) -> None:
    for x in tensors:
        if x is not None and not isinstance(x, Tensor):
            raise UserError(f"{op} takes tensors, not {type(x).__name__}. Make one with `ng.tensor(...)`.")
        if x is not None and x.dtype == I32:
            raise UserError(f"{op} takes floats, not integers. Multiply by 1.0 to convert a tensor.")


def require_ids(op: str, name: str, ids: Tensor, limit: int, ignored: int | None = None) -> None:
    """Refuse ids outside [0, limit). Those computed on a GPU are checked there, and fail the next read."""
    if not isinstance(ids, Tensor) or ids.dtype != I32:
        raise UserError(f"{op}: {name} must be a tensor of integers.")
    values = ids.known_ids if isinstance(ids.device, Gpu) else ids.data
    if values is not None:
        wrong = values[values.view(np.uint32) >= limit]  # a negative id is a huge unsigned one
        if wrong.size and (wrong := wrong[wrong != ignored]).size:
            raise UserError(f"{op}: {name} hold {wrong[0]}, outside the range 0 to {limit - 1}.")


def positive_axis(op: str, axis: int, ndim: int) -> int:
    if not -ndim <= axis < ndim:
        raise UserError(f"{op}: there is no axis {axis} in a tensor of {ndim} dimensions.")
    return int(axis) % ndim
