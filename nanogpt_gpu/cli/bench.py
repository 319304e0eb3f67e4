import json
import sys
from dataclasses import dataclass
from typing import Annotated, Literal

from tyro.conf import Positional, arg

from nanogpt_gpu.training.options import DeviceOptions, bytes_in
from nanogpt_gpu.training.presets import PRESETS, PresetName


@dataclass(frozen=True, kw_only=True)
class Options(DeviceOptions):
    """Time training steps: forward, backward, clipping and the optimizer, on random tokens."""

    workloads: Annotated[Positional[tuple[PresetName, ...]], arg(metavar="[WORKLOAD ...]")] = ()
    """tiny, classroom, baby or gpt2. By default the first three on a GPU, and tiny elsewhere."""
    optimizer: Literal["adamw", "muon"] = "adamw"
    """For the blocks' matrices."""
    max_memory: str | None = None
    """Stay within this much of the device's memory, such as 2GiB."""
    profile: bool = False
    """Also list the GPU's time by kernel."""
    json: bool = False
    """Print one JSON object for each workload."""


def run(options: Options) -> None:
    from nanogpt_gpu.runtime.devices import open_device, packs_f16
    from nanogpt_gpu.training.benchmark import Workload

    device = open_device(options.device, options.kernels)
    packed_f16 = packs_f16(device, options.precision)
    limit = None if options.max_memory is None else bytes_in("max_memory", options.max_memory)
    precision = "f16" if packed_f16 else "f32"
    print(f"{device}, {precision}", file=sys.stderr)
    for name in options.workloads or (("tiny", "classroom", "baby") if device.is_hardware_gpu else ("tiny",)):
        workload = Workload(PRESETS[name], device, packed_f16, options.optimizer, max_memory=limit)
        seconds, peak = workload.seconds_per_step(), workload.peak_bytes
        if options.json:
            speed = {"ms_per_step": seconds * 1e3, "tokens_per_second": workload.tokens / seconds, "peak_bytes": peak}
            setting = {"adapter": device.name, "kernels": device.kernels, "precision": precision}
            print(json.dumps({"workload": name, **speed, **setting}), flush=True)
        else:
            speed_text = f"{seconds * 1e3:9.3f} ms a step {workload.tokens / seconds:12,.0f} tokens/s"
            print(f"{name:10}{speed_text} {peak / 2**20:8,.0f} MiB at most", flush=True)
            if workload.fit.peak_bytes is not None:
                print(f"{'':10}planned: {workload.fit.describe(0)}", file=sys.stderr)
        if options.profile:
            table = workload.profile()
            host = f"The host spends {workload.host_seconds_per_step() * 1e3:.3f} ms on a step."
            print(f"\n{table}\n{host}\n", file=sys.stderr if options.json else sys.stdout)
        del workload  # its memory must not count towards the next one's peak
