"""The tape, and gradcheck, which checks it."""

import weakref

import numpy as np
import pytest
from numpy.testing import assert_array_equal
from support import F32_OP, relative_error

import nanogpt_gpu as ng
from nanogpt_gpu import ops, registry
from nanogpt_gpu.checkpointing import checkpoint

# Small whole numbers, whose sums and products are exact in f32.
X, W = np.arange(6.0).reshape(2, 3) - 2, np.arange(9.0).reshape(3, 3) - 4


@pytest.fixture
def kernels_run(cpu, monkeypatch):
    """The names of the NumPy kernels, as they run."""
    names = []
    for (name, backend), kernel in list(registry.KERNELS.items()):

        def noting(*args, name=name, kernel=kernel, **kwargs):
            names.append(name)
            return kernel(*args, **kwargs)

        monkeypatch.setitem(registry.KERNELS, (name, backend), noting)
    return names


def test_frozen_weights_get_no_gradient_work(kernels_run):
    table, first, second = (ng.tensor(W) for _ in range(3))
    with ng.Tape() as tape:
        loss = (ops.embedding(table, ng.tensor([0, 2])) @ first @ second).sum()

    def work(*sources):
        kernels_run.clear()
        tape.gradient(loss, sources)
        return sum(name.lower() == "matmul" for name in kernels_run), kernels_run.count("EmbeddingGrad")

    assert work(table, first, second) == (4, 1)
    assert work(table) == (2, 1)
    assert work(first) == (2, 0)
    assert work(second) == (1, 0)


def test_shared_inputs_gather_every_use(device):
    x, w = ng.tensor(X), ng.tensor(W)
    with ng.Tape() as tape:
        loss = (x @ w @ w + x * x + x).sum()
    dx, dw = tape.gradient(loss, [x, w])
    ones = np.ones_like(X)
    assert_array_equal(dx, ones @ W.T @ W.T + 2 * X + 1)
    assert_array_equal(dw, X.T @ ones @ W.T + (X @ W).T @ ones)


def test_one_tensor_as_both_operands_of_a_product(device):
    w = ng.tensor(W)
    with ng.Tape() as tape:
        loss = (w @ w + w).sum()
    ones, destination = np.ones_like(W), ng.tensor(W)
    assert_array_equal(tape.gradient(loss, [w])[0], ones @ W.T + W.T @ ones + 1)
    tape.gradient(loss, [w], into=[destination])
    assert_array_equal(destination, ones @ W.T + W.T @ ones + 1)


def test_unused_intermediate_and_repeated_sources(device):
    x, unused = ng.tensor(X), ng.tensor(W)
    with ng.Tape() as tape:
        middle = x * 3
        loss = (middle * middle).sum()
    gradients = tape.gradient(loss, [unused, middle, x, x], upstream=ng.tensor(2.0))
    for gradient, expected in zip(gradients, [0 * W, 12 * X, 36 * X, 36 * X], strict=True):
        assert_array_equal(gradient, expected)


def test_assigning_one_gradient_changes_nothing_else(device):
    a, b, upstream = ng.tensor(X), ng.tensor(X[None]), ng.tensor(X[None])
    with ng.Tape() as tape:
        total = a + b
    da, db = tape.gradient(total, [a, b], upstream)
    da.assign(0.0)
    assert_array_equal(db, [X])
    db.assign(0.0)
    assert_array_equal(upstream, [X])


@pytest.mark.parametrize("replayed", [False, True])
def test_a_tensor_assigned_since_it_was_taped_is_refused(replayed, device):
    x = ng.tensor(X)

    def double():
        x.assign(x * 2)

    change = ng.replay(double) if replayed else double
    change()
    with ng.Tape() as tape:
        loss = (x * x).sum()
    change()
    with pytest.raises(ng.UserError, match="assigned after"):
        tape.gradient(loss, [x])


def test_misuse_is_explained(cpu):
    x, ids = ng.tensor(X), ng.tensor([1, 2])
    with ng.Tape() as tape:
        loss = x.sum()
    for arguments, message in [
        ((loss, x), "list of sources"),
        ((loss, [X]), "tensors"),
        ((loss, [ids]), "integer"),
        ((x.sum(), [x]), "outside this tape"),
        ((loss, [x], x), "upstream has shape"),
    ]:
        with pytest.raises(ng.UserError, match=message):
            tape.gradient(*arguments)


def test_nested_tapes_both_record(cpu):
    x = ng.tensor(X)
    with ng.Tape() as outer:
        with ng.Tape() as inner:
            square = x * x
        cube = square * x
    assert_array_equal(inner.gradient(square, [x])[0], 2 * X)
    assert_array_equal(outer.gradient(cube, [x])[0], 3 * X**2)


def test_a_checkpoint_gives_the_same_gradients_and_keeps_no_intermediate(device, rng):
    x, up, down = (ng.tensor(rng.standard_normal(shape)) for shape in ((5, 6), (6, 9), (9, 6)))
    mask, hiddens = ops.Dropout(0.3, ng.tensor([1, 2])), []

    def block(x):
        hidden = ops.dropout(ops.tanh(x @ up), mask)
        hiddens.append(weakref.ref(hidden))
        return x + hidden @ down, x

    def gradients(f):
        with ng.Tape() as tape:
            y, same = f(f(x)[0])
            loss = (y * same).sum() + up.sum()
        return sum(hidden() is not None for hidden in hiddens), tape.gradient(loss, [x, up, down])

    (kept, actual), (kept_plainly, expected) = gradients(checkpoint(block)), gradients(block)
    assert (kept, kept_plainly) == (0, 2)
    for a, b in zip(actual, expected, strict=True):
        assert relative_error(a, b) < F32_OP  # only the order of the sums differs


def test_a_checkpoint_refuses_a_mask_that_it_could_not_draw_again(cpu):
    with ng.Tape(), pytest.raises(ng.UserError, match=r"ops\.Dropout"):
        checkpoint(lambda x: ops.dropout(x, 0.5))(ng.tensor([1.0, 2.0]))
