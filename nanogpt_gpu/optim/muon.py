"""Muon: Nesterov momentum, made nearly orthogonal by a few Newton-Schulz steps.

All of a segment's matrices go through those steps as one batch. Each is laid on its long side and
padded with zeros to the largest, which changes no result and makes the whole update 18 launches.
"""

import math
from collections.abc import Iterator, Mapping, Sequence

import numpy as np

from nanogpt_gpu.ops.matmul.kernel import product
from nanogpt_gpu.ops.rows import RowLayout
from nanogpt_gpu.optim.segment import Segment
from nanogpt_gpu.registry import ceil_div, kernel, launch, run
from nanogpt_gpu.rounding import rounded_to_f16
from nanogpt_gpu.runtime.programs import THREADS, Program
from nanogpt_gpu.tensors import Shape, Tensor, padded, tensor

MOMENTUM_PROGRAM = Program("optim/muon_momentum.wgsl", exceptions={"squares": "scalar"})
GATHER = Program("optim/muon_gather.wgsl", exceptions={"squares": "scalar"})
SCATTER = Program("optim/muon_scatter.wgsl")
MOMENTUM = 0.95
# Keller Jordan's quintic: five rounds take every singular value from (0.002, 1] to about 0.7 to 1.2.
A, B, C = 3.4445, -4.775, 2.0315
ROUNDS = 5
BLOCKS_PER_THREAD = 4
LARGEST_STACK = 28 << 20  # elements: enough to fill a large GPU, and in f32 within the smallest binding limit


def stacks(shapes: Mapping[str, Shape]) -> Iterator[list[str]]:
    """The matrices in order, cut into the groups that each make a segment."""
    names: list[str] = []
    for name in shapes:
        if names and math.prod(_stack_shape([shapes[n] for n in (*names, name)])) > LARGEST_STACK:
            yield names
            names = []
        names.append(name)
    yield names


def _stack_shape(shapes: Sequence[Shape]) -> Shape:
    return len(shapes), padded(max(map(min, shapes))), padded(max(map(max, shapes)))


class Muon:
    def __init__(self, segment: Segment) -> None:
        self.segment = segment
        self.momentum = segment.values.filled(0.0)
        self.state = segment.views(self.momentum, "momentum.")
        table = [[chunks.start, len(chunks), *shape] for chunks, shape in segment.places.values()]
        self.table = tensor(table, device=segment.values.device)

    def update(self, orders: Tensor) -> None:
        s, places = self.segment, list(self.segment.places.values())
        run("Muon", (), s.values, s.packed, self.momentum, s.gradients, s.rates, self.table, orders, places=places)
        s.values.mark_changed()


@kernel("Muon", "cpu")
def _muon_numpy(
    values: np.ndarray,
    packed: np.ndarray | None,
    momentum: np.ndarray,
    gradients: np.ndarray,
    rates: np.ndarray,
    table: np.ndarray,
    orders: np.ndarray,
    *,
    places: Sequence[tuple[range, Shape]],
) -> tuple[()]:
    factor, share = orders[:2]
    for chunks, (fan_in, fan_out) in places if factor else ():
        w, m, g = (
            x[chunks.start :].ravel()[: fan_in * fan_out].reshape(fan_in, -1) for x in (values, momentum, gradients)
        )
        m *= MOMENTUM
        m += (1 - MOMENTUM) * factor * g
        x = MOMENTUM * m + (1 - MOMENTUM) * factor * g
        x = (x.T if fan_in > fan_out else x) / (np.linalg.norm(x) + 1e-12)
        for _ in range(ROUNDS):
            gram = x @ x.T
            x = (B * gram + C * (gram @ gram.T) + A * np.eye(len(gram), dtype=x.dtype)) @ x
        rate, decay = rates[chunks.start] * (share, 1)
        w *= 1 - float(rate * decay)
        w -= float(rate * max(1, fan_out / fan_in) ** 0.5) * (x.T if fan_in > fan_out else x)
    if packed is not None:
        packed[...] = rounded_to_f16(values)
    return ()


@kernel("Muon", "webgpu")
def _muon_wgsl(
    values: Tensor,
    packed: Tensor | None,
    momentum: Tensor,
    gradients: Tensor,
    rates: Tensor,
    table: Tensor,
    orders: Tensor,
    *,
    places: Sequence[tuple[range, Shape]],
) -> None:
    layout, squares = RowLayout(THREADS), values.new((len(values),))
    launch(
        MOMENTUM_PROGRAM, len(values), {"orders": orders},
        {"gradients": gradients, "momentum": momentum, "squares": squares}, {"momentum": MOMENTUM},
        label="Muon momentum", layout=layout,
    )  # fmt: skip

    x = values.new(_stack_shape([shape for _, shape in places]), packed_f16=packed is not None)
    _, short, long = x.shape
    groups_each = ceil_div(short * long // 16, THREADS * BLOCKS_PER_THREAD)
    params = {"short": short, "long": long, "groups_each": groups_each}
    launch(
        GATHER, len(places) * groups_each, {"gradients": gradients, "squares": squares, "table": table}, {"stack": x},
        params, label="Muon gather", layout=layout, turns=BLOCKS_PER_THREAD,
    )  # fmt: skip
    for _ in range(ROUNDS):
        gram = product(x.new((len(x), short, short)), x, x, transpose_b=True, batched=True)
        polynomial = product(gram.new(), gram, gram, batched=True, addend=gram, scales=(C, B))
        x = product(x.new(), polynomial, x, batched=True, addend=x, scales=(1.0, A))
    launch(
        SCATTER, len(places) * groups_each, {"stack": x, "table": table, "rates": rates, "orders": orders},
        {"values": values, "halves": packed}, params, label="Muon scatter", turns=BLOCKS_PER_THREAD,
    )  # fmt: skip
