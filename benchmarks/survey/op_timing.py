"""Timing an op forwards and backwards, here and in PyTorch."""

import math
from collections.abc import Iterator, Sequence
from concurrent.futures import wait
from contextlib import suppress
from functools import cached_property, lru_cache, partial
from typing import Any

import numpy as np
import torch
from timing import Call, replayed_seconds, seconds

import nanogpt_gpu as ng
from nanogpt_gpu.checks.cases import Floats, Ids
from nanogpt_gpu.runtime.devices import Device
from nanogpt_gpu.runtime.gpu import Gpu
from nanogpt_gpu.tensors import I32, empty
from survey.op_table import Op, table
from survey.report import Report, Row

SIZES = {  # rows and width. A GPU's large tensor is several times its cache
    "gpu": {"large": (32768, 2048), "odd": (32749, 1031), "tiny": (32, 32)},
    "numpy": {"large": (4096, 1024), "odd": (2039, 515), "tiny": (32, 32)},
    "software": {"large": (256, 64), "odd": (131, 75), "tiny": (32, 32)},
}
Case = tuple[Op, str, bool]  # with its size, and whether it is packed


class OpTimer:
    def __init__(self, device: Device, formats: Sequence[bool], names: Sequence[str]) -> None:
        self.device, self.formats, self.names = device, formats, names
        self.peer_device = "cuda" if device.is_hardware_gpu and torch.cuda.is_available() else "cpu"
        self.peer_wait: Call = torch.cuda.synchronize if self.peer_device == "cuda" else lambda: None
        self.submit: Call = device.flush if isinstance(device, Gpu) else lambda: None
        self.least = 0.002 if device.is_hardware_gpu else 0.01  # seconds of a run; a shared CPU is noisier
        self.sizes = SIZES["gpu" if device.is_hardware_gpu else "software" if isinstance(device, Gpu) else "numpy"]

    def compile_ahead(self, sizes: Sequence[str]) -> list[Case]:
        """The cases of these sizes. Recording them starts their pipelines on the compiler's threads."""
        cases = [
            (op, size, packed)
            for size in sizes
            for packed in self.formats
            for op in table(*self.sizes[size])
            if not self.names or op.name.split()[0] in self.names
        ]
        for op, _, packed in cases:
            if isinstance(self.device, Gpu) and not op.moves:
                with suppress(Exception), self.device.record():  # the timed call meets it again, and reports it
                    inputs = [self._blank(spec, packed) for spec in op.inputs]
                    list(self._our_calls(op, inputs))[-1][0]()
        return cases

    def run(self, cases: list[Case], report: Report) -> None:
        if isinstance(self.device, Gpu):
            wait([pipeline.compiled for pipeline in self.device.compiler.by_source.values()])
        torch.backends.cuda.matmul.allow_tf32 = False
        drawn = lru_cache(8)(lambda spec, packed, position: self._ours(spec, packed))
        for op, size, packed in cases:
            bandwidth, speeds = self.ceilings
            label = f"{size}, {'packed' if packed else 'f32'}"
            with report.surviving(f"{op.name} ({label})"):
                inputs = [drawn(spec, packed, i) for i, spec in enumerate(op.inputs)]
                theirs = self._their_calls(op, [self._theirs(spec, packed) for spec in op.inputs])
                for backward, (call, moved) in enumerate(self._our_calls(op, inputs)):
                    name, peer = op.name + ", backward" * backward, None
                    if size == "tiny":  # the host's time is what matters, so nothing is replayed
                        ours = seconds(call, self.submit, self.least)
                    else:
                        ours = replayed_seconds(self.device, call, self.least)
                    with report.surviving(f"PyTorch's {name} ({label})"):
                        peer = seconds(next(theirs), self.peer_wait, self.least)
                    floor = max(moved / bandwidth, op.flops * (1 + backward) / speeds[packed])
                    report.add(Row(name, label, size == "tiny", ours, peer, floor))

    @cached_property
    def ceilings(self) -> tuple[float, list[float]]:
        """Bytes a second of our copy, and FLOPs a second of PyTorch's product in f32 and in bf16."""
        rows, width = self.sizes["large"]
        x, speeds = self._ours(Floats((rows, width)), False), []
        for packed in (False, True):
            a, b = (self._theirs(Floats((n, width)), packed).detach() for n in (rows, width))
            speeds.append(2 * rows * width**2 / seconds(partial(torch.mm, a, b), self.peer_wait, 0.05))
        return 8 * x.size / replayed_seconds(self.device, partial(ng.ops.copy, x), 0.05), [speeds[0], max(speeds)]

    def _our_calls(self, op: Op, inputs: list[ng.Tensor]) -> Iterator[tuple[Call, float]]:
        """The forward call and then the backward one, each with the fewest bytes that it could move."""
        if op.moves:
            yield op.ours(*inputs), op.moves[inputs[0].packed_f16 and isinstance(self.device, Gpu)]
            return
        with ng.Tape() as tape:
            results = _listed(op.ours(*inputs))
        yield partial(op.ours, *inputs), self._bytes(results) + self._bytes(results if op.picks else inputs)
        if op.has_gradient:  # further results get gradients of zero, which cost as much
            sources, dy = [x for x in inputs if x.dtype != I32], results[0].filled(0.5)
            yield partial(tape.gradient, results[0], sources, dy), self._bytes([dy, *sources])

    def _their_calls(self, op: Op, inputs: list[torch.Tensor]) -> Iterator[Call]:
        peer, sources = op.peer or op.ours, [x for x in inputs if x.is_floating_point()]
        if op.moves:
            yield peer(*inputs)
            return
        yield _owning(partial(peer, *inputs), inputs)
        for x in sources:
            x.requires_grad_()
        results = _listed(peer(*inputs))
        dys = [torch.full(y.shape, 0.5, dtype=y.dtype, device=y.device) for y in results]
        yield _owning(partial(torch.autograd.grad, results, sources, dys, retain_graph=True), dys)

    def _blank(self, spec: Floats | Ids, packed: bool) -> ng.Tensor:
        if isinstance(spec, Ids):
            return empty(spec.shape, self.device, I32)
        x = empty(spec.shape, self.device, packed_f16=packed and not spec.weight)
        x.packed_copy = x.new(packed_f16=True) if packed and spec.weight and x.ndim == 2 else None
        return x

    def _ours(self, spec: Floats | Ids, packed: bool) -> ng.Tensor:
        rng = np.random.default_rng(0)
        if isinstance(spec, Ids):
            return ng.tensor(spec.draw(rng))
        x = self._blank(spec, packed)
        # Some random rows repeat, so that little is drawn or uploaded.
        drawn = math.gcd(x.rows, 8)
        rows = ng.tensor(Floats((drawn, x.width), scale=spec.scale, positive=spec.positive).draw(rng))
        x.assign(ng.ops.broadcast_to(rows, (x.rows // drawn, drawn, x.width)).view(x.shape))
        return x

    def _theirs(self, spec: Floats | Ids, packed: bool) -> torch.Tensor:
        if isinstance(spec, Ids):
            return torch.randint(spec.limit, spec.shape, device=self.peer_device)
        values = torch.randn(spec.shape, device=self.peer_device) * spec.scale
        return (values.abs() + 0.5 if spec.positive else values).to(torch.bfloat16 if packed else torch.float32)

    def _bytes(self, tensors: Sequence[ng.Tensor]) -> int:
        halved = isinstance(self.device, Gpu)  # NumPy keeps packed values in f32
        return sum(x.size * (2 if halved and (x.packed_f16 or x.packed_copy is not None) else 4) for x in tensors)


def _listed(result: Any) -> Sequence[Any]:
    return () if result is None else result if isinstance(result, tuple) else (result,)


def _owning(call: Call, given: Sequence[torch.Tensor]) -> Call:
    """Each of our results is a tensor of its own, so PyTorch's views of what it was given are copied."""
    taken = [x.untyped_storage().data_ptr() for x in given]
    shared = [i for i, y in enumerate(_listed(call())) if y.untyped_storage().data_ptr() in taken or 0 in y.stride()]

    def copying() -> list[torch.Tensor]:
        results = _listed(call())
        return [results[i].clone(memory_format=torch.contiguous_format) for i in shared]

    return copying if shared else call
