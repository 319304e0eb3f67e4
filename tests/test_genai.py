"""The zips and tokenizers of @genai-fi/nanogpt, with no peer: round trips and refusals."""

import json
import zipfile
from dataclasses import replace

import numpy as np
import pytest
import safetensors.numpy
from format_support import TEXT, TURNS, logits, stored_model, tokenizer
from hypothesis import given, settings
from hypothesis import strategies as st
from support import F32_MODEL, relative_error

import nanogpt_gpu as ng
from nanogpt_gpu.data import corpus
from nanogpt_gpu.data.tokenizers.characters import CharTokenizer
from nanogpt_gpu.data.tokenizers.genai import SPECIALS, GenaiTokenizer
from nanogpt_gpu.formats.genai import write_zip
from nanogpt_gpu.formats.loading import read
from nanogpt_gpu.formats.model_file import save_model


@pytest.mark.parametrize(("arch", "kind"), [("genai-v1", "genai-bpe"), ("genai-v2", "genai-char")])
def test_a_model_comes_back_from_a_zip_and_from_our_file_unchanged(arch, kind, tmp_path):
    stored = stored_model(arch, kind, n_hidden=40)
    assert write_zip(stored, tmp_path / "a.zip") == []
    save_model(tmp_path / "ours", read(tmp_path / "a.zip"))
    back = read(tmp_path / "ours")
    assert back.config == stored.config
    assert back.tokenizer.to_json() == stored.tokenizer.to_json()
    assert np.array_equal(logits(back), logits(stored))
    write_zip(back, tmp_path / "b.zip")
    assert (tmp_path / "a.zip").read_bytes() == (tmp_path / "b.zip").read_bytes()


def test_adapters_travel_by_name_unless_one_is_attached(tmp_path):
    stored = stored_model("genai-v2", "genai-char", adapters=["my_play", "work"])
    write_zip(stored, tmp_path / "named.zip")
    back = read(tmp_path / "named.zip")
    for name in (None, "my_play", "work"):
        assert np.array_equal(logits(replace(back, attached=name)), logits(replace(stored, attached=name)))

    stored = replace(stored, attached="work")
    assert "The adapter 'work' is merged into the weights." in write_zip(stored, tmp_path / "merged.zip")
    assert not read(tmp_path / "merged.zip").adapters
    assert relative_error(logits(read(tmp_path / "merged.zip")), logits(stored)) < F32_MODEL


def test_our_characters_keep_their_ids_and_no_added_token_is_ever_the_likeliest(tmp_path):
    stored = stored_model("genai-v2", "char")
    write_zip(stored, tmp_path / "a.zip")
    back, size = read(tmp_path / "a.zip"), stored.config.vocab_size
    assert back.tokenizer.encode(TEXT) == stored.tokenizer.encode(TEXT)
    assert back.tokenizer.vocab[size:] == list(SPECIALS)
    assert relative_error(logits(back)[..., :size], logits(stored)) < F32_MODEL
    assert logits(back).argmax(-1).max() < size


@pytest.mark.parametrize(
    ("arch", "kind", "changes", "reason"),
    [
        ("default", "char", {}, "embedding_norm = True, tied_head = False.*--arch genai-v2"),
        ("genai-v2", "char", {"n_kv_head": 1}, "n_kv_head = 1"),
        ("genai-v2", "char", {"rope_theta": 500.0}, "rope_theta = 500"),
        ("genai-v1", "char", {"window": 4}, "window = 4"),
        ("genai-v1", "char", {"bias": "qkv"}, "bias = qkv"),
        ("genai-v2", "bpe", {}, "BPE over bytes"),
        ("genai-v2", "char-chat", {}, "conversation format"),
    ],
)
def test_what_a_zip_cannot_express_is_refused_with_the_reason(arch, kind, changes, reason, tmp_path):
    with pytest.raises(ng.UserError, match=reason):
        write_zip(stored_model(arch, kind, **changes), tmp_path / "a.zip")
    assert not list(tmp_path.iterdir())


def test_characters_that_the_browser_would_split_are_refused(tmp_path):
    stored = stored_model("genai-v2")
    stored = replace(stored, tokenizer=CharTokenizer(stored.tokenizer.characters[:-1] + "😀"))
    for refused in (lambda: write_zip(stored, tmp_path / "a.zip"), lambda: GenaiTokenizer.fit("a😀")):
        with pytest.raises(ng.UserError, match=r"'😀'.*--tokenizer bpe"):
            refused()


def test_an_unknown_character_is_encoded_as_in_the_browser_but_refused_in_a_prompt():
    assert tokenizer("genai-char").encode("Z😀") == [2, 2, 2]
    assert tokenizer("genai-bpe").encode("Z😀") == [2, 2]
    with pytest.raises(ng.UserError, match="'Z'"):
        tokenizer("genai-char").prompt_ids("the Z")


def test_the_loss_covers_the_answer_and_the_two_ends():
    ids, mask = tokenizer("genai-char").encode_conversation(TURNS)
    assert tokenizer("genai-char").decode(np.array(ids)[mask]) == " it is!<|assistant_end|><eos>"
    ids, mask = tokenizer("genai-bpe").encode_conversation(TURNS[:2], open_answer=True)
    assert (ids[0], ids[-1], any(mask)) == (1, 6, False)


def test_a_model_of_plain_text_has_no_chat_until_it_is_trained_on_conversations(tmp_path):
    (tmp_path / "chats.jsonl").write_text(20 * (json.dumps({"messages": TURNS}) + "\n"))
    plain = GenaiTokenizer.fit(TEXT)
    tuned = corpus.tokenize(corpus.read([tmp_path / "chats.jsonl"]), None, plain, None).tokenizer
    assert not GenaiTokenizer.from_json(plain.to_json()).has_chat
    tuned = GenaiTokenizer.from_json(tuned.to_json())
    assert tuned.encode_conversation(TURNS) == tokenizer("genai-char").encode_conversation(TURNS)


@settings(max_examples=300)
@given(st.data(), st.text("ab", max_size=12))
def test_merges_apply_once_each_in_their_order(data, text):
    """The browser's trainer can list a merge twice, or make one token in two ways."""
    vocab, merges = ["a", "b"], []
    for _ in range(data.draw(st.integers(0, 8))):
        merges.append(data.draw(st.tuples(st.sampled_from(vocab), st.sampled_from(vocab))))
        vocab = list(dict.fromkeys([*vocab, "".join(merges[-1])]))
    merges = data.draw(st.permutations(merges))
    for word in (text, *vocab):
        parts = list(word)
        for pair in merges:
            i = 0
            while (i := i + 1) < len(parts):
                if (parts[i - 1], parts[i]) == pair:
                    parts[i - 1 : i + 1] = ["".join(pair)]
        bpe = GenaiTokenizer("bpe", [*SPECIALS, *vocab], merges)
        assert [bpe.vocab[i] for i in bpe.encode(word)] == parts


def repacked(change, compression=zipfile.ZIP_DEFLATED):
    """An editor of a zip. `change` gets the members, of which JSON and weights are dicts."""

    def edit(path):
        with zipfile.ZipFile(path) as archive:
            members = {name: archive.read(name) for name in archive.namelist()}
        members = {
            name: json.loads(content) if name.endswith("json") else safetensors.numpy.load(content)
            for name, content in members.items()
        }
        change(members)
        with zipfile.ZipFile(path, "w", compression) as archive:
            for name, content in members.items():
                write = json.dumps if name.endswith("json") else safetensors.numpy.save
                archive.writestr(name, content if isinstance(content, bytes) else write(content))

    return edit


def updated(member, **changes):
    return repacked(lambda members: members[member].update(changes))


@pytest.fixture
def path(tmp_path):
    write_zip(stored_model("genai-v2", "genai-bpe", adapters=["play"]), tmp_path / "model.zip")
    return tmp_path / "model.zip"


def test_f16_weights_other_members_and_an_untrained_adapter_are_taken(path):
    def change(members):
        members["model.safetensors"] = {name: x.astype(np.float16) for name, x in members["model.safetensors"].items()}
        members["config.json"]["loraConfig"]["new"] = {"rank": 2, "alpha": 2, "variables": ["*"]}
        members["config.json"]["loraName"] = "new"
        members["optimizer.safetensors"] = b"not read"

    before = read(path).weights["embedding"]
    repacked(change)(path)
    assert np.array_equal(read(path).weights["embedding"], before.astype(np.float16))
    assert (list(read(path).adapters), read(path).attached) == (["play"], None)


def test_an_unpacked_zip_is_the_same_model(path, tmp_path):
    with zipfile.ZipFile(path) as archive:
        archive.extractall(tmp_path / "unpacked")
    assert np.array_equal(logits(read(tmp_path / "unpacked")), logits(read(path)))


def flip_a_byte(path):
    content = bytearray(path.read_bytes())
    content[len(content) // 2] ^= 1
    path.write_bytes(content)


BAD_ZIPS = {
    "truncated": (lambda path: path.write_bytes(path.read_bytes()[:-99]), "not a whole zip"),
    "flipped bit": (flip_a_byte, "CRC"),
    "other zip": (repacked(lambda members: members.pop("config.json")), "no config.json"),
    "older": (repacked(lambda members: members.update({"manifest.json": {}})), "manifest.json"),
    "newer": (updated("meta.json", version=3), "version 3"),
    "reference": (updated("meta.json", reference="https://example.org/base.zip"), "only changes.*example.org"),
    "no RoPE": (updated("config.json", model_type="GenAI_NanoGPT_v1", useRope=False), "useRope"),
    "model type": (updated("config.json", model_type="GenAI_NanoGPT_v3"), "_v3"),
    "field": (updated("config.json", windowSize="SSL"), "windowSize"),
    "many layers": (updated("config.json", num_hidden_layers=10**9), "limit"),
    "shape": (updated("config.json", mlpFactor=10**9), "has shape"),
    "lost adapter": (updated("config.json", loraName="work"), "'work', is missing"),
    "missing weight": (repacked(lambda members: members["model.safetensors"].pop("block_1_cProj")), "block_1_cProj"),
    "extra weight": (updated("model.safetensors", wpe=np.ones(2, np.float32)), "wpe"),
    "vocabulary": (updated("tokeniser.json", vocab=["", "a", "a"]), "no token twice"),
    "merge": (updated("tokeniser.json", merges=[["Z", "Z"]]), "merge"),
    "bomb": (repacked(lambda members: members.update({"model.safetensors": bytes(2**26 + 1)})), "limit"),
    "bzip2": (repacked(lambda members: None, zipfile.ZIP_BZIP2), "unusually compressed"),
}


@pytest.mark.parametrize(("edit", "message"), BAD_ZIPS.values(), ids=BAD_ZIPS)
def test_a_bad_zip_is_named_and_explained(edit, message, path):
    edit(path)
    with pytest.raises(ng.UserError, match=rf"model\.zip .*{message}"):
        read(path)
