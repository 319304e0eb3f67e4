"""WGSL templates, and their compilation into pipelines."""

import math
from collections.abc import Mapping
from concurrent.futures import Future, ThreadPoolExecutor, wait
from dataclasses import dataclass, field
from functools import cache, cached_property
from pathlib import Path
from struct import Struct
from typing import TYPE_CHECKING, Any, Literal, TypeAlias

from nanogpt_gpu.runtime import user_code
from nanogpt_gpu.runtime.memory import Format

if TYPE_CHECKING:
    import jinja2

# How a kernel sees a tensor: one, four or eight stored elements at a time, its first four as a uniform,
# or by row and column.
Access: TypeAlias = Literal["scalar", "quad", "octet", "uniform", "element"]
LARGEST_F32 = 3.4028235e38
THREADS = 256  # the largest workgroup that every WebGPU device allows


@dataclass(frozen=True, eq=False)
class Program:
    """A template that defines `fn compute(group: u32, thread: u32)`; prelude.wgsl adds the rest."""

    path: str
    access: Access = "quad"
    exceptions: Mapping[str, Access] = field(default_factory=dict)
    text: str = ""  # a user's WGSL, which the template holds as it is


@dataclass(frozen=True)
class Binding:
    """What a template knows of a tensor."""

    name: str
    format: Format
    access: Access
    writable: bool

    @property
    def packed(self) -> bool:
        return self.format == "f16"


@dataclass(frozen=True, eq=False)
class Pipeline:
    source: str
    layout: Any
    params: Struct
    compiled: Future[Any]

    def pack(self, *values: float) -> bytes:
        try:
            return self.params.pack(*values)
        except OverflowError:  # a float past f32's range, which NumPy too would make infinite
            return self.params.pack(*(v * math.inf if abs(v) > LARGEST_F32 else v for v in values))

    @cached_property
    def handle(self) -> Any:
        return self.compiled.result()


class Compiler:
    """Renders programs and compiles them on threads, each distinct source once."""

    def __init__(self, device: Any) -> None:
        self.device = device
        self.threads = ThreadPoolExecutor(thread_name_prefix="wgsl")
        self.packs_overflow = False  # whether the driver itself packs what passes f16's range as infinity
        self.by_source: dict[str, Pipeline] = {}

    def pipeline(
        self,
        program: Program,
        tensors: Mapping[str, Binding | None],
        params: Mapping[str, float],
        constants: Mapping[str, Any],
    ) -> Pipeline:
        bindings = [binding for binding in tensors.values() if binding]
        types = {name: "f32" if isinstance(value, float) else "u32" for name, value in params.items()}
        context = {"threads": constants.get("threads", THREADS), "unit": None, "packs_overflow": self.packs_overflow}
        if program.text:
            variables = user_code.workgroup_variables(program.text)
            room = self.device.limits["max-compute-workgroup-storage-size"]
            user_code.check_room(variables, {"THREADS": context["threads"], **constants}, room)
            context |= {"text": program.text, "bindings": bindings, "constants": constants, "variables": variables}
        else:
            context |= {**tensors, **constants}
        prelude = _templates().get_template("runtime/prelude.wgsl")
        source = prelude.render(context, bindings=[] if program.access == "element" else bindings, params=types)
        if program.text:
            source = source.replace(" compute(", " clear_and_compute(")
        source += "\n" + _templates().get_template(program.path).render(context)
        if source not in self.by_source:
            packer = Struct("<II" + "".join("f" if kind == "f32" else "I" for kind in types.values()))
            start = self._compile_now if user_code.BEGIN in source else self._compile_later
            layout, compiled = start(source, bindings)
            self.by_source[source] = Pipeline(source, layout, packer, compiled)
        return self.by_source[source]

    def _compile_later(self, source: str, bindings: list[Binding]) -> tuple[Any, Future[Any]]:
        layout = self._layout(bindings)
        return layout, self.threads.submit(self._compile, source, layout)

    def _compile_now(self, source: str, bindings: list[Binding]) -> tuple[Any, Future[Any]]:
        """A user's mistake must be raised by the call that made it, before any launch is queued."""
        wait([pipeline.compiled for pipeline in self.by_source.values()])  # Dawn raises in whichever thread is next
        compiled: Future[Any] = Future()
        try:
            layout = self._layout(bindings)
            compiled.set_result(self._compile(source, layout))
        except Exception as error:  # each WebGPU library has its own classes
            raise user_code.explain(source, str(error)) from None
        return layout, compiled

    def _layout(self, bindings: list[Binding]) -> Any:
        kinds = ["uniform"] + [
            "uniform" if b.access == "uniform" else "storage" if b.writable else "read-only-storage" for b in bindings
        ]
        entries = [{"binding": i, "visibility": "COMPUTE", "buffer": {"type": t}} for i, t in enumerate(kinds)]
        return self.device.create_bind_group_layout(entries=entries)

    def _compile(self, source: str, layout: Any) -> Any:
        return self.device.create_compute_pipeline(
            layout=self.device.create_pipeline_layout(bind_group_layouts=[layout]),
            compute={"module": self.device.create_shader_module(code=source), "entry_point": "main"},
        )


@cache
def _templates() -> "jinja2.Environment":
    import jinja2

    return jinja2.Environment(
        loader=jinja2.FileSystemLoader(Path(__file__).parent.parent),
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
        auto_reload=False,
        bytecode_cache=jinja2.FileSystemBytecodeCache(),  # parsing the templates would be a fifth of start-up
    )
