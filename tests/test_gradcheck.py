"""gradcheck: what it must catch, what it must let pass, and what it says."""

import numpy as np
import pytest
from numpy.testing import assert_array_equal
from support import CONFIG, random_model

import nanogpt_gpu as ng
from nanogpt_gpu import ops
from nanogpt_gpu.checks.cases import CASES
from nanogpt_gpu.checks.compare import draw_inputs

formats = pytest.mark.parametrize("packed", [False, True], ids=["f32", "packed"])
ROWS, WIDTH = 37, 12


def make(values, packed):
    return ops.pack16(ng.tensor(values)) if packed else ng.tensor(values)


def layer(fault=None, activation=ops.tanh):
    """`h * activation(h)` of `h = x @ w + b`, with a backward pass written by hand."""

    def affine(x, w, b):
        h = x @ w + b
        t = activation(h)

        def backward(dy):
            dh = dy * (t if fault == "missing term" else t + h * (1 - t * t))
            dx, dw, db = dh @ w.T, x.T @ dh, dh.sum(0)
            last_row = np.arange(ROWS)[:, None] == ROWS - 1
            return {
                "sign": (-dx, dw, db),
                "factor": (dx, dw * 1.05, db),
                "transposed": (dx, dw.T, db),
                "first row for the sum": (dx, dw, dh[0]),
                "no sum": (dx, dw, dh),
                "nan": (dx, dw, db * np.where(np.arange(WIDTH) == 5, np.nan, 1)),
                "last row": (dx * np.where(last_row, 0.5, 1), dw, db),
                "zero": (dx, None, db),
            }.get(fault, (dx, dw, db))

        return ng.record(h * t, [x, w, b], backward)

    return affine


def layer_inputs(rng, packed):
    x, w, b = rng.standard_normal((ROWS, WIDTH)), rng.standard_normal((WIDTH, WIDTH)) / 4, rng.standard_normal(WIDTH)
    return [make(x, packed), ng.tensor(w), ng.tensor(b)]


FAULTS = {
    "sign": r"(?s)input 0, element \(\d+, \d+\): the tape gives .*, finite differences give .*sign is wrong",
    "factor": r"(?s)input 1, element .*constant factor: every probed element is 1\.05",
    "missing term": r"(?s)input 0, element .*term missing",
    "transposed": r"(?s)input 1, element .*transposed",
    "first row for the sum": r"(?s)input 2, element .*sum over a broadcast axis",
    "no sum": r"input 2 has shape \(12,\), and its gradient \(37, 12\)\. .*sum",
    "nan": r"(?s)input 2, element \(5,\): the tape gives nan.*1 of 12 elements are NaN",
    "last row": r"(?s)input 0, element \(36, \d+\).*only in the last row",
    "zero": r"(?s)input 1, element .*whole gradient is zero",
}
tanh_without_twin = ng.Elementwise("tanh", ng.Formula("x", "safe_tanh(x)"))


@formats
@pytest.mark.parametrize("fault", FAULTS)
def test_a_planted_fault_is_caught_and_named(fault, packed, device, rng):
    with pytest.raises(AssertionError, match=FAULTS[fault]):
        ng.gradcheck(layer(fault), layer_inputs(rng, packed))


@formats
@pytest.mark.parametrize("fault", FAULTS)
def test_a_planted_fault_is_caught_without_a_twin(fault, packed, gpu, rng):
    with pytest.raises(AssertionError, match=FAULTS[fault]):
        ng.gradcheck(layer(fault, tanh_without_twin), layer_inputs(rng, packed), elements=8)


@formats
def test_the_right_backward_pass_passes(packed, device, rng):
    inputs = layer_inputs(rng, packed)
    before = [x.numpy() for x in inputs]
    report = ng.gradcheck(layer(), inputs)
    assert report.in_float64
    assert 0 < report.inputs["input 0"].error < report.tolerance
    assert "passed" in repr(report)
    for x, values in zip(inputs, before, strict=True):
        assert_array_equal(x, values)


@formats
def test_the_right_backward_pass_passes_without_a_twin(packed, gpu, rng):
    report = ng.gradcheck(layer(None, tanh_without_twin), layer_inputs(rng, packed), elements=16)
    assert not report.in_float64
    assert not any(checked.kinks for checked in report.inputs.values())


def square_times(factor):
    return lambda x: ng.record(x * x, [x], lambda dy: dy * x * 2 * factor)


def test_a_random_direction_leads_to_the_one_wrong_element(cpu):
    factor = np.ones((50, 100))
    factor[12, 34] = 0.99
    with pytest.raises(AssertionError, match="random direction") as caught:
        ng.gradcheck(lambda x: square_times(factor)(x).sum(), [np.ones((50, 100))], elements=0)
    error = caught.value
    assert (error.input, error.element) == ("input 0", (12, 34))
    assert (error.actual, error.expected) == pytest.approx((1.98, 2))


def test_every_element_can_be_probed(cpu):
    assert ng.gradcheck(ops.exp, [np.ones((10, 9))], elements="all").inputs["input 0"].elements == 90


def test_a_small_wrong_gradient_is_caught(cpu):
    with pytest.raises(AssertionError, match="sign"):
        ng.gradcheck(lambda x: square_times(-1)(x) * 1e-12, [[1.0, 2.0]])


def test_a_constant_function_passes(device, rng):
    assert ng.gradcheck(lambda x: ops.softmax(x).sum(-1), [rng.standard_normal((2, 3))])


@formats
def test_kinks_are_excused_and_counted(packed, device):
    assert ng.gradcheck(ops.relu, [make([-2.0, 0.0, 1.0, 3.0], packed)]).inputs["input 0"].kinks == 1
    assert ng.gradcheck(lambda x: x.max(), [make([0.0, 1.0, 5.0, 5.0, 5.0, 2.0, 3.0], packed)]).inputs["input 0"].kinks
    assert ng.gradcheck(ops.relu, [make(np.zeros((3, 5)), packed)])


@pytest.mark.parametrize(
    ("slope", "x"), [("select(2 * f32(x == 0), 1.0, x > 0)", [-1.0, 0.0, 1.0]), ("0.3", [0.0, 0.0, 0.0])]
)
def test_a_kink_excuses_only_what_lies_within_it(slope, x, gpu):
    relu = ng.Elementwise("relu", ops.relu.forward, ng.Formula("x, dy", f"dy * {slope}"))
    with pytest.raises(AssertionError, match="element"):
        ng.gradcheck(relu, [x])


def test_rounding_that_flips_a_relu_is_no_fault(cpu):
    for seed in range(10):
        rng = np.random.default_rng(seed)
        x, b = make(rng.standard_normal((64, 32)), True), ng.tensor(rng.standard_normal(64))
        up, down = rng.standard_normal((32, 64)) / 6, rng.standard_normal((64, 4)) / 8
        assert ng.gradcheck(lambda x, up, b, down: ops.relu(x @ up + b) @ down, [x, up, b, down], seed=seed)


def test_a_dropout_mask_is_held_still(device):
    masks = set()

    def drop(x):
        y = ops.dropout(x, 0.5)
        masks.add((y.numpy() != 0).tobytes())
        return y

    ng.gradcheck(drop, [np.ones((4, 9))], elements=2)
    assert len(masks) == 1


def test_wgsl_that_disagrees_with_its_twin_is_caught(gpu):
    forward = ng.Formula("x", "x * x + 1", np.square)
    square = ng.Elementwise("square", forward, lambda x, dy: 2 * x * dy)
    with pytest.raises(
        AssertionError, match=r"square, output 0, element \(0,\): the WGSL gives 10, and its NumPy twin 9"
    ):
        ng.gradcheck(square, [[3.0, 4.0]])


def test_a_dict_names_tensors_that_the_function_reaches_by_itself(device):
    w = ng.tensor([1.0, 2.0])
    assert ng.gradcheck(lambda: (w * w).sum(), {"w": w}).inputs["w"].largest == 4
    with pytest.raises(AssertionError, match=r"gradcheck: w, element \(1,\)"):
        ng.gradcheck(lambda: square_times(1.05)(w).sum(), {"w": w})
    assert w.device is device
    assert_array_equal(w, [1, 2])


@formats
def test_a_new_model_is_checked_where_no_gradient_is_zero_and_is_left_as_it_was(packed, device):
    gpt = ng.GPT(CONFIG, packed_f16=packed)
    before = gpt.weights.numpy()
    report = ng.gradcheck(gpt)
    assert list(report.inputs) == list(gpt.weights)
    assert all(checked.largest > 0 for checked in report.inputs.values())
    for name, values in gpt.weights.numpy().items():
        assert_array_equal(values, before[name])


@formats
def test_a_new_adapter_on_a_new_model_is_checked_where_no_gradient_is_zero(packed, cpu):
    gpt = ng.GPT(CONFIG, packed_f16=packed)
    adapter = gpt.add_lora("new", ng.LoraConfig(rank=2))
    gpt.attach("new")
    report = ng.gradcheck(gpt)
    assert list(report.inputs) == list(adapter.weights)
    assert all(checked.largest > 0 for checked in report.inputs.values())


@formats
def test_a_fault_in_a_model_names_a_weight(packed, cpu, monkeypatch):
    relu2 = ops.relu2
    monkeypatch.setattr(relu2, "gradients", (ng.Formula("y, dy", "0", lambda y, dy: 2.1 * np.sqrt(y) * dy),))
    with pytest.raises(AssertionError, match=r"gradcheck: (embedding|blocks\.\d\.\w+), element"):
        ng.gradcheck(random_model(packed))


@pytest.mark.parametrize(
    ("arguments", "options", "message"),
    [
        ((ops.exp, np.ones(3)), {}, "list of inputs"),
        ((ops.exp,), {}, "or else a model"),
        ((ops.exp, [[1, 2]]), {}, "integers have no gradient"),
        ((lambda x: x.numpy(), [[1.0]]), {}, "must return a tensor"),
        ((ops.exp, [[1.0]]), {"elements": -1}, "a count"),
    ],
)
def test_misuse_is_explained(arguments, options, message, cpu):
    with pytest.raises(ng.UserError, match=message):
        ng.gradcheck(*arguments, **options)


def test_the_rounding_of_a_mean_over_many_rows_is_no_fault_and_hides_none(cpu):
    """A short step in one element moves this loss by few of its last bits."""
    (case,) = (case for case in CASES if case.name == "cross_entropy many rows")
    inputs = draw_inputs(case, cpu, False, 32)
    assert ng.gradcheck(case.function, inputs, seed=32)
    with pytest.raises(AssertionError, match="input 0"):  # the tape misses a hundredth of this
        ng.gradcheck(lambda x, y: case.function(x, y) + case.function(ng.tensor(x.numpy()), y) / 100, inputs, seed=32)


@pytest.mark.slow
@pytest.mark.parametrize("case", [case for case in CASES if case.has_gradient], ids=lambda case: case.name)
def test_every_built_in_op_passes_on_many_seeds(case, device):
    for seed in range(100 if device.kernels == "numpy" else 3):
        for packed in (False, True):
            assert ng.gradcheck(case.function, draw_inputs(case, device, packed, seed), elements=2, seed=seed)
