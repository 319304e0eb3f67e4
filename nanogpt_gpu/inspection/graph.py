"""A tape as a picture: its ops from the top down, in the order in which they ran."""

import sys
from collections.abc import Mapping
from html import escape
from pathlib import Path

from nanogpt_gpu.tape import Entry, Tape
from nanogpt_gpu.tensors import I32, Tensor

MOST_OPS, MOST_LINES, LONGEST_NAME = 300, 8, 40
LETTER, LINE, PAD, GAP, LANE = 7.3, 16, 6, 18, 12  # pixels, for a monospaced font of 12
OP_FILL, INPUT_FILL, INK = "#dbe9f6", "#fdf0d5", "#333"


class Graph(str):
    """An SVG document."""

    def _repr_svg_(self) -> str:
        return str(self)

    def __repr__(self) -> str:
        return "Graph(an SVG picture: show it in a notebook, or call save(path))"

    def save(self, path: str | Path) -> None:
        Path(path).write_text(self, "utf-8")


def graph(tape: Tape, names: Mapping[str, Tensor] | None = None) -> Graph:
    """Tensors are called by `names`, or else by the variables of the notebook or script that hold them."""
    variables = {name: x for name, x in vars(sys.modules["__main__"]).items() if not name.startswith("_")}
    known = {x: str(name) for name, x in (*variables.items(), *(names or {}).items()) if isinstance(x, Tensor)}
    entries = tape.entries[:MOST_OPS]

    made_by: dict[Tensor, int] = {}
    ops, leaves, edges = [], [], set()
    for row, entry in enumerate(entries):
        inputs = list(dict.fromkeys(x for x in entry.inputs if isinstance(x, Tensor | int | float)))
        edges |= {(made_by[x], row) for x in inputs if isinstance(x, Tensor) and x in made_by}
        leaves.append(_some([_describe(x, known) for x in inputs if not isinstance(x, Tensor) or x not in made_by]))
        ops.append(_some([_op_name(entry), *(f"→ {_describe(y, known)}" for y in entry.outputs)]))
        made_by |= dict.fromkeys(entry.outputs, row)
    if hidden := len(tape.entries) - len(entries):
        ops, leaves = [*ops, [f"and {hidden:,} more ops"]], [*leaves, []]
    return Graph(_draw(ops or [["an empty tape"]], leaves or [[]], edges))


def tape_svg(tape: Tape) -> str:
    return str(graph(tape))


def _op_name(entry: Entry) -> str:
    """The function whose backward this is, or if that is a private one or a method, its family of ops."""
    name = entry.backward.__qualname__.split(".<")[0]
    return entry.backward.__module__.split(".")[:3][-1] if name.startswith("_") or "." in name else name[:LONGEST_NAME]


def _describe(x: Tensor | float, names: Mapping[Tensor, str]) -> str:
    if not isinstance(x, Tensor):
        return f"{x:g}"
    kind = " f16" if x.packed_f16 else " i32" if x.dtype == I32 else ""
    return f"{names.get(x, '')[:LONGEST_NAME]} {x.shape}{kind}".strip()


def _some(lines: list[str]) -> list[str]:
    return lines if len(lines) <= MOST_LINES else [*lines[: MOST_LINES - 1], f"and {len(lines) - MOST_LINES + 1} more"]


def _lanes(edges: set[tuple[int, int]]) -> dict[tuple[int, int], int]:
    """An edge that passes other ops runs down their left, in the nearest lane that is free."""
    lanes: dict[tuple[int, int], int] = {}
    for start, end in sorted((edge for edge in edges if edge[1] > edge[0] + 1), key=lambda edge: edge[1] - edge[0]):
        taken = {lane for (a, b), lane in lanes.items() if a < end and start < b}
        lanes[start, end] = next(lane for lane in range(1, len(taken) + 2) if lane not in taken)
    return lanes


def _draw(ops: list[list[str]], leaves: list[list[str]], edges: set[tuple[int, int]]) -> str:
    lanes = _lanes(edges)
    op_width, leaf_width = (
        LETTER * max((len(line) for box in boxes for line in box), default=0) + 2 * PAD for boxes in (ops, leaves)
    )
    left = GAP + LANE * (max(lanes.values(), default=0) + 1)
    right = left + op_width
    shapes, middles, bottom = [], [], 0.0
    for op, leaf in zip(ops, leaves, strict=True):
        height = LINE * max(len(op), len(leaf)) + 2 * PAD
        middles.append(middle := bottom + GAP + height / 2)
        bottom += GAP + height
        shapes.append(_box(op, left, middle, op_width, OP_FILL))
        if leaf:
            shapes += [_box(leaf, right + 2 * GAP, middle, leaf_width, INPUT_FILL)]
            shapes += [_arrow(f"M{right + 2 * GAP},{middle} H{right + 6}", right, middle, 1, 0)]
    for start, end in sorted(edges):
        if (start, end) in lanes:
            leaving, arriving = middles[start] + PAD, middles[end] - PAD
            path = f"M{left},{leaving} H{left - LANE * (lanes[start, end] + 0.5)} V{arriving} H{left - 6}"
            shapes.append(_arrow(path, left, arriving, -1, 0))
        else:
            x, top = left + op_width / 2, middles[end] - LINE * len(ops[end]) / 2 - PAD
            shapes.append(_arrow(f"M{x},{middles[start] + LINE * len(ops[start]) / 2 + PAD} V{top - 6}", x, top, 0, -1))
    width, height = round(right + 3 * GAP + leaf_width), round(bottom + GAP)
    return (
        f'<svg xmlns="http://www.w3.org/2000/svg" width="{width}" height="{height}" font-family="monospace" '
        f'font-size="12"><rect width="{width}" height="{height}" fill="white"/>{"".join(shapes)}</svg>'
    )


def _box(lines: list[str], x: float, middle: float, width: float, fill: str) -> str:
    top = middle - LINE * len(lines) / 2
    texts = "".join(
        f'<text x="{x + PAD}" y="{top + LINE * i + 12}" fill="black">'
        f"{escape(''.join(c if c.isprintable() else repr(c)[1:-1] for c in line))}</text>"
        for i, line in enumerate(lines)
    )
    size = f'width="{width}" height="{LINE * len(lines) + 2 * PAD}"'
    return f'<rect x="{x}" y="{top - PAD}" {size} rx="4" fill="{fill}" stroke="{INK}"/>{texts}'


def _arrow(path: str, x: float, y: float, back_x: int, back_y: int) -> str:
    """A line, and a head whose tip is at (x, y) and whose base lies towards (back_x, back_y)."""
    corners = " ".join(f"{x + 7 * back_x + side * back_y},{y + 7 * back_y + side * back_x}" for side in (-3.5, 3.5))
    return f'<path d="{path}" fill="none" stroke="{INK}"/><polygon points="{x},{y} {corners}" fill="{INK}"/>'
