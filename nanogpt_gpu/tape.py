"""Reverse-mode differentiation.

While a tape is open, each op appends its outputs, its inputs and a backward function. `gradient`
walks that list from the end, and keeps a map from each tensor to the gradient gathered for it so far.
"""

from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass
from typing import Any, Self, TypeAlias, TypeVar

import nanogpt_gpu as ng
from nanogpt_gpu.errors import UserError
from nanogpt_gpu.tensors import I32, Tensor

Gradients: TypeAlias = Sequence[Tensor | None]
Outputs = TypeVar("Outputs", bound=Tensor | tuple[Tensor, ...])
Receiver: TypeAlias = Callable[[Tensor, Tensor], None]  # takes a source and its gradient

ASSIGNED = "A tensor was assigned after the tape recorded it. Call gradient() before assign()."

_open_tapes: ContextVar[tuple["Tape", ...]] = ContextVar("open_tapes", default=())


@dataclass(slots=True)
class Needs:
    """What the tape tells a backward function."""

    wanted: set[Tensor]
    gathered: dict[Tensor, Tensor]
    destinations: dict[Tensor, Tensor]
    receivers: dict[Tensor, Receiver]

    def __contains__(self, x: object) -> bool:
        """Whether anything asked for depends on the gradient of input `x`."""
        return isinstance(x, Tensor) and x in self.wanted

    def addend(self, x: Tensor) -> Tensor | None:
        """Take the gradient gathered for `x` so far. The kernel adds it, which saves the tape a pass."""
        return self.gathered.pop(x, None)

    def output(self, x: Tensor) -> Tensor:
        """An unwritten tensor for the gradient of `x`: where it must end up, if the caller named a place."""
        return self.destinations.pop(x) if x in self.destinations else x.new()


# Takes the output's gradient (a tuple of them, if there are several) and gives one for each input.
Backward: TypeAlias = Callable[[Any, Needs], Gradients]


@dataclass(slots=True)
class Entry:
    outputs: tuple[Tensor, ...]
    inputs: Sequence[object]
    backward: Backward
    versions: dict[Tensor, int]


def is_taping() -> bool:
    return bool(_open_tapes.get())


def record(result: Outputs, inputs: Sequence[object], backward: Backward, consulted: Sequence[object] = ()) -> Outputs:
    """Put an op on the open tapes, and return its result. Inputs that are not tensors get no gradient.

    `consulted` is whatever else the backward function reads, which must not change in the meantime.
    """
    for tape in _open_tapes.get():
        outputs = listed(result)
        versions = {x: x.version for x in (*inputs, *outputs, *consulted) if isinstance(x, Tensor)}
        tape.entries.append(Entry(outputs, inputs, backward, versions))
    return result


def record_gradients(gradients: Sequence[Tensor | None], inputs: Sequence[object]) -> None:
    """Make it an error to differentiate through these, which a tape would otherwise take for constants."""

    def backward(*_: object) -> Gradients:
        raise UserError("The target depends on a gradient, and there are no second derivatives.")

    record(tuple(x for x in gradients if x is not None), inputs, backward)


class Tape:
    """Records the ops that run inside `with Tape() as tape:`."""

    def __init__(self) -> None:
        self.entries: list[Entry] = []

    def __enter__(self) -> Self:
        self._token = _open_tapes.set((*_open_tapes.get(), self))
        return self

    def __exit__(self, *exception: object) -> None:
        _open_tapes.reset(self._token)

    def __repr__(self) -> str:
        return f"Tape({len(self.entries)} ops)"

    def _repr_svg_(self) -> str:
        return ng.inspect.tape_svg(self)

    def gradient(
        self,
        target: Tensor,
        sources: Iterable[Tensor],
        upstream: Tensor | None = None,
        into: Sequence[Tensor] | None = None,
    ) -> list[Tensor]:
        """The gradient of `(target * upstream).sum()` for each source, written to `into` if that is given."""
        sources = self._check(target, sources, upstream)
        with only_open():  # the backward pass is not itself recorded
            dtarget = _in_format_of(target, 1 if upstream is None else upstream)
            gathered = {target: dtarget}
            self.walk_back(gathered, set(sources), dict(zip(sources, into or (), strict=False)), {})
            gradients = [gathered[x] if x in gathered else x.filled(0) for x in sources]
            for destination, gradient in zip(into or (), gradients, strict=False):
                if gradient is not destination:
                    destination.assign(gradient)
            gradients = list(into) if into else _unshared(gradients, dtarget)
        record_gradients(gradients, (target, upstream))
        return gradients

    def pass_gradients(self, target: Tensor, sources: Iterable[Tensor], upstream: Tensor, to: Receiver) -> None:
        """Like `gradient`, but each use of a source sends its share `to` the caller at once, and none is kept."""
        sources = self._check(target, sources, upstream)
        with only_open():
            self.walk_back({target: _in_format_of(target, upstream)}, set(sources), {}, dict.fromkeys(sources, to))

    def walk_back(
        self,
        gathered: dict[Tensor, Tensor],
        sources: set[Tensor],
        destinations: dict[Tensor, Tensor],
        receivers: dict[Tensor, Receiver],
    ) -> None:
        """Carry the gradients in `gathered` back to `sources`."""
        # Forwards first: only what depends on a source needs a gradient.
        wanted, unused, path = set(sources), set(sources), []
        for entry in self.entries:
            if used := [x for x in entry.inputs if isinstance(x, Tensor) and x in wanted]:
                wanted.update(y for y in entry.outputs if y.dtype != I32)
                # A source's first use is the last to add to its gradient.
                path.append((entry, [x for x in dict.fromkeys(used) if x in unused]))
                unused.difference_update(used)

        for entry, finished in reversed(path):
            if gathered.keys().isdisjoint(entry.outputs):
                continue
            if any(x.version != version for x, version in entry.versions.items()):
                raise UserError(ASSIGNED)
            dys = [gathered[y] if y in gathered else y.filled(0) for y in entry.outputs]
            for y in set(entry.outputs) - sources:
                gathered.pop(y, None)  # frees its buffer once this op is done
            needs = Needs(wanted, gathered, {x: destinations[x] for x in finished if x in destinations}, receivers)
            for x, dx in zip(entry.inputs, entry.backward(dys[0] if len(dys) == 1 else tuple(dys), needs), strict=True):
                if dx is None or not isinstance(x, Tensor) or x not in wanted:
                    continue
                if x in receivers:
                    receivers[x](x, dx)
                else:
                    gathered[x] = gathered[x] + dx if x in gathered else dx

    def _check(self, target: Tensor, sources: Iterable[Tensor], upstream: Tensor | None) -> list[Tensor]:
        if isinstance(sources, Tensor):
            raise UserError("gradient() takes a list of sources: write `(dx,) = tape.gradient(loss, [x])`.")
        sources = list(sources)
        if not all(isinstance(x, Tensor) for x in (target, *sources)):
            raise UserError("gradient() takes tensors. Make them with `ng.tensor(...)`, before the `with` block.")
        if any(x.dtype == I32 for x in (target, *sources)):
            raise UserError("An integer tensor has no gradient. Make it from floats: `ng.tensor([1.0, 2.0])`.")
        if target not in set(sources) and not any(target is y for entry in self.entries for y in entry.outputs):
            raise UserError("The target was computed outside this tape. Compute it inside the `with` block.")
        if upstream is not None and upstream.shape != target.shape:
            raise UserError(f"gradient: upstream has shape {upstream.shape}, and the target {target.shape}.")
        return sources


@contextmanager
def only_open(*tapes: Tape) -> Iterator[None]:
    token = _open_tapes.set(tapes)
    try:
        yield
    finally:
        _open_tapes.reset(token)


def listed(result: Tensor | tuple[Tensor, ...]) -> tuple[Tensor, ...]:
    return result if isinstance(result, tuple) else (result,)


def _unshared(gradients: list[Tensor], upstream: Tensor) -> list[Tensor]:
    """A sum hands one gradient to both operands, but assigning to one result must not change another."""
    taken, results = set(), []
    for x in (upstream, *gradients):
        results.append(x.filled(x) if x.owner in taken else x)
        taken.add(x.owner)
    return results[1:]


def _in_format_of(like: Tensor, value: Tensor | float) -> Tensor:
    return value if isinstance(value, Tensor) and value.format == like.format else like.filled(value)
