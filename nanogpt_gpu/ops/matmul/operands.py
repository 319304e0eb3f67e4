"""What `linear`, `mlp` and `qkv` take besides plain tensors, and the forward and backward products that they share."""

from typing import Any, NamedTuple

from nanogpt_gpu.errors import UserError
from nanogpt_gpu.ops.arguments import mismatch, require_floats
from nanogpt_gpu.ops.dropout import Dropout, dropout, seed_of
from nanogpt_gpu.ops.elementwise import in_format_of
from nanogpt_gpu.ops.matmul.kernel import product
from nanogpt_gpu.ops.matmul.layout import VECTOR_ROWS
from nanogpt_gpu.ops.reducing import bias_gradient
from nanogpt_gpu.ops.rms_norm import check_norm, rms_norm
from nanogpt_gpu.ops.shards import Sharded, empty_of_any_size
from nanogpt_gpu.tape import Gradients, Needs, is_taping, record
from nanogpt_gpu.tensors import Tensor, in_float64


class Normed(NamedTuple):
    """`rms_norm(x, gain, eps, packed_f16=packed_f16)` on its way into a product, which may save it a launch."""

    x: Tensor
    eps: float = 1e-8
    gain: Tensor | None = None
    packed_f16: bool | None = None

    def tensor(self) -> Tensor:
        return rms_norm(self.x, self.gain, self.eps, packed_f16=self.packed_f16)


class LowRank(NamedTuple):
    """The matrix `scale * a @ b`, which is never formed."""

    a: Tensor
    b: Tensor
    scale: float = 1.0


class Affine(NamedTuple):
    """A weight that stands for `x @ (weight + low_rank) + bias`. With `transposed`, that sum is (out, in)."""

    weight: Tensor
    bias: Tensor | None = None
    low_rank: LowRank | None = None
    transposed: bool = False


def as_affine(op: str, weight: Tensor | Affine, bias: Tensor | None = None) -> Affine:
    if not isinstance(weight, Affine):
        return Affine(weight, bias)
    if bias is not None:
        raise UserError(f"{op}: give the bias inside the Affine, not beside it.")
    return weight


def resolve(x: Tensor | Normed, *layers: Affine) -> Tensor | Normed:
    """`x`, with its norm taken now unless the matrix-vector kernel can take it in each of these products."""
    if not isinstance(x, Normed):
        return x
    check_norm("rms_norm", x.x, x.gain)
    sees_whole_rows = not any(isinstance(layer.weight, Sharded) and not layer.transposed for layer in layers)
    return x if x.x.rows <= VECTOR_ROWS and sees_whole_rows and not is_taping() else x.tensor()


class Projection:
    """`scale * (x @ weight + bias)`, with its shapes checked. A low-rank term has become part of the bias."""

    def __init__(self, op: str, x: Tensor | Normed, layer: Affine, scale: float = 1.0) -> None:
        x = resolve(x, layer)
        self.norm_eps = float(x.eps) if isinstance(x, Normed) else None
        self.gain = x.gain if isinstance(x, Normed) else None
        self.x = x.x if isinstance(x, Normed) else x
        self.weight, self.bias, low_rank, self.transposed = layer
        self.op, self.scales = op, (float(scale), 1.0)
        require_floats(op, self.x, self.weight, self.bias)
        if not self.x.ndim or self.weight.ndim != 2 or self.weight.shape[self.transposed] != self.x.width:
            rule = "the weight must be a matrix with a row for each column of x"
            raise mismatch(op, rule, x=self.x, weight=self.weight)
        self.shape = (*self.x.shape[:-1], self.weight.shape[not self.transposed])
        if self.bias is not None and self.bias.shape not in (self.shape[-1:], self.shape):
            raise mismatch(op, "the bias needs a value for each column", weight=self.weight, bias=self.bias)
        self.packed_f16 = self.x.packed_f16 if x.packed_f16 is None else x.packed_f16
        # A packed product reads a weight's packed copy.
        use_copy = self.weight.packed_copy is not None and self.packed_f16 and not in_float64.get()
        self.operand: Any = self.weight.packed_copy if use_copy else self.weight

        if low_rank is not None:
            check_low_rank(op, self.weight, low_rank)
            first, second = (low_rank.b, low_rank.a) if self.transposed else (low_rank.a, low_rank.b)
            thin = Projection(op, x, Affine(first, transposed=self.transposed), low_rank.scale).taped()
            self.bias = Projection(op, thin, Affine(second, self.bias, transposed=self.transposed)).taped()

    @property
    def inputs(self) -> tuple[Tensor | None, ...]:
        return self.x, self.weight, self.bias

    def forward(self, packed_f16: bool | None = None, **epilogue: Any) -> Tensor:
        """The result, after what `product` is given as an `epilogue`. The tape sees nothing."""
        y = empty_of_any_size(self.shape, self.x.device, self.packed_f16 if packed_f16 is None else packed_f16)
        return product(
            y, self.x, self.operand, gain=self.gain, bias=self.bias,
            transpose_b=self.transposed, norm_eps=self.norm_eps, scales=self.scales, **epilogue,
        )  # fmt: skip

    def taped(
        self, mask: Dropout | None = None, residual: Tensor | None = None, packed_f16: bool | None = None
    ) -> Tensor:
        y = self.forward(packed_f16, mask=mask, addend=residual)

        def backward(dy: Tensor, needs: Needs) -> Gradients:
            return *self.gradients(dropout(dy, mask), needs), bias_gradient(residual, dy, needs)

        backward.__qualname__ = self.op  # as a drawing of the tape shows it
        return record(y, (*self.inputs, residual), backward, [seed_of(mask)])

    def gradients(self, dy: Tensor, needs: Needs, **epilogue: Any) -> tuple[Tensor | None, ...]:
        """For each of `inputs`. An `epilogue` finishes the gradient of `x`, which is then always computed."""
        dy = in_format_of(self.x, dy)  # matrix units multiply only f16
        dx = dweight = None
        if self.weight in needs:
            dweight = product(
                needs.output(self.weight), *((dy, self.x) if self.transposed else (self.x, dy)),
                transpose_a=True, scales=self.scales, addend=needs.addend(self.weight),
            )  # fmt: skip
        if self.x in needs or epilogue:
            dx = product(
                self.x.new(), dy, self.operand,
                transpose_b=not self.transposed, scales=self.scales, addend=needs.addend(self.x), **epilogue,
            )  # fmt: skip
        return dx, dweight, bias_gradient(self.bias, dy, needs)


def check_low_rank(op: str, weight: Tensor, low_rank: LowRank) -> None:
    a, b, _ = low_rank
    require_floats(op, a, b)
    if (a.shape, b.shape) != ((len(weight), a.width), (a.width, weight.width)):
        raise mismatch(op, "a @ b must have the weight's shape", a=a, b=b, weight=weight)
