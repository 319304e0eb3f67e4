"""WGSL that a user wrote: marking it within a generated shader, and pointing a compiler's error back at it."""

import linecache
import math
import re
import textwrap
from collections.abc import Mapping
from types import FrameType
from typing import TypeAlias

from nanogpt_gpu.errors import UserError

BEGIN, END = "// your code begins", "// your code ends"
Variable: TypeAlias = tuple[str, list[str], str]  # a name, array lengths from the outermost in, and the element's type

# Kept apart from the text, so that a cell which is run again compiles nothing new.
_origins: dict[str, tuple[str, int]] = {}


def is_users(frame: FrameType) -> bool:
    return str(frame.f_globals.get("__name__")).partition(".")[0] != "nanogpt_gpu"


def marked(text: str, file: str, line: int) -> str:
    """`text` between markers. It stands in `file`, near `line`."""
    text = textwrap.dedent(text).strip("\n").rstrip()
    _origins[text] = file, line
    return f"\n{BEGIN}\n{text}\n{END}\n"


def workgroup_variables(text: str) -> list[Variable]:
    code = re.sub(r"//.*|/\*[\s\S]*?\*/", "", text)
    variables = []
    for name, kind in re.findall(r"var\s*<\s*workgroup\s*>\s*(\w+)\s*:([^;]+);", code):
        lengths = []
        while array := re.fullmatch(r"\s*array\s*<(.+),([^,]+)>\s*", kind, re.DOTALL):
            kind = array[1]
            lengths.append(array[2].strip())
        variables.append((name, lengths, kind.strip()))
    return variables


def check_room(variables: list[Variable], constants: Mapping[str, object], room: int) -> None:
    """wgpu leaves this to the driver, which may crash. What cannot be counted here counts as little."""
    size = 0
    for _, lengths, kind in variables:
        factors = [str(constants.get(x.strip(), x)).strip(" iu") for length in lengths for x in length.split("*")]
        lanes = int(vector[1]) if (vector := re.match(r"vec(\d)", kind)) else 1
        size += 4 * lanes * math.prod(int(factor) for factor in factors if factor.isdecimal())
    if size > room:
        raise UserError(f"The program needs {size:,} bytes of workgroup memory, and this device has {room:,}.")


def explain(source: str, report: str) -> UserError:
    """The compiler's `report` on `source`, in terms of the user's own lines."""
    lines = source.split("\n")
    places, reason = _read_naga(report) if "┌─" in report else _read_tint(report)
    if re.search("type mismatch|match the type|can't work with|no matching overload", reason):
        reason += "\nWGSL converts no variable's type by itself. Write f32(i) or u32(i), and start a loop at 0u."
    spans = list(zip(*([i for i, line in enumerate(lines) if line == mark] for mark in (BEGIN, END)), strict=False))
    for row, column in places:
        for begin, end in spans:
            if begin < row < end:
                return _at(lines[begin + 1 : end], row - begin - 1, column, reason)
    for row, _ in places:  # a bracket left open, or a result of the wrong type, shows just outside
        for begin, end in spans:
            if begin - 1 <= row <= end + 2:
                own = lines[begin + 1 : end]
                return _at(own, 0, 0, reason) if row <= begin else _at(own, len(own) - 1, len(own[-1]), reason)
    near = (
        f"\nIt arose in this line, which is generated around yours:\n    {lines[places[0][0]].strip()}"
        if places
        else ""
    )
    return UserError(f"WGSL error: {reason}{near}")


def _at(lines: list[str], row: int, column: int, reason: str) -> UserError:
    file, near = _origins.get("\n".join(lines), ("", 0))
    # A string literal may begin some lines before or after the call that takes it.
    written = linecache.getlines(file)
    starts = [
        start
        for start in range(len(written) - len(lines) + 1)
        if all(line.strip() in written[start + i] for i, line in enumerate(lines))
    ]
    place = f"line {row + 1} of your WGSL"
    if starts:
        place += f' (File "{file}", line {min(starts, key=lambda start: abs(start + 1 - near)) + row + 1})'
    indent = re.sub(r"\S", " ", lines[row][:column])
    return UserError(f"WGSL error in {place}:\n    {lines[row]}\n    {indent}^\n{reason}")


def _read_tint(report: str) -> tuple[list[tuple[int, int]], str]:
    """Dawn's compiler writes `:line:column error: reason`, and then notes in the same form."""
    found = re.findall(r":(\d+):(\d+) (?:error|note): (.*)", report)
    reason = "\n".join(text for _, _, text in found[:2]) or report.strip().split("\n - While")[0]
    return [(int(row) - 1, int(column) - 1) for row, column, _ in found], reason


def _read_naga(report: str) -> tuple[list[tuple[int, int]], str]:
    """wgpu's compiler draws the lines with carets under them, and gives causes after `=`."""
    places, row = [], 0
    margin = 2 if "╭" in report else 0  # a bracket down the left side marks the whole function
    for line in report.split("\n"):
        if quoted := re.match(r" *(\d+) │", line):
            row = int(quoted[1]) - 1
        elif carets := re.match(r" *│ ([ │]*)\^", line):
            places.append((row, max(0, len(carets[1]) - margin)))
    start = re.search(r"┌─ \w*:(\d+):(\d+)", report)
    whole = [(int(start[1]) - 1, int(start[2]) - 1)] if start else []
    headline = re.findall(r"error: (.*)", report)[:1]
    causes = [cause for cause in re.findall(r"^ *= (?:note: )?(.*)", report, re.M) if not cause.endswith("is invalid")]
    return places[::-1] + whole, "\n".join(causes if "validation error" in report and causes else headline + causes)
