"""Every command and Python entry point, beside transformers where it does the same job.

An entry takes a `Job`, whose `scale` is 1 for the usual input, and gives our call and the peer's.
"""

import io
import json
import subprocess
import sys
from collections.abc import Callable
from contextlib import redirect_stderr, redirect_stdout
from dataclasses import dataclass
from functools import cache, partial
from itertools import count
from pathlib import Path
from string import ascii_lowercase
from typing import Any
from unittest.mock import patch

import numpy as np
import torch
from pretrained import PROMPT, stand_in_tokenizer, their_text
from timing import Call
from transformers import LlamaConfig, LlamaForCausalLM

import nanogpt_gpu as ng
from nanogpt_gpu import cli
from nanogpt_gpu.runtime.devices import Device

VOCABULARY, CONTEXT, LAYERS = 4096, 1024, 4
TOKENIZER = stand_in_tokenizer(VOCABULARY)
TEMPLATE = (
    "{% for m in messages %}{{ m.role }}: {{ m.content }}\n{% endfor %}{{ 'assistant: ' if add_generation_prompt }}"
)
Calls = tuple[Call, Call | None]
_serial = count()


@dataclass(frozen=True)
class Job:
    device: Device
    folder: Path
    scale: float

    def times(self, usual: int, on_cpu: int | None = None) -> int:
        return max(1, round(self.scale * (usual if self.device.is_hardware_gpu else on_cpu or usual)))

    def new_path(self) -> str:
        return str(self.folder / f"out-{next(_serial)}")

    def text_file(self, characters: int) -> str:
        path = self.folder / f"{characters}.txt"
        path.write_text(text(characters))
        return str(path)

    def ids(self, usual: int) -> list[int]:
        return list(np.random.default_rng(0).integers(VOCABULARY, size=self.times(usual)).tolist())

    def llama(self, layers: int = LAYERS) -> tuple[str, ng.LanguageModel, Any]:
        return _llama(self.device, self.folder, layers)


@cache
def text(characters: int) -> str:
    """Made-up words, as unequally common as real ones."""
    rng = np.random.default_rng(0)
    words = np.array(["".join(rng.choice(list(ascii_lowercase), rng.integers(2, 9))) for _ in range(2000)], object)
    words[::11] += ".\n"
    return " ".join(words[rng.zipf(1.2, characters // 3) % len(words)])[:characters]


@cache
def _llama(device: Device, parent: Path, layers: int) -> tuple[str, ng.LanguageModel, Any]:
    """A folder with random weights, a million to a layer, and its model here and in transformers."""
    config = LlamaConfig(
        vocab_size=VOCABULARY, hidden_size=256, intermediate_size=1024, num_hidden_layers=layers, num_attention_heads=4,
        max_position_embeddings=CONTEXT, bos_token_id=None, eos_token_id=None,
    )  # fmt: skip
    folder, cuda = parent / f"llama-{layers}", device.is_hardware_gpu and torch.cuda.is_available()
    with torch.device("cuda" if cuda else "cpu"):
        peer = LlamaForCausalLM(config).eval().requires_grad_(False)
    peer.save_pretrained(folder)
    TOKENIZER.save(str(folder / "tokenizer.json"))
    (folder / "tokenizer_config.json").write_text(json.dumps({"chat_template": TEMPLATE}))
    return str(folder), ng.load(folder), peer.bfloat16() if cuda else peer


def command(*arguments: object, typed: str = "") -> None:
    """In this process and on its device, so Python's start is left to the `--help` row."""
    stdin = io.TextIOWrapper(io.BytesIO(typed.encode()))
    with redirect_stdout(io.StringIO()), redirect_stderr(errors := io.StringIO()), patch("sys.stdin", stdin):
        if cli.main([str(argument) for argument in arguments]):
            raise RuntimeError(errors.getvalue())


def train(job: Job, *options: object, characters: int = 1_000_000) -> Calls:
    """The text grows, and the steps do not."""
    data = job.text_file(job.times(characters, characters // 10))
    return lambda: command("train", data, "--max-iters", 10, "--out-dir", job.new_path(), *options), None


def evaluate(job: Job) -> Calls:
    (folder, _, peer), data = job.llama(), job.text_file(job.times(50_000, 2000))

    def theirs() -> float:
        model = LlamaForCausalLM.from_pretrained(folder, dtype=peer.dtype).to(peer.device).requires_grad_(False)
        ids = torch.tensor(TOKENIZER.encode(Path(data).read_text()).ids, device=peer.device)
        batches = [part[: len(part) // CONTEXT * CONTEXT or None] for part in ids.split(16 * CONTEXT)]
        batches = [part.view(-1, min(CONTEXT, len(part))) for part in batches]
        return float(sum(model(batch, labels=batch).loss for batch in batches))

    return partial(command, "eval", folder, data), theirs


def load(job: Job) -> Calls:
    folder, _, peer = job.llama(job.times(LAYERS))
    return partial(ng.load, folder), lambda: LlamaForCausalLM.from_pretrained(folder, dtype=peer.dtype).to(peer.device)


def write(job: Job, ours: Callable[[ng.LanguageModel, str], object]) -> Calls:
    """Both write f32."""
    folder, model, on_device = job.llama(job.times(LAYERS))
    peer = LlamaForCausalLM.from_pretrained(folder, dtype=torch.float32).to(on_device.device)
    return lambda: ours(model, job.new_path()), lambda: peer.save_pretrained(job.new_path())


def generate(job: Job, ours: dict[str, Any], theirs: dict[str, Any]) -> Calls:
    (_, model, peer), tokens = job.llama(), job.times(20)
    return partial(model.generate, PROMPT, tokens, **ours), partial(
        their_text, peer, TOKENIZER, PROMPT, tokens, **theirs
    )


def read_prompt(job: Job) -> Calls:
    (_, model, peer), prompt = job.llama(), text(job.times(150))
    return partial(model.generate, prompt, 1), partial(their_text, peer, TOKENIZER, prompt, 1)


def logits(job: Job) -> Calls:
    (_, model, peer), ids = job.llama(), [job.ids(100)]
    return lambda: model.logits(ids).numpy(), lambda: peer(torch.tensor(ids, device=peer.device)).logits.float().cpu()


def encode(job: Job) -> Calls:
    words = text(job.times(50_000))
    return partial(job.llama()[1].tokenizer.encode, words), lambda: TOKENIZER.encode(words).ids


def decode(job: Job) -> Calls:
    ids = job.ids(20_000)
    return partial(job.llama()[1].tokenizer.decode, ids), partial(TOKENIZER.decode, ids)


def upload_and_read(job: Job) -> Calls:
    values, peer = np.ones((job.times(1000), 1024), np.float32), job.llama()[2]
    return lambda: ng.tensor(values).numpy(), lambda: torch.tensor(values, device=peer.device).to("cpu", copy=True)


def chain(x: Any, length: int) -> Any:
    for _ in range(length):
        x = x * 1.0001 + x * -0.0001
    return x.sum()


def differentiate(job: Job, wrap: Callable[[Any], Any] = lambda function: function) -> Calls:
    """Many small ops, so the time is the tape's."""
    x, length = ng.tensor(np.ones((32, 32))), job.times(50)
    theirs = torch.ones(32, 32, device=job.llama()[2].device, requires_grad=True)

    def gradient(x: ng.Tensor) -> ng.Tensor:
        with ng.Tape() as tape:
            y = chain(x, length)
        return tape.gradient(y, [x])[0]

    return lambda: wrap(gradient)(x).numpy(), lambda: torch.autograd.grad(chain(theirs, length), theirs)[0].cpu()


def attend(job: Job) -> Calls:
    """The time grows with the square of the length, and the memory must not."""
    values = np.random.default_rng(0).standard_normal((1, 8, job.times(800, 400), 64), np.float32)
    x, theirs = ng.tensor(values), torch.tensor(values, device=job.llama()[2].device, requires_grad=True)

    def our_gradient() -> np.ndarray:
        with ng.Tape() as tape:
            y = ng.ops.attention(x, x, x).sum()
        return tape.gradient(y, [x])[0].numpy()

    def their_gradient() -> torch.Tensor:
        y = torch.nn.functional.scaled_dot_product_attention(theirs, theirs, theirs, is_causal=True).sum()
        return torch.autograd.grad(y, theirs)[0].cpu()

    return our_gradient, their_gradient


def inspecting(job: Job, name: str) -> Calls:
    return partial(getattr(ng.inspect, name), job.llama()[1], job.ids(50)), None


def debugging(job: Job) -> Calls:
    return partial(ng.debug()(chain), ng.tensor(np.ones((32, 32))), job.times(5)), None


TINY = ("--preset", "tiny", "--tokenizer")
SCALED: dict[str, Callable[[Job], Calls]] = {
    "train on characters": lambda job: train(job, *TINY, "char"),
    "train with BPE": lambda job: train(job, *TINY, "bpe", "--vocab-size", 512, characters=300_000),
    "train with LoRA": lambda job: train(
        job, "--init-from", job.llama(1)[0], "--lora-rank", 8, "--block-size", 64, "--batch-size", 8, characters=300_000
    ),
    "eval": evaluate,
    "sample": lambda job: (partial(command, "sample", job.llama()[0], "--max-new-tokens", job.times(150, 50)), None),
    "chat": lambda job: (
        partial(command, "chat", job.llama()[0], "--max-new-tokens", 5, typed="Hello\n" * job.times(10, 5)),
        None,
    ),
    "export": partial(write, ours=lambda model, path: ng.export(model, "hf", path)),
    "save": partial(write, ours=ng.save),
    "load": load,
    "generate": partial(generate, ours={}, theirs={"do_sample": True, "top_k": 0}),
    "generate by beams": partial(generate, ours={"beams": 4}, theirs={"num_beams": 4}),
    "generate after a long prompt": read_prompt,
    "logits": logits,
    "encode": encode,
    "decode": decode,
    "tensor and numpy": upload_and_read,
    "Tape": differentiate,
    "attention over a long sequence": attend,
    "replay with its recording": lambda job: (differentiate(job, ng.replay)[0], None),
    "debug": debugging,
    "gradcheck": lambda job: (partial(ng.gradcheck, ng.ops.gelu, [ng.tensor(np.ones((job.times(10), 64)))]), None),
    **{
        f"inspect {name}": partial(inspecting, name=name)
        for name in ("attention", "hidden_states", "logit_lens", "next_tokens", "gradient_stats")
    },
    "inspect weight_stats": lambda job: (partial(ng.inspect.weight_stats, job.llama(job.times(LAYERS))[1]), None),
}
FIXED: dict[str, Callable[..., object]] = {  # these take the options that name the device
    "help in a new process": lambda *options: subprocess.run(
        [sys.executable, "-m", "nanogpt_gpu", "train", *options, "--help"], capture_output=True, check=True
    ),
    "devices": partial(command, "devices"),
    "selftest of one op": partial(command, "selftest", "gelu"),
    "bench": partial(command, "bench", "tiny"),
}
