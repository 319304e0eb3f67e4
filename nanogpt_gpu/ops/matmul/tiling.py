"""How a product is cut into workgroups, from its shape and the device's limits."""

from dataclasses import dataclass
from functools import lru_cache

from nanogpt_gpu.ops.tiles import SLOT_BYTES, Accumulator, MatrixTile, PortableTile, Tile
from nanogpt_gpu.registry import ceil_div
from nanogpt_gpu.runtime.adapters import MatrixUnit

BUSY_GROUPS = 256  # WebGPU does not say how many cores a GPU has; this fills the largest
SHORTEST_PIECE = 512  # of the inner dimension; below it, adding the pieces costs more than they save

# Largest first: rows, columns, depth, workers down, workers across, stages.
# A matrix tile counts in fragments and its workers are subgroups.
MATRIX_TILES = [(8, 8, 2, 2, 4, 1), (8, 4, 2, 2, 2, 1), (4, 4, 4, 2, 2, 1), (2, 4, 4, 2, 2, 1), (2, 2, 8, 2, 2, 1)]
PORTABLE_TILES = [
    (128, 128, 16, 16, 16, 1),
    (128, 64, 16, 16, 8, 1),
    (64, 64, 16, 16, 8, 1),
    (32, 32, 32, 8, 4, 1),
]


@dataclass(frozen=True)
class Tiling:
    sums: Accumulator
    a: Tile
    b: Tile
    scratch: Tile | None
    depth: int
    stages: int  # with two, a tile is staged while the one before is still read, which saves a barrier
    threads: int

    @property
    def slots(self) -> int:
        return max(self.a.slots + self.b.slots, self.scratch.slots if self.scratch else 0)


def lay_out(sizes: tuple[int, ...], transpose_a: bool, transpose_b: bool, unit: MatrixUnit | None) -> Tiling:
    rows, columns, depth, down, across, stages = sizes
    if unit:
        rows, columns, depth = rows * unit.m, columns * unit.n, depth * unit.k
    a_rows, a_columns = (depth, rows) if transpose_a else (rows, depth)
    b_rows, b_columns = (columns, depth) if transpose_b else (depth, columns)
    sums = Accumulator(rows, columns, down, across)
    if unit:
        a = MatrixTile(stages * a_rows, a_columns, True, 0)
        b = MatrixTile(stages * b_rows, b_columns, True, a.slots)
        return Tiling(sums, a, b, sums.scratch(unit, 0, a.slots + b.slots), depth, stages, down * across * unit.lanes)
    # These hold f32, so that each element is unpacked once and not by every thread that uses it.
    left = PortableTile(stages * a_rows, a_columns, False, "a_tile")
    right = PortableTile(stages * b_rows, b_columns, False, "b_tile")
    return Tiling(sums, left, right, None, depth, stages, down * across)


@lru_cache(maxsize=1024)
def choose_tiling(
    shape: tuple[int, int, int, int],
    transposes: tuple[bool, bool],
    may_split: bool,
    unit: MatrixUnit | None,
    workgroup_bytes: int,
) -> tuple[Tiling, int]:
    """The largest tile that keeps the GPU busy, and into how many pieces to cut the inner dimension."""
    batch, m, n, k = shape
    tilings = [lay_out(sizes, *transposes, unit) for sizes in (MATRIX_TILES if unit else PORTABLE_TILES)]
    for tiling in (t for t in tilings if t.slots * SLOT_BYTES <= workgroup_bytes):
        rows, columns = tiling.sums.rows, tiling.sums.columns
        groups = batch * ceil_div(m, rows) * ceil_div(n, columns)
        pieces = max(1, min(BUSY_GROUPS // groups, k // SHORTEST_PIECE)) if may_split else 1
        choice = tiling, pieces
        mostly_used = batch * m * n >= 0.7 * groups * rows * columns
        if mostly_used and groups * pieces >= 0.7 * BUSY_GROUPS:
            break
    return choice
