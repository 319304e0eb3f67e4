"""All that is particular to Dawn, the one WebGPU library that lets a program use subgroup matrices."""

from functools import cache
from importlib.util import find_spec
from typing import Any

from nanogpt_gpu.runtime.adapters import Adapter, MatrixUnit, best_first, silenced_drivers

FEATURES = ("chromium-experimental-subgroup-matrix", "shader-f16", "subgroups")
THREAD_SAFETY = "implicit-device-synchronization"  # since other threads compile
TOGGLES = (
    "allow_unsafe_apis",
    "vulkan_enable_f16_on_nvidia",
    "use_vulkan_memory_model",
    "disable_workgroup_init",  # no kernel reads workgroup memory that it has not written
    "disable_polyfills_on_integer_div_and_mod",  # nor divides by zero
)


def installed() -> bool:
    return find_spec("wgpudawn") is not None


@cache
def dawn_adapters() -> list[Adapter]:
    import wgpudawn
    from wgpudawn.backends.dawn import extras

    with silenced_drivers():
        extras.set_instance_extras(enable_toggles=TOGGLES, disable_toggles=["timestamp_quantization"])
        handles = wgpudawn.gpu.enumerate_adapters_sync()
    return best_first([Adapter.of(handle, _matrix_unit(handle), (*FEATURES, THREAD_SAFETY)) for handle in handles])


def _matrix_unit(handle: Any) -> MatrixUnit | None:
    from wgpudawn.backends.dawn import extras

    if not set(FEATURES) <= set(handle.features):
        return None
    units = [
        MatrixUnit(config["m"], config["n"], config["k"], config["max_subgroup_size"])
        for config in extras.get_adapter_properties(handle)["subgroup_matrix_configs"]
        if (config["component_type"], config["result_component_type"]) == ("f16", "f32")
        and {config["m"], config["n"], config["k"]} <= {8, 16}  # what divides every tile
    ]
    return max(units, key=lambda unit: unit.m * unit.n * unit.k, default=None)
