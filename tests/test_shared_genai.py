"""Zips that @genai-fi/nanogpt saved, against what it computed for them."""

import json
from pathlib import Path

import numpy as np
import pytest

import nanogpt_gpu as ng

pytestmark = [pytest.mark.peers, pytest.mark.parametrize("name", ["v1_bpe", "v2_char", "v2_lora"])]
FOLDER = Path(__file__).parents[2] / "shared" / "genai"


def recorded(name):
    return json.loads((FOLDER / f"{name}.json").read_text("utf-8"))


def test_a_zip_gives_its_recorded_logits_also_after_an_export(name, device, tmp_path):
    ng.export(FOLDER / f"{name}.zip", "genai", tmp_path / "again.zip")
    for path in (FOLDER / f"{name}.zip", tmp_path / "again.zip"):
        logits = ng.load(path, precision="f32").logits([recorded(name)["tokens"]]).numpy()[0]
        assert np.abs(logits - recorded(name)["logits"]).max() < 1e-4


def test_a_zip_gives_its_recorded_tokens_and_conversation_mask(name):
    tokenizer, conversation = ng.load(FOLDER / f"{name}.zip", device="cpu").tokenizer, recorded(name)["conversation"]
    assert [tokenizer.encode(case["text"]) for case in recorded(name)["texts"]] == [
        case["tokens"] for case in recorded(name)["texts"]
    ]
    assert tokenizer.encode_conversation(conversation["turns"]) == (conversation["tokens"], conversation["mask"])
