"""`ng.replay`, each call of which must act as one call of the function, and the buffers under it."""

import gc
from dataclasses import replace
from types import SimpleNamespace

import numpy as np
import pytest
from numpy.testing import assert_array_equal

import nanogpt_gpu as ng
from nanogpt_gpu import ops
from nanogpt_gpu.runtime.recording import encode

ROWS = np.arange(15.0).reshape(3, 5)


def chain(x):
    """Many short-lived intermediates, so that the planner reuses buffers, and one that outlives them."""
    early = x + 1
    for _ in range(6):
        x = ops.tanh(x) * 2 + x
    return x * early


def test_replay_equals_eager_and_earlier_outputs_survive(device, rng):
    inputs, replayed = rng.standard_normal((4, 3, 5)), ng.replay(chain)
    outputs = [replayed(ng.tensor(x)) for x in inputs] + [replayed(x) for x in inputs]
    for x, y in zip([*inputs, *inputs], outputs, strict=True):
        assert_array_equal(y, chain(ng.tensor(x)))


def test_nested_arguments_and_results(device):
    replayed = ng.replay(lambda pair, *, more: {"sum": pair[0] + pair[1], "rest": [more["x"], "text", None]})
    x, y = ng.tensor(ROWS), ng.tensor(ROWS * 2)
    first, second = replayed((x, x), more={"x": y}), replayed((x, y), more={"x": x})
    assert_array_equal([first["sum"], second["sum"]], [ROWS * 2, ROWS * 3])
    assert_array_equal([first["rest"][0], second["rest"][0]], [ROWS * 2, ROWS])
    assert second["rest"][1:] == ["text", None]


def test_it_records_again_only_for_new_shapes_formats_and_numbers(gpu):
    recorded = []

    @ng.replay
    def scale(x, factor):
        recorded.append(factor)
        return x * factor

    packed = ops.pack16(ng.tensor(ROWS))
    calls = [(ROWS, 2.0, 1), (ROWS + 1, 2.0, 1), (ROWS, 3.0, 2), (ROWS[:2], 3.0, 3), (packed, 3.0, 4), (ROWS, 2.0, 4)]
    for x, factor, recordings in calls:
        assert_array_equal(scale(x, factor), np.asarray(x) * factor)
        assert len(recorded) == recordings


def test_each_call_assigns_once_to_arguments_and_to_outside_tensors(device):
    total, argument, other = ng.tensor(0 * ROWS), ng.tensor(ROWS), ng.tensor(ROWS)

    @ng.replay
    def step(x):
        fresh = ng.tensor(ROWS)  # starts again on each call
        fresh.assign(fresh + 1)
        total.assign(total + fresh)
        x.assign(x * 2)

    for x in (argument, other, argument):
        step(x)
    assert_array_equal([total, argument, other], [3 * (ROWS + 1), 4 * ROWS, 2 * ROWS])


def test_a_replayed_training_loop_equals_the_eager_one(device):
    def train(wrap):
        w = ng.tensor(np.ones((5, 2)) / 8)

        @wrap
        def step(x):
            with ng.Tape() as tape:
                loss = (ops.tanh(x @ w) ** 2).mean()
            w.assign(w - 0.1 * tape.gradient(loss, [w])[0])
            return loss

        return [step(ng.tensor(ROWS / 10)).item() for _ in range(4)]

    losses = train(ng.replay)
    assert losses == train(lambda step: step)
    assert losses[-1] < losses[0]


def test_rebinding_an_outside_tensor_is_an_error_that_names_assign(gpu):
    w = ng.tensor(ROWS)

    @ng.replay
    def step(dw):
        nonlocal w
        w = w - 0.1 * dw

    with pytest.raises(ng.UserError, match="assign"):
        step(ROWS)


def test_a_read_inside_is_refused_and_leaves_the_device_usable(gpu):
    with pytest.raises(ng.UserError, match="read it outside"):
        ng.replay(lambda x: (x + 1).numpy())(ROWS)
    assert_array_equal(ng.tensor(ROWS) + 1, ROWS + 1)


def test_objects_that_a_recording_cannot_follow_are_refused(gpu):
    with pytest.raises(ng.UserError, match="return new tensors in a tuple"):
        ng.replay(lambda x: [SimpleNamespace(y=x + 1)])(ROWS)
    with pytest.raises(ng.UserError, match="SimpleNamespace argument"):
        ng.replay(lambda x, options: x * options.rate)(ROWS, SimpleNamespace(rate=2.0))


def test_a_replay_works_under_a_tape_and_inside_another(device):
    square, x = ng.replay(lambda x: x * x), ng.tensor(ROWS)
    square(x)
    with ng.Tape() as tape:
        y = square(x)
    assert_array_equal(tape.gradient(y, [x])[0], 2 * ROWS)
    assert_array_equal(ng.replay(lambda x: square(x) + 1)(x), ROWS**2 + 1)


def test_each_call_draws_the_dropout_mask_that_an_eager_call_would(device):
    def masks(function):
        ng.manual_seed(1)
        return [function(ng.tensor(np.ones(100))).numpy() for _ in range(3)]

    def drop(x):
        return ops.dropout(x, 0.5)

    replayed = masks(ng.replay(drop))
    assert len({mask.tobytes() for mask in replayed}) == 3
    assert_array_equal(replayed, masks(drop))


def bytes_in_use(gpu):
    gc.collect()
    return gpu.pool.meter.current - gpu.pool.idle_bytes


@pytest.mark.parametrize("wrap", [ng.replay, lambda function: function], ids=["replayed", "eager"])
def test_memory_is_flat_over_many_calls(wrap, gpu):
    function = wrap(chain)
    function(ng.tensor(ROWS)).numpy()
    held = gpu.pool.meter.current
    for _ in range(100):
        function(ng.tensor(ROWS))
    assert gpu.pool.meter.current <= held


def test_a_plan_shares_buffers_and_frees_them_with_its_function(gpu):
    x, before = np.zeros((256, 256), np.float32), bytes_in_use(gpu)
    replayed = ng.replay(chain)
    replayed(x).numpy()
    assert bytes_in_use(gpu) - before <= 7 * x.nbytes  # of 21 tensors: the input, the output, and five at a time
    del replayed
    assert bytes_in_use(gpu) == before


def test_a_tensor_that_dies_in_a_cycle_returns_a_usable_buffer(gpu):
    """A caught exception makes such a cycle of the frames in its traceback."""
    before, cycle = bytes_in_use(gpu), [ng.tensor(ROWS)]
    cycle.append(cycle)
    del cycle
    assert bytes_in_use(gpu) == before
    assert_array_equal(ng.tensor(ROWS) + 1, ROWS + 1)


def test_buffers_return_to_the_pool_also_when_a_launch_raises(gpu, monkeypatch):
    x = ng.tensor(ROWS)
    before = bytes_in_use(gpu)
    with ng.Tape() as tape:
        y = chain(x)
    tape.gradient(y, [x])
    assert bytes_in_use(gpu) > before
    del tape, y
    assert bytes_in_use(gpu) == before

    def fail(*arguments, **options):
        raise RuntimeError("no launch")

    monkeypatch.setattr(gpu, "launch", fail)
    with pytest.raises(RuntimeError, match="no launch"):
        chain(x)
    assert bytes_in_use(gpu) == before


def test_rebinding_is_refused_whoever_else_holds_the_tensor(gpu):
    state = {"w": ng.tensor([1.0, 2.0, 3.0])}

    def rebind():
        state["w"] = state["w"] + 1
        return state["w"] * np.full(3, 10.0)  # an upload that could take the dead tensor's buffer

    for held_elsewhere in ([], [None]):
        state["w"] = ng.tensor([1.0, 2.0, 3.0])
        held_elsewhere[:] = [state["w"] for _ in held_elsewhere]
        with pytest.raises(ng.UserError, match="assign"):
            ng.replay(rebind)()
        with pytest.raises(ng.UserError, match="Make it again"):
            state["w"].numpy()


def test_state_made_on_the_first_call_lasts_and_a_temporary_does_not(device):
    state = {}

    @ng.replay
    def count():
        temporary = ng.tensor(0.0)
        for x in (state.setdefault("total", ng.tensor(0.0)), temporary):
            x.assign(x + 1)
        return state["total"] * 10 + temporary

    assert [count().item() for _ in range(3)] == [11, 21, 31]


def test_an_argument_that_the_function_also_reaches_from_outside(device):
    w = ng.tensor(1.0)

    @ng.replay
    def step(x):
        x.assign(x * 2)
        w.assign(w + 1)
        return x * 1

    assert [step(w).item() for _ in range(2)] == [3, 7]


def test_manual_seed_inside_is_repeated(device, monkeypatch):
    monkeypatch.setitem(ng.manual_seed.__globals__, "_counters", {})
    x = ng.tensor(np.ones(64))
    masked = ng.replay(lambda: (ng.manual_seed(1), ng.ops.dropout(x, 0.5))[1])
    np.testing.assert_array_equal(masked().numpy(), masked().numpy())


def test_arrays_of_both_kinds_arrive_whole_and_may_be_assigned(device):
    @ng.replay
    def mix(counts, scale, weights):
        weights.assign(weights * scale)
        scale.assign(scale + counts.reshape(-1)[64])
        return weights + scale

    for n in (1, 2):
        result = mix(np.full((13, 5), n), np.array(0.5), np.array([2.0, 4.0]))
        assert result.numpy().tolist() == [1.5 + n, 2.5 + n]


def test_no_submit_passes_the_work_limit_and_a_long_launch_is_cut_up(gpu, rng, monkeypatch):
    monkeypatch.setattr(gpu, "limits", replace(gpu.limits, cores=1))
    a, b = (ng.tensor(rng.standard_normal((256, 256))) for _ in range(2))
    expected, limit, submits = (a @ b @ b).numpy(), 2 * 256**3 // 3, []
    monkeypatch.setattr(gpu, "limits", replace(gpu.limits, submit_work=limit))
    monkeypatch.setattr("nanogpt_gpu.runtime.gpu.encode", lambda *x: (submits.append(x[1]), encode(*x)))
    for f in (lambda a: a @ b @ b, ng.replay(lambda a: a @ b @ b)):
        submits.clear()
        assert_array_equal(f(a), expected)
        assert len(submits) >= 6
        assert max(sum(dispatch.work for dispatch in dispatches) for dispatches in submits) <= limit
