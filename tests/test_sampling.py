"""`ops.sample` on vocabularies of real size, and on logits that are padded or not finite."""

import numpy as np
import pytest
from numpy.testing import assert_array_equal
from support import softmax

import nanogpt_gpu as ng
from nanogpt_gpu import ops

formats = pytest.mark.parametrize("packed", [False, True], ids=["f32", "packed"])
BOTH_CUTS = {"top_k": 3, "top_p": 0.9}


def on_device(logits, packed):
    x = ng.tensor(logits)
    return ops.pack16(x) if packed else x


@formats
@pytest.mark.parametrize("options", [{"temperature": 0}, {}, {"top_k": 40}, {"top_p": 0.9}, BOTH_CUTS], ids=str)
def test_wgsl_draws_the_tokens_that_numpy_draws_from_a_large_vocabulary(options, packed, gpu, rng):
    # Rows that are flat and peaked, and that lie below, around and above zero.
    logits = rng.standard_normal((6, 49153)) * np.c_[[0.1, 1, 4] * 2] + np.c_[[-100, -100, 0, 0, 30, 30]]
    drawn = ops.sample(on_device(logits, packed), ng.tensor([1, 2]), **options)
    ng.set_device("cpu")
    assert_array_equal(drawn, ops.sample(on_device(logits, packed), ng.tensor([1, 2]), **options))


@formats
@pytest.mark.parametrize("centre", [-3, 0, 3])
def test_the_cuts_fall_on_the_exact_token_among_close_logits(centre, packed, device, rng):
    """So hot that every token which is kept gets drawn."""
    logits = centre + rng.permutation(np.arange(-20, 21)) * (2**-9 if packed else 2**-22)
    rows, ranked = on_device(np.tile(logits, (150, 1)), packed), np.argsort(-logits)
    for options, kept in [({"top_k": 7}, 7), ({"top_p": 0.2}, 9), ({"top_k": 21, "top_p": 0.3}, 7)]:
        drawn = ops.sample(rows, ng.tensor([1, 2]), 100, **options).numpy()
        assert set(drawn.ravel()) == set(ranked[:kept]), options


def test_a_top_p_just_below_one_leaves_out_only_the_far_tail(device):
    logits = np.log([0.5, 0.3, 1e-12, 0.2])
    drawn = ops.sample(ng.tensor(np.tile(logits, (100, 1))), ng.tensor([1, 2]), top_p=1 - 1e-7).numpy()
    assert set(drawn.ravel()) == set(np.flatnonzero(softmax(logits) > 0.1))


@pytest.mark.parametrize("options", [{"temperature": 0}, {}, BOTH_CUTS], ids=str)
def test_padding_is_never_drawn_and_changes_no_draw(options, device, rng):
    logits = rng.standard_normal((20, 21))
    padded = np.pad(logits, [(0, 0), (0, 11)], constant_values=50)
    padded[:, -1] = np.nan
    drawn = ops.sample(ng.tensor(padded), ng.tensor([1, 2]), **options, vocab_size=21)
    assert_array_equal(drawn, ops.sample(ng.tensor(logits), ng.tensor([1, 2]), **options))


@formats
@pytest.mark.parametrize("options", [{"temperature": 0}, BOTH_CUTS], ids=str)
def test_a_row_with_no_finite_peak_gives_no_token_but_minus_infinity_masks(options, packed, device):
    inf, nan = np.inf, np.nan
    logits = [[0, 1, nan, 2, 0], [0, 1, 2, 3, -nan], [inf, 0, 0, 0, 0], [-inf] * 5, [-inf, -inf, -inf, -5, -inf]]
    drawn = ops.sample(on_device(logits, packed), ng.tensor([1, 2]), **options)
    assert drawn.numpy().ravel().tolist() == [-1, -1, -1, -1, 3]
