"""Products of tiles in workgroup memory: the inner loop of both matmul and attention.

portable.wgsl and matrix.wgsl give the same macros, one from core WGSL and one from subgroup matrices.
The classes here describe the layouts, and spell the addresses that those macros use.

A tile lies row by row as in its tensor, so staging it never transposes. Its unit is a slot, a vec4u.
Workgroup memory serves eight slots at once if they fall in different banks, so rows are an odd
number of slots apart.
"""

from abc import ABC, abstractmethod
from dataclasses import dataclass

from nanogpt_gpu.runtime.adapters import MatrixUnit

SLOT_BYTES = 16


@dataclass(frozen=True)
class Tile(ABC):
    """`row` and `octet` are WGSL expressions; `down` and `across` add known rows and columns to them."""

    rows: int
    columns: int
    packed: bool

    @property
    def octets(self) -> int:
        return self.columns // 8

    @property
    def stride(self) -> int:
        return self.octets * (1 if self.packed else 2) | 1

    @property
    @abstractmethod
    def slots(self) -> int: ...

    @abstractmethod
    def slot(self, row: str, octet: str, down: int = 0, across: int = 0) -> str: ...

    def quad(self, row: str, octet: str, down: int = 0, across: int = 0) -> str:
        slot = self.slot(row, octet, down, across)
        return f"unpack_quad({slot}.{'zw' if across % 8 else 'xy'})" if self.packed else f"bitcast<vec4f>({slot})"

    def load(self, row: str, octet: str, down: int = 0) -> str:
        return f"Octet({self.quad(row, octet, down)}, {self.quad(row, octet, down, 4)})"

    def store(self, value: str, row: str, octet: str, down: int = 0) -> str:
        if self.packed:
            return f"{self.slot(row, octet, down)} = pack_octet({value});"
        return " ".join(f"{self.slot(row, octet, down, 4 * h)} = bitcast<vec4u>({value}[{h}]);" for h in (0, 1))


@dataclass(frozen=True)
class PortableTile(Tile):
    """A variable of its own, in bands of eight rows.

    Nested arrays keep the inner loop's indices constant, so that it carries no bounds checks. A thread
    owns eight rows or columns, so each band moves one more slot on, and an f32 row holds the first
    halves of its octets and then the second halves: either way, neighbouring threads change bank.
    """

    name: str

    @property
    def slots(self) -> int:
        return -(-self.rows // 8) * (min(8, self.rows) * self.stride + 1)

    @property
    def declaration(self) -> str:
        band = (
            f"struct Band_{self.name} {{ rows: array<array<vec4u, {self.stride}>, {min(8, self.rows)}>, skew: vec4u }}"
        )
        return f"{band}\nvar<workgroup> {self.name}: array<Band_{self.name}, {-(-self.rows // 8)}>;"

    def slot(self, row: str, octet: str, down: int = 0, across: int = 0) -> str:
        column = across // 8 + (self.octets if across % 8 and not self.packed else 0)
        return f"{self.name}[({row}) / 8 + {down // 8}].rows[(({row}) & 7) | {down % 8}][{octet} + {column}]"


@dataclass(frozen=True)
class DirectTile(Tile):
    """No tile at all, for when none fits: the loop reads the tensor itself, through the kernel's function `name`."""

    name: str

    @property
    def slots(self) -> int:
        return 0

    @property
    def declaration(self) -> str:
        return ""

    def slot(self, row: str, octet: str, down: int = 0, across: int = 0) -> str:
        return f"bitcast<vec4u>({self.name}({row} + {down}, {octet} + {across // 8})[{across // 4 % 2}])"

    def store(self, value: str, row: str, octet: str, down: int = 0) -> str:
        return ""


@dataclass(frozen=True)
class MatrixTile(Tile):
    """Part of the one flat array, `tiles`, that fragments load from. Tiles used at different times overlap."""

    start: int

    @property
    def slots(self) -> int:
        return self.rows * self.stride

    def index(self, row: str, octet: str, down: int = 0, across: int = 0) -> str:
        step, known = (1, across // 8) if self.packed else (2, across // 4)
        return f"({row}) * {self.stride} + ({octet}) * {step} + {self.start + down * self.stride + known}u"

    def slot(self, row: str, octet: str, down: int = 0, across: int = 0) -> str:
        return f"tiles[{self.index(row, octet, down, across)}]"


@dataclass(frozen=True)
class NarrowedTile(MatrixTile):
    """A packed tile written over the f32 tile that it is computed from.

    Each octet takes one of its own two slots there, so no thread overwrites what another has yet to
    read: an even octet the second, an odd one the first. That leaves a fragment's two side by side.
    """

    @property
    def stride(self) -> int:
        return 2 * self.octets + 1

    def index(self, row: str, octet: str, down: int = 0, across: int = 0) -> str:
        octet = f"({octet} + {across // 8})"
        return f"({row}) * {self.stride} + 2 * {octet} + 1 - {octet} % 2 + {self.start + down * self.stride}u"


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

    def scratch(self, unit: MatrixUnit, start: int, room: int) -> MatrixTile:
        """Where fragments, whose elements no thread can reach, pass through: as many at a time as fit `room`."""
        widths = [width for width in range(self.width, 0, -unit.n) if self.width % width == 0]
        tiles = [MatrixTile(self.down * unit.m, self.across * width, False, start) for width in widths]
        return next((tile for tile in tiles if tile.slots <= room), tiles[-1])
