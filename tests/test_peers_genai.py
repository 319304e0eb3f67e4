"""Zips that we write, in @genai-fi/nanogpt itself. It runs under Node, on a Vulkan adapter."""

import json
import random
import shutil
import subprocess
from pathlib import Path

import numpy as np
import pytest
from filelock import FileLock
from format_support import IDS, TEXT, TURNS, logits, stored_model

import nanogpt_gpu as ng
from nanogpt_gpu.formats.genai import write_zip

pytestmark = pytest.mark.peers
PACKAGES = Path(__file__).parents[1] / ".ci" / "tools" / "genai-1.3.0"
# The library's WebGPU kernels take only round sizes.
SHAPE = {"n_embd": 64, "n_head": 2, "block_size": 32}
# Each class of character that decides where a piece ends, known to the vocabulary or not.
AWKWARD = [*"the cat's.-!é中\n\t", " ", " ", " ", "...", "<eos>", "😀", "$", "\u00a0", "\ufeff", "\x85", "\u0301"]


@pytest.fixture(scope="session")
def browser(tmp_path_factory):
    """A function from a request to the library's answer; see genai_peer.mjs."""
    PACKAGES.mkdir(parents=True, exist_ok=True)
    with FileLock(PACKAGES / "lock"):
        if not (PACKAGES / "installed").exists():
            options = ["--prefix", PACKAGES, "--ignore-scripts", "--no-package-lock", "--no-audit", "--no-fund"]
            command = [shutil.which("npm") or "npm", "install", *options, "@genai-fi/nanogpt@1.3.0", "webgpu@0.6.2"]
            subprocess.run(command, check=True)
            (PACKAGES / "installed").touch()

    def ask(**request):
        asked, answered = (tmp_path_factory.mktemp("node") / name for name in ("request.json", "answer.json"))
        asked.write_text(json.dumps(request, default=str))
        script = Path(__file__).with_name("genai_peer.mjs")
        subprocess.run(["node", script, PACKAGES, asked, answered], check=True, timeout=300)
        return json.loads(answered.read_text("utf-8"))

    return ask


@pytest.mark.parametrize(
    ("arch", "kind", "adapters", "attached"),
    [
        ("genai-v1", "genai-bpe", (), None),
        ("genai-v2", "genai-char", ("play",), "play"),
        ("genai-v2", "genai-bpe", ("play",), None),
    ],
)
def test_a_zip_gives_our_logits_tokens_and_mask_there(arch, kind, adapters, attached, browser, tmp_path):
    stored, rng = stored_model(arch, kind, adapters, attached, **SHAPE), random.Random(0)
    texts = [TEXT, *("".join(rng.choices(AWKWARD, k=rng.randrange(30))) for _ in range(500))]
    write_zip(stored, tmp_path / "a.zip")
    there = browser(zip=tmp_path / "a.zip", tokens=IDS[0], texts=texts, turns=TURNS)
    assert np.abs(there["logits"] - logits(stored)[0]).max() < 1e-4
    assert there["texts"] == [stored.tokenizer.encode(text) for text in texts]
    conversation = there["conversation"]
    assert (conversation["tokens"], conversation["mask"]) == stored.tokenizer.encode_conversation(TURNS)
    assert there["adapters"] == ([] if attached else list(adapters))


def test_our_characters_keep_their_ids_there(browser, tmp_path):
    stored = stored_model("genai-v2", "char", **SHAPE)
    write_zip(stored, tmp_path / "a.zip")
    there = browser(zip=tmp_path / "a.zip", tokens=IDS[0], texts=[TEXT])
    assert there["texts"] == [stored.tokenizer.encode(TEXT)]
    assert np.abs(np.array(there["logits"])[:, : stored.config.vocab_size] - logits(stored)[0]).max() < 1e-4


@pytest.mark.parametrize(("arch", "kind"), [("genai-v2", "char"), ("genai-v1", "bpe")])
def test_a_model_trained_here_runs_there(arch, kind, browser, tmp_path, cpu):
    (tmp_path / "text.txt").write_text(TEXT * 40, "utf-8")
    options = {"arch": arch, "tokenizer": kind, "n_layer": 1, "batch_size": 4, "max_iters": 20, "device": "cpu"}
    model = ng.train(tmp_path / "text.txt", out_dir=tmp_path / "run", **options, **SHAPE).model
    ng.export(tmp_path / "run", "genai", tmp_path / "a.zip")
    ids = model.tokenizer.encode(TEXT)
    there = browser(zip=tmp_path / "a.zip", tokens=ids[:32], texts=[TEXT])
    assert there["texts"] == [ids]
    assert np.abs(there["logits"] - model.logits([ids[:32]]).numpy()[0]).max() < 1e-4
