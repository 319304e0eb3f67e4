"""Looking up rows of a table."""

import numpy as np

from nanogpt_gpu.ops.arguments import mismatch, require_floats, require_ids
from nanogpt_gpu.ops.matmul.operands import Affine, Projection, check_low_rank
from nanogpt_gpu.ops.reducing import reduce_wgsl
from nanogpt_gpu.ops.shards import rows_of, shards_of
from nanogpt_gpu.registry import ceil_div, fault_of, kernel, launch, power_of_two, run
from nanogpt_gpu.runtime.programs import THREADS, Program
from nanogpt_gpu.tape import Gradients, Needs, record
from nanogpt_gpu.tensors import Tensor, padded

FORWARD = Program("ops/embedding.wgsl")
BACKWARD = Program("ops/embedding_grad.wgsl")
BUSY_GROUPS = 4096
MOST_SHARED = 8  # rows that one workgroup sums in its registers


def embedding(table: Tensor | Affine, ids: Tensor, *, packed_f16: bool | None = None) -> Tensor:
    """`table[ids]`: (V, C) and (...) give (..., C), in the table's format unless `packed_f16` says."""
    if isinstance(table, Affine):
        return _affine_embedding(table, ids, packed_f16)
    require_floats("embedding", table)
    if table.ndim != 2:
        raise mismatch("embedding", "the table must be a matrix", table=table, ids=ids)
    require_ids("embedding", "ids", ids, len(table))
    y = run("Embedding", table.new((*ids.shape, table.width), packed_f16), table, ids)

    def backward(dy: Tensor, needs: Needs) -> Gradients:
        return run("EmbeddingGrad", needs.output(table), dy, ids, needs.addend(table), entries=len(table)), None

    return record(y, (table, ids), backward)


def _affine_embedding(table: Affine, ids: Tensor, packed_f16: bool | None) -> Tensor:
    y = embedding(table.weight.T if table.transposed else table.weight, ids, packed_f16=packed_f16)
    if table.low_rank is not None:
        check_low_rank("embedding", table.weight, table.low_rank)
        a, b, scale = table.low_rank
        a, b = (b.T, a.T) if table.transposed else (a, b)
        y = Projection("embedding", embedding(a, ids, packed_f16=y.packed_f16), Affine(b), scale).taped(residual=y)
    return y if table.bias is None else y + table.bias


@kernel("Embedding", "cpu", copies=True)
def _embedding_numpy(table: np.ndarray, ids: np.ndarray) -> np.ndarray:
    return table.take(ids, axis=0)


@kernel("EmbeddingGrad", "cpu")
def _embedding_grad_numpy(dy: np.ndarray, ids: np.ndarray, addend: np.ndarray | None, *, entries: int) -> np.ndarray:
    dtable = np.zeros((entries, dy.shape[-1]), dy.dtype) if addend is None else addend.copy()
    order, rows = np.argsort(ids, axis=None, kind="stable"), dy.reshape(ids.size, -1)
    used, starts, counts = np.unique(ids.ravel()[order], return_index=True, return_counts=True)
    for count in np.unique(counts):  # all the ids that occur equally often at once, which beats np.add.at and reduceat
        alike = counts == count
        dtable[used[alike]] += rows[order[starts[alike] + np.arange(count)[:, None]]].sum(0)
    return dtable


@kernel("Embedding", "webgpu")
def _embedding_wgsl(y: Tensor, table: Tensor, ids: Tensor) -> None:
    row_quads = padded(y.width) // 4
    params = {"quads": y.rows * row_quads, "row_quads": row_quads, "entries": len(table), "id_width": ids.width}
    for rows, shard in shards_of(table).items():
        launch(
            FORWARD, ceil_div(params["quads"], THREADS), {"table": shard, "ids": ids}, {"y": y, "fault": fault_of(y)},
            {**params, "first": rows.start, "count": len(rows)}, label="Embedding",
        )  # fmt: skip


@kernel("EmbeddingGrad", "webgpu")
def _embedding_grad_wgsl(dtable: Tensor, dy: Tensor, ids: Tensor, addend: Tensor | None, *, entries: int) -> None:
    for rows, shard in shards_of(dtable).items():
        _gather_rows(shard, rows, dy, ids, rows_of(addend, rows))


def _gather_rows(dtable: Tensor, rows: range, dy: Tensor, ids: Tensor, addend: Tensor | None) -> None:
    # A small vocabulary has few rows that each gather many tokens, so the tokens are cut into pieces.
    entries, row_quads = len(rows), padded(dy.width) // 4
    threads = min(THREADS, max(32, power_of_two(row_quads)))
    id_quads = ids.rows * padded(ids.width) // 4
    piece_quads = max(16, ceil_div(id_quads, ceil_div(BUSY_GROUPS, entries)))
    pieces, strips = ceil_div(id_quads, piece_quads), ceil_div(row_quads, threads)
    # Each workgroup reads all the ids, so those of a large vocabulary take several rows.
    owners = min(entries, power_of_two(max(2 * BUSY_GROUPS, ceil_div(entries, MOST_SHARED))))
    out = dtable if pieces == 1 else dy.new((pieces, *dtable.shape), packed_f16=False)
    params = {"entries": entries, "first": rows.start, "strips": strips, "row_quads": row_quads, "id_width": ids.width}
    launch(
        BACKWARD, pieces * owners * strips, {"dy": dy, "ids": ids, "addend": addend if pieces == 1 else None},
        {"out": out}, {**params, "id_quads": id_quads, "piece_quads": piece_quads, "owners": owners},
        label="EmbeddingGrad", threads=threads, share=ceil_div(entries, owners),
    )  # fmt: skip
    if pieces > 1:
        reduce_wgsl(dtable, out, addend, how="sum", axis=0)
