"""The whole model, with every weight drawn at random, and decoding with its KV cache."""

import json
from dataclasses import asdict, replace
from itertools import pairwise

import ml_dtypes
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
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
from nanogpt_gpu.model import initial_weights
from nanogpt_gpu.runtime.devices import CPU

formats = pytest.mark.parametrize("packed", [False, True], ids=["f32", "packed"])
DROPOUT = {"dropout": 0.1, "attention_dropout": 0.2, "layer_drop": 0.3}
SEED = [1, 5]  # with which each block is skipped by some sequence, and not by all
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
        return model.loss(ng.tensor(TOKENS), ng.tensor(TARGETS), ng.tensor(SEED), label_smoothing=0.1)

    _, gradients = loss_and_gradients(model, ng.tensor(TOKENS), ng.tensor(TARGETS), ng.tensor(SEED))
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


@variants
def test_last_only_gives_the_last_logits(config, cpu):
    model = random_model(config=config)
    assert relative_error(model(ng.tensor(TOKENS), last_only=True), model(ng.tensor(TOKENS))[:, -1:]) < F32_MODEL


def test_a_piece_of_a_batch_gets_the_masks_of_the_whole(device):
    model = random_model(config=replace(CONFIG, **DROPOUT))
    whole = model(ng.tensor(TOKENS), ng.tensor(SEED)).numpy()
    assert relative_error(model(ng.tensor(TOKENS[1:]), ng.tensor([*SEED, 1])), whole[1:]) < F32_MODEL
    assert relative_error(model(ng.tensor(TOKENS[1:]), ng.tensor(SEED)), whole[1:]) > 0.1


@variants
def test_checkpointing_changes_no_gradient(config, cpu):
    model, batch = random_model(config=replace(config, **DROPOUT)), [ng.tensor(x) for x in (TOKENS, TARGETS, SEED)]
    _, expected = loss_and_gradients(model, *batch)
    model.checkpoint = True
    for name, gradient in loss_and_gradients(model, *batch)[1].items():
        assert relative_error(gradient, expected[name]) < F32_MODEL, name


def test_a_wide_residual_stream_holds_what_overflows_f16(device):
    config = VARIANTS["qwen"]
    weights = random_weights(config)
    weights["blocks.0.down"] *= 1e3
    weights["blocks.0.up"] *= 1e3
    tokens = ng.tensor(TOKENS)
    narrow = ng.GPT(replace(config, wide_residual=False), weights, packed_f16=True)
    assert not np.isfinite(narrow(tokens).numpy()).all()
    logits = ng.GPT(config, weights, packed_f16=True)(tokens)
    assert logits.packed_f16
    assert relative_error(logits, ng.GPT(config, weights)(tokens)) < PACKED_MODEL


def test_a_seed_draws_the_default_model_of_every_release():
    weights, rng = initial_weights(CONFIG, 7), np.random.default_rng(7)
    assert_array_equal(weights.pop("embedding"), rng.standard_normal((19, 16), np.float32))
    for kind, columns in (("qkv", 48), ("up", 64)):
        for i in range(2):
            assert_array_equal(weights.pop(f"blocks.{i}.{kind}"), (2 * rng.random((16, columns), np.float32) - 1) / 4)
    assert not any(array.any() for array in weights.values())


@pytest.mark.parametrize("fields", [*ARCHITECTURES.values(), {"tied_head": True}], ids=[*ARCHITECTURES, "tied"])
def test_a_fresh_model_starts_near_a_uniform_guess(fields, cpu):
    config = ng.GPTConfig(512, 12, 2, 4, 256, **fields)
    windows = random_windows(config=config)
    loss = ng.GPT(config).loss(ng.tensor(windows[:, :-1]), ng.tensor(windows[:, 1:])).item()
    assert abs(loss - np.log(512)) < 0.2


@variants
def test_a_config_survives_json(config):
    again = ng.GPTConfig(**json.loads(json.dumps(asdict(config))))
    assert (again, hash(again)) == (config, hash(config))


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        ({"n_kv_head": 3}, "multiple of n_kv_head"),
        ({"head_dim": 300}, "head_dim, must be from 2 to 256"),
        ({"window": 1.5}, "window must be a whole number"),
        ({"activation": "swish"}, "one of relu, .*, not 'swish'"),
        ({"bias": True}, "bias must be one of none, qkv, all"),
        ({"tied_head": "no"}, "True or False"),
        ({"layer_drop": 1}, "below 1"),
        ({"rope_theta": float("nan")}, "rope_theta must be a positive"),
        ({"rotary_share": 0.1}, "no pair"),
        ({"position": "alibi", "rope_scaling": YARN}, "need position rope"),
        ({"rope_scaling": YARN | {"rope_theta": 5}}, "Give it as rope_theta"),
        ({"window_layers": [0]}, "need a window"),
        ({"window": 4, "window_layers": [2]}, "from 0 to 1"),
    ],
    ids=lambda value: next(iter(value)) if isinstance(value, dict) else "",
)
def test_a_config_names_what_is_wrong(fields, message):
    with pytest.raises(ng.UserError, match=message):
        replace(CONFIG, **fields)


def test_a_call_names_what_is_wrong(cpu):
    model = random_model()
    for mistake, message in [
        (lambda: model(TOKENS), "ng.tensor"),
        (lambda: model(ng.tensor(random_windows())), "at most 12 tokens"),
        (lambda: model(ng.tensor(TOKENS), cache=model.new_cache(BATCH)), "past_len"),
        (lambda: ng.GPT(VARIANTS["gpt2"], random_weights()), "no value for the weight positions"),
    ]:
        with pytest.raises(ng.UserError, match=message):
            mistake()


def test_a_decoding_step_takes_few_launches(gpu):
    def launches(config):
        model, token, past = random_model(True, config), ng.tensor([[1]]), ng.tensor(0)
        cache = model.new_cache(1)
        with gpu.record() as recording:
            model(token, cache=cache, past_len=past, last_only=True)
        return len(recording.launches)

    assert launches(CONFIG) == 3 + 5 * CONFIG.n_layer
    llama = ARCHITECTURES["llama"] | {"n_kv_head": 1, "bias": "qkv", "tied_head": True, "wide_residual": True}
    assert launches(replace(CONFIG, **llama)) == 2 + 7 * CONFIG.n_layer


def test_weights_take_any_kind_of_float_and_load_all_or_nothing(device):
    arrays = random_weights()
    arrays["embedding"] = arrays["embedding"].astype(ml_dtypes.bfloat16)
    arrays["head"] = np.asfortranarray(arrays["head"], np.float16)
    model = ng.GPT(CONFIG, arrays, packed_f16=True)
    with pytest.raises(ng.UserError, match=r"blocks.1.down must have shape \(64, 16\)"):
        model.weights.load(random_weights(seed=1) | {"blocks.1.down": np.zeros((16, 64))})
    for name, array in model.weights.numpy().items():
        assert_array_equal(array, arrays[name].astype(np.float32))
        assert_array_equal(model.weights[name].packed_copy, np.float16(array))


@given(
    fields=st.fixed_dictionaries(
        {
            **{name: st.booleans() for name in ("norm_gain", "embedding_norm", "gated", "tied_head")},
            **{name: st.none() | st.integers(2, 9) for name in ("head_dim", "n_hidden", "window", "logit_softcap")},
            "n_kv_head": st.sampled_from([1, 2]),
            "norm": st.sampled_from(["rms", "layer"]),
            "qk_norm": st.sampled_from(["none", "plain", "gain"]),
            "bias": st.sampled_from(["none", "qkv", "all"]),
            "position": st.sampled_from(["rope", "alibi", "learned"]),
        }
    )
)
def test_any_mix_of_options_uses_all_its_weights_and_decodes(fields):
    model = random_model(config=replace(CONFIG, **fields), device=CPU)
    tokens, targets = ng.tensor(TOKENS, device=CPU), ng.tensor(TARGETS, device=CPU)
    assert all(gradient.numpy().any() for gradient in loss_and_gradients(model, tokens, targets)[1].values())
    cache = model.new_cache(BATCH)
    model(tokens[:, :-1], cache=cache, past_len=ng.tensor(0, device=CPU))
    last = model(tokens[:, -1:], cache=cache, past_len=ng.tensor(11, device=CPU))
    assert relative_error(last, model(tokens)[:, -1:]) < F32_MODEL
