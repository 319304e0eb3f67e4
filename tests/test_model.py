"""The whole model, with every weight drawn at random, and decoding with its KV cache."""

from dataclasses import replace
from itertools import pairwise

import numpy as np
import pytest
from numpy.testing import assert_array_equal
from support import (
    BATCH,
    CONFIG,
    F32_MODEL,
    PACKED_MODEL,
    loss_and_gradients,
    random_model,
    random_weights,
    random_windows,
    relative_error,
)

import nanogpt_gpu as ng
from nanogpt_gpu.data.tokenizers.characters import CharTokenizer
from nanogpt_gpu.generation import LanguageModel

formats = pytest.mark.parametrize("packed", [False, True], ids=["f32", "packed"])
WITH_DROPOUT = replace(CONFIG, dropout=0.1, attention_dropout=0.2)
TOKENS, TARGETS = random_windows()[:, :-1], random_windows()[:, 1:]
LETTERS = CharTokenizer("abcdefghijklmnopqrs")


@formats
def test_every_gradient_matches_finite_differences(packed, device):
    model, weights = random_model(packed, WITH_DROPOUT), random_weights()

    def loss(*values):
        model.weights = dict(zip(weights, values, strict=True))
        return model.loss(ng.tensor(TOKENS), ng.tensor(TARGETS), ng.tensor([1, 2]))

    _, gradients = loss_and_gradients(model, ng.tensor(TOKENS), ng.tensor(TARGETS))
    assert all(gradient.numpy().any() for gradient in gradients.values())
    ng.gradcheck(loss, list(model.weights.values()), elements=3, tolerance=PACKED_MODEL if packed else F32_MODEL)


@formats
def test_replay_gives_the_bits_of_an_eager_pass(packed, gpu):
    model = random_model(packed, WITH_DROPOUT)
    replayed = ng.replay(lambda *batch: loss_and_gradients(model, *batch))
    for step in range(2):
        windows = random_windows(step)
        batch = windows[:, :-1], windows[:, 1:], np.array([1, step])
        (loss, gradients), (eager_loss, eager) = replayed(*batch), loss_and_gradients(model, *map(ng.tensor, batch))
        assert loss.item() == eager_loss.item()
        for name, gradient in gradients.items():
            assert eager[name].numpy().any()
            assert_array_equal(gradient, eager[name], name)


@formats
def test_a_changed_token_changes_no_earlier_logit(packed, device):
    model, changed = random_model(packed), TOKENS.copy()
    changed[1, 7] = (changed[1, 7] + 1) % CONFIG.vocab_size
    differs = (model(ng.tensor(TOKENS)).numpy() != model(ng.tensor(changed)).numpy()).any(-1)
    assert np.argwhere(differs).tolist() == [[1, t] for t in range(7, CONFIG.block_size)]


@pytest.mark.parametrize("rate", ["dropout", "attention_dropout"])
def test_dropout_acts_only_when_given_a_seed(rate, cpu):
    model, tokens = random_model(config=replace(CONFIG, **{rate: 0.2})), ng.tensor(TOKENS)
    assert_array_equal(model(tokens), random_model()(tokens))
    results = [model(tokens), model(tokens, ng.tensor([1, 1])), model(tokens, ng.tensor([1, 2]))]
    assert len({logits.numpy().tobytes() for logits in results}) == 3


def test_a_fresh_model_finds_every_token_equally_likely(cpu):
    assert not ng.GPT(CONFIG)(ng.tensor(TOKENS)).numpy().any()


@formats
def test_cached_logits_equal_the_full_pass(packed, device):
    model = random_model(packed)
    cache, cuts = model.new_cache(BATCH), [0, 5, 6, 7, 11, 12]
    pieces = [
        model(ng.tensor(TOKENS[:, start:end]), cache=cache, past_len=ng.tensor(start)).numpy()
        for start, end in pairwise(cuts)
    ]
    assert relative_error(np.concatenate(pieces, 1), model(ng.tensor(TOKENS))) < (PACKED_MODEL if packed else F32_MODEL)


@pytest.mark.parametrize("prompt", ["ab", "abcdefghijkl", "abcdefghijklmnopq"], ids=["short", "full", "too long"])
def test_greedy_text_equals_full_passes_also_when_the_cache_fills(prompt, device, request):
    text = LanguageModel(random_model(), LETTERS).generate(prompt, max_new_tokens=30, temperature=0)
    reference = LanguageModel(random_model(device=request.getfixturevalue("cpu")), LETTERS)
    kept, expected = LETTERS.encode(prompt)[-CONFIG.block_size :], []
    for _ in range(30):
        expected.append(int(reference.logits([kept]).numpy()[0, -1].argmax()))
        kept.append(expected[-1])
        if len(kept) > CONFIG.block_size:
            kept = kept[-CONFIG.block_size // 2 :]
    assert len(set(expected)) > 3, "a model stuck on one token would show nothing"
    assert text == LETTERS.decode(expected)


def test_a_seed_repeats_a_sample_whatever_its_length(device):
    model = LanguageModel(random_model(), LETTERS)
    first, other, again = (model.generate("ab", count, seed=seed) for count, seed in [(40, 1), (40, 2), (7, 1)])
    assert len(first) == 40
    assert first != other
    assert again == first[:7]
    assert model.generate("ab", 0) == ""
