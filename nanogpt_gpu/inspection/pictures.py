"""Figures that show themselves in a notebook, and tokens as labels that stay text."""

import io
import re
from collections.abc import Sequence
from functools import cache, partial
from importlib.util import find_spec
from typing import TYPE_CHECKING, Any

import numpy as np

from nanogpt_gpu.errors import UserError

if TYPE_CHECKING:
    from matplotlib.axes import Axes
    from matplotlib.figure import Figure

MOST_LABELS = 64  # along one axis; beyond that it is numbered
LONGEST_LABEL = 24
AS_TEXT: dict[str, Any] = {"parse_math": False, "usetex": False}  # or a `$` would start a formula


@cache
def can_plot() -> bool:
    return find_spec("matplotlib") is not None


def figure(width: float = 7, height: float = 4) -> "Figure":
    """A matplotlib figure, in inches. pyplot does not hold it, so it is freed like any object."""
    if not can_plot():
        raise UserError("Plots need matplotlib. Install it with `pip install matplotlib`.")
    from matplotlib.figure import Figure

    result = Figure(figsize=(width, height), layout="constrained")
    result._repr_png_ = partial(png, result)  # type: ignore[attr-defined]
    return result


def png(picture: "Figure") -> bytes:
    picture.savefig(buffer := io.BytesIO(), format="png", dpi=100)
    return buffer.getvalue()


class Plottable:
    """A result whose `values` are an array, and which a notebook shows as its plot."""

    values: np.ndarray

    def plot(self) -> "Figure":
        raise NotImplementedError

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> np.ndarray:
        return np.array(self.values, dtype, copy=copy)

    def _repr_png_(self) -> bytes | None:
        return png(self.plot()) if can_plot() else None


def visible(text: str, longest: int = LONGEST_LABEL) -> str:
    """`text` as a plot's label: a space at an end is ␣, a newline is \\n, and what no font draws is its code."""
    from matplotlib import rcParams
    from matplotlib.font_manager import FontProperties, findfont, get_font

    fonts = [get_font(findfont(FontProperties(family=[family]))) for family in rcParams["font.family"]]

    def shown(character: str) -> str:
        if character.isprintable() and any(font.get_char_index(ord(character)) for font in fonts):
            return character
        return character.encode("unicode_escape").decode()

    label = "".join(map(shown, re.sub(r"(?<!\S) | (?!\S)", "␣", text[: longest + 2]))) or "∅"
    return label if len(label) <= longest else label[: longest - 1] + "…"


def label_tokens(axes: "Axes", which: str, tokens: Sequence[str], title: str, longest: int = LONGEST_LABEL) -> None:
    """Name the positions along axis "x" or "y"."""
    axis = getattr(axes, f"{which}axis")
    if len(tokens) > MOST_LABELS:
        axis.set_label_text(f"{title} (position)")
        return
    labels = [visible(token, longest) for token in tokens]
    upright = which == "y" or max(map(len, labels)) <= 2
    axis.set_ticks(range(len(labels)), labels, rotation=0 if upright else 90, fontsize=9, **AS_TEXT)
    axis.set_label_text(title)


def inches_for(tokens: Sequence[str], longest: int = LONGEST_LABEL) -> tuple[float, float]:
    """How long an axis must be for these labels, and how much room they need beside it."""
    if len(tokens) > MOST_LABELS:
        return 4.0, 0.8
    return max(2.0, 0.19 * len(tokens)), 0.6 + 0.085 * max(len(visible(token, longest)) for token in tokens)
