"""NumPy's kernels give the same results in blocks, on several threads, as on whole arrays."""

import subprocess
import sys
import warnings

import numpy as np
import pytest

import nanogpt_gpu as ng
from nanogpt_gpu import blocks
from nanogpt_gpu.blocks import BLOCK, blockwise
from nanogpt_gpu.checks.cases import ATTENTION, CASES
from nanogpt_gpu.checks.compare import assert_close, draw_inputs, results_of

RNG = np.random.default_rng(0)


@pytest.fixture(autouse=True)
def with_threads(monkeypatch):
    monkeypatch.setattr(blocks, "BLAS_SPIN", -1.0)
    monkeypatch.setattr(blocks, "_blas_spins_until", 0.0)
    pool = blocks._threads()[1]
    monkeypatch.setattr(blocks, "_threads", lambda: (3, pool))


@pytest.mark.parametrize("packed", [False, True], ids=["f32", "packed"])
@pytest.mark.parametrize("case", CASES, ids=lambda case: case.name)
def test_every_op_in_blocks(case, packed, cpu, monkeypatch):
    whole = results_of(case, draw_inputs(case, cpu, packed))
    monkeypatch.setattr(blocks, "BLOCK", 8)
    for name, result in results_of(case, draw_inputs(case, cpu, packed)).items():
        assert_close(name, result, whole[name].numpy(), packed)


@pytest.mark.parametrize("queries", [1, 7])
@pytest.mark.parametrize("case", ATTENTION, ids=lambda case: case.name)
def test_attention_in_strips(case, queries, cpu, monkeypatch):
    attention = sys.modules[ng.ops.attention.__module__]
    monkeypatch.setattr(attention, "QUERIES_IN_A_STRIP", sys.maxsize)
    whole = results_of(case, draw_inputs(case, cpu, False))
    monkeypatch.setattr(attention, "QUERIES_IN_A_STRIP", queries)
    for name, result in results_of(case, draw_inputs(case, cpu, False)).items():
        assert_close(name, result, whole[name].numpy(), False)


@pytest.mark.parametrize("cuts", [{}, {"top_k": 5}, {"top_p": 0.7}, {"top_k": 9, "top_p": 0.5, "vocab_size": 37}])
def test_blocks_draw_the_same_tokens(cuts, cpu, monkeypatch):
    logits, seed = ng.tensor(RNG.normal(size=(50, 40))), ng.tensor([3, 4])
    whole = ng.ops.sample(logits, seed, **cuts).numpy()
    monkeypatch.setattr(blocks, "BLOCK", 8)
    np.testing.assert_array_equal(ng.ops.sample(logits, seed, **cuts).numpy(), whole)


@pytest.mark.parametrize("function", [np.subtract, lambda a, b: a - b], ids=["ufunc", "function"])
@pytest.mark.parametrize(
    ("one", "other"),
    [
        ((3 * BLOCK + 5,), ()),
        ((1031, 515), (515,)),
        ((1031, 1), (1031, 515)),
        ((1, 2, 3 * BLOCK), (2, 1)),
        ((600, 1, 600), (1, 3, 600)),
        ((600, 600), (2, 600, 1)),
    ],
)
def test_operands_broadcast(function, one, other):
    a, b = RNG.random(one, np.float32), RNG.random(other, np.float32)
    np.testing.assert_array_equal(blockwise(function, a, b), a - b, strict=True)


@pytest.mark.parametrize(("shape", "axis"), [((700, 600), 0), ((700, 600), -1), ((3, 700, 200), 1), ((3 * BLOCK,), 0)])
def test_the_whole_axis_is_never_cut(shape, axis):
    x = RNG.integers(100, size=shape)
    sums, missing, running = blockwise(lambda x: (x.sum(axis, keepdims=True), None, x.cumsum(axis)), x, whole=axis)
    np.testing.assert_array_equal(sums, x.sum(axis, keepdims=True), strict=True)
    np.testing.assert_array_equal(running, x.cumsum(axis), strict=True)
    assert missing is None


def test_an_error_in_any_block_is_raised():
    def refuse_the_last(x):
        if x[-1] == 16 * BLOCK - 1:
            raise ZeroDivisionError
        return x

    with pytest.raises(ZeroDivisionError):
        blockwise(refuse_the_last, np.arange(16 * BLOCK))


def test_threads_overflow_in_silence_and_leave_numpys_settings(cpu):
    settings = np.geterr(), np.getbufsize()
    with warnings.catch_warnings(action="error"):
        y = ng.ops.exp(ng.tensor(np.full(16 * BLOCK, 100.0)))
    assert np.isposinf(y.numpy()).all()
    assert (np.geterr(), np.getbufsize()) == settings


@pytest.mark.parametrize("rows", [2, 4 * BLOCK])
def test_what_is_copied_into_a_packed_tensor_is_rounded_unless_it_was_packed(rows, cpu):
    third, rounded = np.float32(1 / 3), np.float32(np.float16(1 / 3))
    packed, plain = ng.ops.pack16(ng.tensor(np.full((rows, 2), third))), ng.tensor(np.full((1, 2), third))
    with ng.Tape() as tape:
        total = packed.sum() * third
    (spread,) = tape.gradient(total, [packed])
    for result in (spread, packed.filled(1 / 3), ng.ops.concat([packed, plain]), packed.T):
        np.testing.assert_array_equal(result.numpy(), np.full(result.shape, rounded))
        result.assign(0.0)  # each owns its memory
    assert (packed.numpy() == rounded).all()


def test_a_users_twin_sees_whole_arrays(cpu):
    shapes = []
    double = ng.Elementwise("double", ng.Formula("x", "2 * x", lambda x: shapes.append(x.shape) or 2 * x))
    double(ng.tensor(np.ones((4, BLOCK))))
    assert shapes == [(4, BLOCK)]


def test_blocks_run_while_the_interpreter_closes():
    program = (
        "import atexit, numpy as np; from nanogpt_gpu.blocks import copied;"
        "atexit.register(lambda: print(copied(np.ones(1 << 20)).sum()))"
    )
    assert subprocess.check_output([sys.executable, "-c", program], text=True).strip() == str(float(1 << 20))
