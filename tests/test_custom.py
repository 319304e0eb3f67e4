"""Ops that users define: formulas, programs, their mistakes, and their way into a model."""

import re
from pathlib import Path

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from support import F32_OP, relative_error

import nanogpt_gpu as ng
from nanogpt_gpu import ops

formats = pytest.mark.parametrize("packed", [False, True], ids=["f32", "packed"])
X = np.arange(35.0).reshape(7, 5) / 4 - 4  # f16 holds these exactly

softplus = ng.Elementwise(
    "softplus",
    ng.Formula("x", "log(1 + exp(x))", lambda x: np.logaddexp(0, x)),
    ng.Formula("x, dy", "dy * sigmoid(x)", lambda x, dy: dy / (1 + np.exp(-x))),
)


def make(values, packed):
    return ops.pack16(ng.tensor(values)) if packed else ng.tensor(values)


def padding_of(x):
    stored = np.frombuffer(x.device.read(x.data), "<u2" if x.packed_f16 else "<u4")
    return stored.reshape(x.rows, -1)[:, x.width :]


def launched(wgsl, x, groups=1, access="element", **options):
    y = x.new()
    ng.launch(ng.program(wgsl, access), groups, {"x": x}, {"y": y}, **options)
    return y


def test_the_built_in_ops_are_of_the_public_kind():
    assert all(type(op) is ng.Elementwise for op in (ops.gelu, ops.relu, ops.exp, ops.add, ops.divide))


@formats
def test_an_elementwise_op_works_on_the_tape_and_in_a_replay(packed, device):
    def step(x):
        with ng.Tape() as tape:
            y = softplus(x)
        return y, *tape.gradient(y, [x])

    fast_step = ng.replay(step)
    for values in (X, -X):
        y, dx = fast_step(make(values, packed))
        assert y.packed_f16 == dx.packed_f16 == packed
        assert relative_error(y, np.logaddexp(0, values)) < (5e-4 if packed else F32_OP)  # one rounding to f16
        assert relative_error(dx, 1 / (1 + np.exp(-values))) < (5e-4 if packed else F32_OP)


def test_several_inputs_broadcast_and_a_formula_may_have_statements(device):
    leaky = ng.Elementwise(
        "leaky",
        ng.Formula("x, slope", "if (x > 0) { return x; }\nreturn slope * x;", lambda x, s: np.where(x > 0, x, s * x)),
        ng.Formula("x, slope, dy", "select(slope, 1.0, x > 0) * dy;", lambda x, s, dy: np.where(x > 0, 1, s) * dy),
        lambda x, dy: -ops.relu(-x) * dy,
    )
    assert_array_equal(leaky(ng.tensor(X), 0.5), np.maximum(X, X / 2))
    assert ng.gradcheck(leaky, [X, [0.1, 0.2, 0.3, 0.4, 0.5]])


@pytest.mark.parametrize(("width", "launches"), [(16, 2), (13, 3)])
def test_an_activation_is_fused_only_where_it_cannot_spoil_padding(width, launches, gpu, rng):
    x, up, down = (ng.tensor(rng.standard_normal(shape) / 2) for shape in ((9, 5), (5, width), (width, 3)))
    with gpu.record() as recording:
        ops.mlp(x, up, down, softplus)
    assert len(recording.launches) == launches
    expected = np.logaddexp(0, x.numpy() @ up.numpy()) @ down.numpy()
    assert relative_error(ops.mlp(x, up, down, softplus), expected) < F32_OP
    assert ng.gradcheck(lambda *inputs: ops.mlp(*inputs, softplus), [x, up, down], elements=4)


def test_a_fused_activation_without_a_twin_can_be_checked(gpu, rng):
    cube = ng.Elementwise("cube", ng.Formula("x", "x * x * x"), ng.Formula("x, dy", "3 * x * x * dy"))
    inputs = [rng.standard_normal(shape) / 2 for shape in ((9, 5), (5, 16), (16, 3))]
    assert not ng.gradcheck(lambda *inputs: ops.mlp(*inputs, cube), inputs, elements=4).in_float64


CUMULATIVE_SUM = ng.program("""
    fn compute(group: u32, thread: u32) {
      let row = group * THREADS + thread;
      var sum = 0.0;
      for (var i = 0u; i < p.x_width; i++) {
        let column = select(i, p.x_width - 1 - i, BACKWARDS);
        sum += get_x(row, column);
        set_y(row, column, sum);
      }
    }
""")


@ng.kernel("CumulativeSum", "webgpu")
def _(y, x, *, backwards):
    ng.launch(CUMULATIVE_SUM, -(-x.rows // 4), {"x": x}, {"y": y}, threads=4, BACKWARDS=backwards)


@ng.kernel("CumulativeSum", "cpu")
def _(x, *, backwards):
    return x[..., ::-1].cumsum(-1)[..., ::-1] if backwards else x.cumsum(-1)


def cumulative_sum(x):
    y = ng.run("CumulativeSum", x.new(), x, backwards=False)
    return ng.record(y, [x], lambda dy: ng.run("CumulativeSum", x.new(), dy, backwards=True))


@formats
def test_a_program_works_on_the_tape_and_in_a_replay(packed, device):
    fast = ng.replay(cumulative_sum)
    for values in (X, -X):
        assert_array_equal(cumulative_sum(make(values, packed)), values.cumsum(-1))
        assert_array_equal(fast(make(values, packed)).sum(-1), values.cumsum(-1).sum(-1))
    assert ng.gradcheck(cumulative_sum, [make(X, packed)], elements=4).in_float64


@formats
@pytest.mark.parametrize("registered", [False, True])
def test_a_program_without_a_twin_can_be_checked(registered, packed, gpu):
    @ng.kernel("NoTwin", "webgpu")
    def fill(y, x, *, backwards):
        ng.launch(CUMULATIVE_SUM, 2, {"x": x}, {"y": y}, threads=4, BACKWARDS=backwards)
        return y

    def apply(x, backwards):
        return (
            ng.run("NoTwin", x.new(), x, backwards=backwards) if registered else fill(x.new(), x, backwards=backwards)
        )

    def op(backwards):
        return lambda x: ng.record(apply(x, False), [x], lambda dy: apply(dy, backwards))

    assert not ng.gradcheck(op(True), [make(X, packed)], elements=4).in_float64
    with pytest.raises(AssertionError, match="element"):
        ng.gradcheck(op(False), [make(X, packed)], elements=4)


@formats
@pytest.mark.parametrize(
    ("access", "body"),
    [("element", "set_y(thread / 16, thread % 16, 1.0);"), ("quad", "if (thread < 14) { store_y(thread, vec4f(1)); }")],
)
def test_a_program_cannot_spoil_padding(access, body, packed, gpu):
    y = launched(f"fn compute(group: u32, thread: u32) {{ {body} }}", make(X, packed), access=access)
    assert_array_equal(y, np.ones_like(X))
    assert not padding_of(y).any()


@formats
def test_an_element_that_a_kernel_never_writes_is_nan(packed, gpu):
    @ng.kernel("Short", "webgpu")
    def _(y, x):
        ng.launch(CUMULATIVE_SUM, 1, {"x": x}, {"y": y}, threads=4, BACKWARDS=False)

    x = make(X, packed)
    cumulative_sum(x)  # leaves the right answer in a pooled buffer
    y = ng.run("Short", x.new(), x)
    assert np.isnan(y.numpy()).all(-1).tolist() == [False] * 4 + [True] * 3
    assert not padding_of(y).any()


def test_workgroup_memory_starts_as_zero(gpu):
    wgsl = """
        var<workgroup> one: f32;
        var<workgroup> table: array<array<vec2f, 3>, THREADS * 2>;  // var<workgroup> gone: f32;
        var<workgroup> counts: array<atomic<u32>, 4>;
        fn compute(group: u32, thread: u32) {
          set_y(group, thread, one + table[thread + THREADS][2].y + f32(atomicLoad(&counts[3])));
          workgroupBarrier();
          one = 1;
          table[thread + THREADS][2].y = 1;
          atomicAdd(&counts[3], 1);
        }
    """
    assert not launched(wgsl, ng.tensor(np.ones((300, 8))), 300, threads=8).numpy().any()


def test_too_much_workgroup_memory_is_refused(gpu):
    wgsl = "var<workgroup> a: array<vec4f, SIZE * THREADS>;\nfn compute(group: u32, thread: u32) { a[thread].x = 1; }"
    with pytest.raises(ng.UserError, match="409,600 bytes of workgroup memory"):
        launched(wgsl, ng.tensor(1.0), SIZE=100)


def test_wgsl_is_not_a_template(gpu):
    wgsl = "// {# {% if {{ x }}\nfn compute(group: u32, thread: u32) {{ set_y(0, 0, p.scale * f32(p.count)); }}"
    assert launched(wgsl, ng.tensor([0.0]), params={"scale": np.float32(1.5), "count": np.int64(2)}).item() == 3
    assert ng.Elementwise("f", ng.Formula("x", "{{ return x + 1; }} // {# {%"))(ng.tensor(1.0)).item() == 2


def test_a_cell_that_is_run_again_takes_effect_and_compiles_only_what_changed(gpu):
    def cell(n):
        program = ng.program(f"fn compute(group: u32, thread: u32) {{ set_y(0, 0, {n}); }}")
        ng.kernel("Rerun", "webgpu")(lambda y: ng.launch(program, 1, {}, {"y": y}))
        return ng.Elementwise("f", ng.Formula("x", f"x * {n}"))(ng.run("Rerun", ng.tensor(0.0).new())).item()

    assert (cell(2), cell(3)) == (4, 9)
    known = len(gpu._pipelines)
    assert (cell(2), len(gpu._pipelines)) == (4, known)


WRONG_LINES = [
    "let b = nonsense(a);",
    "let b = a + vec2u(1);",
    "let b = a +* 2;",
    "let b: u32 = a;",
    "let b = clamp(a, vec2f(1.0), 2u);",
    "a = 3.0;",
]


@pytest.mark.parametrize("line", WRONG_LINES)
@pytest.mark.parametrize("kind", ["formula", "fused", "program"])
def test_a_wgsl_error_points_at_the_users_line_and_leaves_the_device_usable(kind, line, gpu):
    x = ng.tensor(np.ones((8, 8)))
    waiting = x + 1
    op = ng.Elementwise("f", ng.Formula("x", f"let a = x;\n\n{line}\nreturn a;"), ng.Formula("x, dy", "dy"))
    with pytest.raises(ng.UserError, match=f"line 3 of your WGSL:\n +{re.escape(line)}\n +\\^\n\\S"):
        if kind == "program":
            launched(f"fn compute(group: u32, thread: u32) {{\n  let a = get_x(0, 0);\n  {line}\n}}", x)
        else:
            op(x) if kind == "formula" else ops.mlp(x, x, x, op)
    assert_array_equal(waiting + x, np.full((8, 8), 3))


def test_a_wgsl_error_names_the_file_and_its_line(gpu, tmp_path):
    wgsl = """
        fn compute(group: u32, thread: u32) {
          set_y(0, 0, missing);
        }
    """
    line = Path(__file__).read_text("utf-8").split("\n").index("          set_y(0, 0, missing);") + 1
    with pytest.raises(ng.UserError, match=rf'test_custom.py", line {line}\):\n.*\n {{18}}\^'):
        launched(wgsl, ng.tensor(1.0))
    (tmp_path / "mine.wgsl").write_text("// a comment" + wgsl)
    with pytest.raises(ng.UserError, match=r'mine.wgsl", line 3\)'):
        launched(tmp_path / "mine.wgsl", ng.tensor(1.0))


@pytest.mark.parametrize("wgsl", ["sqrt(x", "x +", "vec2f(x)", "x)"])
def test_an_error_at_the_edge_of_a_formula_is_still_the_users(wgsl, gpu):
    with pytest.raises(ng.UserError, match=f"line 1 of your WGSL.*\n +{re.escape(wgsl)}\n"):
        ng.Elementwise("f", ng.Formula("x", wgsl))(ng.tensor(1.0))


def test_a_twin_can_neither_change_its_input_nor_share_it(cpu):
    x = ng.tensor(X)
    y = ng.Elementwise("same", ng.Formula("x", "x", lambda x: x))(x)
    x.assign(0.0)
    assert_array_equal(y, X)
    with pytest.raises(ValueError, match="read-only"):
        ng.Elementwise("double", ng.Formula("x", "2 * x", lambda x: np.multiply(x, 2, out=x)))(y)


def test_an_op_may_change_only_the_gradient(device):
    x = ng.tensor(X)
    with ng.Tape() as tape:
        y = ng.record(x, [x], lambda dy: -dy) * 3 + x
    assert_allclose(tape.gradient(y, [x])[0], -2)


def gradient_of(op):
    x = ng.tensor(X)
    with ng.Tape() as tape:
        y = op(x)
    return tape.gradient(y, [x])


def with_twin(twin):
    ng.kernel("Twin", "cpu")(twin)
    return ng.run("Twin", ng.tensor(X).new(), ng.tensor(X))


ONE = ng.Formula("x", "x", np.array)
MISTAKES = {
    "no NumPy twin": lambda: ng.Elementwise("f", ng.Formula("x", "x"))(ng.tensor(X)),
    "takes names, WGSL": lambda: ng.Formula("x * x", np.square),
    "end in `return": lambda: ng.Formula("x", "let a = x; a * 2"),
    "distinct names": lambda: ng.Formula("x * x", "x"),
    "takes `dx`, which is none of x, y, dy": lambda: ng.Elementwise("f", ONE, lambda dx: dx),
    "a gradient for each of x": lambda: ng.Elementwise("f", ONE, ONE, ONE),
    "without a gradient": lambda: gradient_of(ng.Elementwise("f", ONE)),
    "takes tensors": lambda: softplus(X),
    "got 2 arguments": lambda: softplus(ng.tensor(X), 1),
    "built-in kernel": lambda: ng.kernel("RMSNormGrad", "cpu"),
    "no kernel 'Typo'": lambda: ng.run("Typo", ng.tensor(X).new()),
    "must define `fn compute": lambda: ng.program("mine.wgsl"),
    r"gave shape \(5, 7\) for an output of shape \(7, 5\)": lambda: with_twin(np.transpose),
    "returned None": lambda: with_twin(lambda x: None),
    "2 gradients for 1 inputs": lambda: gradient_of(lambda x: ng.record(x + 1, [x], lambda dy: (dy, dy))),
    "gave input 0 a ndarray": lambda: gradient_of(lambda x: ng.record(x + 1, [x], lambda dy: X)),
    "looks transposed": lambda: gradient_of(lambda x: ng.record(x + 1, [x], lambda dy: dy.T)),
}


@pytest.mark.parametrize("message", MISTAKES)
def test_a_mistake_in_a_definition_is_explained(message, cpu):
    with pytest.raises(ng.UserError, match=message):
        MISTAKES[message]()


LAUNCH_MISTAKES = {
    "named only once": lambda x, y: (1, {"x": y}, {"y": y}),
    "whole number from 1": lambda x, y: (7 / 4, {"x": x}, {"y": y}),
    "x must be a tensor": lambda x, y: (1, {"x": X}, {"y": y}),
    "by their names": lambda x, y: (1, [x], [y]),
    "which is no u32": lambda x, y: (1, {"x": x}, {"y": y}, {"shift": -1}),
    "must be a number": lambda x, y: (1, {"x": x}, {"y": y}, {"shift": x}),
    "the name groups is taken": lambda x, y: (1, {"x": x}, {"y": y}, {"groups": 1}),
    "up to 8 tensors": lambda x, y: (1, {f"x{i}": x for i in range(8)}, {"y": y}),
}


@pytest.mark.parametrize("message", LAUNCH_MISTAKES)
def test_a_mistake_in_a_launch_is_explained(message, gpu):
    x = ng.tensor(X)
    with pytest.raises(ng.UserError, match=message):
        ng.launch(CUMULATIVE_SUM, *LAUNCH_MISTAKES[message](x, x.new()), BACKWARDS=False)
