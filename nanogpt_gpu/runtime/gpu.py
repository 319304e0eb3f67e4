"""One WebGPU device: its queue, and the one path that every kernel launch takes."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any
from weakref import WeakSet

import numpy as np

from nanogpt_gpu.errors import OutOfMemory, UserError
from nanogpt_gpu.runtime.adapters import Adapter, silenced_drivers
from nanogpt_gpu.runtime.memory import Buffer, Format, Pool, Span, Storage
from nanogpt_gpu.runtime.programs import Binding, Compiler, Pipeline, Program
from nanogpt_gpu.runtime.recording import Dispatch, Launch, Plan, Recording, encode
from nanogpt_gpu.runtime.staging import Staging

MAX_PENDING = 256  # launches that wait before the GPU is set to work
MAX_BIND_GROUPS = 8192
FLOPS_PER_BYTE = 10  # what a slow GPU computes while it moves one


@dataclass(frozen=True, eq=False)  # a key of the tilings' caches, where hashing its fields would take time
class Limits:
    binding_bytes: int
    workgroup_bytes: int
    grid_width: int
    cores: int  # a guess, since WebGPU does not say
    submit_work: int  # FLOPs in one submit: Windows resets a GPU that takes two seconds over one


class Gpu:
    def __init__(self, adapter: Adapter) -> None:
        self.adapter = adapter
        self.name = adapter.name
        self.matrix_unit = adapter.matrix_unit
        self.kernels = "matrix" if self.matrix_unit else "portable"
        self.is_hardware_gpu = adapter.kind != "software"
        features = [*adapter.features, *{"timestamp-query"} & set(adapter.handle.features)]
        with silenced_drivers():
            self.device = adapter.handle.request_device_sync(required_features=features)
        limits = self.device.limits
        self.limits = Limits(
            min(limits["max-storage-buffer-binding-size"], limits["max-buffer-size"]) // 256 * 256,
            limits["max-compute-workgroup-storage-size"],
            limits["max-compute-workgroups-per-dimension"],
            16 if adapter.kind == "integrated" else 128,
            int(adapter.slowest_flops / 2),
        )
        self.pool = Pool(self.device, self.limits.binding_bytes)
        self.compiler = Compiler(self.device)
        self.recording: Recording | None = None
        self._staging = Staging(self.device)
        self._pending: list[Dispatch] = []
        self._pending_work = 0
        self._pipelines: dict[tuple[Any, ...], Pipeline] = {}
        self._dispatches: dict[tuple[Pipeline, tuple[Span, ...], bytes], Dispatch] = {}
        self._uniforms: dict[bytes, Any] = {}
        self._scratch: WeakSet[Buffer] = WeakSet()
        # A kernel that meets an id out of range writes (1, id, limit) here, and the next read raises.
        self.fault = self.upload(np.zeros(4, np.int32), "i32")

    def __repr__(self) -> str:
        return f"{self.adapter}, {self.kernels} kernels"

    def allocate(self, size: int, format: Format) -> Storage:
        """Storage with undefined contents."""
        buffer = Buffer(self._within_limit(size)) if self.recording else self._take(size)
        return Storage(self.pool, (buffer, 0, size), format)

    def upload(self, array: np.ndarray, format: Format) -> Storage:
        size = self._within_limit(array.nbytes)
        # An idle buffer may be one that the open recording has used, and will use on each replay.
        buffer = self.pool.create(Buffer(size)) if self.recording else self._take(size)
        storage = Storage(self.pool, (buffer, 0, size), format)
        self.write(storage, array)
        return storage

    def write(self, storage: Storage, array: np.ndarray) -> None:
        self.flush()  # a write is ordered against submits, not against launches that still wait
        buffer, offset, _ = storage.span
        self.device.queue.write_buffer(buffer.handle, offset, array)

    def read(self, storage: Storage) -> memoryview:
        return self.read_later(storage)()

    def read_later(self, storage: Storage) -> Callable[[], memoryview]:
        """Take a copy of `storage` as it is at this point of the queue. Calling the result waits for it."""
        if self.recording:
            raise UserError(
                "A value was read inside a replayed function, where nothing has been computed yet. "
                "Return the tensor, and read it outside."
            )
        buffer, offset, size = storage.span
        source, staging = _handle(buffer), self._staging.take(size + 16)
        encoder = self._encode_pending()
        encoder.copy_buffer_to_buffer(source, offset, staging, 0, size)
        encoder.copy_buffer_to_buffer(self.fault.span[0].handle, 0, staging, size, 16)
        encoder.clear_buffer(self.fault.span[0].handle)
        self.device.queue.submit([encoder.finish()])
        fetch = self._staging.fetch_later(staging)

        def wait() -> memoryview:
            data = fetch().data.cast("B")
            faulted, value, limit, _ = data[size:].cast("i")
            if faulted:
                raise UserError(f"A token id or label is {value}, outside the range 0 to {limit - 1}.")
            return data[:size]

        return wait

    def launch(
        self,
        program: Program,
        groups: int,
        reads: Mapping[str, Storage | None],
        writes: Mapping[str, Storage | None],
        params: Mapping[str, float],
        constants: Mapping[str, Any],
        label: str = "",
        flops: int = 0,
    ) -> None:
        """Run `groups` workgroups. `constants` shape the source; `params` reach it as `p.name`."""
        if flops > self.limits.submit_work and groups > self.limits.cores:
            # Too long for one submit, so it goes in whole waves of workgroups.
            each = max(1, groups * self.limits.submit_work // flops // self.limits.cores) * self.limits.cores
            for first in range(0, groups, each):
                share = {**params, "first_group": first, "end_group": min(first + each, groups)}
                work = min(flops * min(each, groups - first) // groups, self.limits.submit_work)
                self.launch(program, groups, reads, writes, share, constants, label, work)
            return
        tensors = {**reads, **writes}
        used, numbers = [], params.values()
        key: Any = [program, len(reads), *params, *map(type, numbers), *constants, *constants.values()]
        for name, storage in tensors.items():
            if storage is not None:
                key += name, storage.format
                used.append(storage.span)
        key, spans = tuple(key), tuple(used)
        pipeline = self._pipelines.get(key)
        if pipeline is None:
            bindings = {
                name: Binding(name, s.format, program.exceptions.get(name, program.access), name in writes)
                if s
                else None
                for name, s in tensors.items()
            }
            pipeline = self._pipelines[key] = self.compiler.pipeline(program, bindings, params, constants)
        count = int(params["end_group"] - params["first_group"]) if "end_group" in params else groups
        height = -(-count // self.limits.grid_width)
        width = -(-count // height)
        values = pipeline.pack(groups, width, *numbers)
        if self.recording:
            launch = Launch(label, flops, pipeline, spans, values, (width, height))
            self.recording.add(launch, [*filter(None, reads.values())], [*filter(None, writes.values())])
            return
        dispatch = self._dispatches.get((pipeline, spans, values))
        if dispatch is None:
            launch = Launch(label, flops, pipeline, spans, values, (width, height))
            dispatch = self._dispatches[pipeline, spans, values] = self._bind(launch)
        self._queue((dispatch,))

    def flush(self) -> None:
        """Submit the launches that wait, as one pass."""
        if self._pending:
            self.device.queue.submit([self._encode_pending().finish()])

    def is_lost(self) -> bool:
        try:
            self.device.create_command_encoder().finish()
        except Exception:  # each library has its own classes
            return True
        return False

    @contextmanager
    def record(self) -> Iterator[Recording]:
        """Keep the launches made inside, in place of running them."""
        self.recording = Recording()
        try:
            yield self.recording
        finally:
            self.recording = None

    def plan(self, recording: Recording) -> Plan:
        self._drop_idle()
        homes, kept = recording.plan(self.pool, self._scratch)
        launches = [
            launch._replace(spans=tuple((homes.get(b, b), offset, size) for b, offset, size in launch.spans))
            for launch in recording.launches
        ]
        # An upload that the function changes and then drops starts afresh on each call. One that it keeps is state.
        dropped = [(storage, array) for owner, storage, array in recording.uploads if owner() is None]
        resets = [(storage, array) for storage, array in dropped if storage.span[0] in recording.written]
        return Plan(launches, kept, recording.written, resets, recording.host_effects)

    def planned_bytes(self) -> int:
        """What tensors hold now, and what the plans made so far will add when they run."""
        waiting = sum(home.size for home in self._scratch if home.handle is None)
        return self.pool.meter.current - self.pool.idle_bytes + waiting

    def prepare(self, plan: Plan) -> list[Dispatch]:
        """Give `plan` its memory and its bind groups, if it has none yet."""
        if plan.dispatches is None:
            self._drop_idle()
            for home in {buffer for launch in plan.launches for buffer, _, _ in launch.spans if buffer.handle is None}:
                self.pool.create(home)
            plan.dispatches = [self._bind(launch) for launch in plan.launches]
        return plan.dispatches

    def replay(self, plan: Plan) -> None:
        for storage, array in plan.resets:
            self.write(storage, array)
        self._queue(self.prepare(plan))
        for effect in plan.host_effects:
            effect()

    def reclaim(self) -> None:
        """Give the memory of idle and dead buffers back to the driver."""
        self.flush()
        self._drop_idle()
        for _ in range(2):  # it frees a buffer only once it has seen a later submit finish
            self.read(self.fault)

    def reset_peak(self) -> None:
        """Measure peak memory afresh."""
        self.reclaim()
        self.pool.meter.peak = self.pool.meter.current

    def _queue(self, dispatches: Sequence[Dispatch]) -> None:
        for dispatch in dispatches:
            if self._pending_work + dispatch.work > self.limits.submit_work or len(self._pending) == MAX_PENDING:
                self.flush()
            self._pending.append(dispatch)
            self._pending_work += dispatch.work

    def _encode_pending(self) -> Any:
        pending, self._pending, self._pending_work = self._pending, [], 0
        encoder = self.device.create_command_encoder()
        if pending:
            encode(encoder.begin_compute_pass(), pending)
        return encoder

    def _within_limit(self, size: int) -> int:
        if size > self.limits.binding_bytes:
            raise OutOfMemory(
                f"A tensor of {size / 2**20:,.0f} MiB is more than the {self.limits.binding_bytes >> 20:,} MiB "
                f"that {self.name} can bind. Use a smaller batch or model."
            )
        return size

    def _take(self, size: int) -> Buffer:
        before = self.pool.meter.current
        buffer = self.pool.take(self._within_limit(size))
        if self.pool.meter.current > before and self.pool.is_bloated():
            self._drop_idle()
        return buffer

    def _drop_idle(self) -> None:
        self._dispatches.clear()  # they would keep the buffers alive
        self.pool.drop_idle()

    def _bind(self, launch: Launch) -> Dispatch:
        _, flops, pipeline, spans, params, grid = launch
        if max(len(self._dispatches), len(self._uniforms)) > MAX_BIND_GROUPS:
            self._dispatches.clear()
            self._uniforms.clear()
        size = -(-len(params) // 16) * 16
        if params not in self._uniforms:
            self._uniforms[params] = self.device.create_buffer(size=size, usage="UNIFORM|COPY_DST")
            self.device.queue.write_buffer(self._uniforms[params], 0, params)
        resources = [(self._uniforms[params], 0, size), *[(_handle(b), offset, n) for b, offset, n in spans]]
        entries = [
            {"binding": i, "resource": {"buffer": handle, "offset": offset, "size": n}}
            for i, (handle, offset, n) in enumerate(resources)
        ]
        work = max(flops, FLOPS_PER_BYTE * sum(size for _, _, size in spans))
        return Dispatch(pipeline, self.device.create_bind_group(layout=pipeline.layout, entries=entries), grid, work)


def _handle(buffer: Buffer) -> Any:
    if buffer.handle is None:
        raise UserError(
            "This tensor was made inside a replayed function that failed, so it has no value. Make it again."
        )
    return buffer.handle
