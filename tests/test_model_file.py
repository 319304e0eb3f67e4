"""model.safetensors: files of format version 1 must load for ever, and other files must be explained."""

import json
from pathlib import Path

import numpy as np
import pytest
from safetensors import safe_open
from safetensors.numpy import load_file, save_file
from support import F32_MODEL, PACKED_MODEL, relative_error

import nanogpt_gpu as ng
from nanogpt_gpu.formats.loading import read
from nanogpt_gpu.formats.model_file import save_model

# Never write these again: they stand for the models that users have already saved.
VERSION_1 = Path(__file__).with_name("files") / "version_1.safetensors"
RECORDED = json.loads(VERSION_1.with_suffix(".json").read_text("utf-8"))


@pytest.mark.parametrize(("precision", "tolerance"), [("f32", F32_MODEL), ("f16", PACKED_MODEL)])
def test_a_version_1_file_gives_its_recorded_logits(precision, tolerance, device):
    model = ng.load(VERSION_1, precision=precision)
    assert model.gpt.device is device
    assert model.tokenizer.encode(RECORDED["text"]) == RECORDED["ids"]
    assert relative_error(model.logits([RECORDED["ids"]]), [RECORDED["logits"]]) < tolerance


def rewritten(change):
    """A writer of the version 1 file after `change(header, weights)`."""

    def write(path):
        with safe_open(VERSION_1, "numpy") as file:
            header, weights = json.loads(file.metadata()["nanogpt_gpu"]), load_file(VERSION_1)
        change(header, weights)
        save_file(weights, path, {"nanogpt_gpu": json.dumps(header)})

    return write


BAD_FILES = {
    "missing": (lambda path: None, "does not exist"),
    "empty": (lambda path: path.touch(), "damaged"),
    "text": (lambda path: path.write_text("To be, or not to be"), "not a model file"),
    "truncated": (lambda path: path.write_bytes(VERSION_1.read_bytes()[:-9]), "damaged"),
    "foreign": (lambda path: save_file({"w": np.zeros(2)}, path), "not written by nanogpt-gpu"),
    "newer": (rewritten(lambda header, _: header.update(format_version=99, config=None)), "version 99.*Upgrade"),
    "no config": (rewritten(lambda header, _: header.pop("config")), "damaged"),
    "impossible config": (rewritten(lambda header, _: header["config"].update(n_head=7)), "damaged"),
    "other shape": (rewritten(lambda header, _: header["config"].update(n_embd=32)), "damaged"),
    "other tokenizer": (rewritten(lambda header, _: header["tokenizer"].update(characters="ab")), "damaged"),
    "missing weight": (rewritten(lambda _, weights: weights.pop("head")), "damaged"),
    "NaN weight": (rewritten(lambda _, weights: weights["head"].put(3, np.nan)), "damaged"),
}


@pytest.mark.parametrize(("write", "message"), BAD_FILES.values(), ids=BAD_FILES)
def test_a_bad_file_is_named_and_explained(write, message, tmp_path):
    write(tmp_path / "model.safetensors")
    with pytest.raises(ng.UserError, match=rf"model\.safetensors .*{message}"):
        ng.load(tmp_path, device="cpu")


def test_a_failed_save_leaves_the_earlier_model_whole(tmp_path, monkeypatch):
    model, path = read(VERSION_1), tmp_path / "model.safetensors"
    path.write_bytes(b"the earlier model")

    def disk_is_full(descriptor):
        raise OSError("No space left on device")

    monkeypatch.setattr("os.fsync", disk_is_full)
    with pytest.raises(OSError, match="No space"):
        save_model(path, model)
    assert path.read_bytes() == b"the earlier model"
    assert list(tmp_path.iterdir()) == [path]
