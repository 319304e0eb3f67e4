"""Trading time for memory: a function's intermediates are made again in the backward pass."""

from collections.abc import Callable
from typing import Any, ParamSpec

from nanogpt_gpu.errors import UserError
from nanogpt_gpu.tape import Gradients, Needs, Outputs, Tape, is_taping, listed, only_open, record
from nanogpt_gpu.tensors import Tensor

Arguments = ParamSpec("Arguments")
UNREPEATABLE = (
    "A checkpointed function runs twice, so it may not assign to a tensor or draw a new dropout mask. "
    "Give dropout an `ops.Dropout(rate, seed, site)` in place of a rate."
)


def checkpoint(function: Callable[Arguments, Outputs]) -> Callable[Arguments, Outputs]:
    """`function`, with its intermediates made again in the backward pass, and not kept until then."""

    def taped(*args: Any, **kwargs: Any) -> tuple[Tape, Outputs, list[Tensor]]:
        with only_open(tape := Tape()):
            result = function(*args, **kwargs)
        made = {y for entry in tape.entries for y in entry.outputs}
        return tape, result, [y for y in dict.fromkeys(listed(result)) if y in made]

    def run(*args: Arguments.args, **kwargs: Arguments.kwargs) -> Outputs:
        if not is_taping():
            return function(*args, **kwargs)
        tape, result, outputs = taped(*args, **kwargs)
        if any(x.version != version for entry in tape.entries for x, version in entry.versions.items()):
            raise UserError(UNREPEATABLE)
        # Its inputs are all that it read and did not make, such as the weights that it closes over.
        made = {y for entry in tape.entries for y in entry.outputs}
        inputs = list({x: None for entry in tape.entries for x in entry.versions if x not in made})

        def backward(dy: Tensor | tuple[Tensor, ...], needs: Needs) -> Gradients:
            again, _, remade = taped(*args, **kwargs)
            needs.gathered.update(zip(remade, listed(dy), strict=True))
            again.walk_back(needs.gathered, {x for x in inputs if x in needs}, needs.destinations, needs.receivers)
            return [None] * len(inputs)  # they are in `gathered` already

        record(tuple(outputs), inputs, backward)
        return result

    return run
