"""Hugging Face folders, with no peer: round trips, the spellings of a config, and refusals."""

import json
from pathlib import Path

import ml_dtypes
import numpy as np
import pytest
from format_support import EXPORTS, TEXT, TURNS, YARN, logits, on_cpu, stored_model
from safetensors.numpy import load_file, save_file
from support import F32_MODEL, relative_error

import nanogpt_gpu as ng
from nanogpt_gpu.cli import main
from nanogpt_gpu.formats.hugging_face.configs import read_config
from nanogpt_gpu.formats.hugging_face.writer import write_folder
from nanogpt_gpu.formats.loading import read
from nanogpt_gpu.formats.model_file import save_model

LLAMA = {
    **{"model_type": "llama", "vocab_size": 50, "max_position_embeddings": 32},
    **{"hidden_size": 16, "num_hidden_layers": 2, "num_attention_heads": 2},
}
WINDOWED = {"model_type": "qwen2", "num_key_value_heads": 2, "use_sliding_window": True, "sliding_window": 4}
LINEAR = {"rope_type": "linear", "factor": 2.0, "original_max_position_embeddings": 32}


@pytest.fixture
def folder(tmp_path):
    write_folder(stored_model("llama", "bpe", tied_head=True), tmp_path / "llama")
    return tmp_path / "llama"


def edit_config(**changes):
    def edit(folder):
        (folder / "config.json").write_text(json.dumps(json.loads((folder / "config.json").read_text()) | changes))

    return edit


def edit_weights(change):
    def edit(folder):
        tensors = load_file(folder / "model.safetensors")
        save_file(change(tensors), folder / "model.safetensors")

    return edit


def shard(folder, names=("a.safetensors", "b.safetensors")):
    tensors = load_file(folder / "model.safetensors")
    (folder / "model.safetensors").unlink()
    places = {key: names[i % len(names)] for i, key in enumerate(tensors)}
    for name in names:
        save_file({key: tensors[key] for key in tensors if places[key] == name}, folder / name)
    (folder / "model.safetensors.index.json").write_text(json.dumps({"weight_map": places}))


@pytest.mark.parametrize("case", EXPORTS)
def test_an_exported_model_comes_back_with_the_same_logits(case, tmp_path):
    arch, changes = EXPORTS[case]
    stored = stored_model(arch, adapters=["used", "other"], attached="used", **changes)
    notes = write_folder(stored, tmp_path / "out")
    assert case.split()[0] in notes[0]
    assert notes[1:] == ["The adapter 'used' is merged into the weights.", "The adapter 'other' is left out."]
    assert relative_error(logits(read(tmp_path / "out")), logits(stored)) < F32_MODEL


@pytest.mark.parametrize("kind", ["char-chat", "bpe", "genai-bpe"])
def test_an_exported_tokenizer_comes_back_with_the_same_ids(kind, tmp_path):
    stored = stored_model(kind=kind)
    write_folder(stored, tmp_path / "out")
    before, after = stored.tokenizer, read(tmp_path / "out").tokenizer
    assert after.encode(TEXT) == before.encode(TEXT)
    assert after.decode(after.encode(TEXT)) == TEXT
    assert after.encode_conversation(TURNS)[0] == before.encode_conversation(TURNS)[0]
    assert after.stop_ids == before.stop_ids


@pytest.mark.parametrize(
    ("arch", "changes", "reason"),
    [
        ("default", {"position": "alibi"}, "position = alibi"),
        ("llama", {"position": "learned"}, "position = learned"),
        ("llama", {"logit_softcap": 5.0}, "logit_softcap = 5"),
        ("llama", {"window": 4, "window_rope_theta": 50.0}, "window_rope_theta = 50"),
        ("llama", {"rotary_share": 0.5, "rope_scaling": YARN}, "rotary_share = 0.5"),
        ("gpt2", {"n_kv_head": 1}, "n_kv_head = 1"),
        ("default", {"n_embd": 14}, "even size"),
    ],
)
def test_what_transformers_cannot_express_is_refused_with_the_reason(arch, changes, reason, tmp_path):
    with pytest.raises(ng.UserError, match=reason):
        write_folder(stored_model(arch, **changes), tmp_path / "out")
    assert not list(tmp_path.iterdir())


SAME_MODEL = {
    "sharded": shard,
    "body alone": edit_weights(lambda tensors: {key.removeprefix("model."): x for key, x in tensors.items()}),
    "head twice": edit_weights(lambda tensors: tensors | {"lm_head.weight": tensors["model.embed_tokens.weight"]}),
    "head alone": edit_weights(lambda tensors: {"lm_head.weight": tensors.pop("model.embed_tokens.weight")} | tensors),
    "buffers": edit_weights(lambda tensors: tensors | {"model.layers.0.self_attn.rotary_emb.inv_freq": np.ones(4)}),
    "harmless fields": edit_config(transformers_version="4", use_cache=False, _name_or_path="x", sliding_window=None),
    "no tokenizer": lambda folder: (folder / "tokenizer.json").unlink(),
}


@pytest.mark.parametrize("edit", SAME_MODEL.values(), ids=SAME_MODEL)
def test_other_ways_of_storing_a_checkpoint_give_the_same_model(edit, folder):
    expected = logits(read(folder))
    edit(folder)
    assert read(folder).config.tied_head
    assert np.array_equal(logits(read(folder)), expected)


def test_a_stored_head_that_differs_is_used_though_the_config_says_tied(folder):
    expected = 2 * logits(read(folder))
    edit_weights(lambda tensors: tensors | {"lm_head.weight": 2 * tensors["model.embed_tokens.weight"]})(folder)
    assert relative_error(logits(read(folder)), expected) < F32_MODEL


@pytest.mark.parametrize("dtype", [ml_dtypes.bfloat16, np.float16])
def test_narrow_weights_are_widened_exactly(dtype, folder):
    before = read(folder).weights
    edit_weights(lambda tensors: {key: x.astype(dtype) for key, x in tensors.items()})(folder)
    for name, weight in read(folder).weights.items():
        assert weight.dtype == np.float32
        assert np.array_equal(weight, before[name].astype(dtype).astype(np.float32))


def test_a_checkpoint_without_a_tokenizer_says_so_when_given_text_and_can_be_saved(folder, tmp_path):
    (folder / "tokenizer.json").unlink()
    save_model(tmp_path / "ours", read(folder))
    with pytest.raises(ng.UserError, match=r"without a tokenizer\.json"):
        on_cpu(read(tmp_path / "ours")).generate("the")


@pytest.mark.parametrize(
    ("given", "expected"),
    [
        ({}, {"rope_theta": 10000, "rope_scaling": None, "rotary_dim": 8, "window": None}),
        ({"rope_theta": None, "rope_scaling": None, "rope_parameters": {"rope_theta": None}}, {"rope_theta": 10000}),
        ({"rope_theta": 5}, {"rope_theta": 5}),
        ({"rope_theta": 5, "rope_parameters": {"rope_theta": 6}}, {"rope_theta": 6}),
        ({"rope_theta": 5, "rope_parameters": {"full_attention": {"rope_theta": 7}}}, {"rope_theta": 7}),
        ({"rope_scaling": {"type": "linear", "factor": 2.0}}, {"rope_scaling": LINEAR}),
        ({"rope_parameters": LINEAR, "rope_scaling": {"type": "linear", "factor": 2}}, {"rope_scaling": LINEAR}),
        ({"rope_scaling": {"type": "dynamic", "factor": 2.0}}, {"block_size": 64}),
        ({"rope_scaling": {"type": "mrope", "mrope_section": [2, 1, 1]}}, {"rope_scaling": None}),
        ({"partial_rotary_factor": 0.5}, {"rotary_dim": 4}),
        ({"rope_parameters": {"partial_rotary_factor": 0.25}}, {"rotary_dim": 2}),
        (WINDOWED | {"max_window_layers": 1}, {"window": 4, "window_layers": (1,)}),
        (WINDOWED | {"max_window_layers": 1, "use_sliding_window": False}, {"window": None}),
        (
            WINDOWED
            | {"layer_types": ["sliding_attention", "full_attention"]}
            | {"rope_parameters": {"full_attention": LINEAR, "sliding_attention": {"rope_theta": 9}}},
            {"window_layers": (0,), "window_rope_theta": 9, "rope_scaling": LINEAR},
        ),
        ({"model_type": "nanochat"}, {"logit_softcap": 15}),
        ({"model_type": "nanochat", "final_logit_softcapping": None}, {"logit_softcap": None}),
    ],
)
def test_each_spelling_of_a_config_is_understood(given, expected):
    config = read_config(LLAMA | given).config
    assert {name: getattr(config, name) for name in expected} == expected


def truncate(name):
    return lambda folder: (folder / name).write_bytes((folder / name).read_bytes()[:-9])


BAD_FOLDERS = {
    "architecture": (edit_config(model_type="gemma"), "'gemma'"),
    "other head": (edit_config(architectures=["LlamaForSequenceClassification"]), "ForSequenceClassification"),
    "field": (edit_config(attention_multiplier=0.5), "attention_multiplier = 0.5"),
    "false field": (edit_config(use_rope=False), "use_rope = False"),
    "switch": (edit_config(rope_interleaved=True), "rope_interleaved"),
    "window": (edit_config(sliding_window=4), "sliding_window"),
    "activation": (edit_config(hidden_act="gelu"), "hidden_act, 'gelu'"),
    "remote code": (edit_config(auto_map={"AutoModel": "evil.Model"}), "never run"),
    "quantized": (edit_config(quantization_config={"bits": 4}), "unquantized"),
    "scaling": (edit_config(rope_scaling={"type": "longrope", "factor": 2}), "longrope"),
    "RoPE field": (edit_config(rope_parameters={"rope_type": "default", "alpha": 9}), "'alpha'"),
    "escape sequence": (edit_config(**{"\x1b[2J": 1}), r"\\x1b\[2J"),
    "two scalings": (edit_config(rope_scaling=LINEAR, rope_parameters=YARN), "different scalings"),
    "layer type": (
        edit_config(**WINDOWED, architectures=None, layer_types=["linear_attention"] * 2),
        "linear_attention",
    ),
    "many layers": (edit_config(num_hidden_layers=10**9), "limit"),
    "long context": (edit_config(max_position_embeddings=10**12), "limit"),
    "huge": (edit_config(vocab_size=10**11), "claims"),
    "many heads": (edit_config(num_attention_heads=10**11), "claims"),
    "shape": (edit_config(intermediate_size=63), "has shape"),
    "no size": (edit_config(hidden_size=None), "hidden_size' is missing"),
    "wrong type": (edit_config(rope_parameters=7), "damaged"),
    "deep": (lambda folder: (folder / "config.json").write_text("[" * 100_000), "damaged"),
    "pickle": (lambda folder: (folder / "model.safetensors").rename(folder / "pytorch_model.bin"), "pickle"),
    "shard elsewhere": (lambda folder: shard(folder, ["../a.safetensors"]), "beside it"),
    "truncated weights": (truncate("model.safetensors"), "damaged"),
    "truncated tokenizer": (truncate("tokenizer.json"), "tokenizer"),
    "missing weight": (edit_weights(lambda tensors: dict(list(tensors.items())[1:])), "missing"),
    "extra weight": (edit_weights(lambda tensors: tensors | {"score.weight": np.ones(2)}), r"score\.weight"),
    "integers": (edit_weights(lambda tensors: {key: x.astype(np.int8) for key, x in tensors.items()}), "I8"),
    "NaN": (edit_weights(lambda tensors: {key: x * np.nan for key, x in tensors.items()}), "not finite"),
}


@pytest.mark.parametrize(("edit", "message"), BAD_FOLDERS.values(), ids=BAD_FOLDERS)
def test_a_bad_folder_is_named_and_explained(edit, message, folder):
    edit(folder)
    with pytest.raises(ng.UserError, match=f"llama .*{message}"):
        read(folder)


@pytest.fixture
def hub(folder, tmp_path, monkeypatch):
    """A stand-in for the hub, which has `folder` as owner/name. Gives the list of files that were asked for."""
    asked, cache = [], tmp_path / "cache"
    cache.mkdir()

    def snapshot_download(name, *, revision, allow_patterns, local_files_only):
        if not local_files_only:
            asked.extend(allow_patterns)
            if name != "owner/name":
                raise OSError("404 Not Found\nRequest ID")
            for file in set(allow_patterns) & {path.name for path in folder.iterdir()}:
                (cache / file).write_bytes((folder / file).read_bytes())
        return str(cache)

    monkeypatch.setattr("huggingface_hub.snapshot_download", snapshot_download)
    monkeypatch.chdir(tmp_path)
    return asked


def test_only_the_needed_files_are_fetched_and_only_once(hub, folder):
    shard(folder)
    assert np.array_equal(logits(read("owner/name")), logits(read(folder)))
    assert {name for name in hub if not name.endswith((".json", ".jinja"))} == {"a.safetensors", "b.safetensors"}
    hub.clear()
    assert read("owner/name").tokenizer.has_chat
    assert not hub


def test_a_refused_architecture_costs_no_download_of_weights(hub, folder):
    edit_config(model_type="gemma")(folder)
    with pytest.raises(ng.UserError, match=r"owner/name .*gemma"):
        read("owner/name")
    assert all(name.endswith(".json") for name in hub)


def test_a_name_that_the_hub_lacks_is_explained(hub):
    with pytest.raises(ng.UserError, match=r"no file or folder owner/nmae here.*404 Not Found\)"):
        read("owner/nmae")


@pytest.mark.parametrize(
    "name", ["runs/input-7", "llama/x", "./owner/name", "my-run", "a/b/c", "a/b.zip", "a b/c", Path("owner/name")]
)
def test_a_mistyped_path_is_not_sent_to_the_hub(name, hub):
    with pytest.raises(ng.UserError, match="does not exist"):
        read(name)
    assert not hub


@pytest.mark.parametrize("format", ["hf", "genai"])
def test_the_command_exports_and_never_overwrites(format, tmp_path, capsys):
    stored, out = stored_model("genai-v2", "genai-char"), tmp_path / "new folder" / "é"
    save_model(tmp_path / "model.safetensors", stored)
    command = ["export", str(tmp_path), "--format", format, "--out", str(out)]
    assert main(command) == 0
    assert capsys.readouterr().out == f"Wrote {out}\n"
    assert main(command) == 1
    assert "never overwritten" in capsys.readouterr().err
    assert relative_error(logits(read(out)), logits(stored)) < F32_MODEL
    assert list(out.parent.iterdir()) == [out]


@pytest.mark.parametrize("format", ["hf", "genai"])
def test_a_failed_export_leaves_nothing(format, tmp_path, monkeypatch):
    def disk_is_full(descriptor):
        raise OSError("No space left on device")

    monkeypatch.setattr("os.fsync", disk_is_full)
    with pytest.raises(OSError, match="No space"):
        ng.export(on_cpu(stored_model("genai-v2")), format, tmp_path / "out")
    assert not list(tmp_path.iterdir())
