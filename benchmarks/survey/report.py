"""The results, as Markdown."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass

HEADING = (
    "| Gap | What | Input | ms | Peer, ms | Floor, ms | Times the floor | MiB | Memory's growth |\n"
    "| ---: | --- | --- | ---: | ---: | ---: | ---: | ---: | ---: |"
)


@dataclass(frozen=True)
class Row:
    name: str
    input: str
    is_small: bool
    seconds: float
    peer: float | None = None
    floor: float | None = None  # for an entry point, ten times its time on a tenth of the input
    peak_bytes: int | None = None
    memory_growth: float | None = None  # over the same on a tenth of the input

    @property
    def gap(self) -> float:
        return self.seconds / (self.peer or self.floor or float("inf"))

    def __str__(self) -> str:
        times = [x and f"{x * 1e3:,.4f}" for x in (self.seconds, self.peer, self.floor)]
        cells = [self.gap and f"{self.gap:.2f}", self.name, self.input, *times]
        cells += [self.floor and f"{self.seconds / self.floor:,.2f}"]
        cells += [self.peak_bytes and f"{self.peak_bytes / 2**20:,.1f}"]
        cells += [self.memory_growth and f"{self.memory_growth:.1f}"]
        return f"| {' | '.join(cell or '' for cell in cells)} |"


class Report:
    def __init__(self) -> None:
        self.rows: list[Row] = []
        self.notes: list[str] = []
        self.failures: list[str] = []

    def add(self, row: Row) -> None:
        self.rows.append(row)
        print(row, flush=True)

    @contextmanager
    def surviving(self, name: str) -> Iterator[None]:
        try:
            yield
        except Exception as error:
            self.failures.append(f"FAILED {name}: {type(error).__name__}: {error}")
            print(self.failures[-1], flush=True)

    def tables(self, most: int | None = None) -> str:
        """Small inputs stand apart, since their time is the host's and says nothing of a kernel."""
        ranked, lines = sorted(self.rows, key=lambda row: -row.gap), []
        for title, is_small in (("Large inputs", False), ("Small inputs", True)):
            if rows := [str(row) for row in ranked if row.is_small == is_small][:most]:
                lines += [f"## {title}", "", HEADING, *rows, ""]
        return "\n".join(lines + self.notes + self.failures)
