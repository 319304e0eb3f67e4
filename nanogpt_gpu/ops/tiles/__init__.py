"""Products of tiles in workgroup memory: the inner loop of both matmul and attention.

portable.wgsl and matrix.wgsl give the same macros, one from core WGSL and one from subgroup matrices.
The classes here describe the layouts, and spell the addresses that those macros use.
"""

from dataclasses import dataclass

from nanogpt_gpu.runtime.adapters import MatrixUnit

SLOT_BYTES = 16  # the workgroup's memory is one array of vec4u, `tiles`


@dataclass(frozen=True)
class Tile:
    """A matrix in `tiles`, row by row as in its tensor, so that staging it never transposes.

    Workgroup memory serves eight slots at once if they fall in different banks. So rows are an odd
    number of slots apart. A portable thread owns eight rows or columns, so there every eighth row moves
    one slot more, and an f32 row holds the first halves of its octets and then the second halves.
    """

    start: int
    rows: int
    columns: int
    packed: bool
    portable: bool

    @property
    def octets(self) -> int:
        return self.columns // 8

    @property
    def stride(self) -> int:
        return self.octets * (1 if self.packed else 2) + 1

    @property
    def end(self) -> int:
        return self.start + self.offset(self.rows, 0)

    @property
    def octet_step(self) -> int:
        return 1 if self.packed or self.portable else 2

    def offset(self, row: int, column: int) -> int:
        """The slots from an element to the one `row` down and `column` across."""
        second_half = 0 if self.packed or column % 8 < 4 else self.octets if self.portable else 1
        return row * self.stride + (row // 8 if self.portable else 0) + column // 8 * self.octet_step + second_half

    def at(self, row: str, octet: str) -> str:
        skew = f" + ({row}) / 8" if self.portable else ""
        return f"{self.start}u + ({row}) * {self.stride}{skew} + ({octet}) * {self.octet_step}"

    def quad(self, at: str, row: int, column: int) -> str:
        slot = f"tiles[{at} + {self.offset(row, column)}]"
        return f"unpack_quad({slot}.{'zw' if column % 8 else 'xy'})" if self.packed else f"bitcast<vec4f>({slot})"

    def load(self, at: str) -> str:
        return f"Octet({self.quad(at, 0, 0)}, {self.quad(at, 0, 4)})"

    def store(self, at: str, octet: str) -> str:
        if self.packed:
            return f"tiles[{at}] = pack_octet({octet});"
        return " ".join(f"tiles[{at} + {self.offset(0, 4 * h)}] = bitcast<vec4u>({octet}[{h}]);" for h in (0, 1))


@dataclass(frozen=True)
class Accumulator:
    """A matrix of f32 sums in registers, shared out among `down` by `across` threads, or subgroups."""

    rows: int
    columns: int
    down: int
    across: int

    @property
    def height(self) -> int:
        return self.rows // self.down

    @property
    def width(self) -> int:
        return self.columns // self.across

    def scratch(self, start: int, unit: MatrixUnit | None) -> Tile:
        """Where fragments, whose elements no thread can reach, pass through: a row of them at a time."""
        return Tile(start, self.down * unit.m if unit else 0, self.columns, packed=False, portable=False)
