"""WGSL templates, and their compilation into pipelines."""

import math
from collections.abc import Mapping
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass, field
from functools import cache, cached_property
from pathlib import Path
from struct import Struct
from typing import TYPE_CHECKING, Any, Literal, TypeAlias

from nanogpt_gpu.runtime.memory import Format

if TYPE_CHECKING:
    import jinja2

# How a kernel sees a tensor: one, four or eight elements at a time, or its first four as a uniform.
Access: TypeAlias = Literal["scalar", "quad", "octet", "uniform"]
LARGEST_F32 = 3.4028235e38
THREADS = 256  # the largest workgroup that every WebGPU device allows


@dataclass(frozen=True, eq=False)
class Program:
    """A template that defines `fn compute(group: u32, thread: u32)`; prelude.wgsl adds the rest."""

    path: str
    access: Access = "quad"
    exceptions: Mapping[str, Access] = field(default_factory=dict)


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
        context = {"threads": THREADS, "unit": None, "packs_overflow": self.packs_overflow, **tensors, **constants}
        prelude = _templates().get_template("runtime/prelude.wgsl")
        source = prelude.render(context, bindings=bindings, params=types)
        source += "\n" + _templates().get_template(program.path).render(context)
        if source not in self.by_source:
            layout = self._layout(bindings)
            packer = Struct("<II" + "".join("f" if kind == "f32" else "I" for kind in types.values()))
            compiled = self.threads.submit(self._compile, source, layout)
            self.by_source[source] = Pipeline(source, layout, packer, compiled)
        return self.by_source[source]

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
