"""What a model computes on its way from a text to the next token. The model's own pass is watched, never redone."""

import math
from collections.abc import Mapping, Sequence
from copy import copy
from typing import Any, Literal, TypeAlias

import numpy as np

from nanogpt_gpu import registry
from nanogpt_gpu.errors import UserError
from nanogpt_gpu.generation import LanguageModel
from nanogpt_gpu.inspection.results import Attention, Embeddings, HiddenStates, LogitLens, NextTokens
from nanogpt_gpu.model import GPT
from nanogpt_gpu.ops.attention import scores_numpy
from nanogpt_gpu.ops.softmax import softmax_numpy
from nanogpt_gpu.tensors import Tensor, tensor

Model: TypeAlias = LanguageModel | GPT
Text: TypeAlias = str | Sequence[int] | np.ndarray


class Reading:
    """One text, or its ids, on its way into a model."""

    def __init__(self, model: Model, text: Text) -> None:
        self.gpt = gpt_of(model)
        self.tokenizer = model.tokenizer if isinstance(model, LanguageModel) else None
        if isinstance(text, str) and self.tokenizer is None:
            raise UserError("A bare GPT has no tokenizer. Give it token ids, or pass the whole model.")
        self.ids = np.asarray(self.tokenizer.prompt_ids(text) if self.tokenizer and isinstance(text, str) else text)
        if self.ids.ndim != 1 or self.ids.dtype.kind not in "iu" or not self.ids.size:
            raise UserError("Give one text, as a string or as a list of token ids.")
        self.vocab_size = (self.tokenizer or self.gpt.config).vocab_size  # a model may have rows to spare

    def spell(self, token: int) -> str:
        if self.tokenizer is None:
            return str(token)
        alone, twice = self.tokenizer.decode([token]), self.tokenizer.decode([token, token])
        return twice.removeprefix(alone)  # some tokenizers drop the space that starts a text

    @property
    def tokens(self) -> list[str]:
        return [self.spell(token) for token in self.ids]

    def run(self, gpt: GPT | None = None) -> Tensor:
        """The logits after the last token."""
        return (gpt or self.gpt)(tensor(self.ids[None], device=self.gpt.device), last_only=True)

    def states(self) -> list[Tensor]:
        """The residual stream, (1, T, C), before the first block and after each."""
        states: list[Tensor] = []

        def block(x: Tensor, *arguments: Any) -> Tensor:
            y = self.gpt.block(x, *arguments)
            states.extend([y] if states else [x, y])
            return y

        watched = copy(self.gpt)
        watched.block = block  # type: ignore[method-assign, assignment]
        self.run(watched)
        return states

    def probabilities(self, logits: Tensor, temperature: float = 1.0) -> np.ndarray:
        return softmax_numpy(logits.numpy()[0, :, : self.vocab_size] / temperature)


def gpt_of(model: Model) -> GPT:
    if not isinstance(model, LanguageModel | GPT):
        raise UserError(f"Give a model, such as `run.model` or `ng.load(...)`, not a {type(model).__name__}.")
    return model if isinstance(model, GPT) else model.gpt


def attention(model: Model, text: Text) -> Attention:
    """How much each token looks at each other. The kernel never holds this matrix, so it is made from q and k."""
    reading, maps = Reading(model, text), []

    def watch(name: str, outputs: Sequence[Any], inputs: Sequence[Any], attributes: Mapping[str, Any]) -> None:
        if name == "Attention":
            q, k = inputs[0].numpy(), inputs[1].numpy()
            maps.append(softmax_numpy(scores_numpy(q, k, attributes["how"], k.shape[2] - q.shape[2])[0].mT))

    with registry.watching(watch):
        reading.run()
    if not maps:
        raise UserError("This model never calls ops.attention, so it has no attention maps to show.")
    return Attention(np.stack(maps), reading.tokens)


def hidden_states(model: Model, text: Text) -> HiddenStates:
    reading = Reading(model, text)
    return HiddenStates(np.concatenate([x.numpy() for x in reading.states()]), reading.tokens)


def logit_lens(model: Model, text: Text, top: int = 5) -> LogitLens:
    """What the model would predict if it ended after the embedding, or after each block."""
    if top < 1:
        raise UserError(f"logit_lens: top must be at least 1, not {top}.")
    reading, shares, ids = Reading(model, text), [], []
    for x in reading.states():
        probabilities = reading.probabilities(reading.gpt.unembed(x))
        some = np.argpartition(-probabilities, min(top, reading.vocab_size) - 1)[:, :top]
        ids.append(np.take_along_axis(some, np.argsort(-np.take_along_axis(probabilities, some, -1)), -1))
        shares.append(np.take_along_axis(probabilities, ids[-1], -1))
    return LogitLens(np.stack(shares), np.stack(ids), reading.tokens, reading.spell)


def next_tokens(model: Model, text: Text, temperature: float = 1.0) -> NextTokens:
    """The probability of each token after `text`, of which the model reads as much of the end as it can."""
    if not 0 < temperature < math.inf:
        raise UserError(f"next_tokens: temperature must be above 0, not {temperature}.")
    reading = Reading(model, text)
    reading.ids = reading.ids[-reading.gpt.config.block_size :]
    return NextTokens(reading.probabilities(reading.run(), temperature)[0], reading.spell)


def embeddings(
    model: Model, texts: Sequence[Text] | str, layer: int = -1, pooling: Literal["mean", "last"] = "mean"
) -> Embeddings:
    """A unit vector for each text, from its hidden states at `layer`, which counts as `hidden_states` does."""
    texts, layers = [texts] if isinstance(texts, str) else list(texts), gpt_of(model).config.n_layer
    if not texts or pooling not in ("mean", "last") or not -layers - 1 <= layer <= layers:
        raise UserError(f"embeddings takes one or more texts, a layer from 0 to {layers}, and pooling mean or last.")
    vectors = []
    for text in texts:
        # Each token counts alike. In trained models the first one's state is many times the size of the others.
        states = _unit(Reading(model, text).states()[layer].numpy()[0])
        vectors.append(states.mean(0) if pooling == "mean" else states[-1])
    return Embeddings(_unit(np.stack(vectors)), list(map(str, texts)))


def _unit(rows: np.ndarray) -> np.ndarray:
    return np.asarray(rows / np.maximum(np.linalg.norm(rows, axis=-1, keepdims=True), 1e-30))
