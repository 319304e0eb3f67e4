"""Cross-entropy: log-sum-exp forwards, and EfficientScatterSub backwards, with no one-hot array."""

import numpy as np

from nanogpt_gpu.blocks import by_rows
from nanogpt_gpu.errors import UserError
from nanogpt_gpu.ops.arguments import mismatch, require_floats, require_ids
from nanogpt_gpu.ops.reducing import max_along, reduce_axis, sum_along
from nanogpt_gpu.ops.rows import RowLayout, row_layout
from nanogpt_gpu.ops.shards import rows_of, shards_of
from nanogpt_gpu.registry import fault_of, kernel, launch, run
from nanogpt_gpu.runtime.programs import THREADS, Program
from nanogpt_gpu.tape import Gradients, Needs, record, record_gradients
from nanogpt_gpu.tensors import Tensor

ROWS = Program("ops/cross_entropy.wgsl")
MEAN = Program("ops/cross_entropy_mean.wgsl")
SCATTER_SUB = Program("ops/scatter_sub.wgsl")
MOST_ROWS_FOR_ONE_GROUP = 1 << 16  # beyond this, further launches to sum the losses pay


def cross_entropy(logits: Tensor, labels: Tensor, *, ignore_index: int = -1, label_smoothing: float = 0.0) -> Tensor:
    """The mean loss, in nats, over the rows whose label is not `ignore_index`; 0 if there are none."""
    _check("cross_entropy", logits, labels, ignore_index)
    if not 0 <= label_smoothing <= 1:
        raise UserError(f"cross_entropy: label_smoothing must be from 0 to 1, not {label_smoothing}.")
    smoothing = float(label_smoothing)
    # Each row's `stats` are its largest logit, 1 / sum(exp(logit - largest)), its loss, and 1 if it counts.
    loss, count, stats = (logits.new(shape, packed_f16=False) for shape in ((), (), (logits.rows, 4)))
    run("CrossEntropy", (loss, count, stats), logits, labels, ignored=ignore_index, smoothing=smoothing)

    def backward(dy: Tensor, needs: Needs) -> Gradients:
        inputs = (logits, labels, dy, stats, count)
        return run("EfficientScatterSub", logits.new(), *inputs, ignored=ignore_index, smoothing=smoothing), None

    return record(loss, (logits, labels), backward)


def scatter_sub(probs: Tensor, labels: Tensor, dy: Tensor) -> Tensor:
    """`(probs - one_hot(labels)) * dy`, with one `dy` for each row. A row labelled -1 gives zeros."""
    _check("scatter_sub", probs, labels, -1)
    require_floats("scatter_sub", dy)
    if dy.shape != labels.shape:
        raise mismatch("scatter_sub", "dy needs one value for each label", labels=labels, dy=dy)
    out = run("EfficientScatterSub", probs.new(), probs, labels, dy, None, None, ignored=-1, smoothing=0.0)
    record_gradients([out], (probs, dy))
    return out


def _check(op: str, x: Tensor, labels: Tensor, ignored: int) -> None:
    require_floats(op, x)
    require_ids(op, "labels", labels, x.width, ignored)
    if x.ndim == 0 or labels.shape != x.shape[:-1]:
        raise mismatch(op, "each row needs one label", rows=x, labels=labels)


@kernel("CrossEntropy", "cpu")
def _cross_entropy_numpy(
    logits: np.ndarray, labels: np.ndarray, *, ignored: int, smoothing: float
) -> tuple[np.ndarray, ...]:
    @by_rows
    def stats_of(x: np.ndarray, labels: np.ndarray) -> np.ndarray:
        counted, peak = labels != ignored, max_along(x, -1)
        target, odds = np.take_along_axis(x, labels * counted, -1), x - peak
        total = sum_along(np.exp(odds, out=odds), -1)
        if smoothing:
            target = (1 - smoothing) * target + smoothing * x.mean(-1, keepdims=True)
        return np.hstack([peak, 1 / total, np.where(counted, np.log(total) + (peak - target), 0), counted])

    stats = stats_of(logits.reshape(labels.size, -1), labels.reshape(-1, 1))
    count = np.maximum(stats[:, 3].sum(), 1)
    return stats[:, 2].sum() / count, count, stats


@kernel("EfficientScatterSub", "cpu")
def _scatter_sub_numpy(
    x: np.ndarray,
    labels: np.ndarray,
    dy: np.ndarray,
    stats: np.ndarray | None,
    count: np.ndarray | None,
    *,
    ignored: int,
    smoothing: float,
) -> np.ndarray:
    """`x` holds probabilities or, given `stats`, logits; then `dy` is the gradient of the mean loss."""

    @by_rows
    def gradient(x: np.ndarray, labels: np.ndarray, dy: np.ndarray, stats: np.ndarray | None) -> np.ndarray:
        counted = labels.ravel() != ignored
        out: np.ndarray = x.copy() if stats is None else np.exp(x - stats[:, :1]) * stats[:, 1:2]
        if smoothing:
            out -= smoothing / x.shape[1]
        out[np.arange(len(x)), labels.ravel() * counted] -= 1 - smoothing
        out *= dy
        out[~counted] = 0
        return out

    dy = dy.reshape(-1, 1) if count is None else dy / count
    return gradient(x.reshape(labels.size, -1), labels.reshape(-1, 1), dy, stats)


def _params(x: Tensor, rows: range, labels: Tensor, ignored: int, smoothing: float) -> dict[str, float]:
    sizes = {"rows": len(rows), "first": rows.start, "width": x.width, "label_width": labels.width}
    return {**sizes, "ignored": int(ignored) % 2**32, "smoothing": smoothing}


@kernel("CrossEntropy", "webgpu")
def _cross_entropy_wgsl(
    loss: Tensor, count: Tensor, stats: Tensor, x: Tensor, labels: Tensor, *, ignored: int, smoothing: float
) -> None:
    layout = row_layout(x.width)
    for rows, shard in shards_of(x).items():
        launch(
            ROWS, layout.groups(len(rows)), {"x": shard, "labels": labels}, {"stats": stats, "fault": fault_of(x)},
            _params(x, rows, labels, ignored, smoothing), label="CrossEntropy", layout=layout,
        )  # fmt: skip
    if x.rows > MOST_ROWS_FOR_ONE_GROUP:
        stats = reduce_axis("sum", stats, 0)
    launch(
        MEAN, 1, {"stats": stats}, {"loss": loss, "count": count}, {"rows": stats.rows},
        label="CrossEntropy mean", layout=RowLayout(THREADS),
    )  # fmt: skip


@kernel("EfficientScatterSub", "webgpu")
def _scatter_sub_wgsl(
    out: Tensor,
    x: Tensor,
    labels: Tensor,
    dy: Tensor,
    stats: Tensor | None,
    count: Tensor | None,
    *,
    ignored: int,
    smoothing: float,
) -> None:
    layout = row_layout(x.width)
    for rows, shard in shards_of(x).items():
        launch(
            SCATTER_SUB, layout.groups(len(rows)),
            {"x": shard, "labels": labels, "dy": dy, "stats": stats, "count": count},
            {"out": rows_of(out, rows), "fault": fault_of(x)}, _params(x, rows, labels, ignored, smoothing),
            label="EfficientScatterSub", layout=layout,
        )  # fmt: skip
