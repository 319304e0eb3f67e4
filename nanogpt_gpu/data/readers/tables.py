"""Records from CSV and TSV, as programs and spreadsheets write them."""

import csv
import re
from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from itertools import chain, islice
from typing import Any

from nanogpt_gpu.data.readers import limits
from nanogpt_gpu.data.readers.fields import named_fields
from nanogpt_gpu.data.readers.files import File, text_of
from nanogpt_gpu.data.wording import counted
from nanogpt_gpu.errors import UserError

SEPARATORS = ",;\t|"
ONE_COLUMN = "\0"  # a separator that no text holds
DECLARED_SEPARATOR = re.compile(r'"?sep=(.)"?[,;\t]*\n', re.IGNORECASE)  # Excel's first line
OPENING_FENCE = re.compile(r"(```+) *\w*\s*")  # Markdown's, as copied from a page or a chat
SAMPLE_ROWS, MOST_TITLE_ROWS, SHORT_PREAMBLE = 100, 20, 5
SENTENCE_WORDS = 4
NAME = re.compile(r"(?!\d)[\w .-]{0,24}")
HEADING = re.compile(r"(.*[ _])?(name|word|title|label|term|item|value|line)s?|0", re.IGNORECASE)  # pandas writes 0
NOT_A_NAME = re.compile(r"[-+]?\d[\d\W]*|.*:")  # a number or a date, or a label as in "Exported:"


@dataclass(frozen=True)
class Layout:
    separator: str
    header: int | None  # among the rows that are not blank
    merit: tuple[bool, float, int]


def table_records(file: File, field: str | None, note: Callable[[str], None]) -> Iterator[dict[str, Any]]:
    csv.field_size_limit(max(csv.field_size_limit(), limits.RECORD))
    quoted = file.suffix != ".tsv" or _quotes_are_paired(file)
    with text_of(file) as text:
        lines = text.lines()
        first = next(lines, "")
        declared, fence = DECLARED_SEPARATOR.fullmatch(first), OPENING_FENCE.fullmatch(first)
        lines_above = 1 if declared or fence else 0
        sample = [first][lines_above:] + _sample(lines)
        separators = declared[1] if declared else "\t" * (file.suffix == ".tsv") + SEPARATORS
        layout = max((_layout(sample, separator, quoted, field) for separator in separators), key=lambda it: it.merit)
        if layout.header is None:
            raise UserError(f"{file.name} has no header. Add a first row that names the columns, such as `text`.")
        titles = list(islice(_rows(sample, layout.separator, quoted), layout.header))
        title_lines = titles[-1][0] if titles else 0
        if titles:
            note(f"Skipped {counted(len(titles), 'row')} above the header")
        rows = _rows(chain(sample[title_lines:], lines), layout.separator, quoted, strict=True)
        top = _first_rows(sample[title_lines:], layout.separator, quoted) or []
        if fence:
            rows = (row for row in rows if row[1] != [fence[1]])
            top = [cells for cells in top if cells != [fence[1]]]
        if top and _is_a_record(top[0], top[1:], field):
            note("Read the first row as a record, since it does not look like a header")
            rows = chain([(0, [f"column {i + 1}" for i in range(max(map(len, top)))])], rows)
        line = start = 1 + lines_above + title_lines  # `line` is where the next row starts
        try:
            read, header = next(rows, (0, list[str]()))
            line, names = start + read, _distinct(header)
            blanks = dict.fromkeys(names, "")  # so that the first record shows every field
            for read, cells in rows:
                if len(cells) > len(header):
                    raise UserError(
                        f"{file.name} has {len(cells)} cells at line {start + read - 1:,}, but its header has "
                        f"{len(header)}. Put quotes around a text that holds {layout.separator!r}, or name the column."
                    )
                if cells != header:  # as it is where files have been joined
                    yield blanks | dict(zip(names, cells, strict=False))
                    blanks = {}
                line = start + read
        except csv.Error as error:
            if "limit" in str(error):
                raise limits.record_too_long(file.name, line) from None
            raise UserError(
                f"{file.name} has a stray or unclosed quote in the row at line {line:,}. Inside a quoted cell, write "
                'a quote twice: "".'
            ) from None


def _rows(lines: Iterable[str], separator: str, quoted: bool, strict: bool = False) -> Iterator[tuple[int, list[str]]]:
    """The rows that are not blank, without empty cells at their ends, each after the count of lines read."""
    quoting: Any = csv.QUOTE_MINIMAL if quoted else csv.QUOTE_NONE
    reader = csv.reader(lines, delimiter=separator, quoting=quoting, skipinitialspace=True, strict=strict)
    for row in reader:
        cells = [cell.removeprefix("\ufeff").strip() for cell in row]
        while cells and not cells[-1]:
            cells.pop()
        if cells:
            yield reader.line_num, cells


def _first_rows(sample: list[str], separator: str, quoted: bool) -> list[list[str]] | None:
    """None if they cannot be parsed. Reading the whole table then says why, and where."""
    try:
        return [cells for _, cells in islice(_rows(sample, separator, quoted), SAMPLE_ROWS)]
    except csv.Error:
        return None


def _sample(lines: Iterator[str]) -> list[str]:
    sample, size = [], 0
    for line in lines:
        sample.append(line)
        size += len(line)
        if len(sample) > 10 * SAMPLE_ROWS or size > limits.RECORD // 32:
            break
    return sample


def _layout(sample: list[str], separator: str, quoted: bool, field: str | None) -> Layout:
    """Where the header is if this is the separator, and how well the rows bear that out."""
    if (rows := _first_rows(sample, separator, quoted)) is None:
        return Layout(separator, 0, (False, 0, 0))
    rows = rows or [[]]
    width = max(Counter(map(len, rows)).items(), key=lambda pair: pair[::-1])[0]
    top = list(enumerate(rows[:MOST_TITLE_ROWS]))
    shaped = next((at for at, row in top if len(row) >= width and not any(map(NOT_A_NAME.fullmatch, row))), None)
    named = [at for at, row in top if named_fields(dict.fromkeys(row), field)]
    if shaped is not None:
        # Below that row, a row that names a text field is the header only if it cannot well be data.
        is_only = len({tuple(rows[at]) for at in named if len(rows[at]) > 1}) <= 1
        named = [
            at for at in named if at <= shaped or (is_only and at <= shaped + 3 and all(map(NAME.fullmatch, rows[at])))
        ]
    named = [at for at in named if len(rows[at]) > 1 or len(named) == 1] or named
    header = named[0] if named else shaped
    if header is None:
        return Layout(separator, None, (False, sum(len(row) == width > 1 for row in rows) / len(rows), width))
    columns, body = len(rows[header]), rows[header:]
    fitting = sum(1 < len(row) <= columns for row in body) / len(rows)
    if (named and columns == 1) or (not named and len(rows[0]) == 1 and fitting < 0.6):
        if not named:  # titles, then, are what stands above a first lone word that is a heading
            at, word = next(((at, row[0]) for at, row in top[:SHORT_PREAMBLE] if "".join(row).isalpha()), (0, ""))
            header = at if HEADING.fullmatch(word) else 0
        # A lone column has no separator, unless a spreadsheet has padded it with empty ones.
        is_padded = any(line.rstrip("\n").endswith(separator) for line in sample[:1])
        return Layout(separator if is_padded else ONE_COLUMN, header, (bool(named), is_padded / 2, 1))
    return Layout(separator, header, (bool(named), fitting, columns))


def _is_a_record(first: list[str], below: list[list[str]], field: str | None) -> bool:
    """Whether the row in the header's place reads like those below it, and heads no numbers."""
    columns = [[row[i] for row in below if i < len(row) and row != first] for i in range(len(first))]
    heads_numbers = any(column and all(map(NOT_A_NAME.fullmatch, column)) for column in columns)
    if heads_numbers or named_fields(dict.fromkeys(first), field):
        return False
    if all(len(row) == 1 for row in (first, *below)) and _starts_a_list(first[0], columns[0]):
        return True
    return any(
        len(cell.split()) >= SENTENCE_WORDS or cell in column
        for cell, column in zip(first, columns, strict=True)
        if cell
    )


def _starts_a_list(first: str, below: list[str]) -> bool:
    """Whether a lone column holds short entries, such as names, and `first` is spelt as some of them are."""

    def spelling(cell: str) -> tuple[int, bool, bool]:
        return len(cell.split()), cell.islower(), cell.isupper()

    are_short = 2 * sum(len(cell.split()) < SENTENCE_WORDS for cell in below) > len(below)
    return are_short and spelling(first) in map(spelling, below) and not HEADING.fullmatch(first)


def _distinct(names: list[str]) -> list[str]:
    seen = Counter[str]()
    distinct = []
    for name in names:
        seen[name.casefold()] += 1
        distinct.append(name if seen[name.casefold()] == 1 else f"{name} {seen[name.casefold()]}")
    return distinct


def _quotes_are_paired(file: File) -> bool:
    """Spreadsheets quote cells in a TSV. Most programs do not, and to them a quote is only a character."""
    with text_of(file) as text:
        try:
            for _ in csv.reader(text.lines(), delimiter="\t", strict=True):
                pass
        except csv.Error:
            return False
    return True
