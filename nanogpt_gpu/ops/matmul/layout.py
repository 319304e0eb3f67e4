"""All of a product's launch that follows from its sizes. It is cached, being much of a small eager product's time."""

from functools import lru_cache
from typing import Any, NamedTuple, TypeAlias

from nanogpt_gpu.ops.matmul import tiling as tilings
from nanogpt_gpu.ops.rows import RowLayout
from nanogpt_gpu.registry import ceil_div
from nanogpt_gpu.runtime.adapters import MatrixUnit
from nanogpt_gpu.runtime.gpu import Limits
from nanogpt_gpu.runtime.programs import Program

TILED = Program("ops/matmul/tiled.wgsl", access="octet", exceptions={"seed": "uniform"})
VECTOR = Program("ops/matmul/vector.wgsl", access="octet", exceptions={"seed": "uniform"})
LONG_INNER = 8  # an inner dimension this many times the others is shared, as a weight's gradient's is
VECTOR_ROWS = 8  # up to here, a product only streams its weight, and a tile would be mostly empty

Size: TypeAlias = tuple[int, int]  # rows and columns


class Layout(NamedTuple):
    program: Program
    groups: int
    params: dict[str, float]
    options: dict[str, Any]  # the keywords of `launch`
    # A weight's gradient has few tiles and a long inner dimension, so workgroups share that dimension.
    # Each writes a partial product to a tensor of this shape, and a second launch adds them in a fixed order.
    pieces_shape: tuple[int, int, int] | None = None


@lru_cache(maxsize=1024)
def lay_out_product(
    batch: int,
    sizes: tuple[Size, Size, Size],
    windows: tuple[range | None, range | None],
    transposes: tuple[bool, bool],
    only_adds: bool,
    norm_eps: float | None,
    unit: MatrixUnit | None,
    limits: Limits,
) -> Layout:
    """`sizes` are those of a, b and c, and `windows` the columns of a and c. `only_adds` is said of the epilogue."""
    (a, _, c), (a_columns, c_columns), (transpose_a, transpose_b) = sizes, windows, transposes
    m, n = c[0], len(c_columns or range(c[1]))
    k = a[0] if transpose_a else len(a_columns or range(a[1]))
    params: dict[str, float] = {}
    for name, (rows, width), columns in zip("abc", sizes, (a_columns, None, c_columns), strict=True):
        params |= {f"{name}_rows": rows, f"{name}_octets": ceil_div(len(columns) if columns else width, 8)}
        if columns:
            params |= {f"{name}_first": columns.start // 8, f"{name}_stride": ceil_div(width, 8)}
    options: dict[str, Any] = {
        **{"label": f"MatMul {'NT'[transpose_a]}{'NT'[transpose_b]} {m}x{n}x{k}", "flops": 2 * batch * m * n * k},
        **{"transpose_a": transpose_a, "transpose_b": transpose_b},
        "windows": ("a" if a_columns else "") + ("c" if c_columns else ""),
    }

    if m <= VECTOR_ROWS and not transpose_a:
        results = batch * m * ceil_div(n, 8)
        lanes, threads = tilings.vector_threads(n, k, transpose_b)
        params |= {"results": results, "width": k, "eps": norm_eps or 0.0}
        options |= {"threads": threads, "layout": RowLayout(lanes), "whole": False, "normalize": norm_eps is not None}
        return Layout(VECTOR, ceil_div(results * lanes, threads), params, options)

    may_split = only_adds and not c_columns and (transpose_a or k >= LONG_INNER * max(m, n))
    tiling, pieces = tilings.choose_tiling((batch, m, n, k), transposes, may_split, unit, limits)
    turns = ceil_div(k, tiling.depth)
    piece_turns = ceil_div(turns, pieces)
    pieces = ceil_div(turns, piece_turns)  # none is empty
    down, across = ceil_div(m, tiling.sums.rows), ceil_div(n, tiling.sums.columns)
    whole = m % tiling.sums.rows == n % tiling.sums.columns == k % tiling.depth == 0
    params |= {"turns": turns, "piece_turns": piece_turns, "pieces": pieces, "down": down, "across": across}
    options |= {"threads": tiling.threads, "tiling": tiling, "unit": unit, "whole": whole}
    return Layout(TILED, batch * pieces * down * across, params, options, (pieces, m, n) if pieces > 1 else None)
