"""Launches kept for replay, and the plan that gives their intermediates buffers by lifetime."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, NamedTuple
from weakref import WeakSet, ref

import numpy as np

from nanogpt_gpu.errors import UserError
from nanogpt_gpu.runtime.memory import Buffer, Pool, Span, Storage
from nanogpt_gpu.runtime.programs import Pipeline

REBOUND = (
    "A replayed function replaced a tensor outside it, or left a new one there, which later calls would not repeat. "
    "Write `w.assign(w - lr * dw)`, not `w = w - lr * dw`, and return new tensors in a tuple, a list or a dict."
)


class Launch(NamedTuple):
    label: str
    flops: int
    pipeline: Pipeline
    spans: tuple[Span, ...]
    params: bytes
    grid: tuple[int, int]


class Dispatch(NamedTuple):
    """A launch that is ready to encode."""

    pipeline: Pipeline
    bind_group: Any
    grid: tuple[int, int]
    work: int  # its FLOPs, or as many as take the time of its memory traffic


def encode(compute_pass: Any, dispatches: list[Dispatch]) -> None:
    current = None
    for pipeline, bind_group, (width, height), _ in dispatches:
        if pipeline is not current:
            compute_pass.set_pipeline(pipeline.handle)
            current = pipeline
        compute_pass.set_bind_group(0, bind_group)
        compute_pass.dispatch_workgroups(width, height)
    compute_pass.end()


@dataclass
class Recording:
    launches: list[Launch] = field(default_factory=list)
    storages: dict[Buffer, ref[Storage]] = field(default_factory=dict)
    written: set[Buffer] = field(default_factory=set)
    uploads: list[tuple[ref[Any], Storage, np.ndarray]] = field(default_factory=list)  # the tensor first
    host_effects: list[Callable[[], None]] = field(default_factory=list)

    def add(self, launch: Launch, reads: list[Storage], writes: list[Storage]) -> None:
        self.launches.append(launch)
        self.written.update(storage.span[0] for storage in writes)
        for storage in reads + writes:
            self.storages[storage.span[0]] = ref(storage.whole or storage)

    def survivors(self) -> set[Buffer]:
        """The buffers of tensors that were computed in the recording and are still alive."""
        return {buffer for buffer, storage in self.storages.items() if buffer.handle is None and storage()}

    def plan(self, pool: Pool, scratch: WeakSet[Buffer]) -> tuple[dict[Buffer, Buffer], dict[Buffer, Storage]]:
        """Find a home for each intermediate, and list the storages that must outlive the recording.

        A new home gets no memory until the plan first runs, so its cost can be known beforehand.
        """
        kept = {}
        lifetimes: dict[Buffer, int] = {}
        for buffer, reference in self.storages.items():
            if storage := reference():
                kept[buffer] = storage
                if buffer.handle is None:
                    pool.create(buffer)
            elif buffer.handle is not None:
                raise UserError(REBOUND)
        for time, launch in enumerate(self.launches):
            for buffer, _, _ in launch.spans:
                if buffer.handle is None:
                    lifetimes[buffer] = lifetimes.get(buffer, 0) | 1 << time
        return _share(lifetimes, scratch), kept


def _share(uses: dict[Buffer, int], scratch: WeakSet[Buffer]) -> dict[Buffer, Buffer]:
    """Largest first, put each intermediate in the smallest scratch buffer that is free while it lives.

    Times are bits of an integer. No intermediate outlives a replay, so all plans share `scratch`.
    """
    busy = dict.fromkeys(scratch, 0)
    homes = {}
    for buffer in sorted(uses, key=lambda buffer: -buffer.size):
        first_use = uses[buffer] & -uses[buffer]
        lifetime = (1 << uses[buffer].bit_length()) - first_use
        free = [home for home, times in busy.items() if home.size >= buffer.size and not times & lifetime]
        home = min(free, key=lambda home: home.size) if free else Buffer(buffer.size)
        busy[home] = busy.get(home, 0) | lifetime
        homes[buffer] = home
        scratch.add(home)
    return homes


@dataclass
class Plan:
    """A recording with its buffers chosen, and what it keeps alive."""

    launches: list[Launch]
    storages: dict[Buffer, Storage]
    written: set[Buffer]
    resets: list[tuple[Storage, np.ndarray]]
    host_effects: list[Callable[[], None]]
    dispatches: list[Dispatch] | None = None  # made when it first runs
