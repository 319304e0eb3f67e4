"""Adding to a tensor in place, which gathers the gradients of a batch's pieces with no second buffer."""

import numpy as np

from nanogpt_gpu.ops.shards import rows_of, shards_of
from nanogpt_gpu.registry import ceil_div, kernel, launch, run
from nanogpt_gpu.runtime.programs import THREADS, Program
from nanogpt_gpu.tensors import Tensor, padded

PROGRAM = Program("optim/accumulating.wgsl", access="octet")


def accumulate(total: Tensor, part: Tensor) -> None:
    for rows, shard in shards_of(total).items():
        run("Accumulate", (), shard, rows_of(part, rows))
    total.mark_changed()


@kernel("Accumulate", "cpu")
def _accumulate_numpy(total: np.ndarray, part: np.ndarray) -> tuple[()]:
    total += part
    return ()


@kernel("Accumulate", "webgpu")
def _accumulate_wgsl(total: Tensor, part: Tensor) -> None:
    octets = total.rows * padded(total.width) // 8
    launch(PROGRAM, ceil_div(octets, THREADS), {"part": part}, {"sum": total}, {"octets": octets}, label="Accumulate")
