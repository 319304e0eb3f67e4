"""Tensors: value semantics, the packed layout, messages for misuse, and NumPy's rules for shapes."""

import operator

import numpy as np
import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st
from hypothesis.extra import numpy as hnp
from numpy.testing import assert_array_equal

import nanogpt_gpu as ng
from nanogpt_gpu import ops

# A device keeps nothing from one example to the next.
on_one_device = settings(suppress_health_check=[HealthCheck.function_scoped_fixture])
shapes = hnp.array_shapes(max_dims=3, max_side=11)


def numbered(shape):
    """Whole numbers that f16 holds exactly, as it does their products."""
    return (np.arange(np.prod(shape, dtype=int)) % 43 - 21.0).reshape(shape)


def make(values, packed):
    return ops.pack16(ng.tensor(values)) if packed else ng.tensor(values)


def zeros(*shape):
    return ng.tensor(np.zeros(shape))


def ids(*shape):
    return ng.tensor(np.zeros(shape, int))


def test_floats_become_f32_and_integers_i32(device):
    assert ng.tensor([0.1]).numpy().dtype == np.float32
    assert ng.tensor([1]).numpy().dtype == np.int32
    assert ng.tensor(2**31 - 1).item() == 2**31 - 1


@pytest.mark.parametrize("values", [[], ["a"], [2**31], [1j]])
def test_what_no_tensor_holds_is_refused(values, cpu):
    with pytest.raises(ng.UserError, match="tensor"):
        ng.tensor(values)


def test_a_tensor_shares_nothing_with_arrays(device):
    array = np.ones(8, np.float32)
    x = ng.tensor(array)
    array[:] = 2
    x.numpy()[:] = 3
    assert_array_equal(x, np.ones(8))


DERIVED = {
    "reshape": lambda x: x.reshape(16),
    "same shape": lambda x: x.reshape(2, 8),
    "row": lambda x: x[1],
    "everything": lambda x: x[:],
    "transpose": lambda x: x.T,
    "concat of one": lambda x: ops.concat([x]),
    "unpack16": ops.unpack16,
}


@pytest.mark.parametrize("derive", DERIVED.values(), ids=DERIVED)
def test_a_result_and_its_input_never_change_together(derive, device):
    x = ng.tensor(numbered((2, 8)))
    y = derive(x)
    before = y.numpy()
    x.assign(1.0)
    assert_array_equal(y, before)
    y.assign(2.0)
    assert_array_equal(x, np.ones((2, 8)))


def test_packed_words_hold_the_even_element_low_and_zeros_after_each_row(gpu):
    x = ops.pack16(ng.tensor([[1.0, -2.0, 0.5], [3.0, 4.0, 65504.0]])) + 0.0
    words = np.frombuffer(gpu.read(x.data), "<u4").reshape(2, -1)
    assert words[:, :2].tolist() == [[0xC000_3C00, 0x0000_3800], [0x4400_4200, 0x0000_7BFF]]
    assert not words[:, 2:].any()
    assert not np.frombuffer(gpu.read(ops.exp(x).data), "<u2").reshape(2, -1)[:, 3:].any()


def test_reads_keep_their_own_values_in_any_order_and_when_asked_twice(device):
    """Reads of one size take turns with the same staging buffers."""
    x, reads = ng.tensor(np.zeros(8)), []
    for value in range(4):
        x.assign(float(value))
        reads.append(x.numpy_later())
    first = reads[2]()
    assert_array_equal(x + 10, np.full(8, 13))
    assert [read()[0] for read in (reads[1], reads[2], reads[3], reads[0], reads[1])] == [1, 2, 3, 0, 1]
    assert_array_equal(first, np.full(8, 2))


def test_overflow_packs_to_infinity_and_nan_is_kept(device):
    """The dynamic loss scale depends on both."""
    packed = ops.pack16(ng.tensor([65504.0, 7e4, -7e4, 3e38, np.inf, np.nan]))
    assert_array_equal(ops.unpack16(packed), [65504, np.inf, -np.inf, np.inf, np.inf, np.nan])


def test_tensors_on_two_devices_are_refused(gpu, cpu):
    with pytest.raises(ng.UserError, match=r"^add got tensors on two devices.*Move one with"):
        ng.tensor([1.0], device=gpu) + ng.tensor([1.0], device=cpu)


MISMATCHES = [
    ("add", ops.add, zeros, (2, 3), (4,)),
    ("matmul", ops.matmul, zeros, (2, 3), (4, 5)),
    ("matmul", ops.matmul, zeros, (2, 3, 4), (5, 4, 3)),
    ("linear", ops.linear, zeros, (2, 3), (4, 5)),
    ("qkv", lambda x, w: ops.qkv(x, w, 2), zeros, (1, 2, 4), (4, 13)),
    ("rope", lambda q, k: ops.rope_qk(q, k, ng.RopeCache(4, 9)), zeros, (1, 2, 3, 4), (1, 2, 5, 4)),
    ("rms_norm", ops.rms_norm, zeros, (2, 3), (4,)),
    ("rms_norm_grad", ops.rms_norm_grad, zeros, (2, 3), (2, 4)),
    ("layer_norm", ops.layer_norm, zeros, (2, 3), (4,)),
    ("attention", lambda q, k: ops.attention(q, k, k), zeros, (1, 3, 2, 4), (1, 2, 2, 4)),
    ("attention", lambda q, k: ops.attention(q, k, k), zeros, (1, 2, 5, 4), (1, 2, 3, 4)),
    ("cross_entropy", ops.cross_entropy, ids, (2, 3), (4,)),
    ("scatter_sub", lambda p, labels: ops.scatter_sub(p, labels, zeros(4)), ids, (2, 3), (4,)),
    ("embedding", ops.embedding, ids, (2, 3, 4), (5,)),
    ("concat", lambda a, b: ops.concat([a, b]), zeros, (2, 3), (2, 4)),
    ("reshape", lambda a, b: a.reshape(b.shape), zeros, (2, 3), (4, 2)),
    ("assign", ops.assign, zeros, (2, 3), (4,)),
]


@pytest.mark.parametrize(("name", "op", "make_second", "first", "second"), MISMATCHES, ids=[m[0] for m in MISMATCHES])
def test_a_shape_error_names_the_op_and_both_shapes(name, op, make_second, first, second, cpu):
    with pytest.raises(ng.UserError, match=f"^{name}") as error:
        op(zeros(*first), make_second(*second))
    assert str(first) in str(error.value)
    assert str(second) in str(error.value)


TAKE_IDS = {
    "embedding": lambda ids: ops.embedding(zeros(5, 3), ids),
    "cross_entropy": lambda ids: ops.cross_entropy(zeros(2, 5), ids),
    "scatter_sub": lambda ids: ops.scatter_sub(zeros(2, 5), ids, zeros(2)),
}
ROUTES = {
    "uploaded": lambda op, ids: op(ng.tensor(ids)),
    "computed": lambda op, ids: op(ng.tensor(ids - 1) + 1),
    "replayed": lambda op, ids: [replayed(x) for replayed in [ng.replay(op)] for x in (ids * 0, ids)][-1],
}


@pytest.mark.parametrize("route", ROUTES.values(), ids=ROUTES)
@pytest.mark.parametrize("op", TAKE_IDS.values(), ids=TAKE_IDS)
def test_an_id_out_of_range_is_an_error(op, route, device):
    for wrong in (5, -2):
        with pytest.raises(ng.UserError, match=f" {wrong}, outside the range 0 to 4"):
            route(op, np.array([0, wrong])).numpy()
    assert np.isfinite(route(op, np.array([0, 4])).numpy()).all(), "the error must not linger"


@on_one_device
@given(data=st.data(), shape=shapes, packed=st.booleans())
def test_slicing_and_its_gradient_follow_numpy(data, shape, packed, device):
    values = numbered(shape)
    key = data.draw(hnp.basic_indices(shape, allow_newaxis=True).filter(lambda key: values[key].size))
    x = make(values, packed)
    with ng.Tape() as tape:
        y = x[key]
    assert y.packed_f16 == packed
    assert_array_equal(y.numpy(), values[key].astype(np.float32), strict=True)
    expected = np.zeros(shape)
    expected[key] = values[key]
    assert_array_equal(tape.gradient(y, [x], upstream=y)[0], expected)


@on_one_device
@given(data=st.data(), shape=shapes, packed=st.booleans())
def test_transpose_reshape_and_concat_follow_numpy(data, shape, packed, device):
    values, order = numbered(shape), data.draw(st.permutations(range(len(shape))))
    axis = data.draw(st.integers(-len(shape), len(shape) - 1))
    x = make(values, packed)
    assert_array_equal(x.transpose(order), values.transpose(order))
    assert_array_equal(x.reshape(-1, shape[0]), values.reshape(-1, shape[0]))
    assert_array_equal(ops.concat([x, x], axis), np.concatenate([values, values], axis))


@on_one_device
@given(
    pair=hnp.mutually_broadcastable_shapes(num_shapes=2, max_dims=3, max_side=11),
    op=st.sampled_from([operator.sub, operator.mul]),
    packed=st.booleans(),
)
def test_broadcasting_follows_numpy(pair, op, packed, device):
    left, right = map(numbered, pair.input_shapes)
    a, b = make(left, packed), ng.tensor(right)
    with ng.Tape() as tape:
        result = op(a, b)
    assert_array_equal(result.numpy(), np.float32(op(left, right)), strict=True)
    # Each element of `b` gathers the slopes of all the results that it went into.
    expected = np.zeros(right.size)
    used = np.broadcast_to(np.arange(right.size).reshape(right.shape), pair.result_shape)
    np.add.at(expected, used, op(left, right + 1) - op(left, right))
    assert_array_equal(tape.gradient(result, [b])[0].numpy(), np.float32(expected.reshape(right.shape)), strict=True)


def test_a_repr_shows_the_values_where_there_are_some(device):
    x = ops.pack16(ng.tensor([1.5, 2.0]))
    assert repr(x) == f"Tensor((2,), packed f16, on {device.name})\n[1.5 2. ]"
    assert len(repr(ng.tensor(np.zeros((500, 500))))) < 400
    shown = []
    ng.replay(lambda x: shown.append(repr(x + 1)))(x)
    assert shown[0].startswith("Tensor((2,), packed f16")


def gradient_of(target, source):
    with ng.Tape() as tape:
        target = target()
    return tape.gradient(target, [source])


MISUSE = {
    r"shapes \(2, 3\) and \(2,\) do not broadcast\. Counting from the last axis": lambda x: x + zeros(2),
    r"a needs as many columns as b has rows, but got a \(2, 3\) and b \(2, 3\)": lambda x: x @ x,
    "outside this tape. Compute it inside the `with` block": lambda x: gradient_of([x.sum()].pop, x),
    "An integer tensor has no gradient. Make it from floats": lambda x: gradient_of(x.sum, ids(2)),
    "no comparisons. Compare their values": lambda x: x > 0,
    r"changes only as a whole.*assign": lambda x: operator.setitem(x, 0, 1.0),
}


@pytest.mark.parametrize("message", MISUSE, ids=range(len(MISUSE)))
def test_a_mistake_is_told_its_cure(message, cpu):
    with pytest.raises(ng.UserError, match=message):
        MISUSE[message](zeros(2, 3))


def test_reading_a_value_inside_a_replay_is_told_its_cure(gpu):
    with pytest.raises(ng.UserError, match=r"read inside a replayed function.*Return the tensor"):
        ng.replay(lambda x: x.sum().item())(zeros(2))


def test_every_public_name_loads():
    assert all(getattr(ng, name) for name in dir(ng))
