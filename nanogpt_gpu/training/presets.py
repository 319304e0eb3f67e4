"""The named shapes, which are also the benchmark's workloads."""

from dataclasses import dataclass
from typing import Literal, TypeAlias

PresetName: TypeAlias = Literal["tiny", "classroom", "baby", "gpt2"]


@dataclass(frozen=True)
class Preset:
    n_layer: int
    n_head: int
    n_embd: int
    block_size: int
    batch_size: int
    bench_vocab_size: int


PRESETS: dict[str, Preset] = {
    "tiny": Preset(4, 4, 128, 64, 12, 65),
    "classroom": Preset(6, 4, 256, 128, 32, 2048),
    "baby": Preset(6, 6, 384, 256, 64, 65),
    "gpt2": Preset(12, 12, 768, 1024, 8, 50304),
}
