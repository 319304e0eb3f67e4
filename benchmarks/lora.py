"""A LoRA step on random weights of SmolLM2-135M's shape, here and in transformers.

    python benchmarks/lora.py [--profile]

Both sides adapt every matrix of every block at rank 8, with one `a` for queries, keys and values, and run
forward, backward, clipping and AdamW. PyTorch runs eagerly, with the frozen model in bf16 and the adapters in f32.
"""

import sys

import numpy as np
import torch
from steps import timed
from transformers import LlamaConfig, LlamaForCausalLM

from nanogpt_gpu.config import ARCHITECTURES, GPTConfig
from nanogpt_gpu.lora import LoraConfig
from nanogpt_gpu.model import GPT
from nanogpt_gpu.runtime.devices import open_device
from nanogpt_gpu.training.benchmark import Workload
from nanogpt_gpu.training.presets import Preset

SMOL = GPTConfig(
    49152, 8192, 30, 9, 576, **ARCHITECTURES["llama"], n_kv_head=3, n_hidden=1536, tied_head=True, wide_residual=True
)
LORA = LoraConfig(rank=8, alpha=16)
BATCHES = [(4, 256), (8, 1024)]


def ours(kernels: str) -> list[tuple[float, int]]:
    device = open_device("gpu", kernels)
    noise = np.random.default_rng(0).standard_normal(SMOL.vocab_size * SMOL.n_embd, np.float32) * 0.02
    arrays = {
        name: noise[: np.prod(shape)].reshape(shape) if len(shape) == 2 else np.ones(shape)
        for name, shape in SMOL.weight_shapes().items()
    }
    model = GPT(SMOL, arrays, packed_f16=True, device=device)
    model.add_lora("timed", LORA)
    model.attach("timed")

    def measure(batch: int, time: int) -> tuple[float, int]:
        preset = Preset(SMOL.n_layer, SMOL.n_head, SMOL.n_embd, time, batch, SMOL.vocab_size)
        workload = Workload(preset, device, True, model=model)
        result = workload.seconds_per_step(), workload.peak_bytes
        if "--profile" in sys.argv:
            print(f"{device}, {batch} x {time}\n{workload.profile()}")
        return result

    return [measure(*batch) for batch in BATCHES]


class Adapter(torch.nn.Module):
    """One `a`, and a `b` for each of the layers that read the same input."""

    def __init__(self, *layers: torch.nn.Linear) -> None:
        super().__init__()
        self.layers = layers
        self.a = torch.nn.Linear(layers[0].in_features, LORA.rank, bias=False)
        self.b = torch.nn.ModuleList(torch.nn.Linear(LORA.rank, layer.out_features, bias=False) for layer in layers)
        for layer, b in zip(layers, self.b, strict=True):
            torch.nn.init.zeros_(b.weight)
            layer.register_forward_hook(self.add)

    def add(self, layer: torch.nn.Linear, inputs: tuple[torch.Tensor], y: torch.Tensor) -> torch.Tensor:
        if layer is self.layers[0]:
            self.thin = self.a(inputs[0]) * LORA.scale
        return y + self.b[self.layers.index(layer)](self.thin)


def pytorch(device: str = "cuda") -> list[tuple[float, int]]:
    config = LlamaConfig(
        vocab_size=SMOL.vocab_size, hidden_size=SMOL.n_embd, intermediate_size=SMOL.hidden_size,
        num_hidden_layers=SMOL.n_layer, num_attention_heads=SMOL.n_head, num_key_value_heads=SMOL.kv_heads,
        tie_word_embeddings=True, use_cache=False,
    )  # fmt: skip
    adapters = torch.nn.ModuleList()
    with torch.device(device):
        model = LlamaForCausalLM(config).bfloat16().requires_grad_(False)
        for block in model.model.layers:
            attention, mlp = block.self_attn, block.mlp
            adapters.append(Adapter(attention.q_proj, attention.k_proj, attention.v_proj))
            adapters.extend(map(Adapter, (attention.o_proj, mlp.gate_proj, mlp.up_proj, mlp.down_proj)))
    optimizer = torch.optim.AdamW(adapters.parameters(), 1e-3, fused=True)

    def measure(batch: int, time: int) -> tuple[float, int]:
        def step() -> None:
            optimizer.zero_grad()
            tokens = torch.randint(SMOL.vocab_size, (batch, time), device=device)
            with torch.autocast(device, torch.bfloat16):
                loss = model(tokens, labels=tokens).loss
            loss.backward()
            torch.nn.utils.clip_grad_norm_(adapters.parameters(), 1.0)
            optimizer.step()

        torch.cuda.reset_peak_memory_stats()
        return timed(step), torch.cuda.max_memory_allocated()

    return [measure(*batch) for batch in BATCHES]


def main() -> None:
    rows = {"Matrix kernels": ours("auto"), "Portable kernels": ours("portable"), "transformers": pytorch()}
    print(f"{open_device('gpu')}; PyTorch {torch.__version__}; random weights\n")
    print(f"| ms a step (peak MiB) | {' | '.join(f'{batch} x {time:,} tokens' for batch, time in BATCHES)} |")
    print(f"| --- |{' ---: |' * len(BATCHES)}")
    for name, results in rows.items():
        print(f"| {name} | {' | '.join(f'{seconds * 1e3:.1f} ({peak >> 20:,})' for seconds, peak in results)} |")


if __name__ == "__main__":
    main()
