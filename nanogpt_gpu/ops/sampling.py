"""Drawing tokens from logits, on the device, so that decoding never waits for the host."""

import numpy as np

from nanogpt_gpu.blocks import by_rows
from nanogpt_gpu.errors import UserError
from nanogpt_gpu.ops.arguments import require_floats
from nanogpt_gpu.ops.dropout import random_bits
from nanogpt_gpu.ops.rows import RowLayout
from nanogpt_gpu.ops.softmax import softmax_numpy
from nanogpt_gpu.registry import ceil_div, kernel, launch, power_of_two, run
from nanogpt_gpu.runtime.programs import THREADS, Program
from nanogpt_gpu.tensors import I32, Tensor, empty

PROGRAM = Program("ops/sampling.wgsl", exceptions={"seed": "uniform"})
LOADS_IN_FLIGHT = 4
NO_TOKEN = -1


def sample(
    logits: Tensor,
    seed: Tensor,
    temperature: float = 1.0,
    top_k: int = 0,
    top_p: float = 1.0,
    *,
    vocab_size: int | None = None,
) -> Tensor:
    """One token id for each row: (..., V) gives (..., 1). `seed` holds the integers (seed, step).

    Only the `top_k` likeliest tokens (0: all) can be drawn, and of those the fewest that hold `top_p`
    of the probability. Tokens that tie with the last one stay in. A `temperature` of 0 takes the likeliest.
    Logits from `vocab_size` on are padding. A row whose largest logit is not finite gives -1.
    """
    require_floats("sample", logits)
    check_sampling(temperature, top_k, top_p)
    if vocab_size is not None:
        check_count("vocab_size", vocab_size, 1)
    choices = min(int(vocab_size or logits.width), logits.width)
    if temperature == 0:
        return likeliest(logits, choices)
    tokens = empty((*logits.shape[:-1], 1), logits.device, I32)
    cuts = {"top_k": 0 if top_k >= choices else int(top_k), "top_p": float(top_p)}
    return run("Sample", tokens, logits, seed, temperature=float(temperature), choices=choices, **cuts)


def likeliest(logits: Tensor, choices: int) -> Tensor:
    tokens = empty((*logits.shape[:-1], 1), logits.device, I32)
    return run("Sample", tokens, logits, None, temperature=0.0, choices=choices, top_k=0, top_p=1.0)


def check_sampling(temperature: float, top_k: int, top_p: float) -> None:
    if not 0 <= temperature < float("inf"):
        raise UserError(f"temperature must be 0 or more, not {temperature}.")
    check_count("top_k", top_k, 0)
    if not 0 < top_p <= 1:
        raise UserError(f"top_p must be above 0 and at most 1, not {top_p}.")


def check_count(name: str, count: int, least: int, most: int | None = None) -> None:
    if not isinstance(count, int | np.integer) or count < least or (most is not None and count > most):
        allowed = f"of {least} or more" if most is None else f"from {least} to {most:,}"
        raise UserError(f"{name} must be a whole number {allowed}, not {count!r}.")


@kernel("Sample", "cpu")
def _sample_numpy(
    logits: np.ndarray, seed: np.ndarray | None, *, temperature: float, top_k: int, top_p: float, choices: int
) -> np.ndarray:
    @by_rows
    def draw(x: np.ndarray, firsts: np.ndarray) -> np.ndarray:
        tokens = x.argmax(-1, keepdims=True)
        sound = np.isfinite(np.take_along_axis(x, tokens, -1))
        if seed is not None:  # the largest logit after adding Gumbel noise is a draw from the softmax
            rows, columns = np.divmod(np.flatnonzero(x >= _lowest_allowed(x, temperature, top_k, top_p)), choices)
            uniform = ((random_bits(seed, 0, firsts[rows, 0] + columns) >> 9) + 0.5) / 2**23
            noisy = np.full(x.shape, -np.inf)
            noisy[rows, columns] = x[rows, columns] - temperature * np.log(-np.log(uniform))
            tokens = noisy.argmax(-1, keepdims=True)
        return np.where(sound, tokens, NO_TOKEN)

    x = logits.reshape(-1, logits.shape[-1])[:, :choices]
    return draw(x, choices * np.arange(len(x))[:, None])


def _lowest_allowed(x: np.ndarray, temperature: float, top_k: int, top_p: float) -> np.ndarray | float:
    """The logit at which each row is cut off."""
    if not top_k and top_p == 1:
        return -np.inf
    lowest = np.partition(x, -top_k)[:, -top_k, None] if top_k else -np.inf
    if top_p == 1:
        return lowest
    most = max(1, np.count_nonzero(x >= lowest, -1).max())  # more than top_k, where some tie
    ranked = np.sort(np.partition(x, -most)[:, -most:] if top_k else x)[:, ::-1]
    ranked = np.where(ranked >= lowest, ranked, -np.inf)
    short = softmax_numpy(ranked / temperature).cumsum(-1, np.float64)[:, :-1] < top_p
    return np.asarray(np.maximum(lowest, np.take_along_axis(ranked, short.sum(-1, keepdims=True), -1)))


@kernel("Sample", "webgpu")
def _sample_wgsl(
    tokens: Tensor, x: Tensor, seed: Tensor | None, *, temperature: float, top_k: int, top_p: float, choices: int
) -> None:
    quads = ceil_div(choices, 4)
    threads = THREADS if top_k or top_p < 1 else min(THREADS, max(32, power_of_two(quads)))  # a cut-off has 256 bins
    params = {"width": x.width, "choices": choices, "site": 0, "temperature": temperature}
    launch(
        PROGRAM, x.rows, {"x": x, "seed": seed}, {"tokens": tokens}, {**params, "top_k": top_k, "top_p": top_p},
        label="Sample", threads=threads, layout=RowLayout(threads, min(LOADS_IN_FLIGHT, ceil_div(quads, threads))),
        by_count=top_k > 0, by_mass=top_p < 1,
    )  # fmt: skip
