"""`ng.kernel`, `ng.launch` and `ng.record`: the registry and the tape of the built-in ops, with guard rails.

A built-in kernel is trusted to write every element and to leave padding zero. Here that is seen to.
"""

import linecache
import sys
from collections.abc import Callable, Mapping, Sequence
from functools import cache, wraps
from numbers import Integral, Real
from pathlib import Path
from typing import Any, Literal

import numpy as np

from nanogpt_gpu import ops, registry, tape
from nanogpt_gpu.errors import UserError
from nanogpt_gpu.ops.elementwise import in_format_of
from nanogpt_gpu.ops.formula import guarded_twin
from nanogpt_gpu.registry import KERNELS, USERS_KERNELS, Kernel, ceil_div
from nanogpt_gpu.runtime import user_code
from nanogpt_gpu.runtime.gpu import Gpu
from nanogpt_gpu.runtime.programs import THREADS, Access, Program
from nanogpt_gpu.tape import Gradients, Needs, Outputs
from nanogpt_gpu.tensors import Tensor, in_float64, padded, tensor

BLANKS = Program("runtime/blanks.wgsl", access="scalar")
MOST_TENSORS = 8  # what every device binds
TAKEN_NAMES = {"groups", "grid_width", "first_group", "end_group", "flops"}  # by the launch itself
NAN_BITS = 0xFFFFFFFF  # NaN as an f32 and as two f16, and -1 as an integer


def program(wgsl: str | Path, access: Literal["element", "quad", "octet"] = "element") -> Program:
    """WGSL, or a file of it, that defines `fn compute(group: u32, thread: u32)`. It is not a template."""
    if access not in ("element", "quad", "octet"):
        raise UserError(f"program: access must be element, quad or octet, not {access!r}.")
    if isinstance(wgsl, Path):
        linecache.checkcache(str(wgsl))
        text, file, line = wgsl.read_text("utf-8"), str(wgsl), 1
    else:
        text, file, line = wgsl, sys._getframe(1).f_code.co_filename, sys._getframe(1).f_lineno
    if "fn compute" not in " ".join(text.split()):
        raise UserError("A program must define `fn compute(group: u32, thread: u32)`. For a file, pass a `Path`.")
    return _program(user_code.marked(text, file, line), access)


@cache  # pipelines are looked up by their program, so a cell that is run again must get the same one
def _program(text: str, access: Access) -> Program:
    return Program("runtime/user_program.wgsl", access, text=text)


def kernel(name: str, backend: Literal["cpu", "webgpu"]) -> Callable[[Kernel], Kernel]:
    """Register the decorated function as kernel `name`, in place of any earlier one of yours.

    A `cpu` kernel takes arrays and returns arrays. A `webgpu` kernel takes the outputs and then the inputs,
    as tensors, and calls `launch`. Both also get the keyword arguments of `run`.
    """
    if backend not in ("cpu", "webgpu"):
        raise UserError(f"kernel: the backend must be cpu or webgpu, not {backend!r}.")
    if name not in USERS_KERNELS and ((name, "cpu") in KERNELS or (name, "webgpu") in KERNELS):
        raise UserError(f"{name} is a built-in kernel, which models rely on. Choose another name, such as My{name}.")

    def register(implementation: Kernel) -> Kernel:
        USERS_KERNELS.add(name)
        registry.kernel(name, backend)(guarded_twin(implementation) if backend == "cpu" else implementation)
        return implementation

    return register


def run(name: str, outputs: registry.Outputs, *inputs: Tensor | float | None, **attributes: Any) -> registry.Outputs:
    """Fill `outputs`, which are new tensors such as `x.new()` gives, with kernel `name`. The tape sees nothing."""
    listed: tuple[Any, ...] = outputs if isinstance(outputs, tuple) else (outputs,)
    wanted = [y for y in listed if y is not None]
    if not wanted or not all(isinstance(y, Tensor) for y in wanted):
        raise UserError(f"run: after the name comes the output, or a tuple of them: `ng.run({name!r}, x.new(), x)`.")
    if any(y is x for y in wanted for x in inputs):
        raise UserError(f"{name}: an output is also an input. Write to `x.new()`, and then `assign` it if you wish.")
    if in_float64.get() and registry.stand_in.get() and (name, "cpu") not in KERNELS:
        KERNELS[name, "webgpu"](*listed, *inputs, **attributes)  # its launches leave float64
        return outputs
    for y in wanted:
        # A pooled buffer often holds the last call's answer, which would hide an element that was never written.
        if isinstance(y.device, Gpu) and not y.device.recording:
            _blank(y, 0, NAN_BITS)
            _blank(y, y.width, 0)
    return registry.run(name, outputs, *inputs, **attributes)


def launch(
    program: Program,
    groups: int,
    reads: Mapping[str, Tensor],
    writes: Mapping[str, Tensor],
    params: Mapping[str, float] | None = None,
    *,
    threads: int = THREADS,
    label: str = "Custom",
    **constants: float,
) -> None:
    """Run `groups` workgroups of `threads` threads.

    `params` reach the WGSL as `p.name`, an int as a u32 and a float as an f32, and so do each tensor's
    `p.name_rows` and `p.name_width`. `constants` are compiled in, so they can size an array.
    """
    if not isinstance(program, Program):
        raise UserError("launch takes a program first. Make one with `ng.program(wgsl)`.")
    if in_float64.get():
        with registry.leaving_float64(label) as gpu:
            inputs, outputs = ({name: _in_f32(x, gpu) for name, x in xs.items()} for xs in (reads, writes))
            launch(program, groups, inputs, outputs, params, threads=threads, label=label, **constants)
        for name, y in writes.items():
            y.data = outputs[name].numpy().astype(y.dtype)
        return
    tensors = _check_tensors(reads, writes)
    if not isinstance(groups, Integral) or not 1 <= int(groups) < 2**31:
        raise UserError(f"launch: the number of workgroups must be a whole number from 1 to 2**31, not {groups!r}.")
    if not isinstance(threads, Integral) or not 1 <= threads <= THREADS:
        raise UserError(f"launch: a workgroup has 1 to {THREADS} threads, not {threads!r}.")
    if taken := TAKEN_NAMES & {*(params or ()), *constants}:
        raise UserError(f"launch: the name {min(taken)} is taken. Choose another.")
    sizes = {f"{name}_{size}": getattr(x, size) for name, x in tensors.items() for size in ("rows", "width")}
    values = sizes | {name: _number(name, value) for name, value in (params or {}).items()}
    if unfit := [name for name, value in values.items() if isinstance(value, int) and not 0 <= value < 2**32]:
        raise UserError(f"launch: {unfit[0]} is {values[unfit[0]]}, which is no u32. Pass it as a float.")
    # As text, since 1 and 1.0 are equal as keys and differ in WGSL.
    literals: Any = {name: str(x if isinstance(x, bool) else _number(name, x)) for name, x in constants.items()}
    registry.launch(program, int(groups), reads, writes, values, label=label, threads=int(threads), **literals)
    for y in writes.values():
        _blank(y, y.width, 0)


def _in_f32(x: Tensor, gpu: Gpu) -> Tensor:
    return tensor(np.zeros(x.shape, x.dtype) if x.data is None else x.numpy(), device=gpu)


def _check_tensors(reads: Mapping[str, Tensor], writes: Mapping[str, Tensor]) -> dict[str, Tensor]:
    if not isinstance(reads, Mapping) or not isinstance(writes, Mapping) or not writes:
        raise UserError('launch takes tensors by their names in the WGSL: `launch(program, 1, {"x": x}, {"y": y})`.')
    tensors = {**reads, **writes}
    device = getattr(next(iter(writes.values())), "device", None)
    for name, x in tensors.items():
        if isinstance(x, Tensor) and not isinstance(device, Gpu):
            raise registry.NoTwin("A program that is launched directly")
        if not isinstance(x, Tensor) or x.device is not device:
            raise UserError(f"launch: {name} must be a tensor, on the same device as the others, not {x!r}.")
    buffers = [x.data.span[0] for x in (*writes.values(), *reads.values())]
    if len(tensors) < len(buffers) or any(buffers.count(buffer) > 1 for buffer in buffers[: len(writes)]):
        raise UserError("launch: a tensor that is written may be named only once. The kernel can read it as well.")
    if len(tensors) > MOST_TENSORS:
        raise UserError(f"launch: a kernel takes up to {MOST_TENSORS} tensors, and this one has {len(tensors)}.")
    return tensors


def _number(name: str, value: object) -> float:
    if not isinstance(value, Real):
        raise UserError(f"launch: {name} must be a number, not {type(value).__name__}. Tensors go in `reads`.")
    return int(value) if isinstance(value, Integral) else float(value)


def _blank(x: Tensor, first: int, bits: int) -> None:
    """Set each stored row from column `first` on."""
    per_word = 2 if x.packed_f16 else 1
    row_words = padded(x.width) // per_word
    if count := x.rows * (row_words - first // per_word):
        words = x.data.part(0, x.data.span[2], "i32")
        params = {"rows": x.rows, "row_words": row_words, "first": first, "bits": bits}
        constants = {"packed": x.packed_f16}
        registry.gpu_of(x).launch(BLANKS, ceil_div(count, THREADS), {}, {"words": words}, params, constants, "Blanks")


def record(result: Outputs, inputs: Sequence[Tensor | None], backward: Callable[..., Any]) -> Outputs:
    """Put an op on the open tapes, and return its result.

    `backward` takes a gradient for each result, and returns one for each input, or None for a constant.
    """
    name = sys._getframe(1).f_code.co_name.strip("<>")
    results: tuple[Any, ...] = result if isinstance(result, tuple) else (result,)
    if isinstance(inputs, Tensor) or not all(isinstance(y, Tensor) for y in results):
        raise UserError(f"{name}: record takes tensors, the inputs in a list: `ng.record(y, [x], backward)`.")
    inputs = list(inputs)
    # The tape tells tensors apart by identity, so an op that only changes the gradient needs a result of its own.
    results = tuple(ops.copy(y) if any(y is x for x in inputs) else y for y in results)

    @wraps(backward)
    def checked(dy: Any, needs: Needs) -> Gradients:
        gradients = backward(*dy) if isinstance(dy, tuple) else backward(dy)
        gradients = gradients if isinstance(gradients, tuple | list) else [gradients]
        if len(gradients) != len(inputs):
            raise UserError(f"{name}: backward returned {len(gradients)} gradients for {len(inputs)} inputs.")
        return [_fitted(name, i, x, dx) for i, (x, dx) in enumerate(zip(inputs, gradients, strict=True))]

    checked.__qualname__ = name  # as a drawing of the tape shows it
    recorded: Any = results if isinstance(result, tuple) else results[0]
    return tape.record(recorded, inputs, checked)  # type: ignore[no-any-return]


class WrongGradientShape(UserError, AssertionError):
    """A mistake wherever it is met, and to `gradcheck` a failed check."""


def _fitted(name: str, position: int, x: Tensor | None, dx: object) -> Tensor | None:
    if dx is None or not isinstance(x, Tensor):
        return None
    if not isinstance(dx, Tensor):
        raise UserError(f"{name}: backward must return tensors, and gave input {position} a {type(dx).__name__}.")
    if dx.shape != x.shape:
        hint = ""
        if dx.shape[::-1] == x.shape or (*dx.shape[:-2], *dx.shape[:-3:-1]) == x.shape:
            hint = " It looks transposed."
        elif dx.ndim >= x.ndim and all(a in (1, b) for a, b in zip(x.shape[::-1], dx.shape[::-1], strict=False)):
            hint = " The input was broadcast, so sum its gradient over the axes that were added or stretched."
        raise WrongGradientShape(f"{name}: input {position} has shape {x.shape}, and its gradient {dx.shape}.{hint}")
    return in_format_of(x, dx)
