"""Beam search. The device runs the beams as one batch and keeps their caches; the host ranks them."""

from collections.abc import Collection, Iterator
from functools import partial

import numpy as np

from nanogpt_gpu.generation.context import Context
from nanogpt_gpu.registry import ceil_div, kernel, launch, run
from nanogpt_gpu.replays import replay
from nanogpt_gpu.runtime.programs import THREADS, Program
from nanogpt_gpu.tensors import Tensor

BRANCH = Program("generation/branch.wgsl", "octet", {"parents": "scalar", "past": "uniform"})


def beam_search(
    context: Context, prompt: np.ndarray, count: int, vocab_size: int, stop_ids: Collection[int]
) -> Iterator[list[list[int]]]:
    """After each step, the best continuations of `prompt` (T) so far, best first, by mean log probability a token.

    There is a beam for each row of `context`. A continuation ends with a stop id or at `count` tokens. The search
    ends when as many have ended as there are beams, and none that goes on has a better mean than the worst of them.
    """
    beams, step = context.batch, replay(partial(_step, context), device=context.gpt.device)
    kept = np.tile(prompt[-context.capacity :], (beams, 1))
    texts = kept[:, :0]
    totals = np.where(np.arange(beams) == 0, 0, -np.inf)  # the beams start as one
    ended: list[tuple[float, list[int]]] = []
    logits = context.fill(context.uploaded(kept))
    for length in range(1, count + 1):
        candidates = totals[:, None] + _log_probabilities(context, logits.numpy()[:, :vocab_size])
        parents, tokens, scores = _best(candidates, beams * (1 + len(stop_ids)))  # enough of them go on
        ends = np.isin(tokens, list(stop_ids)) | (length == count)
        for i in np.flatnonzero(ends[:beams]):
            ended.append((scores[i] / length, [*texts[parents[i]].tolist(), int(tokens[i])]))
        ended = sorted(ended, key=lambda entry: -entry[0])[:beams]
        yield [text for _, text in ended]
        going = np.flatnonzero(~ends)[:beams]
        if not len(going) or (len(ended) == beams and scores[going[0]] / length <= ended[-1][0]):
            return

        rows = _rows_for(parents[going], beams)
        sources, fed, totals = np.arange(beams), np.zeros((beams, 1), int), np.full(beams, -np.inf)
        sources[rows], fed[rows, 0], totals[rows] = parents[going], tokens[going], scores[going]
        kept, texts = (np.concatenate([x[sources], fed], axis=1) for x in (kept, texts))
        if kept.shape[1] > context.capacity:
            kept = context.later_half(kept)
            logits = context.fill(context.uploaded(kept))
        else:
            logits = step(fed, sources, np.array(kept.shape[1] - 1))


def _step(context: Context, tokens: Tensor, parents: Tensor, past_len: Tensor) -> Tensor:
    for layer in context.cache:
        run("Branch", (), layer.k, layer.v, parents, past_len)
    return context.logits(tokens, past_len)


def _log_probabilities(context: Context, logits: np.ndarray) -> np.ndarray:
    peak = logits.max(-1, keepdims=True)
    if not np.isfinite(peak).all():
        raise context.not_finite()
    shifted = logits - peak
    return np.asarray(shifted - np.log(np.exp(shifted).sum(-1, keepdims=True)))


def _best(scores: np.ndarray, count: int) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """The rows, columns and values of the `count` highest `scores`, highest first, leaving out the impossible."""
    flat = scores.ravel()
    lowest = max(np.partition(flat, -min(count, flat.size))[-min(count, flat.size)], np.finfo(flat.dtype).min)
    places = np.flatnonzero(flat >= lowest)
    places = places[np.argsort(-flat[places], kind="stable")[:count]]
    return places // scores.shape[1], places % scores.shape[1], flat[places]


def _rows_for(parents: np.ndarray, beams: int) -> np.ndarray:
    """A parent's first child keeps its row, so nothing is copied. Other children take rows whose beams have died."""
    rows, is_later_child = parents.copy(), np.ones(len(parents), bool)
    is_later_child[np.unique(parents, return_index=True)[1]] = False
    rows[is_later_child] = np.setdiff1d(np.arange(beams), parents)[: is_later_child.sum()]
    return rows


@kernel("Branch", "cpu")
def _branch_numpy(keys: np.ndarray, values: np.ndarray, parents: np.ndarray, past: np.ndarray) -> tuple[()]:
    moved = np.flatnonzero(parents != np.arange(len(parents)))
    for x in (keys, values):
        x[moved, :, : past.item()] = x[parents[moved], :, : past.item()]
    return ()


@kernel("Branch", "webgpu")
def _branch_wgsl(keys: Tensor, values: Tensor, parents: Tensor, past: Tensor) -> None:
    rows, heads, capacity, size = keys.shape
    octets = ceil_div(size, 8)
    params = {"position_octets": octets, "head_octets": capacity * octets, "row_octets": heads * capacity * octets}
    launch(
        BRANCH, ceil_div(rows * params["row_octets"], THREADS), {"parents": parents, "past": past},
        {"keys": keys, "values": values}, {"rows": rows, **params}, label="Branch",
    )  # fmt: skip
