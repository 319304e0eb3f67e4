"""The ops against their definitions, written out afresh. The op table only shows that the backends agree."""

import numpy as np
import pytest
from numpy.testing import assert_array_equal
from support import F32_OP, relative_error, softmax

import nanogpt_gpu as ng
from nanogpt_gpu import ops

SIGMAS = 5  # a fair draw strays further from its mean once in two million times


def gradient(function, x, upstream=None):
    with ng.Tape() as tape:
        y = function(x)
    return tape.gradient(y, [x], upstream)[0]


def test_pack16_scales_rounds_and_pads_an_odd_shape(cpu, rng):
    x = rng.standard_normal((2, 3, 5), np.float32)
    packed = ops.pack16(ng.tensor(x), scaling=3.0, padding=4)
    expected = np.pad(np.float16(x * 3), [(0, 0), (0, 1), (0, 3)])
    assert packed.packed_f16
    assert_array_equal(packed, expected)
    assert_array_equal(ops.unpack16(packed, scaling=0.25), np.float32(expected) / 4)
    with pytest.raises(ng.UserError, match="multiple of 4"):
        ops.pack16(ng.tensor(x), padding=6)


def test_pack16_gradient_is_unpacked_cropped_and_scaled(device, rng):
    dy = ops.pack16(ng.tensor(rng.standard_normal((4, 8))))
    dx = gradient(lambda x: ops.pack16(x, 3.0, padding=4), ng.tensor(np.ones((3, 5))), dy)
    assert not dx.packed_f16
    assert_array_equal(dx, dy.numpy()[:3, :5] * 3)


@pytest.mark.parametrize("kv_heads", [4, 2])
def test_qkv_deals_out_query_then_key_then_value_heads(kv_heads, cpu, rng):
    x, w = rng.standard_normal((2, 3, 7)), rng.standard_normal((7, (4 + 2 * kv_heads) * 5))
    results = ops.qkv(ng.tensor(x), ng.tensor(w), 4, kv_heads)
    assert [y.shape for y in results] == [(2, 4, 3, 5), (2, kv_heads, 3, 5), (2, kv_heads, 3, 5)]
    for i, head in enumerate(y.numpy()[:, h] for y in results for h in range(y.shape[1])):
        assert relative_error(head, x @ w[:, 5 * i : 5 * i + 5]) < F32_OP


def rotated(x, positions, rotary_dim, theta, interleaved):
    y = x.copy()
    for i in range(rotary_dim // 2):
        first, second = (2 * i, 2 * i + 1) if interleaved else (i, i + rotary_dim // 2)
        angle = positions * theta ** (-2 * i / rotary_dim)
        y[..., first] = x[..., first] * np.cos(angle) - x[..., second] * np.sin(angle)
        y[..., second] = x[..., first] * np.sin(angle) + x[..., second] * np.cos(angle)
    return y


@pytest.mark.parametrize("packed", [False, True], ids=["f32", "packed"])
@pytest.mark.parametrize("interleaved", [True, False])
@pytest.mark.parametrize("rotary_dim", [10, 6])
def test_rope_rotates_each_pair(rotary_dim, interleaved, packed, device, rng):
    x, cache = rng.standard_normal((2, 3, 4, 10)), ng.RopeCache(rotary_dim, 5000, theta=500.0)
    given, positions = ops.pack16(ng.tensor(x)) if packed else ng.tensor(x), rng.integers(5000, size=(2, 4))
    tolerance = 1e-3 if packed else F32_OP  # the input and the result each round at 5e-4
    after_past = ops.rope(given, cache, 4996, interleaved=interleaved)
    assert relative_error(after_past, rotated(x, 4996 + np.arange(4), rotary_dim, 500, interleaved)) < tolerance
    placed = ops.rope(given, cache, interleaved=interleaved, positions=ng.tensor(positions))
    assert relative_error(placed, rotated(x, positions[:, None], rotary_dim, 500, interleaved)) < tolerance


def stretch(kind, **settings):
    return {"rope_type": kind, "factor": 4.0, "original_max_position_embeddings": 64, **settings}


def turns_of(cache, past, time=1):
    """(time, pairs): what `rope` multiplies each pair by."""
    ones = ng.tensor(np.tile([1.0, 0.0], (time, cache.rotary_dim // 2)))
    return ops.rope(ones, cache, ng.tensor(past)).numpy().view(np.complex64)


def test_linear_and_dynamic_scaling(device):
    def turns(positions, theta):
        return np.exp(1j * np.outer(positions, theta ** -(np.arange(8) / 8)))

    linear, dynamic = (ng.RopeCache(16, 100_000, scaling=stretch(kind)) for kind in ("linear", "dynamic"))
    assert np.abs(turns_of(linear, 1000, 2) - turns([250, 250.25], 1e4)).max() < F32_OP
    assert np.abs(turns_of(dynamic, 62, 2) - turns([62, 63], 1e4)).max() < F32_OP
    for reached in (65, 100_000):
        expected = turns([reached - 2, reached - 1], 1e4 * (4 * reached / 64 - 3) ** (16 / 14))
        assert np.abs(turns_of(dynamic, reached - 2, 2) - expected).max() < F32_OP


def test_yarn_ramps_by_pair_and_lengthens_the_result(cpu):
    (turns,) = turns_of(ng.RopeCache(16, 256, scaling=stretch("yarn", beta_fast=2)), 1)
    assert np.abs(turns) == pytest.approx(0.1 * np.log(4) + 1, rel=F32_OP)
    # In 64 positions, pair 1.4 would turn twice and pair 2.02 once. So the ramp runs from pair 1 to pair 3.
    slowing = np.angle(turns) / 1e4 ** -(np.arange(8) / 8)
    assert slowing == pytest.approx([1, 1, (1 + 1 / 4) / 2, *[1 / 4] * 5], rel=F32_OP)


def test_a_rope_parameters_dict_may_hold_theta_nulls_and_keys_that_do_not_scale(cpu):
    given = {"type": "mrope", "rope_theta": 50, "factor": None, "mrope_section": [1, 1], "mrope_interleaved": True}
    assert_array_equal(turns_of(ng.RopeCache(4, 9, scaling=given), 3), turns_of(ng.RopeCache(4, 9, 50), 3))


def test_rope_refuses_what_it_cannot_rotate(cpu):
    x = ng.tensor(np.ones((1, 1, 2, 4)))
    for mistake, message in [
        (lambda: ng.RopeCache(3, 8), "even"),
        (lambda: ng.RopeCache(4, 8, scaling=stretch("longrope")), "longrope"),
        (lambda: ng.RopeCache(4, 8, scaling=stretch("yarn", type="linear")), "Give one"),
        (lambda: ng.RopeCache(4, 8, 50, stretch("yarn", rope_theta=60)), "Give one"),
        (lambda: ng.RopeCache(4, 8, scaling=stretch("yarn", beta=3)), "no setting 'beta'"),
        (lambda: ng.RopeCache(4, 8, scaling=stretch("linear", factor=0)), "positive"),
        (lambda: ng.RopeCache(4, 8, scaling=stretch("linear", factor=None)), "needs a factor"),
        (lambda: ng.RopeCache(4, 8, scaling=stretch("llama3", low_freq_factor=4)), "above"),
        (lambda: ops.rope(x, ng.RopeCache(6, 8)), "rotary_dim"),
        (lambda: ops.rope(x, ng.RopeCache(4, 8), past_len=7), "cache of 8"),
        (lambda: ops.rope(x, ng.RopeCache(4, 8), positions=ng.tensor([[0, 8]])), "outside the range"),
    ]:
        with pytest.raises(ng.UserError, match=message):
            mistake()


@pytest.mark.parametrize("with_gamma", [False, True])
def test_rms_norm_and_its_gradient_on_seven_wide_rows(with_gamma, device, rng):
    (x, dy, residual), gamma, eps = rng.standard_normal((3, 7, 2051)), rng.standard_normal(2051), 0.1
    given, offset = (ng.tensor(gamma), 1.0) if with_gamma else (None, 0.0)
    r, gain = 1 / np.sqrt((x**2).mean(-1, keepdims=True) + eps), 1 + gamma if with_gamma else 1
    y = ops.rms_norm(ng.tensor(x), given, eps, offset=offset, residual=ng.tensor(residual))
    assert relative_error(y, x * r * gain + residual) < F32_OP
    dx, dgamma = ops.rms_norm_grad(ng.tensor(dy), ng.tensor(x), given, eps, offset=offset)
    assert relative_error(dx, r * dy * gain - x * r**3 * (dy * gain * x).mean(-1, keepdims=True)) < F32_OP
    assert relative_error(dgamma, (dy * x * r).sum(0)) < F32_OP if with_gamma else dgamma is None


def test_dgamma_of_packed_rows_is_summed_in_f32(device, rng):
    x, dy = np.float16(rng.standard_normal((2, 2501, 9))).astype(np.float64)
    _, dgamma = ops.rms_norm_grad(ops.pack16(ng.tensor(dy)), ops.pack16(ng.tensor(x)), ng.tensor(np.ones(9)))
    assert relative_error(dgamma, (dy * x / np.sqrt((x**2).mean(-1, keepdims=True))).sum(0)) < F32_OP


def test_scatter_sub_subtracts_one_at_the_label(cpu, rng):
    probs, labels, dy = rng.random((4, 5)), np.array([4, 0, -1, 2]), rng.standard_normal(4)
    expected = (probs - np.eye(5)[labels]) * (dy * (labels >= 0))[:, None]
    assert relative_error(ops.scatter_sub(*map(ng.tensor, (probs, labels, dy))), expected) < F32_OP


@pytest.mark.parametrize("smoothing", [0.0, 0.2])
def test_cross_entropy_and_its_gradient_over_an_odd_vocabulary(smoothing, device, rng):
    # The logits are far below zero, so a padding column that entered the softmax would take it all.
    logits, labels = np.float32(rng.standard_normal((4, 5)) - 9), np.array([4, 0, -100, 2])
    counted, wanted = (labels >= 0)[:, None], (1 - smoothing) * np.eye(5)[labels % 5] + smoothing / 5

    def loss(x):
        return ops.cross_entropy(x, ng.tensor(labels), ignore_index=-100, label_smoothing=smoothing)

    assert relative_error(loss(ng.tensor(logits)), -(counted * wanted * np.log(softmax(logits))).sum() / 3) < F32_OP
    assert relative_error(gradient(loss, ng.tensor(logits)), counted * (softmax(logits) - wanted) / 3) < F32_OP


def test_only_ignored_rows_give_zero(device):
    logits, labels = ng.tensor(np.ones((2, 5))), ng.tensor([-1, -1])
    assert ops.cross_entropy(logits, labels).item() == 0
    assert_array_equal(gradient(lambda x: ops.cross_entropy(x, labels), logits), np.zeros((2, 5)))


def attended(q, k, v, causal, scale):
    y = np.empty(q.shape)
    for b, h, t in np.ndindex(q.shape[:3]):
        seen = (b, h // (q.shape[1] // k.shape[1]), slice(k.shape[2] - q.shape[2] + t + 1 if causal else None))
        y[b, h, t] = softmax(k[seen] @ q[b, h, t] * (scale or q.shape[3] ** -0.5)) @ v[seen]
    return y


@pytest.mark.parametrize(
    ("kv_heads", "queries", "keys", "causal", "scale"),
    [(4, 7, 7, True, None), (2, 3, 9, True, 0.7), (1, 9, 3, False, None), (4, 1, 70, True, None)],
)
def test_attention_reaches_90_decibels(kv_heads, queries, keys, causal, scale, device, rng):
    q, (k, v) = rng.standard_normal((2, 4, queries, 8)), rng.standard_normal((2, 2, kv_heads, keys, 8))
    y = ops.attention(*map(ng.tensor, (q, k, v)), causal=causal, scale=scale)
    assert -20 * np.log10(relative_error(y, attended(q, k, v, causal, scale))) >= 90


def probabilities_without_scores(heads, queries, keys, **options):
    q, k = (ng.tensor(np.zeros((1, heads, time, keys))) for time in (queries, keys))
    return ops.attention(q, k, ng.tensor(np.tile(np.eye(keys), (1, heads, 1, 1))), **options).numpy()[0]


@pytest.mark.parametrize(("heads", "exponents"), [(4, [2, 4, 6, 8]), (6, [2, 4, 6, 8, 1, 3])])
def test_alibi_favours_near_keys(heads, exponents, device):
    distances = np.abs(np.arange(5, 8)[:, None] - np.arange(8))
    expected = softmax(-(0.5 ** np.array(exponents))[:, None, None] * distances)
    assert relative_error(probabilities_without_scores(heads, 3, 8, alibi=True, causal=False), expected) < F32_OP


def test_a_window_counts_the_query_itself(cpu):
    seen = probabilities_without_scores(1, 6, 8, window=4)[0] > 0
    assert [np.flatnonzero(row).tolist() for row in seen] == [list(range(max(0, t - 3), t + 1)) for t in range(2, 8)]
    assert np.flatnonzero(probabilities_without_scores(1, 8, 8, window=2, causal=False)[0, 3]).tolist() == [2, 3, 4]
    with pytest.raises(ng.UserError, match="at least 1"):
        probabilities_without_scores(1, 8, 8, window=0)


def test_a_window_skips_the_tiles_outside_it(gpu, rng):
    """A NaN in a tile that was multiplied would reach the result, even at a weight of zero."""
    q, k, v = rng.standard_normal((3, 1, 1, 300, 16))
    v[..., :8, :] = np.nan
    inputs = [ng.tensor(x) for x in (q, k, v)]
    with ng.Tape() as tape:
        y = ops.attention(*inputs, window=21)
    for result in (y, *tape.gradient(y, inputs)):
        assert np.isfinite(result.numpy()[..., 200:, :]).all()


def test_bias_gating_scaled_add_and_softcap(cpu, rng):
    (x, other), (gate, up, down), bias = rng.normal(size=(2, 3, 5)), rng.normal(size=(3, 5, 5)), rng.normal(size=5)
    t, gates = ng.tensor, x @ gate
    for actual, expected in [
        (ops.linear(t(x), t(up), bias=t(bias)), x @ up + bias),
        (ops.mlp(t(x), t(up), t(down), "silu", gate=t(gate)), (gates / (1 + np.exp(-gates)) * (x @ up)) @ down),
        (ops.scaled_add(t(x), t(other), 0.3), x + 0.3 * other),
        (ops.softcap(t(x), 1.5), 1.5 * np.tanh(x / 1.5)),
    ]:
        assert relative_error(actual, expected) < F32_OP


def test_attention_drops_probabilities_after_the_softmax(device, rng):
    q, k = rng.standard_normal((2, 8, 4, 8, 8))
    v = np.broadcast_to(np.eye(8), q.shape)  # so the result is the probabilities
    probabilities, y = (
        attended(q, k, v, False, None),
        ops.attention(*map(ng.tensor, (q, k, v)), causal=False, dropout=0.25),
    )
    kept = y.numpy() != 0
    assert relative_error(y, kept * probabilities / 0.75) < F32_OP
    assert_frequencies(kept.ravel(), [0.25, 0.75])


def test_layer_norm_softmax_and_activations(cpu, rng):
    x, gamma, beta = rng.standard_normal((3, 7)) * 3, *rng.standard_normal((2, 7))
    standard = (x - x.mean(-1, keepdims=True)) / np.sqrt(x.var(-1, keepdims=True) + 1e-5)
    assert relative_error(ops.layer_norm(*map(ng.tensor, (x, gamma, beta))), standard * gamma + beta) < F32_OP
    for op, expected in {
        ops.softmax: softmax(x),
        ops.gelu: x / 2 * (1 + np.tanh(np.sqrt(2 / np.pi) * (x + 0.044715 * x**3))),
        ops.silu: x / (1 + np.exp(-x)),
        ops.relu2: np.maximum(x, 0) ** 2,
    }.items():
        assert relative_error(op(ng.tensor(x)), expected) < F32_OP, op.__name__
    assert_array_equal(ops.repeat(ng.tensor(x), 3, 0), np.repeat(np.float32(x), 3, 0))


def assert_frequencies(draws, probabilities):
    """Exact for a probability of 0 or 1."""
    probabilities = np.asarray(probabilities)
    shares = np.bincount(draws, minlength=len(probabilities)) / len(draws)
    assert (np.abs(shares - probabilities) <= SIGMAS * np.sqrt(probabilities * (1 - probabilities) / len(draws))).all()


def dropped(rate, seed=1, step=2, site=3, packed=False, device=None):
    ones = ng.tensor(np.ones((301, 67)), device=device)
    mask = ops.Dropout(rate, ng.tensor([seed, step], device=device), site)
    return ops.dropout(ops.pack16(ones) if packed else ones, mask).numpy()


@pytest.mark.parametrize("packed", [False, True], ids=["f32", "packed"])
@pytest.mark.parametrize("rate", [0.1, 0.75])
def test_dropout_drops_at_its_rate_with_one_mask_on_both_backends(rate, packed, gpu, cpu):
    on_gpu, on_cpu = (dropped(rate, packed=packed, device=device) for device in (gpu, cpu))
    assert_array_equal(on_gpu != 0, on_cpu != 0)
    assert_frequencies(on_cpu.ravel() != 0, [rate, 1 - rate])
    for y in (on_gpu, on_cpu):
        assert y[y != 0] == pytest.approx(1 / (1 - rate), rel=1e-3)  # f16's spacing


@pytest.mark.parametrize("change", ["seed", "step", "site"])
def test_dropout_masks_are_independent(change, cpu):
    assert_frequencies((dropped(0.5) == dropped(0.5, **{change: 4})).ravel(), [0.5, 0.5])


def test_drop_sequences_keeps_or_drops_each_whole(cpu):
    y = ops.drop_sequences(ng.tensor(np.ones((2000, 2, 3))), 0.25).numpy().reshape(2000, -1)
    assert (y == y[:, :1]).all()
    assert_frequencies(y[:, 0] != 0, [0.25, 0.75])
    assert y.max() == pytest.approx(1 / 0.75)


def test_a_bare_rate_draws_new_masks_that_manual_seed_repeats(device):
    def two_masks():
        ng.manual_seed(5)
        return [ops.dropout(ng.tensor(np.ones(200)), 0.5).numpy() for _ in range(2)]

    first, second = two_masks()
    assert (first != second).any()
    assert_array_equal(two_masks(), [first, second])


PROBABILITIES = np.array([0.1, 0.4, 0.05, 0.3, 0.15])


@pytest.mark.parametrize(
    ("options", "weights"),
    [
        ({}, PROBABILITIES),
        ({"temperature": 0.5}, PROBABILITIES**2),
        ({"temperature": 0}, [0, 1, 0, 0, 0]),
        ({"top_k": 1}, [0, 1, 0, 0, 0]),
        ({"top_k": 3}, [0, 0.4, 0, 0.3, 0.15]),
        ({"top_k": 99}, PROBABILITIES),
        ({"top_p": 0.01}, [0, 1, 0, 0, 0]),
        ({"top_p": 0.8}, [0, 0.4, 0, 0.3, 0.15]),
        ({"top_p": 0.8, "top_k": 3}, [0, 0.4, 0, 0.3, 0]),  # 0.7 of the 0.85 that top_k leaves
        ({"top_p": 0.8, "temperature": 0.5}, [0, 0.16, 0, 0.09, 0]),
    ],
    ids=lambda value: str(value) if isinstance(value, dict) else "",
)
def test_sampling_draws_from_the_right_distribution(options, weights, device):
    logits = ng.tensor(np.tile(np.log(PROBABILITIES), (2000, 1)))
    draws = ops.sample(logits, ng.tensor([1, 2]), **options).numpy()
    assert_frequencies(draws.ravel(), np.divide(weights, np.sum(weights)))


@pytest.mark.parametrize("options", [{"temperature": -1}, {"top_k": -1}, {"top_p": 0}, {"top_p": 1.5}], ids=str)
def test_sampling_refuses_options_out_of_range(options, cpu):
    with pytest.raises(ng.UserError, match=next(iter(options))):
        ops.sample(ng.tensor([0.0]), ng.tensor([1, 2]), **options)
