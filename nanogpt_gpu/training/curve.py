"""The picture of a run's losses."""

from collections.abc import Mapping, Sequence
from pathlib import Path

from matplotlib.figure import Figure

from nanogpt_gpu.formats.files import replacing


def loss_figure(metrics: Sequence[Mapping[str, float]]) -> Figure:
    figure = Figure(figsize=(7, 4), layout="constrained")
    axes = figure.subplots()
    for key, label, style in (("train_loss", "training", "-"), ("val_loss", "held-out", "o-")):
        entries = [entry for entry in metrics if key in entry]
        axes.plot([entry["step"] for entry in entries], [entry[key] for entry in entries], style, label=label)
    axes.set(xlabel="step", ylabel="loss (nats a token)")
    axes.grid(alpha=0.3)
    axes.legend()
    return figure


def save_curve(metrics: Sequence[Mapping[str, float]], path: Path) -> None:
    with replacing(path) as draft:
        loss_figure(metrics).savefig(draft, dpi=120)
