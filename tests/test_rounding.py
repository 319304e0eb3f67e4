"""The NumPy backend's rounding of packed values."""

import numpy as np
import pytest

import nanogpt_gpu as ng
from nanogpt_gpu import ops
from nanogpt_gpu.rounding import rounded_to_f16


@pytest.mark.parametrize("stride", [1, 997], ids=["many", "few"])
def test_it_gives_the_bits_of_numpys_cast_at_every_f16_every_tie_and_their_neighbours(stride, rng):
    with np.errstate(all="ignore"):
        exact = np.arange(2**16, dtype=np.uint16).view(np.float16).astype(np.float32)
        ties = np.append((exact[1:] + exact[:-1]) / 2, np.float32([65520, -65520]))
        near = [np.nextafter(x, np.float32(towards)) for x in (exact, ties) for towards in (-np.inf, np.inf)]
        any_bits = rng.integers(2**32, size=100_000, dtype=np.uint32).view(np.float32)
        values = np.concatenate([exact, ties, *near, any_bits])[::stride]
        expected = values.astype(np.float16).astype(np.float32)
    rounded, is_nan = rounded_to_f16(values), np.isnan(expected)
    assert np.array_equal(np.isnan(rounded), is_nan)
    assert np.array_equal(rounded[~is_nan].view(np.uint32), expected[~is_nan].view(np.uint32))


def test_what_only_moves_is_still_rounded_unless_it_was_packed(cpu):
    table, ids = ng.tensor([[2049.0], [2051.0]]), ng.tensor([1, 0])
    for source in table, ops.pack16(table):
        assert ops.embedding(source, ids, packed_f16=True).numpy().ravel().tolist() == [2052, 2048]
    packed = ops.pack16(table)
    packed.assign(ng.tensor([[2051], [2049]]))
    assert packed.numpy().ravel().tolist() == [2052, 2048]
