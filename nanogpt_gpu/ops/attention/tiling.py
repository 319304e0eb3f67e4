"""How attention is cut into workgroups, from its shape and the device's limits.

A workgroup owns a block of rows and streams the other side past it. In the forward pass and for dq it
owns queries and streams keys; for dk and dv it owns keys and streams queries.
"""

from dataclasses import dataclass, replace
from functools import cache, lru_cache
from typing import Literal, TypeAlias

from nanogpt_gpu.ops.tiles import SLOT_BYTES, Accumulator, DirectTile, MatrixTile, NarrowedTile, PortableTile, Tile
from nanogpt_gpu.registry import ceil_div, power_of_two
from nanogpt_gpu.runtime.adapters import MatrixUnit
from nanogpt_gpu.runtime.gpu import Limits

Role: TypeAlias = Literal["forward", "queries", "keys"]
GROUPS_PER_CORE = 2  # fewer leave a core idle while one waits
SUMS_PER_THREAD = 128  # beyond this many f32, registers spill

# Largest first: rows owned, rows streamed at a time, workers.
# A matrix tile counts in fragments and its workers are subgroups.
MATRIX_TILES = [(4, 1, 4), (2, 1, 2), (1, 2, 2), (1, 1, 1)]
PORTABLE_TILES = [(32, 16, 64), (16, 16, 64), (8, 8, 64), (4, 8, 64)]
# Heads of 9 or 10 octets would give each worker eight of 32 rows, and leave almost half of them idle.
# These have as many teams of four rows as the workers can make.
ODD_HEAD_TILES = {9: [(56, 16, 128), (24, 16, 64)], 10: [(24, 16, 64)]}


@dataclass(frozen=True, eq=False)  # each exists once, and is looked up on every eager launch
class Tiling:
    threads: int
    score_sums: Accumulator
    result_sums: Accumulator
    own: tuple[Tile, ...]  # q, and backwards dy; or k and v
    streamed: tuple[Tile, ...]  # k and v; or q and dy
    scores: tuple[Tile, ...]  # own times streamed, in f32
    weights: tuple[Tile, ...]  # what the scores become, in their place, for the products that follow
    slots: int
    scratch: Tile | None = None  # for draining fragments at the end
    rescaling_scratch: Tile | None = None  # and while keys stream past
    unit: MatrixUnit | None = None

    @property
    def own_rows(self) -> int:
        return self.score_sums.rows

    @property
    def streamed_rows(self) -> int:
        return self.score_sums.columns

    @property
    def bytes(self) -> int:
        return self.slots * SLOT_BYTES + 8 * max(self.own_rows, self.streamed_rows) + 32  # and row statistics


@cache
def lay_out(role: Role, sizes: tuple[int, int, int], head_size: int, packed: bool, unit: MatrixUnit | None) -> Tiling:
    rows, columns, workers = sizes
    grain = max(unit.n, unit.k) if unit else 8
    if unit:
        rows, columns = rows * unit.m, columns * grain
        workers = max(workers, rows // unit.lanes)  # a thread for each row
    scores, result = (_share_out(rows, n, workers, unit) for n in (columns, ceil_div(head_size, grain) * grain))
    sides = 1 if role == "forward" else 2
    return _for_matrix_unit(scores, result, sides, unit) if unit else _portable(scores, result, sides, workers, packed)


def _portable(scores: Accumulator, result: Accumulator, sides: int, threads: int, packed: bool) -> Tiling:
    own = tuple(PortableTile(scores.rows, result.columns, packed, f"own_tile{i}") for i in range(sides))
    streamed = tuple(PortableTile(scores.columns, result.columns, False, f"streamed_tile{i}") for i in range(2))
    between = tuple(PortableTile(scores.rows, scores.columns, False, f"score_tile{i}") for i in range(sides))
    slots = sum(tile.slots for tile in (*own, *streamed, *between))
    return Tiling(threads, scores, result, own, streamed, between, between, slots)


@cache
def _unstaged(tiling: Tiling) -> Tiling:
    """A portable tiling that reads the streamed rows from memory. It is slow, but a large head fits 16 KiB."""
    streamed = tuple(DirectTile(tile.rows, tile.columns, False, f"direct{i}") for i, tile in enumerate(tiling.streamed))
    return replace(tiling, streamed=streamed, slots=tiling.slots - sum(tile.slots for tile in tiling.streamed))


def _for_matrix_unit(scores: Accumulator, result: Accumulator, sides: int, unit: MatrixUnit) -> Tiling:
    """Workgroup memory limits how many workgroups share a core, so all else fits where the loop's tiles lie."""
    k = MatrixTile(scores.columns, result.columns, True, 0)
    first = MatrixTile(scores.rows, scores.columns, False, 2 * k.slots)
    between = tuple(replace(first, start=first.start + i * first.slots) for i in range(sides))
    weights = tuple(NarrowedTile(tile.rows, tile.columns, True, tile.start) for tile in between)
    slots = first.start + sides * first.slots
    # The owned rows only pass through on their way to fragments, some columns at a time.
    widths = [width for width in range(result.columns, 0, -unit.k) if result.columns % width == 0]
    own = next(tile for width in widths if (tile := MatrixTile(scores.rows, width, True, 0)).slots <= slots)
    return Tiling(
        scores.down * scores.across * unit.lanes, scores, result, (own,) * sides, (k, replace(k, start=k.slots)),
        between, weights, slots, result.scratch(unit, 0, slots), result.scratch(unit, first.start, first.slots), unit,
    )  # fmt: skip


def _share_out(rows: int, columns: int, workers: int, unit: MatrixUnit | None) -> Accumulator:
    if unit:  # subgroups take whole rows while there are enough, since each holds its left operand
        down = min(workers, rows // unit.m)
        across = workers // down
        return Accumulator(rows, ceil_div(columns, across * unit.n) * across * unit.n, down, across)
    across = columns // 8
    return Accumulator(rows, columns, rows // power_of_two(ceil_div(rows, workers // across)), across)


@lru_cache(maxsize=1024)
def choose_tiling(
    role: Role, heads: int, rows: int, head_size: int, packed: bool, unit: MatrixUnit | None, limits: Limits
) -> Tiling:
    """The largest block that fits and keeps the GPU busy."""

    def fits(tiling: Tiling) -> bool:
        sums = tiling.result_sums.height * tiling.result_sums.width * (2 if role == "keys" else 1)
        return tiling.bytes <= limits.workgroup_bytes and sums <= SUMS_PER_THREAD * (unit.lanes if unit else 1)

    sizes = MATRIX_TILES if unit else ODD_HEAD_TILES.get(ceil_div(head_size, 8), []) + PORTABLE_TILES
    tilings = [lay_out(role, size, head_size, packed, unit) for size in sizes]
    usable = [t for t in tilings if fits(t)] or [t for t in tilings[-1:] if t.bytes <= limits.workgroup_bytes]
    if not usable:
        return choose_tiling(role, heads, rows, head_size, packed, None, limits) if unit else _unstaged(tilings[-1])
    for tiling in usable:
        busy = heads * ceil_div(rows, tiling.own_rows) >= GROUPS_PER_CORE * limits.cores and 2 * rows > tiling.own_rows
        if busy or tiling.own_rows <= 32:
            return tiling
    return usable[-1]
