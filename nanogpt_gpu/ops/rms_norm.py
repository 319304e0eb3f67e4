"""RMSNorm and RMSNormGrad. LayerNorm is the same pair, on rows that are first centred."""

from typing import Any

import numpy as np

from nanogpt_gpu.blocks import by_rows
from nanogpt_gpu.ops.arguments import mismatch, require_floats
from nanogpt_gpu.ops.reducing import bias_gradient, reduce_wgsl, sum_along
from nanogpt_gpu.ops.rows import row_layout
from nanogpt_gpu.registry import ceil_div, kernel, launch, run
from nanogpt_gpu.runtime.programs import Program
from nanogpt_gpu.tape import Gradients, Needs, record, record_gradients
from nanogpt_gpu.tensors import Tensor

FORWARD = Program("ops/rms_norm.wgsl")
BACKWARD = Program("ops/rms_norm_grad.wgsl")
GAMMA_PARTIALS = 2048  # rows of partial sums for dgamma, at most


def rms_norm(
    x: Tensor,
    gamma: Tensor | None = None,
    eps: float = 1e-8,
    *,
    offset: float = 0.0,
    residual: Tensor | None = None,
    packed_f16: bool | None = None,
) -> Tensor:
    """Scale each row of `x` to unit root mean square, then by `offset + gamma`, then add `residual`."""
    check_norm("rms_norm", x, gamma)
    require_floats("rms_norm", residual)
    if residual is not None and residual.shape != x.shape:
        raise mismatch("rms_norm", "residual must have the shape of x", x=x, residual=residual)
    return _normalize(x.new(packed_f16=packed_f16), x, gamma, residual, float(eps), float(offset), centre=False)


def layer_norm(
    x: Tensor,
    gamma: Tensor | None = None,
    beta: Tensor | None = None,
    eps: float = 1e-5,
    *,
    packed_f16: bool | None = None,
) -> Tensor:
    """Give each row of `x` zero mean and unit variance, then scale by `gamma` and add `beta`."""
    check_norm("layer_norm", x, gamma)
    check_norm("layer_norm", x, beta)
    return _normalize(x.new(packed_f16=packed_f16), x, gamma, beta, float(eps), 0.0, centre=True)


def rms_norm_grad(
    dy: Tensor, x: Tensor, gamma: Tensor | None = None, eps: float = 1e-8, *, offset: float = 0.0
) -> tuple[Tensor, Tensor | None]:
    """The backward pass of `rms_norm`: `dx` and `dgamma`, which is None without `gamma`."""
    check_norm("rms_norm_grad", x, gamma)
    require_floats("rms_norm_grad", dy)
    if dy.shape != x.shape:
        raise mismatch("rms_norm_grad", "dy must have the shape of x", dy=dy, x=x)
    outputs = (x.new(), None if gamma is None else gamma.new())
    run("RMSNormGrad", outputs, dy, x, gamma, None, eps=float(eps), offset=float(offset), centre=False)
    record_gradients(outputs, (dy, x, gamma))
    return outputs


def check_norm(op: str, x: Tensor, per_column: Tensor | None) -> None:
    require_floats(op, x, per_column)
    if not x.ndim:
        raise mismatch(op, "x needs an axis to normalize", x=x)
    if per_column is not None and per_column.shape != (x.width,):
        raise mismatch(op, "a weight needs one value for each column of x", x=x, weight=per_column)


def _normalize(
    y: Tensor, x: Tensor, gamma: Tensor | None, shift: Tensor | None, eps: float, offset: float, centre: bool
) -> Tensor:
    run("RMSNorm", y, x, gamma, shift, eps=eps, offset=offset, centre=centre)

    def backward(dy: Tensor, needs: Needs) -> Gradients:
        outputs = (x.new(), needs.output(gamma) if gamma is not None and gamma in needs else None)
        run("RMSNormGrad", outputs, dy, x, gamma, needs.addend(x), eps=eps, offset=offset, centre=centre)
        return *outputs, bias_gradient(shift, dy, needs)

    backward.__qualname__ = "layer_norm" if centre else "rms_norm"
    return record(y, (x, gamma, shift), backward)


def row_mean(a: np.ndarray, b: np.ndarray) -> np.ndarray:
    """The mean of `a * b` along each row, with no temporary."""
    return np.asarray(np.vecdot(a, b)[..., None] / a.shape[-1])


def centred(x: np.ndarray) -> np.ndarray:
    return np.asarray(x - sum_along(x, -1) / x.shape[-1])


@kernel("RMSNorm", "cpu")
@by_rows
def rms_norm_numpy(
    x: np.ndarray, gamma: np.ndarray | None, shift: np.ndarray | None, *, eps: float, offset: float, centre: bool
) -> np.ndarray:
    x = centred(x) if centre else x
    y: np.ndarray = x * (row_mean(x, x) + eps) ** -0.5
    if gamma is not None:
        y *= offset + gamma
    if shift is not None:
        y += shift
    return y


@kernel("RMSNormGrad", "cpu")
def rms_norm_grad_numpy(
    dy: np.ndarray,
    x: np.ndarray,
    gamma: np.ndarray | None,
    addend: np.ndarray | None,
    *,
    eps: float,
    offset: float,
    centre: bool,
) -> tuple[np.ndarray, np.ndarray | None]:
    @by_rows
    def gradients(dy: np.ndarray, x: np.ndarray, addend: np.ndarray | None) -> tuple[Any, ...]:
        x = centred(x) if centre else x
        r = (row_mean(x, x) + eps) ** -0.5
        g = dy if gamma is None else dy * (offset + gamma)
        dx = x * (-r * r * row_mean(g, x))
        dx += centred(g) if centre else g
        dx *= r
        if addend is not None:
            dx += addend
        return dx, r, None if gamma is None else dy * x

    dx, r, moments = gradients(dy, x, addend)
    return dx, None if gamma is None else r.ravel() @ moments.reshape(-1, gamma.size)


@kernel("RMSNorm", "webgpu")
def _rms_norm_wgsl(
    y: Tensor, x: Tensor, gamma: Tensor | None, shift: Tensor | None, *, eps: float, offset: float, centre: bool
) -> None:
    layout = row_layout(x.width)
    params = {"rows": x.rows, "width": x.width, "eps": eps, "offset": offset}
    launch(
        FORWARD, layout.groups(x.rows), {"x": x, "gamma": gamma, "shift": shift}, {"y": y}, params,
        label="RMSNorm", layout=layout, centre=centre, shift_by_row=shift is not None and shift.shape == x.shape,
    )  # fmt: skip


@kernel("RMSNormGrad", "webgpu")
def _rms_norm_grad_wgsl(
    dx: Tensor,
    dgamma: Tensor | None,
    dy: Tensor,
    x: Tensor,
    gamma: Tensor | None,
    addend: Tensor | None,
    *,
    eps: float,
    offset: float,
    centre: bool,
) -> None:
    # For dgamma, each set of lanes takes several rows and leaves one row of f32 partial sums.
    layout = row_layout(x.width)
    repeats = 1 if dgamma is None else ceil_div(x.rows, GAMMA_PARTIALS)
    sets = ceil_div(x.rows, repeats)
    partials = None if dgamma is None else x.new((sets, x.width), packed_f16=False)
    params = {"rows": x.rows, "width": x.width, "eps": eps, "offset": offset, "sets": sets, "repeats": repeats}
    launch(
        BACKWARD, layout.groups(sets), {"dy": dy, "x": x, "gamma": gamma, "addend": addend},
        {"dx": dx, "partials": partials}, params, label="RMSNormGrad", layout=layout, centre=centre,
    )  # fmt: skip
    if dgamma is not None and partials is not None:
        reduce_wgsl(dgamma, partials, None, how="sum", axis=0)
