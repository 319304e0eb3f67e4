"""model.safetensors: files of each format version must load for ever, and other files must be explained."""

import json
import os
from pathlib import Path

import numpy as np
import pytest
from format_support import IDS, on_cpu, stored_model
from safetensors import safe_open
from safetensors.numpy import load_file, save_file
from support import F32_MODEL, PACKED_MODEL, relative_error

import nanogpt_gpu as ng
from nanogpt_gpu.formats.loading import note_on_choice, read
from nanogpt_gpu.formats.model_file import read_header, read_model, save_model, write_tensors

# Never write these again: they stand for the models that users have already saved.
FILES = Path(__file__).with_name("files")
VERSION_1, ADAPTED = FILES / "version_1.safetensors", FILES / "version_2_adapters.safetensors"
RELEASED = ["version_1", "version_2_bpe", "version_2_gpt2", "version_2_adapters"]


@pytest.mark.parametrize(("precision", "tolerance"), [("f32", F32_MODEL), ("f16", PACKED_MODEL)])
@pytest.mark.parametrize("name", RELEASED)
def test_a_released_file_gives_its_recorded_logits(name, precision, tolerance, device):
    model = ng.load(FILES / f"{name}.safetensors", precision=precision)
    recorded = json.loads((FILES / f"{name}.json").read_text("utf-8"))
    assert model.gpt.device is device
    assert model.tokenizer.encode(recorded["text"]) == recorded["ids"]
    assert relative_error(model.logits([recorded["ids"]]), [recorded["logits"]]) < tolerance


@pytest.mark.parametrize("name", RELEASED)
def test_equal_models_are_equal_files(name, tmp_path, cpu):
    first = ng.save(ng.load(FILES / f"{name}.safetensors"), tmp_path / "new" / "first")
    second = ng.save(ng.load(first), tmp_path)
    assert second == tmp_path / "model.safetensors"
    assert first.read_bytes() == second.read_bytes()


def test_adapters_are_saved_by_name(tmp_path, cpu):
    model = on_cpu(stored_model(adapters=["a", "a/b.c é"], attached="a"))
    back = ng.load(ng.save(model, tmp_path))
    assert back.gpt.attached == "a"
    for each in (model, back):
        each.gpt.attach("a/b.c é")
    assert np.array_equal(back.logits(IDS), model.logits(IDS))


def test_extras_come_back_as_they_were(tmp_path):
    arrays = {"step": np.array(7, np.int32), "a/b": np.array([[np.inf, 1], [2, 3]], np.float32).T}
    save_model(tmp_path / "state", stored_model(), {"options": {"seed": 1}}, arrays)
    _, header, back = read_model(tmp_path / "state")
    assert header == {"options": {"seed": 1}}
    assert read_header(tmp_path / "state")["options"] == {"seed": 1}
    for name, array in arrays.items():
        np.testing.assert_array_equal(back[name], array, strict=True)


def test_a_subclass_is_never_taken_for_a_plain_gpt(tmp_path, cpu):
    class Loud(ng.GPT):
        def unembed(self, x):
            return 2 * super().unembed(x)

    ng.save(ng.load(VERSION_1, gpt_class=Loud), tmp_path)
    assert isinstance(ng.load(tmp_path, gpt_class=Loud).gpt, Loud)
    for refused in (lambda: ng.load(tmp_path), lambda: ng.export(tmp_path, "hf", tmp_path / "out")):
        with pytest.raises(ng.UserError, match="a Loud, a subclass"):
            refused()


def test_save_replaces_only_a_model_and_only_with_one_that_opens(tmp_path, cpu):
    model, essay = ng.load(VERSION_1), tmp_path / "essay.txt"
    essay.write_text("mine")
    with pytest.raises(ng.UserError, match="not replaced"):
        ng.save(model, essay)
    assert essay.read_text() == "mine"
    path = ng.save(model, tmp_path)
    assert path.stat().st_mode == essay.stat().st_mode
    model.gpt.weights["head"].assign(np.nan)
    with pytest.raises(ng.UserError, match=r"head .* not finite"):
        ng.save(model, path)
    assert np.array_equal(read(path).weights["head"], read(VERSION_1).weights["head"])


def test_with_no_name_the_newest_run_is_opened(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    with pytest.raises(ng.UserError, match="no run under"):
        read(None)
    for name, n_layer, age in (("a", 1, 20), ("b", 2, 30), ("c", 3, 10)):
        os.utime(ng.save(on_cpu(stored_model(n_layer=n_layer)), f"runs/{name}/model.safetensors"), (age, age))
    assert read(None).config.n_layer == 2
    assert (note_on_choice(None), note_on_choice("runs/a")) == ([f"The newest model is {Path('runs/b')}."], [])


def test_a_run_that_has_not_been_evaluated_gives_its_latest_weights(tmp_path):
    write_tensors(tmp_path / "state.safetensors", {"training": {}}, {})
    with pytest.raises(ng.UserError, match=r"no weights yet.*--resume"):
        read(tmp_path)
    for name, n_layer in ("state", 1), ("model", 2):
        save_model(tmp_path / f"{name}.safetensors", stored_model(n_layer=n_layer))
        assert read(tmp_path).config.n_layer == n_layer


def test_a_checkpoint_of_nanogpt_is_refused_as_a_pickle_but_not_a_model_of_that_name(tmp_path):
    (tmp_path / "ckpt.pt").write_bytes(b"PK\3\4")
    for path in tmp_path, tmp_path / "ckpt.pt":
        with pytest.raises(ng.UserError, match=r"ckpt\.pt .* pickle.* not read"):
            read(path)
    assert read(ng.save(on_cpu(stored_model(n_layer=2)), tmp_path / "ours.pt")).config.n_layer == 2


def test_a_path_that_ends_in_a_slash_is_a_folder(tmp_path):
    assert ng.save(on_cpu(stored_model()), f"{tmp_path}/new/") == tmp_path / "new" / "model.safetensors"


def rewritten(change, original=VERSION_1):
    """A writer of the original file after `change(header, weights)`."""

    def write(path):
        with safe_open(original, "numpy") as file:
            header, weights = json.loads(file.metadata()["nanogpt_gpu"]), load_file(original)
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
    "integers": (rewritten(lambda _, weights: weights.update(head=weights["head"].astype(np.int32))), "damaged"),
    "huge header": (lambda path: path.write_bytes((2**60).to_bytes(8, "little") + b"{}"), "damaged"),
    "deep header": (lambda path: save_file({}, path, {"nanogpt_gpu": "[" * 100_000}), "damaged"),
    "many layers": (rewritten(lambda header, _: header["config"].update(n_layer=10**9)), "limit"),
    "long context": (rewritten(lambda header, _: header["config"].update(block_size=10**12)), "limit"),
    "unknown field": (rewritten(lambda header, _: header["config"].update(n_experts=8)), "n_experts"),
    "unknown tokenizer": (rewritten(lambda header, _: header["tokenizer"].update(type="morse")), "morse"),
    "lost adapter": (rewritten(lambda header, _: header.update(attached="lost"), ADAPTED), "'lost'"),
    "other rank": (rewritten(lambda header, _: header["adapters"]["play"].update(rank=10**9), ADAPTED), "shape"),
}


@pytest.mark.parametrize(("write", "message"), BAD_FILES.values(), ids=BAD_FILES)
def test_a_bad_file_is_named_and_explained(write, message, tmp_path):
    write(tmp_path / "model.safetensors")
    with pytest.raises(ng.UserError, match=rf"model\.safetensors .*{message}"):
        ng.load(tmp_path / "model.safetensors", device="cpu")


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


def test_a_save_clears_away_what_a_killed_one_left(tmp_path):
    (tmp_path / ".model[1].partial-abc").mkdir()
    (tmp_path / ".model[1].partial-abc" / "half").touch()
    save_model(tmp_path / "model[1]", read(VERSION_1))
    assert [path.name for path in tmp_path.iterdir()] == ["model[1]"]


def test_a_folder_with_no_model_is_explained(tmp_path):
    with pytest.raises(ng.UserError, match="holds no model"):
        ng.load(tmp_path)


def test_a_save_waits_for_a_reader_that_holds_the_file_as_on_windows(tmp_path, monkeypatch):
    def refused_once(*_):
        monkeypatch.undo()
        raise PermissionError

    monkeypatch.setattr("pathlib.Path.replace", refused_once)
    write_tensors(tmp_path / "a.safetensors", {"step": 1}, {})
    assert read_header(tmp_path / "a.safetensors") == {"step": 1}
