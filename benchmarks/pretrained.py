"""Loading and decoding a model of SmolLM2-135M's shape, beside transformers on the same GPU, as Markdown tables.

    python benchmarks/pretrained.py [NEW_TOKENS]

The weights are random bf16 and the tokenizer is a stand-in of the real size, so nothing is downloaded.
Decoding is timed from the prompt's text to the new text, after a first sample of the same length.
Without a GPU, NumPy is timed beside PyTorch on the CPU, in f32.
"""

import subprocess
import sys
import time
from collections.abc import Callable
from functools import partial
from itertools import chain, islice, product
from pathlib import Path
from statistics import median
from string import ascii_letters
from tempfile import TemporaryDirectory
from typing import Any

import numpy as np
import torch
import transformers
from tokenizers import Tokenizer, decoders, models, pre_tokenizers

import nanogpt_gpu as ng

CUDA = torch.cuda.is_available()
DEVICE = "gpu" if CUDA else "cpu"
SMOLLM2 = transformers.LlamaConfig(
    vocab_size=49152, hidden_size=576, intermediate_size=1536, num_hidden_layers=30, num_attention_heads=9,
    num_key_value_heads=3, max_position_embeddings=8192, rms_norm_eps=1e-5, rope_theta=100000.0,
    tie_word_embeddings=True, bos_token_id=None, eos_token_id=None,  # with no end, each sample has its full length
)  # fmt: skip
PROMPT = "The history of the steam engine begins"
CUTS = {"temperature": 0.8, "top_k": 40, "top_p": 0.9}
METHODS = {  # our options, and those of transformers
    "Greedy": ({"temperature": 0}, {"do_sample": False}),
    "Sampled, top-k 40 and top-p 0.9": (CUTS, {"do_sample": True, **CUTS}),
    "4 beams": ({"beams": 4}, {"do_sample": False, "num_beams": 4}),
}
RUNS, PATIENCE = 3, 2.0  # no further run starts after so many seconds
LOAD = """
import sys, time
start = time.perf_counter()
import nanogpt_gpu as ng
model = ng.load(sys.argv[1], device=sys.argv[2])
ng.tensor(0, device=model.gpt.device).item()  # waits for the uploads
loaded = time.perf_counter()
model.generate(sys.argv[3], 1)
print(loaded - start, time.perf_counter() - start)
"""


def stand_in_tokenizer(size: int) -> Tokenizer:
    """Byte-level BPE whose merges spell all pairs of letters, and then triples."""
    alphabet = sorted(pre_tokenizers.ByteLevel.alphabet())
    words = chain.from_iterable(product(ascii_letters, repeat=length) for length in (2, 3))
    merges = [("".join(word[:-1]), word[-1]) for word in islice(words, size - len(alphabet))]
    tokenizer = Tokenizer(models.BPE({token: i for i, token in enumerate([*alphabet, *map("".join, merges)])}, merges))
    tokenizer.pre_tokenizer, tokenizer.decoder = pre_tokenizers.ByteLevel(add_prefix_space=False), decoders.ByteLevel()
    return tokenizer


def seconds(work: Callable[[], object]) -> float:
    times: list[float] = []
    while len(times) < RUNS and sum(times) < PATIENCE:
        start = time.perf_counter()
        work()
        times.append(time.perf_counter() - start)
    return median(times)


def their_text(model: Any, tokenizer: Tokenizer, prompt: str, max_new_tokens: int, **options: Any) -> str:
    ids = torch.tensor([tokenizer.encode(prompt).ids], device=model.device)
    whole = model.generate(ids, attention_mask=torch.ones_like(ids), max_new_tokens=max_new_tokens, **options)
    return tokenizer.decode(whole[0, ids.shape[1] :].tolist())


def tokens_per_second(generate: Callable[..., str], count: int, options: dict[str, Any]) -> float:
    generate(PROMPT, count, **options)  # in full, since PyTorch may plan its attention for each new length
    return count / seconds(lambda: generate(PROMPT, count, **options))


def print_loading(folder: str) -> None:
    print("| A fresh process | `import` and `ng.load`, s | To the first token, s |\n| --- | ---: | ---: |")
    for name in ("First", "Second"):
        process = subprocess.run(
            [sys.executable, "-c", LOAD, folder, DEVICE, PROMPT], stdout=subprocess.PIPE, check=True
        )
        loaded, first_token = map(float, process.stdout.split())
        print(f"| {name} | {loaded:.2f} | {first_token:.2f} |", flush=True)


def print_decoding(folder: str, theirs: Callable[..., str], count: int) -> None:
    ours = [ng.load(folder, device=DEVICE, kernels=kernels) for kernels in ["auto", "portable"][: 1 + CUDA]]
    columns = [*(f"{model.gpt.device.kernels} kernels" for model in ours), "transformers", "Ratio"]
    print(f"\n| Tokens/s over {count} | {' | '.join(columns)} |\n| --- |{' ---: |' * len(columns)}")
    for name, (our_options, their_options) in METHODS.items():
        speeds = [tokens_per_second(model.generate, count, our_options) for model in ours]
        speeds.append(tokens_per_second(theirs, count, their_options))
        print(f"| {name} | {' | '.join(f'{x:,.1f}' for x in speeds)} | {speeds[0] / speeds[-1]:.1f} |", flush=True)


def draw_seconds(vocab_size: int, options: dict[str, Any], draws: int = 50) -> float:
    logits, seed = ng.tensor(3 * np.random.default_rng(0).standard_normal((1, vocab_size))), ng.tensor([1, 2])
    logits = ng.ops.pack16(logits) if CUDA else logits
    replayed = ng.replay(lambda: [ng.ops.sample(logits, seed, **options) for _ in range(draws)][-1])
    replayed().numpy()
    return seconds(lambda: replayed().numpy()) / draws


def print_drawing() -> None:
    ng.set_device(DEVICE)
    print("\n| Drawing a token, us | Greedy | Sampled | With top-k and top-p |\n| --- | ---: | ---: | ---: |")
    for vocab_size in (49152, 151936):
        times = [1e6 * draw_seconds(vocab_size, options) for options in ({"temperature": 0}, {}, CUTS)]
        print(f"| From {vocab_size:,} | {' | '.join(f'{x:,.0f}' for x in times)} |")


def main(count: int) -> None:
    transformers.logging.disable_progress_bar()
    with torch.device("cuda" if CUDA else "cpu"):
        model = transformers.LlamaForCausalLM(SMOLLM2).to(torch.bfloat16).eval()
    tokenizer = stand_in_tokenizer(SMOLLM2.vocab_size)
    with TemporaryDirectory() as folder:
        model.save_pretrained(folder)
        tokenizer.save(str(Path(folder) / "tokenizer.json"))
        print_loading(folder)
        print_decoding(folder, partial(their_text, model if CUDA else model.float(), tokenizer), count)
    print_drawing()
    print(f"\n{torch.cuda.get_device_name() if CUDA else 'CPU'}, transformers {transformers.__version__}")


if __name__ == "__main__":
    main(int(sys.argv[1]) if len(sys.argv) > 1 else 128)
