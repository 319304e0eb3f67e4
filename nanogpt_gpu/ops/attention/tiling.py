"""How attention is cut into workgroups, from its shape and the device's limits.

A workgroup owns a block of rows and streams the other side past it. In the forward pass and for dq it
owns queries and streams keys; for dk and dv it owns keys and streams queries.
"""

from dataclasses import dataclass
from functools import lru_cache
from typing import Literal, TypeAlias

from nanogpt_gpu.errors import UserError
from nanogpt_gpu.ops.tiles import SLOT_BYTES, Accumulator, Tile
from nanogpt_gpu.registry import ceil_div
from nanogpt_gpu.runtime.adapters import MatrixUnit

Role: TypeAlias = Literal["forward", "queries", "keys"]
BUSY_GROUPS = 256
SUMS_PER_THREAD = 128  # beyond this many f32, registers spill

# Largest first: rows owned, rows streamed at a time, workers.
# A matrix tile counts in fragments and its workers are subgroups.
MATRIX_TILES = {
    "forward": [(8, 2, 4), (4, 2, 4), (2, 2, 2), (1, 2, 2), (1, 1, 1)],
    "queries": [(4, 2, 4), (2, 2, 2), (1, 2, 2), (1, 1, 1)],
    "keys": [(4, 2, 4), (2, 2, 2), (1, 2, 2), (1, 1, 1)],
}
_SMALL = [(32, 32, 64), (32, 16, 64), (16, 16, 64), (8, 8, 64), (4, 8, 64)]
PORTABLE_TILES = {
    "forward": [(64, 32, 64), *_SMALL],
    "queries": [(64, 32, 128), (64, 16, 64), *_SMALL],
    "keys": [(64, 32, 128), (64, 16, 64), *_SMALL],
}


@dataclass(frozen=True)
class Tiling:
    threads: int
    own: tuple[Tile, ...]  # q, and backwards dy; or k and v
    streamed: tuple[Tile, ...]  # k and v; or q and dy
    scores: tuple[Tile, ...]  # own times streamed, in f32
    weights: tuple[Tile, ...]  # what the scores become, for the products that follow
    score_sums: Accumulator
    result_sums: Accumulator
    scratch: Tile  # lies over tiles that are idle when it is used
    slots: int

    @property
    def own_rows(self) -> int:
        return self.score_sums.rows

    @property
    def streamed_rows(self) -> int:
        return self.score_sums.columns

    @property
    def bytes(self) -> int:
        return self.slots * SLOT_BYTES + 8 * max(self.own_rows, self.streamed_rows) + 32  # and row statistics


def lay_out(role: Role, sizes: tuple[int, int, int], head_size: int, packed: bool, unit: MatrixUnit | None) -> Tiling:
    rows, columns, workers = sizes
    grain = max(unit.n, unit.k) if unit else 8
    if unit:
        rows, columns = rows * unit.m, columns * grain
    result_sums = _share_out(rows, ceil_div(head_size, grain) * grain, workers, unit)
    features, sides, end = result_sums.columns, 1 if role == "forward" else 2, 0

    def place(count: int, height: int, width: int, packed: bool) -> tuple[Tile, ...]:
        nonlocal end
        tiles = []
        for _ in range(count):
            tiles.append(Tile(end, height, width, packed, portable=unit is None))
            end = tiles[-1].end
        return tuple(tiles)

    own = place(sides, rows, features, packed)
    end = 0 if unit else end  # held in fragments, the owned rows need their tiles only at the start
    streamed = place(2, columns, features, packed and (unit is not None or role != "forward"))
    weights = place(2 if role == "keys" else 1, rows, columns, True) if unit else ()
    scores = place(sides, rows, columns, False)
    scratch = result_sums.scratch(scores[0].start if role == "forward" else 0, unit)
    threads = workers * (unit.lanes if unit else 1)
    score_sums, slots = _share_out(rows, columns, workers, unit), max(end, own[-1].end, scratch.end)
    return Tiling(threads, own, streamed, scores, weights or scores, score_sums, result_sums, scratch, slots)


def _share_out(rows: int, columns: int, workers: int, unit: MatrixUnit | None) -> Accumulator:
    if unit:  # subgroups take whole rows while there are enough, since each holds its left operand
        down = min(workers, rows // unit.m)
        across = workers // down
        return Accumulator(rows, ceil_div(columns, across * unit.n) * across * unit.n, down, across)
    across = columns // 8
    return Accumulator(rows, columns, min(rows, 1 << ((workers // across).bit_length() - 1)), across)


@lru_cache(maxsize=1024)
def choose_tiling(
    role: Role, heads: int, rows: int, head_size: int, packed: bool, unit: MatrixUnit | None, workgroup_bytes: int
) -> Tiling:
    """The largest block that fits and keeps the GPU busy."""

    def fits(tiling: Tiling) -> bool:
        sums = tiling.result_sums.height * tiling.result_sums.width * (2 if role == "keys" else 1)
        return tiling.bytes <= workgroup_bytes and sums <= SUMS_PER_THREAD * (unit.lanes if unit else 1)

    sizes = (MATRIX_TILES if unit else PORTABLE_TILES)[role]
    tilings = [lay_out(role, size, head_size, packed, unit) for size in sizes]
    usable = [t for t in tilings if fits(t)] or [t for t in tilings[-1:] if t.bytes <= workgroup_bytes]
    if not usable:
        raise UserError(f"attention: heads of {head_size} features need more workgroup memory than this GPU has.")
    for tiling in usable:
        busy = heads * ceil_div(rows, tiling.own_rows) >= BUSY_GROUPS and 2 * rows > tiling.own_rows
        if busy or tiling.own_rows <= 32:
            return tiling
    return usable[-1]
