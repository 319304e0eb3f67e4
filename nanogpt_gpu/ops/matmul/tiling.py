"""How a product is cut into workgroups, from its shape and the device's limits."""

from dataclasses import dataclass
from functools import cache
from typing import NamedTuple

from nanogpt_gpu.ops.reducing import BUSY_THREADS
from nanogpt_gpu.ops.tiles import SLOT_BYTES, Accumulator, MatrixTile, PortableTile, Tile
from nanogpt_gpu.registry import ceil_div, power_of_two
from nanogpt_gpu.runtime.adapters import MatrixUnit
from nanogpt_gpu.runtime.gpu import Limits
from nanogpt_gpu.runtime.programs import THREADS
from nanogpt_gpu.tensors import padded

FILL_DEPTH = 64  # starting and finishing a tile costs about as much as this much more of the inner dimension
SHORTEST_PIECE = 128  # of the inner dimension
LAUNCH_SECONDS, BYTES_PER_SECOND = 5e-6, 3e12  # what adding pieces costs, on the GPU that gave the speeds below


class Candidate(NamedTuple):
    """A tile. With a matrix unit its sizes count in fragments, and its workers are subgroups."""

    rows: int
    columns: int
    depth: int
    workers_down: int
    workers_across: int
    residents: int = 1  # how many such workgroups share a core
    speed: float = 1.0  # TFLOP/s for one core full of them


# Measured on an H200, whose Vulkan driver gives each core only 48 KiB of workgroup memory in all.
# Two small workgroups that hide each other's waits then beat one that is double-buffered.
MATRIX_TILES = [
    Candidate(8, 8, 2, 2, 2, residents=2, speed=1.9),
    Candidate(8, 12, 4, 2, 4, residents=1, speed=1.8),
    Candidate(4, 8, 2, 1, 4, residents=3, speed=1.5),
    Candidate(4, 4, 4, 2, 2, residents=2, speed=1.2),
    Candidate(2, 2, 8, 2, 2, residents=2, speed=0.6),
]
PORTABLE_TILES = [
    Candidate(128, 128, 16, 16, 16, residents=1, speed=0.32),
    Candidate(128, 64, 16, 16, 8, residents=3, speed=0.30),
    Candidate(64, 64, 16, 16, 8, residents=4, speed=0.27),
    Candidate(32, 32, 32, 16, 4, residents=4, speed=0.16),
]


@dataclass(frozen=True, eq=False)  # each exists once, and is looked up on every eager launch
class Tiling:
    sums: Accumulator
    a: Tile
    b: Tile
    scratch: Tile | None
    depth: int
    threads: int

    @property
    def slots(self) -> int:
        return max(self.a.slots + self.b.slots, self.scratch.slots if self.scratch else 0)


@cache
def lay_out(candidate: Candidate, transpose_a: bool, transpose_b: bool, unit: MatrixUnit | None) -> Tiling:
    rows, columns, depth, down, across = candidate[:5]
    if unit:
        rows, columns, depth = rows * unit.m, columns * unit.n, depth * unit.k
    a_rows, a_columns = (depth, rows) if transpose_a else (rows, depth)
    b_rows, b_columns = (columns, depth) if transpose_b else (depth, columns)
    sums = Accumulator(rows, columns, down, across)
    if unit:
        a = MatrixTile(a_rows, a_columns, True, 0)
        b = MatrixTile(b_rows, b_columns, True, a.slots)
        return Tiling(sums, a, b, sums.scratch(unit, 0, a.slots + b.slots), depth, down * across * unit.lanes)
    # These hold f32, so that each element is unpacked once and not by every thread that uses it.
    left = PortableTile(a_rows, a_columns, False, "a_tile")
    right = PortableTile(b_rows, b_columns, False, "b_tile")
    return Tiling(sums, left, right, None, depth, down * across)


def choose_tiling(
    shape: tuple[int, int, int, int],
    transposes: tuple[bool, bool],
    may_split: bool,
    unit: MatrixUnit | None,
    limits: Limits,
) -> tuple[Tiling, int]:
    """The tile, and the number of pieces of the inner dimension, that should finish first."""
    batch, m, n, k = shape

    def seconds(candidate: Candidate, tiling: Tiling, pieces: int) -> float:
        rows, columns = tiling.sums.rows, tiling.sums.columns
        groups = batch * pieces * ceil_div(m, rows) * ceil_div(n, columns)
        full_waves, left_over = divmod(ceil_div(groups, limits.cores), candidate.residents)
        waves = full_waves + (0.35 + 0.65 * left_over / candidate.residents if left_over else 0)
        depth = ceil_div(k, pieces * tiling.depth) * tiling.depth + FILL_DEPTH
        multiplying = waves * candidate.residents * 2 * rows * columns * depth / (candidate.speed * 1e12)
        return multiplying + (LAUNCH_SECONDS + 8 * pieces * m * n / BYTES_PER_SECOND if pieces > 1 else 0)

    most_pieces = (
        min(k // SHORTEST_PIECE, limits.cores, limits.binding_bytes // (4 * m * padded(n))) if may_split else 1
    )
    options = [
        (candidate, tiling, pieces)
        for candidate in (MATRIX_TILES if unit else PORTABLE_TILES)
        if (tiling := lay_out(candidate, *transposes, unit)).slots * SLOT_BYTES <= limits.workgroup_bytes
        and tiling.threads <= THREADS
        for pieces in range(1, max(1, most_pieces) + 1)
    ]
    return min(options, key=lambda option: seconds(*option))[1:]


def vector_threads(n: int, k: int, transpose_b: bool) -> tuple[int, int]:
    """For vector.wgsl: the lanes that share each octet of the result, and the threads of a workgroup."""
    lanes = min(128, power_of_two(ceil_div(k, 8)))
    if not transpose_b:  # lanes read different rows of b, so with fewer of them more neighbours read together
        lanes = min(lanes, max(8, power_of_two(BUSY_THREADS // ceil_div(n, 8))))
    return lanes, max(64, 2 * lanes)
