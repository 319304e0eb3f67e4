"""`gradcheck`: comparing the tape's gradients with finite differences."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from typing import TYPE_CHECKING, Any, Literal, NamedTuple

import numpy as np
from numpy.typing import ArrayLike

from nanogpt_gpu import ops
from nanogpt_gpu.checks.diagnosis import GradientError
from nanogpt_gpu.checks.differences import Differences, as_list
from nanogpt_gpu.checks.probing import Probe
from nanogpt_gpu.checks.twins import comparing_twins, largest
from nanogpt_gpu.errors import UserError
from nanogpt_gpu.tape import Tape
from nanogpt_gpu.tensors import I32, Shape, Tensor, tensor

if TYPE_CHECKING:
    from nanogpt_gpu.model import GPT

# Shares of the gradient's largest element. f32 keeps 7 digits and f16 keeps 3, less what a chain of ops loses.
F32_TOLERANCE, PACKED_TOLERANCE = 1e-4, 1e-2
NO_TWIN_TOLERANCE = 2e-3  # differences of f32 values keep about 4 digits
ELEMENTS, MODEL_ELEMENTS = 64, 2  # a model has many inputs, and each probe runs all of it twice


class Checked(NamedTuple):
    shape: Shape
    elements: int  # that were probed one by one
    kinks: int  # among them
    largest: float  # element of the gradient
    error: float  # the worst, as a share of that


@dataclass(frozen=True)
class Report:
    """A check that passed."""

    inputs: dict[str, Checked]
    tolerance: float
    in_float64: bool

    def __repr__(self) -> str:
        width = max(map(len, self.inputs))
        lines = [
            f"gradcheck passed, against differences in {'float64' if self.in_float64 else 'f32 (an op has no twin)'}, "
            f"with a tolerance of {self.tolerance:g}",
            f"{'':{width}}  {'shape':16}{'probed':>7}{'kinks':>7}{'largest':>10}{'error':>10}",
        ]
        for name, x in self.inputs.items():
            lines.append(f"{name:{width}}  {x.shape!s:16}{x.elements:7}{x.kinks:7}{x.largest:10.3g}{x.error:10.1e}")
        return "\n".join(lines)


def gradcheck(
    function: Callable[..., Any] | object,
    inputs: Sequence[Tensor | ArrayLike] | Mapping[str, Tensor] | None = None,
    *,
    tolerance: float | None = None,
    elements: int | Literal["all"] | None = None,
    directions: int = 2,
    seed: int = 0,
) -> Report:
    """Raise AssertionError unless the gradient of `function` for each float input matches finite differences.

    A list of `inputs` is passed to the function. A dict names tensors that it reaches by itself, such as weights.
    A model needs no inputs: its loss is checked on random tokens.

    The gradient is computed where the inputs live, and the differences on the CPU in float64. An input is probed at its
    first, its last, its largest and `elements` more, and along random `directions`, which involve all of them.
    Each call of `function` follows `manual_seed(seed)`, so that its dropout masks stay the same.
    """
    if not (elements in (None, "all") or (isinstance(elements, int | np.integer) and elements >= 0)):
        raise UserError(f'gradcheck: elements must be a count or "all", not {elements!r}.')
    (rng,) = np.random.default_rng(seed).spawn(1)  # not the stream that the caller drew the inputs from
    call, tensors, zeros = _model_loss(function, rng) if inputs is None else (*_bind(function, inputs), {})
    if all(x.dtype == I32 for x in tensors.values()):
        raise UserError("gradcheck needs a float input: integers have no gradient.")
    elements = elements if elements is not None else MODEL_ELEMENTS if inputs is None else ELEMENTS
    check = partial(_check, call, tensors, tolerance, elements, directions, seed, rng)

    with _moved(zeros, rng):
        report = check()
        if _mostly_kinks(report):  # as at relu(zeros). Nearby there are slopes to compare
            with _moved({x: 0.1 for x in tensors.values() if x.dtype != I32}, rng):
                report = check()
    if name := _mostly_kinks(report):
        raise AssertionError(f"gradcheck: the function is too rough or too noisy near {name} to have a slope there.")
    return report


def _bind(function: Any, inputs: Any) -> tuple[Callable[[], Any], dict[str, Tensor]]:
    if isinstance(inputs, Tensor | np.ndarray):
        raise UserError("gradcheck takes a list of inputs: write `gradcheck(function, [x])`.")
    if isinstance(inputs, Mapping):
        if not all(isinstance(x, Tensor) for x in inputs.values()):
            raise UserError("gradcheck: a dict of inputs holds the very tensors that the function reads.")
        return function, {str(name): x for x, name in {x: name for name, x in inputs.items()}.items()}
    tensors = [ops.copy(x) if isinstance(x, Tensor) else tensor(x) for x in inputs]  # so that each is distinct
    return partial(function, *tensors), {f"input {i}": x for i, x in enumerate(tensors)}


def _model_loss(
    model: Any, rng: np.random.Generator
) -> tuple[Callable[[], Any], dict[str, Tensor], dict[Tensor, float]]:
    """The loss, the weights that learn, and those to move: zeros give zero gradients, as any code does."""
    gpt: GPT = getattr(model, "gpt", model)
    if not hasattr(gpt, "config"):
        raise UserError("gradcheck takes a function and a list of inputs, or else a model.")
    learning, shares = gpt.weights, dict.fromkeys(gpt.weights.values(), 1.0)
    if gpt.attached is not None:
        adapter = gpt.adapters[gpt.attached]
        learning = adapter.weights
        shares |= dict.fromkeys(learning.values(), 0.3 / adapter.config.scale)  # less than the weights that it adapts
    ids = rng.integers(gpt.config.vocab_size, size=(2, min(gpt.config.block_size, 8) + 1))

    def loss() -> Tensor:
        tokens, targets = tensor(ids[:, :-1], device=gpt.device), tensor(ids[:, 1:], device=gpt.device)
        return gpt.loss(tokens, targets) * targets.size  # a mean's gradient could underflow in f16

    return loss, dict(learning), {x: share for x, share in shares.items() if not x.numpy().any()}


@contextmanager
def _moved(shares: Mapping[Tensor, float], rng: np.random.Generator) -> Iterator[None]:
    """Add noise for a while: a share of each element, or for a zero, of what suits a weight."""
    originals = {x: x.numpy() for x in shares}
    try:
        for x, values in originals.items():
            sizes = np.where(values == 0, (len(x) if x.ndim > 1 else 4) ** -0.5, values)
            x.assign(values + shares[x] * sizes * rng.uniform(-1, 1, x.shape))
        yield
    finally:
        for x, values in originals.items():
            x.assign(values)


def _mostly_kinks(report: Report) -> str:
    return next((name for name, x in report.inputs.items() if 2 * x.kinks > x.elements), "")


def _check(
    function: Callable[[], Any],
    tensors: dict[str, Tensor],
    tolerance: float | None,
    elements: int | Literal["all"],
    directions: int,
    seed: int,
    rng: np.random.Generator,
) -> Report:
    floats = {name: x for name, x in tensors.items() if x.dtype != I32}
    ops.manual_seed(seed)
    with comparing_twins() as disagreements:
        with Tape() as tape:
            outputs = as_list(function())
            weights = _output_weights(outputs, rng)
            total = weighted_sum(outputs, weights)
        gradients = dict(zip(floats, tape.gradient(total, floats.values()), strict=True))
    for name, x in floats.items():
        if gradients[name].shape != x.shape:
            raise AssertionError(f"gradcheck: {name} has shape {x.shape}, and its gradient {gradients[name].shape}.")
    packed = any(x.packed_f16 for x in (*floats.values(), *(y for entry in tape.entries for y in entry.outputs)))
    differences = Differences(function, tensors, weights, seed)
    if tolerance is None:
        tolerance = PACKED_TOLERANCE if packed else NO_TWIN_TOLERANCE if differences.gpu else F32_TOLERANCE

    probes = [Probe(name, x.numpy().astype(np.float64), differences) for name, x in gradients.items()]
    largest_gradient = largest([probe.gradient for probe in probes])
    largest_output = largest([y.numpy() for y in outputs]) or 1.0
    checked = {}
    for probe in probes:
        size = probe.gradient.size
        picks = rng.choice(size, size if elements == "all" else min(elements, size), replace=False)
        for index in (0, size - 1, np.abs(probe.gradient).argmax(), *picks):  # argmax also finds a NaN
            probe.measure(int(index))
        probe.scale = _scale(probe, largest_gradient, largest_output)
        probe.rounding = largest_output * float(np.finfo(np.float64).eps) / differences.step
        fault = probe.worst_fault(tolerance, packed)
        for _ in range(directions if len(probe.expected) < size else 0):
            if fault is None:
                probe.search(rng, tolerance)
                fault = probe.worst_fault(tolerance, packed)
        if fault is not None:
            raise GradientError(probe, fault, tolerance, disagreements[:1])
        worst = max(map(probe.error, probe.expected.keys() - probe.kinks), default=0.0)
        checked[probe.name] = Checked(
            probe.gradient.shape, len(probe.expected), len(probe.kinks), largest([probe.gradient]), worst
        )
    if disagreements:
        raise AssertionError(f"gradcheck: {disagreements[0]}")
    return Report(checked, tolerance, differences.gpu is None)


def _output_weights(outputs: list[Tensor], rng: np.random.Generator) -> list[np.ndarray]:
    """Random weights turn the outputs into one number, whose gradient involves every output. None is near zero."""
    if sum(y.size for y in outputs) == 1:
        return [np.ones(outputs[0].shape)]
    draws = [rng.choice([-1, 1], y.shape) * rng.uniform(0.5, 1.5, y.shape) for y in outputs]
    return [np.asarray(draw, np.float16).astype(np.float64) for draw in draws]


def weighted_sum(outputs: Sequence[Tensor], weights: Sequence[np.ndarray]) -> Tensor:
    terms = [(ops.unpack16(y) * w).sum() for y, w in zip(outputs, weights, strict=True) if y.dtype != I32]
    if not terms:
        raise UserError("gradcheck needs a float output: integers have no gradient.")
    return sum(terms[1:], terms[0])


def _scale(probe: Probe, largest_gradient: float, largest_output: float) -> float:
    """The size of this input's gradient. One that is zero in truth is rounding noise from terms of another size."""
    slopes = np.array(list(probe.expected.values()))
    found = min(largest([slopes]), 1e3 * largest([probe.gradient]) or np.inf)  # a jump's slope has no bound
    typical = largest_output / float(np.median(probe.sizes))
    is_constant = found < 1e-8 * typical  # as a softmax's sum is. The differences' own noise is 1e-10 of it
    return max(found, 1e-2 * largest_gradient + 1e-5 * typical, 1e-2 * typical if is_constant else 0)
