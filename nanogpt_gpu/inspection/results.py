"""What a pass through a model shows, and how each is drawn."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING

import numpy as np

from nanogpt_gpu.errors import UserError
from nanogpt_gpu.inspection.pictures import AS_TEXT, Plottable, figure, inches_for, label_tokens, visible

if TYPE_CHECKING:
    from matplotlib.figure import Figure


@dataclass(frozen=True, repr=False, eq=False)
class Attention(Plottable):
    values: np.ndarray  # (layers, heads, queries, keys); each query's row sums to 1
    tokens: list[str]

    def __repr__(self) -> str:
        return f"Attention({len(self.values)} layers, {self.values.shape[1]} heads, {len(self.tokens)} tokens)"

    def plot(self, layer: int = 0, heads: Sequence[int] | None = None) -> "Figure":
        layers, count = self.values.shape[:2]
        heads = range(count) if heads is None else heads
        if not -layers <= layer < layers or not heads or not all(0 <= head < count for head in heads):
            raise UserError(f"The model has layers 0 to {layers - 1} and heads 0 to {count - 1}.")
        side = sum(inches_for(self.tokens))
        columns = min(len(heads), max(1, int(12 // side)), int(np.ceil(np.sqrt(len(heads)))))
        rows = -(-len(heads) // columns)
        picture = figure(columns * side + 1, rows * (side + 0.2))
        for place, head in enumerate(heads, 1):
            axes = picture.add_subplot(rows, columns, place)
            image = axes.imshow(self.values[layer, head], cmap="Blues", vmin=0, vmax=1)
            axes.set_title(f"layer {layer % layers}, head {head}", fontsize=10)
            label_tokens(axes, "x", self.tokens, "key: looked at")
            label_tokens(axes, "y", self.tokens, "query: looking")
        picture.colorbar(image, ax=picture.axes, label="share of the query's attention", shrink=0.8 / rows)
        return picture


@dataclass(frozen=True, repr=False, eq=False)
class HiddenStates(Plottable):
    values: np.ndarray  # (layers + 1, tokens, width): the residual stream after the embedding and after each block
    tokens: list[str]

    def __repr__(self) -> str:
        return f"HiddenStates({len(self.values) - 1} layers, {len(self.tokens)} tokens, width {self.values.shape[-1]})"

    def plot(self) -> "Figure":
        length, margin = inches_for(self.tokens)
        picture = figure(length + 2.6, max(2.0, 0.25 * len(self.values)) + margin)
        axes = picture.add_subplot()
        sizes = np.sqrt(np.mean(self.values**2, -1))
        scale = "log" if 0 < 20 * sizes.min() < sizes.max() else "linear"  # a trained model's first token stands out
        image = axes.imshow(sizes, norm=scale, aspect="auto", origin="lower")
        axes.set_yticks(range(len(self.values)), _stages(len(self.values)), fontsize=8)
        axes.set_ylabel("after")
        label_tokens(axes, "x", self.tokens, "token")
        picture.colorbar(image, label="root mean square")
        return picture


@dataclass(frozen=True, repr=False, eq=False)
class LogitLens(Plottable):
    values: np.ndarray  # (layers + 1, tokens, top): the largest probabilities, if the model ended at that stage
    ids: np.ndarray  # whose they are
    tokens: list[str]
    spell: Callable[[int], str]

    def __repr__(self) -> str:
        guesses = (repr(self.spell(i)) for i in self.ids[:, -1, 0])
        return f"LogitLens(after the last token, stage by stage: {', '.join(guesses)})"

    def plot(self, last: int = 24) -> "Figure":
        """The likeliest next token at each stage, for the `last` positions."""
        tokens, shares, ids = self.tokens[-last:], self.values[:, -last:, 0], self.ids[:, -last:, 0]
        guesses = [[visible(self.spell(i), 10) for i in row] for row in ids]
        cell = 0.2 + 0.085 * max(
            len(label) for row in (*guesses, [visible(token, 10) for token in tokens]) for label in row
        )
        picture = figure(cell * len(tokens) + 2.6, max(2.0, 0.3 * len(ids)) + 0.8)
        axes = picture.add_subplot()
        image = axes.imshow(shares, cmap="Blues", vmin=0, vmax=1, aspect="auto", origin="lower")
        for (stage, place), share in np.ndenumerate(shares):
            colour = "white" if share > 0.6 else "black"
            axes.text(place, stage, guesses[stage][place], ha="center", va="center", size=9, color=colour, **AS_TEXT)
        axes.set_yticks(range(len(ids)), _stages(len(ids)), fontsize=8)
        axes.set_ylabel("guess, after")
        label_tokens(axes, "x", tokens, "token just read", 10)
        axes.tick_params("x", labelrotation=0)
        picture.colorbar(image, label="its probability")
        return picture


@dataclass(frozen=True, repr=False, eq=False)
class NextTokens(Plottable):
    values: np.ndarray  # (vocabulary,) probabilities
    spell: Callable[[int], str]

    def top(self, count: int = 10) -> list[tuple[str, float]]:
        return [(self.spell(i), float(self.values[i])) for i in np.argsort(-self.values, kind="stable")[:count]]

    def __repr__(self) -> str:
        return f"NextTokens({', '.join(f'{token!r} {share:.1%}' for token, share in self.top(5))})"

    def plot(self, count: int = 10) -> "Figure":
        tokens, shares = zip(*self.top(count), strict=True)
        picture = figure(6, inches_for(tokens)[0] + 0.8)
        axes = picture.add_subplot()
        axes.bar_label(axes.barh(range(len(tokens)), shares), fmt="{:.1%}", padding=3, fontsize=8)
        axes.set(xlabel="probability", xlim=(0, 1.15 * shares[0]))
        axes.invert_yaxis()
        label_tokens(axes, "y", tokens, "next token")
        return picture


@dataclass(frozen=True, repr=False, eq=False)
class Embeddings(Plottable):
    values: np.ndarray  # (texts, width), each of length 1
    texts: list[str]

    def __repr__(self) -> str:
        return f"Embeddings({len(self.texts)} texts, width {self.values.shape[-1]})"

    @property
    def similarity(self) -> np.ndarray:
        """The cosine of each pair."""
        return np.asarray(self.values @ self.values.T)

    def plot(self) -> "Figure":
        length, margin = inches_for(self.texts, 32)
        picture = figure(length + margin + 1.6, length + margin + 0.4)
        axes = picture.add_subplot()
        image = axes.imshow(self.similarity, vmax=1)
        for which in "xy":
            label_tokens(axes, which, self.texts, "text", 32)
        picture.colorbar(image, label="cosine similarity")
        return picture


def _stages(count: int) -> list[str]:
    return ["embedding", *(f"block {layer}" for layer in range(count - 1))]
