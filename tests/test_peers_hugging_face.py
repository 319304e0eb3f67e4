"""Checkpoints in and out, against transformers."""

import json
from dataclasses import replace

import numpy as np
import pytest
from format_support import EXPORTS, IDS, TEXT, TURNS, YARN, logits, stored_model
from support import F32_MODEL, relative_error

import nanogpt_gpu as ng
from nanogpt_gpu.data.tokenizers.library import LibraryTokenizer
from nanogpt_gpu.formats.hugging_face.hub import fetch
from nanogpt_gpu.formats.hugging_face.writer import write_folder

pytestmark = pytest.mark.peers
SMOL, INSTRUCT = "HuggingFaceTB/SmolLM2-135M", "HuggingFaceTB/SmolLM2-135M-Instruct"
PROSE = "The lighthouse keeper climbed 114 steps each night, and wrote in his log: “all's well”.\n\nOne morning"

SMALL = {"vocab_size": 50, "hidden_size": 32, "num_hidden_layers": 2, "num_attention_heads": 4}
SMALL |= {"max_position_embeddings": 32, "bos_token_id": None, "eos_token_id": None}
GROUPED = {"intermediate_size": 40, "num_key_value_heads": 2}
WINDOW = {"use_sliding_window": True, "sliding_window": 3, "max_window_layers": 1}
LLAMA3 = {"rope_type": "llama3", "factor": 8.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0, "rope_theta": 50.0}
CHECKPOINTS = {
    "gpt2": {},
    "gpt2 untied": {"tie_word_embeddings": False, "n_inner": 24, "activation_function": "relu"},
    "llama": GROUPED,
    "llama biased": GROUPED | {"attention_bias": True, "mlp_bias": True, "head_dim": 12, "tie_word_embeddings": True},
    "llama linear": GROUPED | {"rope_parameters": {"rope_type": "linear", "factor": 3.0, "rope_theta": 500.0}},
    "llama dynamic": GROUPED
    | {"rope_parameters": {"rope_type": "dynamic", "factor": 3.0}, "max_position_embeddings": 8},
    "llama yarn": GROUPED | {"rope_parameters": YARN | {"rope_theta": 20.0, "beta_fast": 2.0, "beta_slow": 0.5}},
    "llama llama3": GROUPED | {"rope_parameters": LLAMA3 | {"original_max_position_embeddings": 24}},
    "llama partial": GROUPED | {"rope_parameters": {"rope_type": "proportional", "partial_rotary_factor": 0.5}},
    "mistral": GROUPED | {"sliding_window": 5},
    "qwen2": GROUPED,
    "qwen2 windowed": GROUPED | WINDOW,
    "qwen3": GROUPED | {"head_dim": 16},
    "qwen3 windowed": GROUPED | WINDOW | {"head_dim": 16, "attention_bias": True, "rope_parameters": dict(YARN)},
    "nanochat": GROUPED | {"final_logit_softcapping": 2.0},
    "nanochat yarn": GROUPED | {"attention_bias": True, "rope_parameters": dict(YARN)},
}


def their_model(name):
    import torch
    from transformers import AutoModelForCausalLM

    model, report = AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32, output_loading_info=True)
    assert not report["missing_keys"]
    return model.requires_grad_(False)


def their_tokenizer(name):
    from transformers import AutoTokenizer

    return AutoTokenizer.from_pretrained(name)


def their_logits(model, ids):
    import torch

    return model(torch.tensor(ids)).logits.numpy()


def their_greedy_text(model, tokenizer, ids, count):
    import torch

    tokens = model.generate(torch.tensor([ids]), max_new_tokens=count, do_sample=False)[0, len(ids) :]
    return tokenizer.decode(tokens, skip_special_tokens=True), len(tokens)


@pytest.mark.parametrize("case", CHECKPOINTS)
def test_a_tiny_random_checkpoint_gives_their_logits_also_after_an_export(case, tmp_path, device):
    import torch
    from transformers import AutoConfig, AutoModelForCausalLM

    torch.manual_seed(0)
    model = AutoModelForCausalLM.from_config(AutoConfig.for_model(case.split()[0], **SMALL | CHECKPOINTS[case]))
    for weight in model.requires_grad_(False).parameters():  # a fresh model's gains are all one and its biases zero
        weight += 0.25 * torch.randn_like(weight)
    model.to(torch.bfloat16).save_pretrained(tmp_path / "theirs", max_shard_size="20KB")
    expected = their_logits(their_model(tmp_path / "theirs"), IDS)
    assert relative_error(ng.load(tmp_path / "theirs", precision="f32").logits(IDS), expected) < F32_MODEL

    ng.export(tmp_path / "theirs", "hf", tmp_path / "ours")
    again = their_model(tmp_path / "ours")
    assert type(again) is type(model)
    assert relative_error(their_logits(again, IDS), expected) < F32_MODEL


@pytest.mark.parametrize("name", ["distilbert/distilgpt2", SMOL])
def test_a_real_checkpoint_gives_their_ids_and_logits(name, cpu):
    model, folder = ng.load(name), fetch(name)
    ids = model.tokenizer.prompt_ids(PROSE)
    assert ids == their_tokenizer(folder)(PROSE).input_ids
    assert relative_error(model.logits([ids]), their_logits(their_model(folder), [ids])) < F32_MODEL


def test_an_instruction_model_gives_their_greedy_answer(cpu):
    messages, folder = [{"role": "user", "content": "Explain in detail how a lighthouse works."}], fetch(INSTRUCT)
    model, tokenizer = ng.load(INSTRUCT), their_tokenizer(folder)
    ids = tokenizer.apply_chat_template(messages, add_generation_prompt=True).input_ids
    assert model.tokenizer.encode_conversation(messages, open_answer=True)[0] == ids
    answer = model.chat(messages, max_new_tokens=50, temperature=0)
    assert (answer, 50) == their_greedy_text(their_model(folder), tokenizer, ids, 50)


def test_an_instruction_model_keeps_their_loss_through_wgsl_in_packed_f16(gpu):
    import torch

    model = ng.load(INSTRUCT, precision="f16")
    assert model.gpt.device is gpu
    ids = np.array([model.tokenizer.encode(PROSE)])
    expected = their_model(fetch(INSTRUCT))(torch.tensor(ids), labels=torch.tensor(ids)).loss.item()
    assert model.gpt.loss(ng.tensor(ids[:, :-1]), ng.tensor(ids[:, 1:])).item() == pytest.approx(expected, abs=0.01)


@pytest.mark.parametrize("case", EXPORTS)
def test_each_export_gives_our_logits_and_ids_there(case, tmp_path):
    arch, changes = EXPORTS[case]
    stored = stored_model(arch, adapters=["used"], attached="used", **changes)
    write_folder(stored, tmp_path / "out")
    assert relative_error(their_logits(their_model(tmp_path / "out"), IDS), logits(stored)) < F32_MODEL
    assert their_tokenizer(tmp_path / "out")(TEXT).input_ids == stored.tokenizer.encode(TEXT)


@pytest.mark.parametrize("kind", ["char-chat", "bpe", "genai-char", "genai-bpe"])
def test_each_tokenizer_gives_our_ids_and_conversations_there(kind, tmp_path):
    stored, text = stored_model(kind=kind), TEXT.replace("<eos>", "")  # there, that would be the special token
    write_folder(stored, tmp_path / "out")
    ours, theirs = stored.tokenizer, their_tokenizer(tmp_path / "out")
    assert (len(theirs), theirs.eos_token_id) == (ours.vocab_size, ours.eos)
    assert theirs(text).input_ids == ours.encode(text)
    assert theirs.decode(ours.encode(text)) == text
    for turns, open_answer in ((TURNS, False), (TURNS[:2], True)):
        ids = theirs.apply_chat_template(turns, add_generation_prompt=open_answer).input_ids
        assert ids == ours.encode_conversation(turns, open_answer=open_answer)[0]


def test_only_a_model_with_qwens_tokenizer_becomes_a_qwen2(tmp_path):
    from transformers import Qwen2Tokenizer

    ours = stored_model("llama", "bpe", bias="qkv")
    bpe = json.loads(ours.tokenizer.tokenizer_json)["model"]
    Qwen2Tokenizer(bpe["vocab"], list(map(tuple, bpe["merges"]))).save_pretrained(tmp_path)
    for name, stored in (("llama", ours), ("qwen2", replace(ours, tokenizer=LibraryTokenizer.from_folder(tmp_path)))):
        write_folder(stored, tmp_path / name)
        assert their_model(tmp_path / name).config.model_type == name
        assert their_tokenizer(tmp_path / name)(TEXT).input_ids == stored.tokenizer.encode(TEXT)


def test_an_unknown_character_is_not_dropped_there(tmp_path):
    write_folder(stored_model(), tmp_path / "out")
    with pytest.raises(Exception, match="never saw"):
        their_tokenizer(tmp_path / "out")("the Zoo")


@pytest.mark.parametrize("kind", ["char", "bpe"])
def test_a_model_trained_here_gives_the_same_logits_ids_and_greedy_text_there(kind, tmp_path, cpu):
    shape = {"n_layer": 2, "n_head": 2, "n_embd": 32, "block_size": 64, "batch_size": 8}
    model = ng.train(out_dir=tmp_path / "run", tokenizer=kind, max_iters=60, device="cpu", **shape).model
    ng.export(tmp_path / "run", "hf", tmp_path / "out")
    theirs, tokenizer, prompt = their_model(tmp_path / "out"), their_tokenizer(tmp_path / "out"), "The class of a"
    assert json.loads((tmp_path / "out" / "config.json").read_text())["model_type"] == "nanochat"
    ids = model.tokenizer.encode(prompt)
    assert tokenizer(prompt).input_ids == ids
    assert relative_error(their_logits(theirs, [ids]), model.logits([ids])) < F32_MODEL
    text = model.generate(prompt, max_new_tokens=40, temperature=0)
    assert (text, 40) == their_greedy_text(theirs, tokenizer, ids, 40)
