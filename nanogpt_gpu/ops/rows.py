"""How kernels that work along rows share them among threads. rows.wgsl is the other half."""

from functools import lru_cache
from typing import NamedTuple

from nanogpt_gpu.registry import ceil_div, power_of_two
from nanogpt_gpu.runtime.programs import THREADS
from nanogpt_gpu.tensors import padded

QUADS_PER_LANE = 4  # loads in flight for each thread
FEWEST_LANES = 8  # neighbours that read together, so that a request covers 64 bytes or more


class RowLayout(NamedTuple):
    lanes: int  # threads that share a row
    turns: int = 1  # quads for each of them
    exact: bool = False  # no lane runs past the row, so no test stands between one load and the next

    def groups(self, rows: int) -> int:
        return ceil_div(rows * self.lanes, THREADS)


@lru_cache
def row_layout(width: int) -> RowLayout:
    quads = padded(width) // 4
    lanes = min(THREADS, power_of_two(max(min(quads, FEWEST_LANES), ceil_div(quads, QUADS_PER_LANE))))
    return RowLayout(lanes, ceil_div(quads, lanes), quads % lanes == 0)
