"""Beam search against exhaustive search, a search without a cache, and transformers."""

from itertools import product

import numpy as np
import pytest
from text_models import LETTERS, in_view, log_probabilities, random_language_model, whole_texts

import nanogpt_gpu as ng
from nanogpt_gpu.data.tokenizers.characters import CharTokenizer
from nanogpt_gpu.data.tokenizers.chat import END
from nanogpt_gpu.formats.saving import export
from nanogpt_gpu.generation import Sampling
from nanogpt_gpu.runtime.devices import CPU


def best_texts(model, prompt, count, beams, samples):
    pieces = model.stream(prompt, count, Sampling(beams=beams), num_samples=samples)
    return whole_texts(pieces)


@pytest.mark.parametrize("tokenizer", [CharTokenizer("abc"), CharTokenizer("ab", [END])], ids=["no end", "an end"])
def test_enough_beams_rank_all_texts_as_exhaustive_search_does(tokenizer, device):
    reference, means = random_language_model(tokenizer, device=CPU), {}
    for ids in product(range(3), repeat=4):
        ids = ids[: ids.index(tokenizer.eos) + 1] if tokenizer.eos in ids else ids
        scores = [log_probabilities(reference, [[0, 1, *ids[:n]]])[0, token] for n, token in enumerate(ids)]
        means[tokenizer.decode(ids).removesuffix(END)] = np.mean(scores)
    ranked = sorted(means, key=means.get, reverse=True)
    assert best_texts(random_language_model(tokenizer), "ab", 4, beams=81, samples=len(ranked)) == ranked


@pytest.mark.parametrize("prompt", ["ab", "abcdefghijklmnopq"], ids=["short", "too long"])
def test_beams_that_branch_and_die_equal_a_search_by_full_passes_also_when_the_cache_fills(prompt, device):
    reference, ids, beams = random_language_model(device=CPU), LETTERS.encode(prompt), [(0.0, [])]
    for _ in range(20):
        following = log_probabilities(reference, [in_view(reference, ids, new) for _, new in beams])
        grown = [
            (total + row[i], [*new, i]) for (total, new), row in zip(beams, following, strict=True) for i in range(19)
        ]
        beams = sorted(grown, reverse=True)[:3]
    model, expected = random_language_model(), [LETTERS.decode(new) for _, new in beams]
    assert best_texts(model, prompt, 20, beams=3, samples=3) == expected
    assert model.generate(prompt, 20, beams=3) == expected[0] != model.generate(prompt, 20, temperature=0)


def test_packed_beams_find_the_text_of_f32_ones(device):
    texts = [random_language_model(packed=packed).generate("ab", 8, beams=3) for packed in (False, True)]
    assert texts[0] == texts[1]


def test_what_beams_cannot_give_is_refused(cpu):
    with pytest.raises(ng.UserError, match="num_samples"):
        best_texts(random_language_model(), "a", 4, beams=2, samples=3)
    with pytest.raises(ng.UserError, match="max_documents"):
        random_language_model().generate(beams=2, max_documents=2)


def assert_texts_of_transformers(name, prompts, beam_counts, count):
    """Returns how many of the texts ended before `count` tokens."""
    from transformers import AutoModelForCausalLM, AutoTokenizer

    tokenizer, theirs = AutoTokenizer.from_pretrained(name), AutoModelForCausalLM.from_pretrained(name)
    ours, ended = ng.load(name, device="cpu"), 0
    for prompt, beams in product(prompts, beam_counts):
        inputs = tokenizer(prompt or tokenizer.eos_token, return_tensors="pt", return_token_type_ids=False)
        ids = theirs.generate(
            **inputs, max_new_tokens=count, do_sample=False, num_beams=beams, num_return_sequences=beams
        )
        new = ids[:, inputs.input_ids.shape[1] :]
        texts = whole_texts(ours.stream(prompt, count, Sampling(temperature=0, beams=beams), num_samples=beams))
        assert texts == tokenizer.batch_decode(new, skip_special_tokens=True), (prompt, beams)
        ended += int((new == tokenizer.eos_token_id).any(1).sum())
    return ended


@pytest.mark.peers
def test_distilgpt2_gives_the_texts_of_transformers():
    prompts = ["The meaning of life is", "Follow me on Twitter for more updates", ""]
    assert assert_texts_of_transformers("distilbert/distilgpt2", prompts, [1, 4], 16) > 0


@pytest.mark.peers
def test_texts_that_end_early_are_ranked_and_the_search_stopped_as_in_transformers(tmp_path, cpu):
    export(random_language_model(CharTokenizer("abcde", [END]), block_size=32), "hf", tmp_path / "hf")
    prompts = ["", *map("".join, product("abcde", repeat=2))]
    assert assert_texts_of_transformers(str(tmp_path / "hf"), prompts, [1, 2, 5], 20) > 50
