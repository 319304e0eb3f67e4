"""`LanguageModel`: from a prompt to text."""

from itertools import count

import numpy as np
import pytest
from support import BATCH, random_weights
from text_models import (
    CHATTING,
    LETTERS,
    LETTERS_AND_END,
    answering,
    byte_tokenizer,
    greedy_by_full_passes,
    random_language_model,
    scripted,
    watch_passes,
    whole_texts,
)

import nanogpt_gpu as ng
from nanogpt_gpu.config import ARCHITECTURES
from nanogpt_gpu.data.tokenizers.library import LibraryTokenizer
from nanogpt_gpu.generation import LanguageModel, context, decoder
from nanogpt_gpu.lora import LoraConfig
from nanogpt_gpu.runtime.devices import CPU

EOS = LETTERS_AND_END.eos


def documents(*texts):
    """A model that writes these, each between two ends."""
    return scripted(LETTERS_AND_END, *([EOS, *LETTERS_AND_END.encode(text), EOS] for text in texts))


@pytest.mark.parametrize("prompt", ["ab", "abcdefghijkl", "abcdefghijklmnopq"], ids=["short", "full", "too long"])
def test_greedy_text_equals_full_passes_also_when_the_cache_fills(prompt, device):
    expected = greedy_by_full_passes(random_language_model(device=CPU), LETTERS.encode(prompt), 30)
    assert len(set(expected)) > 3, "a model stuck on one token would show nothing"
    assert random_language_model().generate(prompt, max_new_tokens=30, temperature=0) == LETTERS.decode(expected)


def test_a_seed_repeats_a_sample_whatever_its_length(device):
    model = random_language_model()
    first, other, again = (model.generate("ab", count, seed=seed) for count, seed in [(40, 1), (40, 2), (7, 1)])
    assert len(first) == 40
    assert first != other
    assert again == first[:7]
    assert model.generate("ab", 0) == ""


@pytest.mark.parametrize(
    "shape",
    [{}, {"rope_scaling": {"rope_type": "dynamic", "factor": 8, "original_max_position_embeddings": 2}}],
    ids=["plain", "dynamic RoPE"],
)
def test_the_pieces_that_a_long_prompt_goes_in_change_no_text(shape, device, monkeypatch):
    def texts():
        return whole_texts(random_language_model(**shape).stream("abcdefghijk", 20, seed=1, num_samples=BATCH))

    expected = texts()
    monkeypatch.setattr(context, "TOKENS_PER_PASS", 5)
    assert texts() == expected


@pytest.mark.parametrize("arch", sorted(ARCHITECTURES.keys() - {"default"}))
def test_each_architecture_decodes_as_its_full_passes_do(arch, cpu):
    model = random_language_model(**ARCHITECTURES[arch])
    assert model.generate("ab", 20, 0) == LETTERS.decode(greedy_by_full_passes(model, [0, 1], 20))


def test_the_cache_fits_the_job_and_its_size_changes_no_text(cpu, monkeypatch):
    model, capacities, new_cache = random_language_model(block_size=32768), [], ng.GPT.new_cache
    monkeypatch.setattr(ng.GPT, "new_cache", lambda *args: capacities.append(args[-1]) or new_cache(*args))
    short, long, again = (model.generate("ab" * 120, count, seed=1) for count in (16, 40, 16))
    assert capacities == [256, 512]
    assert short == long[:16] == again
    assert model.generate("ab" * 120, 30, 0) == LETTERS.decode(greedy_by_full_passes(model, [0, 1] * 120, 30))


def test_two_streams_of_one_model_do_not_disturb_each_other(device):
    model = random_language_model()
    expected = [model.generate("ab", 30, seed=seed) for seed in (1, 2)]
    streams, texts = [model.stream("ab", 30, seed=seed) for seed in (1, 2)], ["", ""]
    for turn in range(60):
        texts[turn % 2] += next(streams[turn % 2], [""])[0]
    assert texts == expected


def test_a_prompt_is_continued_to_the_end_of_its_document(device):
    model = documents("abc")
    assert model.generate("a") == "bc"
    assert model.generate("abc") == ""
    assert model.generate("a", max_documents=3) == "bc\n\nabc\n\nabc"


def test_without_a_prompt_random_documents_follow_each_other_up_to_the_length(device):
    model = documents("ab", "cd")
    text = model.generate(max_new_tokens=30, seed=1)
    assert len(text.split("\n\n")) == 10
    assert set(text.split("\n\n")) == {"ab", "cd"}
    assert model.generate(seed=1, max_documents=1) == text[:2]
    assert model.generate(temperature=0) == "ab"


def test_each_sample_of_a_batch_ends_at_its_own_end(device):
    pieces = documents("ab", "acdefgh").stream("a", seed=1, num_samples=8)
    assert set(whole_texts(pieces)) == {"b", "cdefgh"}


def test_special_tokens_spell_nothing_and_a_chat_model_gives_one_answer(cpu):
    marker = CHATTING.special_tokens["<|user|>"]
    assert scripted(CHATTING, [0, 1, marker, 2, CHATTING.eos]).generate("0") == "12"
    assert answering("Yes.").generate() == "Yes."


def test_numpy_shows_each_token_as_it_is_drawn_and_does_no_work_past_the_end(cpu, monkeypatch):
    passes = watch_passes(monkeypatch)
    seen = [(len(passes), piece) for (piece,) in documents("abcdefgh").stream("a")]
    assert seen == list(enumerate([*"bcdefgh", ""], 1))
    assert len(passes) == 8


@pytest.mark.parametrize(("seconds", "sizes"), [(1.0, [1] * 8), (1e-6, [1, 1, 2, 4, 8, 16, 32, 32])], ids=str)
def test_a_slow_gpu_gives_tokens_one_by_one_and_a_fast_one_in_handfuls(seconds, sizes, gpu, monkeypatch):
    monkeypatch.setattr(decoder, "perf_counter", count(0, seconds).__next__)
    pieces = random_language_model(block_size=128).stream("ab", sum(sizes))
    assert [len(piece) for (piece,) in pieces] == sizes


def test_a_character_that_is_split_across_tokens_appears_whole(device):
    tokenizer = byte_tokenizer()
    model = scripted(tokenizer, [*tokenizer.encode(">é中😀!"), tokenizer.eos])
    assert "".join(piece for (piece,) in model.stream(">")) == "é中😀!"
    if device is CPU:
        assert [piece for (piece,) in model.stream(">")] == ["", "é", "", "", "中", "", "", "", "😀", "!", ""]
    assert [model.generate(">", count) for count in (1, 2, 4, 5)] == ["", "é", "é", "é中"]


def test_text_that_shares_a_token_with_a_character_cut_short_is_kept(cpu):
    tokenizer = LibraryTokenizer.train([" é è ê"], 257)  # its one merge is a space and their first byte
    assert len(ids := tokenizer.encode("a é")) == 3
    assert scripted(tokenizer, ids).generate("a", 1) == " "


def test_invalid_fallback_bytes_repeat_no_text(cpu):
    from tokenizers import Tokenizer, decoders, models

    vocabulary = {token: i for i, token in enumerate([">", "<0x41>", "<0xB8>", "<0xC3>", "<0x42>", "word"])}
    library = Tokenizer(models.BPE(vocabulary, [], byte_fallback=True))
    library.decoder = decoders.Sequence([decoders.ByteFallback(), decoders.Fuse()])
    assert scripted(LibraryTokenizer(library.to_str()), range(6)).generate(">", 5) == "A\ufffdword"


def sentence_pieces():
    """Like Llama's: a bos before each text, and spaces that are part of the next word, but for the first."""
    from tokenizers import Tokenizer, decoders, models, pre_tokenizers, processors

    library = Tokenizer(models.WordLevel({"<s>": 0, "</s>": 1, "▁one": 2, "▁two": 3}, unk_token="</s>"))
    library.add_special_tokens(["<s>", "</s>"])
    library.pre_tokenizer, library.decoder = pre_tokenizers.Metaspace(), decoders.Metaspace()
    library.post_processor = processors.TemplateProcessing(single="<s> $A", special_tokens=[("<s>", 0)])
    return LibraryTokenizer(library.to_str(), bos=0, eos=1)


def test_a_bos_starts_the_prompt_and_the_first_new_word_keeps_its_space(cpu, monkeypatch):
    model, passes = scripted(sentence_pieces(), [0, 2, 3, 1]), watch_passes(monkeypatch)
    assert model.generate("one") == " two"
    assert passes[0].tolist() == [[0, 2]]
    assert model.generate(temperature=0) == "one two"


@pytest.mark.parametrize("beams", [1, 2])
def test_rows_beyond_the_tokenizer_are_never_chosen(beams, device):
    padded = random_language_model(vocab_size=32)
    weights = random_weights(padded.gpt.config)
    weights |= {"embedding": weights["embedding"][:19], "head": weights["head"][:, :19]}
    exact = LanguageModel(ng.GPT(random_language_model().gpt.config, weights), LETTERS)
    assert padded.generate("ab", 20, seed=1, beams=beams) == exact.generate("ab", 20, seed=1, beams=beams)


def test_text_follows_adapters_and_weights_that_change_between_calls(device, rng):
    model, config = random_language_model(), LoraConfig(rank=2, alpha=2)
    before = model.generate("ab", 20, seed=1)
    shapes = config.weight_shapes(model.gpt.config)
    model.gpt.add_lora(
        "other", config, {name: rng.standard_normal(shape, np.float32) for name, shape in shapes.items()}
    )
    model.gpt.attach("other")
    assert model.generate("ab", 20, seed=1) == LanguageModel(model.gpt, LETTERS).generate("ab", 20, seed=1) != before
    model.gpt.detach()
    assert model.generate("ab", 20, seed=1) == before
    model.gpt.weights["head"].assign(model.gpt.weights["head"] * -1)
    assert model.generate("ab", 20, seed=1) == LanguageModel(model.gpt, LETTERS).generate("ab", 20, seed=1) != before


@pytest.mark.parametrize("beams", [1, 2])
def test_an_overflow_of_f16_gives_a_message_and_spoils_no_later_call(beams, device):
    model = random_language_model(packed=True)
    before, down = model.generate("ab", 9, seed=1, beams=beams), model.gpt.weights["blocks.0.down"]
    sound = down.numpy()
    down.assign(np.full(down.shape, 6e4))
    with pytest.raises(ng.UserError, match=r"not finite.*--precision f32"):
        model.generate("ab", 9, beams=beams)
    down.assign(sound)
    assert model.generate("ab", 9, seed=1, beams=beams) == before


def test_the_text_before_logits_that_are_not_finite_is_still_given(device):
    model, text = documents("abcdefgh"), ""
    embedding = model.gpt.weights["embedding"].numpy()
    embedding[LETTERS.encode("f")] = np.nan
    model.gpt.weights["embedding"].assign(embedding)
    with pytest.raises(ng.UserError, match="not finite"):
        for (piece,) in model.stream("a"):
            text += piece
    assert text == "bcdef"


@pytest.mark.parametrize(
    "options",
    [
        {"max_new_tokens": -1},
        {"max_new_tokens": 2.5},
        {"beams": 0},
        {"beams": 10**6},
        {"max_documents": 0},
        {"prompt": [1]},
    ],
    ids=str,
)
def test_a_wrong_argument_is_refused_by_name(options, cpu):
    with pytest.raises(ng.UserError, match=next(iter(options))):
        random_language_model().generate(**options)


def test_none_turns_a_filter_off_and_a_stream_names_a_wrong_argument_at_once(cpu):
    model = random_language_model()
    assert model.generate("ab", 9, top_k=None, top_p=None, seed=1) == model.generate("ab", 9, seed=1)
    for name, wrong in ("seed", "x"), ("seed", 0.5), ("sampling", 0.5):
        with pytest.raises(ng.UserError, match=f"{name} must be"):
            model.stream("ab", **{name: wrong})
