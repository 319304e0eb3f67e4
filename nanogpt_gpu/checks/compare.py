"""Running one case of the op table on a device, against the float64 twins."""

from collections.abc import Sequence
from contextlib import suppress

import numpy as np

from nanogpt_gpu import ops
from nanogpt_gpu.checks.cases import Case, Floats
from nanogpt_gpu.checks.differences import as_list
from nanogpt_gpu.checks.gradcheck import gradcheck, weighted_sum
from nanogpt_gpu.errors import UserError
from nanogpt_gpu.runtime.devices import Device
from nanogpt_gpu.runtime.gpu import Gpu
from nanogpt_gpu.tape import Tape
from nanogpt_gpu.tensors import I32, Tensor, float64_oracle, tensor

# Shares of a result's largest element. f32 rounds at 6e-8, and a GPU's exp and log may be off by some
# hundred times that. f16 rounds at 5e-4, and a fused op rounds a few times.
F32_TOLERANCE, PACKED_TOLERANCE = 2e-5, 4e-3


def draw_inputs(case: Case, device: Device, packed: bool, seed: int = 0) -> list[Tensor]:
    rng = np.random.default_rng(seed)
    inputs = []
    for spec in case.inputs:
        x = tensor(spec.draw(rng), device=device)
        inputs.append(ops.pack16(x) if packed and isinstance(spec, Floats) and not spec.weight else x)
    return inputs


def check_case(case: Case, device: Device, packed: bool, seed: int = 0) -> float:
    """The worst error, as a share of its result's largest element. A wrong output or gradient is an AssertionError."""
    inputs = draw_inputs(case, device, packed, seed)
    actual = results_of(case, inputs)
    with float64_oracle():
        expected = results_of(case, [tensor(x.numpy()) for x in inputs])
    rounded = any(x.packed_f16 for x in (*inputs, *actual.values()))
    worst = max(assert_close(f"{case.name}: {name}", y, expected[name].numpy(), rounded) for name, y in actual.items())
    if case.has_gradient:
        gradcheck(case.function, inputs, elements=4, directions=1, seed=seed)
    return worst


def compile_ahead(case: Case, gpu: Gpu, packed: bool) -> None:
    """Set the compiler's threads to work on the case's pipelines. A recording waits for none of them."""
    with gpu.record(), suppress(UserError):  # a case that reads a value ends there
        inputs = draw_inputs(case, gpu, packed)
        results_of(case, [ops.copy(x) for x in inputs])


def results_of(case: Case, inputs: Sequence[Tensor]) -> dict[str, Tensor]:
    rng = np.random.default_rng(1)
    with Tape() as tape:
        outputs = as_list(case.function(*inputs))
        total = weighted_sum(outputs, [np.asarray(rng.standard_normal(y.shape), np.float16) for y in outputs])
    results = {f"output {i}": y for i, y in enumerate(outputs)}
    # Off the tape, an op may fuse more.
    results |= {f"untaped output {i}": y for i, y in enumerate(as_list(case.function(*inputs)))}
    if case.has_gradient:
        sources = [x for x in inputs if x.dtype != I32]
        for i, (x, dx) in enumerate(zip(sources, tape.gradient(total, sources), strict=True)):
            if (dx.shape, dx.packed_f16) != (x.shape, x.packed_f16) and x.dtype == np.float32:
                raise AssertionError(f"{case.name}: the gradient of {x} is {dx}.")
            results[f"gradient {i}"] = dx
    return results


def assert_close(name: str, actual: Tensor, expected: np.ndarray, packed: bool) -> float:
    values = actual.numpy()
    if values.shape != expected.shape:
        raise AssertionError(f"{name} has shape {values.shape}, and its twin {expected.shape}.")
    errors = np.abs(values - expected)
    if not errors.max() <= (PACKED_TOLERANCE if packed else F32_TOLERANCE) * np.abs(expected).max():
        worst = tuple(int(c) for c in np.unravel_index(errors.argmax(), errors.shape))
        raise AssertionError(f"{name}, element {worst}: {values[worst]:.6g}, but float64 gives {expected[worst]:.6g}.")
    return float(errors.max() / (np.abs(expected).max() or 1))
