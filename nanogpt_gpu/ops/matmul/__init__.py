"""Matrix products: `matmul`, and `linear` and `mlp`, whose small steps ride in the product's epilogue."""

import numpy as np

from nanogpt_gpu.errors import UserError
from nanogpt_gpu.ops.arguments import mismatch, require_floats
from nanogpt_gpu.ops.dropout import Dropout, as_dropout, seed_of
from nanogpt_gpu.ops.dropout import dropout as apply_dropout
from nanogpt_gpu.ops.matmul.kernel import Normed, operand_for, product, resolve
from nanogpt_gpu.ops.shapes import broadcast_to, reshape, sum_like
from nanogpt_gpu.ops.unary import ACTIVATIONS
from nanogpt_gpu.tape import Gradients, Needs, record
from nanogpt_gpu.tensors import Tensor, tensor


def matmul(a: Tensor, b: Tensor | np.ndarray) -> Tensor:
    """`a @ b` by NumPy's rules. The result is packed if `a` is."""
    b = tensor(b, device=a.device) if isinstance(b, np.ndarray) else b
    require_floats("matmul", a, b)
    if not a.ndim or not b.ndim or a.width != b.shape[max(0, b.ndim - 2)]:
        raise mismatch("matmul", "a needs as many columns as b has rows", a=a, b=b)
    if b.ndim == 1:
        return reshape(linear(a, reshape(b, (-1, 1))), a.shape[:-1])
    if b.ndim == 2:
        return linear(a, b)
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
    x: Tensor | Normed, weight: Tensor, *, dropout: Dropout | float | None = None, residual: Tensor | None = None
) -> Tensor:
    """`residual + dropout(x @ weight)` in one launch: (..., K) and (K, N) give (..., N)."""
    x, norm_eps = resolve(x)
    _check("linear", x, weight, residual)
    mask = as_dropout("linear", dropout, x.device)
    y = x.new((*x.shape[:-1], weight.width))
    product(y, x, operand_for(x, weight), mask=mask, addend=residual, norm_eps=norm_eps)

    def backward(dy: Tensor, needs: Needs) -> Gradients:
        dproduct = apply_dropout(dy, mask)
        dweight = _weight_gradient(x, dproduct, weight, needs)
        return _input_gradient(x, dproduct, weight, needs), dweight, _residual_gradient(residual, dy, needs)

    return record(y, (x, weight, residual), backward, [seed_of(mask)])


def mlp(
    x: Tensor | Normed,
    up: Tensor,
    down: Tensor,
    activation: str = "relu2",
    *,
    dropout: Dropout | float | None = None,
    residual: Tensor | None = None,
) -> Tensor:
    """`residual + dropout(activation(x @ up) @ down)` in two launches."""
    if activation not in ACTIVATIONS:
        raise UserError(f"mlp: activation must be one of {', '.join(ACTIVATIONS)}, not {activation!r}.")
    x, norm_eps = resolve(x)
    _check("mlp", x, up, None)
    function, mask = ACTIVATIONS[activation], as_dropout("mlp", dropout, x.device)
    hidden = x.new((*x.shape[:-1], up.width))
    _check("mlp", hidden, down, residual)
    before = None if function.saves_result else hidden.new()
    product(hidden, x, operand_for(x, up), formula=function.forward, before=before, norm_eps=norm_eps)
    y = product(x.new((*x.shape[:-1], down.width)), hidden, operand_for(x, down), mask=mask, addend=residual)

    def backward(dy: Tensor, needs: Needs) -> Gradients:
        dproduct = apply_dropout(dy, mask)
        ddown = _weight_gradient(hidden, dproduct, down, needs)
        dx = dup = None
        if x in needs or up in needs:
            saved = hidden if before is None else before
            dhidden = product(
                hidden.new(), dproduct, operand_for(x, down), transpose_b=True, formula=function.backward, saved=saved
            )
            dup = _weight_gradient(x, dhidden, up, needs)
            dx = _input_gradient(x, dhidden, up, needs)
        return dx, dup, ddown, _residual_gradient(residual, dy, needs)

    return record(y, (x, up, down, residual), backward, [seed_of(mask)])


def _check(op: str, x: Tensor, weight: Tensor, residual: Tensor | None) -> None:
    require_floats(op, x, weight, residual)
    if not x.ndim or weight.ndim != 2 or len(weight) != x.width:
        raise mismatch(op, "the weight must be a matrix with a row for each column of x", x=x, weight=weight)
    if residual is not None and residual.shape != (*x.shape[:-1], weight.width):
        raise mismatch(op, "residual must have the result's shape", x=x, weight=weight, residual=residual)


def _input_gradient(x: Tensor, dy: Tensor, weight: Tensor, needs: Needs) -> Tensor | None:
    if x not in needs:
        return None
    return product(x.new(), dy, operand_for(x, weight), transpose_b=True, addend=needs.addend(x))


def _weight_gradient(x: Tensor, dy: Tensor, weight: Tensor, needs: Needs) -> Tensor | None:
    if weight not in needs:
        return None
    return product(needs.output(weight), x, dy, transpose_a=True, addend=needs.addend(weight))


def _residual_gradient(residual: Tensor | None, dy: Tensor, needs: Needs) -> Tensor | None:
    return sum_like(residual, dy) if residual is not None and residual in needs else None
