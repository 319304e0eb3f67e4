"""Small models of each architecture and tokenizer, for the tests of the formats."""

from functools import cache

import numpy as np

import nanogpt_gpu as ng
from nanogpt_gpu.config import ARCHITECTURES
from nanogpt_gpu.data.tokenizers.characters import CharTokenizer
from nanogpt_gpu.data.tokenizers.chat import CHAT_TOKENS
from nanogpt_gpu.data.tokenizers.genai import GenaiTokenizer
from nanogpt_gpu.data.tokenizers.library import LibraryTokenizer
from nanogpt_gpu.formats.stored import Stored
from nanogpt_gpu.lora import LoraConfig
from nanogpt_gpu.runtime.devices import CPU

TEXT = "the café is open , then  the cat sat... on the mat!\n\tthat cat's 中文 hat -- 12 <eos> " * 3
TURNS = [
    {"role": "system", "content": "the mat"},
    {"role": "user", "content": "is the café open"},
    {"role": "assistant", "content": " it is!"},
]
TOKENIZERS = {
    "char": lambda: CharTokenizer.fit(TEXT),
    "char-chat": lambda: CharTokenizer.fit(TEXT, CHAT_TOKENS),
    "bpe": lambda: LibraryTokenizer.train([TEXT], 280, CHAT_TOKENS),
    "genai-char": lambda: GenaiTokenizer.fit(TEXT, conversational=True),
    "genai-bpe": lambda: GenaiTokenizer.fit_bpe([TEXT], 60, TEXT, conversational=True),
}
IDS = [[3, 14, 15, 9, 2, 6, 5, 3, 5, 8, 9, 7, 9, 3, 2, 3, 8, 4, 6, 2]]
YARN = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 8}
# By the architecture that transformers should be given: ours, and what is changed in it.
EXPORTS = {
    "nanochat": ("default", {}),
    "nanochat grouped tied capped": ("default", {"n_kv_head": 1, "tied_head": True, "logit_softcap": 2.0}),
    "nanochat partial": ("default", {"rotary_share": 0.5, "head_dim": 16, "bias": "qkv"}),
    "nanochat linear": ("default", {"rope_scaling": {"rope_type": "linear", "factor": 2.0}, "activation": "gelu"}),
    "qwen3 from a window": ("default", {"window": 3, "window_layers": [1], "tied_head": True}),
    "qwen3 from yarn": ("default", {"rope_scaling": YARN}),
    "qwen3 from genai": ("genai-v2", {}),
    "qwen3": ("llama", {"qk_norm": "gain", "head_dim": 12, "n_kv_head": 1}),
    "gpt2": ("gpt2", {}),
    "gpt2 untied": ("gpt2", {"tied_head": False, "bias": "none", "n_hidden": 24}),
    "llama": ("llama", {}),
    "llama biased": ("llama", {"bias": "all", "rope_scaling": YARN}),
    "llama dynamic": ("llama", {"bias": "qkv", "rope_scaling": YARN | {"rope_type": "dynamic"}}),
    "llama from genai": ("genai-v1", {}),
    "mistral": ("llama", {"window": 4}),
}


@cache
def tokenizer(kind):
    return TOKENIZERS[kind]()


def random_arrays(shapes, seed=0):
    """Gains differ from one and biases from zero, so that a misplaced one shows."""
    rng = np.random.default_rng(seed)

    def draw(name, shape):
        scale = 0.3 if len(shape) == 1 or name in ("embedding", "positions") else shape[0] ** -0.5
        return (name.endswith("gain") + scale * rng.standard_normal(shape)).astype(np.float32)

    return {name: draw(name, shape) for name, shape in shapes.items()}


def stored_model(arch="default", kind="char", adapters=(), attached=None, **changes):
    sizes = {"vocab_size": tokenizer(kind).vocab_size, "block_size": 32, "n_layer": 2, "n_head": 2, "n_embd": 16}
    config = ng.GPTConfig(**sizes | ARCHITECTURES[arch] | changes)
    lora = LoraConfig(2, 3.0, ("blocks.*.qkv", "blocks.1.down"))
    loras = {name: (lora, random_arrays(lora.weight_shapes(config), seed)) for seed, name in enumerate(adapters)}
    return Stored(config, tokenizer(kind), random_arrays(config.weight_shapes()), loras, attached)


def on_cpu(stored):
    return stored.build(CPU, False)


def logits(stored, ids=IDS):
    return on_cpu(stored).logits(ids).numpy()
