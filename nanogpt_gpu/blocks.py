"""NumPy on large arrays, a block at a time: temporaries then stay in the cache, and idle cores can help.

The blocks follow from the shapes alone, so a result does not depend on the number of threads.
"""

import os
import time
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from contextvars import ContextVar, copy_context
from functools import cache, partial, wraps
from threading import Lock
from typing import Any, TypeAlias, TypeVar, cast

import numpy as np

BLOCK = 1 << 17  # elements
MOST_THREADS = 8  # more would only wait for the interpreter's lock
BLAS_SPIN = 0.1  # seconds
UFUNC_BUFFER = 1024  # elements. NumPy copies a broadcast operand unless its rows are at least this long

Cut: TypeAlias = tuple[Any, ...]  # the index of a block
Function = TypeVar("Function", bound=Callable[..., Any])
Item = TypeVar("Item")
Result = TypeVar("Result")

_blas_spins_until = 0.0
_is_shared: ContextVar[bool] = ContextVar("is_shared", default=False)  # then the cores are taken already


def blockwise(function: Callable[..., Any], *operands: Any, whole: int | None = None) -> Any:
    """`function(*operands)`, where each place of the results depends only on that place of the operands.

    Operands line up from the last axis, as in broadcasting. No block cuts the axis `whole`, along which the function
    may do anything. It returns an array or a tuple of them; or None, if it works in place.
    """
    for x in operands:
        if type(x) is np.ndarray and x.size >= 2 * BLOCK:
            return _in_blocks(function, operands, whole)
    return function(*operands)


def by_rows(function: Function) -> Function:
    """Makes `blockwise` a function that works along its `axis`, or else along the last."""

    @wraps(function)
    def in_blocks(*operands: Any, **options: Any) -> Any:
        return blockwise(partial(function, **options), *operands, whole=options.get("axis", -1))

    return cast(Function, in_blocks)


def copy_into(target: np.ndarray, source: np.ndarray) -> np.ndarray:
    blockwise(_overwrite, target, source)
    return target


def copied(x: np.ndarray, dtype: np.dtype | None = None) -> np.ndarray:
    return copy_into(np.empty(x.shape, dtype or x.dtype), x)


def _overwrite(target: np.ndarray, source: np.ndarray) -> None:
    target[...] = source


def _in_blocks(function: Callable[..., Any], operands: Sequence[Any], whole: int | None) -> Any:
    largest = max(operands, key=np.size)
    axes = [a for a in range(-largest.ndim, 0) if whole not in (a, a + largest.ndim) and largest.shape[a] > 1]
    if not axes:
        return function(*operands)
    # The outermost axis that gives small enough blocks, since those are the most nearly contiguous.
    axis = max(axes, key=lambda a: min(largest.shape[a], largest.size // BLOCK))
    length, later_axes = largest.shape[axis], (slice(None),) * (-1 - axis)
    step = max(1, BLOCK * length // largest.size)
    is_cut = [np.ndim(x) >= -axis and x.shape[axis] == length for x in operands]
    results: Any = None
    allocating = Lock()

    def room_for(part: np.ndarray | None) -> np.ndarray | None:
        return None if part is None else np.empty((*part.shape[:axis], length, *part.shape[axis:][1:]), part.dtype)

    def fill(cut: Cut) -> None:
        nonlocal results
        blocks = [x[cut] if cutting else x for x, cutting in zip(operands, is_cut, strict=True)]
        if isinstance(function, np.ufunc) and results is not None:  # it can write straight to its place
            function(*blocks, out=results[cut])
            return
        parts = function(*blocks)
        several = isinstance(parts, tuple)
        with allocating:
            if results is None:
                results = tuple(map(room_for, parts)) if several else room_for(parts)
        for result, part in zip(results, parts, strict=True) if several else [(results, parts)]:
            if result is not None:
                result[cut] = part

    on_threads(fill, [(..., slice(start, start + step), *later_axes) for start in range(0, length, step)])
    return results


def on_threads(work: Callable[[Item], Result], items: Sequence[Item]) -> list[Result]:
    """`work` of each item, shared between this thread and as many others as have a core."""
    results: dict[int, Result] = {}
    (threads, pool), waiting, helpers = _threads(), enumerate(items), []
    is_shared = _is_shared.get()

    def take_turns() -> None:
        _is_shared.set(is_shared or len(items) > 1)
        np.setbufsize(UFUNC_BUFFER)  # both hold only in this copy of the context
        for i, item in waiting:
            results[i] = work(item)

    if not is_shared and time.monotonic() > _blas_spins_until:
        with suppress(RuntimeError):  # once the interpreter is closing, no thread starts
            for _ in range(min(threads, len(items)) - 1):
                helpers.append(pool.submit(copy_context().run, take_turns))
    try:
        copy_context().run(take_turns)
    finally:
        for helper in helpers:
            if not helper.cancel():  # one that has not begun may never do so, as in a forked process
                helper.result()
    return [results[i] for i in range(len(items))]


def leave_cores_to_blas() -> None:
    """After a product its threads spin on every core for a while, and ours would only lose to them."""
    global _blas_spins_until
    _blas_spins_until = time.monotonic() + BLAS_SPIN


@cache
def _threads() -> tuple[int, ThreadPoolExecutor]:
    """As many as BLAS is allowed, up to a limit."""
    allowed = os.environ.get("OMP_NUM_THREADS", "")
    count = min(MOST_THREADS, int(allowed) if allowed.isdecimal() else os.cpu_count() or 1)
    return count, ThreadPoolExecutor(MOST_THREADS, thread_name_prefix="numpy")
