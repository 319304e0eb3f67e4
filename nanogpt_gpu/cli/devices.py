from dataclasses import dataclass

from nanogpt_gpu.training.options import DeviceOptions


@dataclass(frozen=True, kw_only=True)
class Options(DeviceOptions):
    """List the adapters, and say which one these options choose, and why."""


def run(options: Options) -> None:
    from nanogpt_gpu.runtime.adapters import wgpu_adapters
    from nanogpt_gpu.runtime.devices import CPU, choose, packs_f16
    from nanogpt_gpu.runtime.gpu import Gpu

    choice = choose(options.device or "auto", options.kernels)
    chosen = str(choice.device.adapter if isinstance(choice.device, Gpu) else CPU)
    kinds = {str(adapter): adapter.kind for adapter in wgpu_adapters()}
    if isinstance(choice.device, Gpu):
        kinds.setdefault(chosen, choice.device.adapter.kind)  # Dawn may name it differently
    for name, kind in {**kinds, str(CPU): "cpu"}.items():
        print(f"{'*' if name == chosen else ' '} {kind:11}{name}")
    precision = "packed f16" if packs_f16(choice.device, options.precision) else "f32"
    print(f"\nUsing {choice.device}, in {precision}.\n{choice.reason}")
