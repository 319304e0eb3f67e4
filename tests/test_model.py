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
from nanogpt_gpu.config import ARCHITECTURES

formats = pytest.mark.parametrize("packed", [False, True], ids=["f32", "packed"])
DROPOUT = {"dropout": 0.1, "attention_dropout": 0.2, "layer_drop": 0.3}
TOKENS, TARGETS = random_windows()[:, :-1], random_windows()[:, 1:]
YARN = {"rope_type": "yarn", "factor": 3, "original_max_position_embeddings": 4}
# Between them, these turn on every option.
VARIANTS = {
    "default": CONFIG,
    "gpt2": replace(CONFIG, **ARCHITECTURES["gpt2"], logit_softcap=2.0),
    "qwen": replace(
        CONFIG,
        **ARCHITECTURES["llama"] | {"qk_norm": "gain", "bias": "qkv", "tied_head": True, "wide_residual": True},
        **{"n_kv_head": 1, "head_dim": 16, "rope_scaling": YARN, "rotary_share": 0.5},
        **{"window": 5, "window_layers": (1,), "window_rope_theta": 50.0},
    ),
    "alibi": replace(CONFIG, position="alibi", window=7, activation="gelu", gated=True, bias="all"),
}
variants = pytest.mark.parametrize("config", VARIANTS.values(), ids=VARIANTS)


@formats
@variants
def test_every_gradient_matches_finite_differences(config, packed, device):
    model, weights = random_model(packed, replace(config, **DROPOUT)), random_weights(config)

    def loss(*values):
        model.weights = dict(zip(weights, values, strict=True))
        return model.loss(ng.tensor(TOKENS), ng.tensor(TARGETS), ng.tensor([1, 2]), label_smoothing=0.1)

    _, gradients = loss_and_gradients(model, ng.tensor(TOKENS), ng.tensor(TARGETS))
    assert all(gradient.numpy().any() for gradient in gradients.values())
    ng.gradcheck(loss, list(model.weights.values()), elements=3, tolerance=PACKED_MODEL if packed else F32_MODEL)


@formats
@variants
def test_replay_gives_the_bits_of_an_eager_pass(config, packed, gpu):
    model = random_model(packed, replace(config, **DROPOUT))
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


@pytest.mark.parametrize("rate", DROPOUT)
def test_dropout_acts_only_when_given_a_seed(rate, cpu):
    model, tokens = random_model(config=replace(CONFIG, **{rate: 0.2})), ng.tensor(TOKENS)
    assert_array_equal(model(tokens), random_model()(tokens))
    results = [model(tokens), model(tokens, ng.tensor([1, 1])), model(tokens, ng.tensor([1, 2]))]
    assert len({logits.numpy().tobytes() for logits in results}) == 3


def test_a_fresh_model_finds_every_token_equally_likely(cpu):
    assert not ng.GPT(CONFIG)(ng.tensor(TOKENS)).numpy().any()


@formats
@variants
def test_cached_logits_equal_the_full_pass(config, packed, device):
    model = random_model(packed, config)
    cache, cuts = model.new_cache(BATCH), [0, 5, 6, 7, 11, 12]
    pieces = [
        model(ng.tensor(TOKENS[:, start:end]), cache=cache, past_len=ng.tensor(start)).numpy()
        for start, end in pairwise(cuts)
    ]
    assert relative_error(np.concatenate(pieces, 1), model(ng.tensor(TOKENS))) < (PACKED_MODEL if packed else F32_MODEL)
