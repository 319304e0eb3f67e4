"""Matrix products: `matmul`, and `linear` and `mlp`, whose small steps ride in the product's epilogue."""

from collections.abc import Callable

import numpy as np

from nanogpt_gpu.errors import UserError
from nanogpt_gpu.ops.arguments import mismatch, require_floats
from nanogpt_gpu.ops.dropout import Dropout, as_dropout, seed_of
from nanogpt_gpu.ops.dropout import dropout as apply_dropout
from nanogpt_gpu.ops.elementwise_op import Elementwise
from nanogpt_gpu.ops.gating import gated_silu
from nanogpt_gpu.ops.matmul.kernel import product
from nanogpt_gpu.ops.matmul.operands import Affine, Normed, Projection, as_affine, resolve
from nanogpt_gpu.ops.reducing import bias_gradient
from nanogpt_gpu.ops.shapes import broadcast_to, reshape
from nanogpt_gpu.ops.unary import gelu, relu, relu2, silu, tanh
from nanogpt_gpu.tape import Gradients, Needs, is_taping, record
from nanogpt_gpu.tensors import Tensor, tensor

ACTIVATIONS = {op.name: op for op in (relu, relu2, gelu, silu, tanh)}


def matmul(a: Tensor, b: Tensor | np.ndarray) -> Tensor:
    """`a @ b` by NumPy's rules. The result is packed if `a` is."""
    b = tensor(b, device=a.device) if isinstance(b, np.ndarray) else b
    require_floats("matmul", a, b)
    if not a.ndim or not b.ndim or a.width != b.shape[max(0, b.ndim - 2)]:
        raise mismatch("matmul", "a needs as many columns as b has rows", a=a, b=b)
    if b.ndim == 1:
        return reshape(linear(a, reshape(b, (-1, 1))), a.shape[:-1])
    if b.ndim == 2:
        return Projection("matmul", a, Affine(b)).taped()
    if a.ndim == 1:
        return reshape(matmul(reshape(a, (1, -1)), b), (*b.shape[:-2], b.width))
    try:
        batch = np.broadcast_shapes(a.shape[:-2], b.shape[:-2])
    except ValueError:
        raise mismatch("matmul", "the leading axes must broadcast", a=a, b=b) from None
    left, right = (x if x.shape[:-2] == batch else broadcast_to(x, (*batch, *x.shape[-2:])) for x in (a, b))
    y = product(left.new((*left.shape[:-1], right.width)), left, right, batched=True)

    def backward(dy: Tensor, needs: Needs) -> Gradients:
        return (
            product(left.new(), dy, right, transpose_b=True, batched=True) if left in needs else None,
            product(right.new(), left, dy, transpose_a=True, batched=True) if right in needs else None,
        )

    return record(y, (left, right), backward)


def linear(
    x: Tensor | Normed,
    weight: Tensor | Affine,
    *,
    bias: Tensor | None = None,
    dropout: Dropout | float | None = None,
    residual: Tensor | None = None,
    packed_f16: bool | None = None,
) -> Tensor:
    """`residual + dropout(x @ weight + bias)` in one launch: (..., K) and (K, N) give (..., N)."""
    layer = Projection("linear", x, as_affine("linear", weight, bias))
    _check_residual("linear", layer, residual)
    return layer.taped(as_dropout("linear", dropout, layer.x), residual, packed_f16)


def mlp(
    x: Tensor | Normed,
    up: Tensor | Affine,
    down: Tensor | Affine,
    activation: str | Callable[..., Tensor] = "relu2",
    *,
    gate: Tensor | Affine | None = None,
    dropout: Dropout | float | None = None,
    residual: Tensor | None = None,
    packed_f16: bool | None = None,
) -> Tensor:
    """`residual + dropout(hidden @ down)`, where `hidden` is `activation(x @ up)`, in two launches.

    With a `gate`, `hidden` is `activation(x @ gate) * (x @ up)`.
    """
    function = ACTIVATIONS.get(activation) if isinstance(activation, str) else activation
    if not callable(function):
        raise UserError(f"mlp: activation must be a function or one of {', '.join(ACTIVATIONS)}, not {activation!r}.")
    up, down = as_affine("mlp", up), as_affine("mlp", down)
    x = resolve(x, up)
    first = Projection("mlp", x, up)

    # An adapter on `down` needs `hidden` on the tape.
    if gate is not None or down.low_rank or not (isinstance(function, Elementwise) and function.fuses(first.shape[-1])):
        if gate is None:
            hidden = function(first.taped())
        else:
            gates = Projection("mlp", x, as_affine("mlp", gate)).taped()
            hidden = gated_silu(gates, first.taped()) if function is silu else function(gates) * first.taped()
        return linear(hidden, down, dropout=dropout, residual=residual, packed_f16=packed_f16)

    before = first.x.new(first.shape) if is_taping() and not function.saves_result else None
    hidden = first.forward(formula=function.forward, before=before)
    second = Projection("mlp", hidden, down)
    _check_residual("mlp", second, residual)
    mask = as_dropout("mlp", dropout, hidden)
    y = second.forward(packed_f16, mask=mask, addend=residual)

    def backward(dy: Tensor, needs: Needs) -> Gradients:
        slope = {"formula": function.gradients[0], "saved": hidden if before is None else before}
        wanted = any(x in needs for x in first.inputs)
        dhidden, *dsecond = second.gradients(apply_dropout(dy, mask), needs, **(slope if wanted else {}))
        dfirst = (None, None, None) if dhidden is None else first.gradients(dhidden, needs)
        return *dfirst, *dsecond, bias_gradient(residual, dy, needs)

    return record(y, (*first.inputs, second.weight, second.bias, residual), backward, [seed_of(mask)])


def _check_residual(op: str, layer: Projection, residual: Tensor | None) -> None:
    require_floats(op, residual)
    if residual is not None and residual.shape != layer.shape:
        raise mismatch(op, "residual must have the result's shape", x=layer.x, weight=layer.weight, residual=residual)
