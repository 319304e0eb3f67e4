"""Input that is legal but easy to get silently wrong."""

import copy
import re
from pathlib import Path

import numpy as np
import pytest

import nanogpt_gpu as ng
from nanogpt_gpu import ops
from nanogpt_gpu.cli import main

LOWEST = np.finfo(np.float32).min


@pytest.mark.parametrize(
    ("compute", "expected"),
    [
        (lambda: ops.softmax(ng.tensor([LOWEST] * 4)), [0.25] * 4),
        (lambda: ops.relu2(ng.tensor([-np.inf, 2])), [0, 4]),
        (lambda: ops.silu(ng.tensor([-1e38, 0])), [0, 0]),
        (lambda: ng.tensor([[1.0, 1, 1]]) @ ng.tensor([[1], [1], [-np.inf]]), [[-np.inf]]),
        (lambda: ng.tensor([1.0]) * 1e39, [np.inf]),
        (lambda: ng.tensor([65536]) ** 2.0, [2.0**32]),
        (lambda: np.array([[1.0, 2]]) @ ng.tensor([3.0, 4]), [11]),
        (lambda: ng.tensor([[1.0, 2]]).sum(np.int64(1)), [3]),
        (lambda: ng.tensor([1.0, 2]).reshape(np.array([2, 1])), [[1], [2]]),
        (lambda: ops.repeat(ng.tensor([1.0]), np.int64(2), 0), [1, 1]),
        (lambda: ops.pack16(ng.tensor([1.0]), padding=np.int64(4)), [1, 0, 0, 0]),
        (lambda: ops.qkv(ng.tensor([[[2.0]]]), ng.tensor([[1.0, 2, 3]]), np.int64(1))[2], [[[[6]]]]),
        (lambda: ops.cross_entropy(ng.tensor([[0.0, 0]]), ng.tensor([-1]), ignore_index=np.int32(-1)), 0),
    ],
)
def test_extreme_values_and_numpy_arguments(compute, expected, device):
    np.testing.assert_allclose(compute().numpy(), expected, rtol=1e-6)  # a few roundings of f32


def test_copies_do_not_change_with_the_original(device):
    w = ng.tensor([1.0])
    copies = [copy.copy(w), copy.deepcopy({"w": w})["w"], ops.dropout(w, 0.0)]
    w.assign(w + 1)
    assert [f"{x:.1f}" for x in copies] == ["1.0"] * 3


def test_equality_is_refused_and_not_silently_false(cpu):
    with pytest.raises(ng.UserError, match="numpy"):
        _ = ng.tensor([1]) == ng.tensor([1])


def test_a_second_derivative_is_refused(cpu):
    x = ng.tensor([3.0])
    with ng.Tape() as outer:
        with ng.Tape() as inner:
            y = (x * x).sum()
        (dx,) = inner.gradient(y, (source for source in [x]))
        penalized = y + (dx * dx).sum()
    assert dx.item() == 6
    with pytest.raises(ng.UserError, match="second derivatives"):
        outer.gradient(penalized, [x])


def test_what_a_backward_pass_consults_must_not_change(cpu):
    x, integers = ng.tensor(np.ones((1, 1, 2, 2))), ng.tensor([[0, 1]])
    for op in (
        lambda: ops.rope(x, ng.RopeCache(2, 8), positions=integers),
        lambda: ops.dropout(x, ops.Dropout(0.5, integers)),
    ):
        with ng.Tape() as tape:
            y = op()
        integers.assign(integers + 1)
        with pytest.raises(ng.UserError, match="assigned"):
            tape.gradient(y, [x])


def test_upstream_takes_the_targets_format(device):
    x = ops.pack16(ng.tensor([[1.0, 2.0]]))
    with ng.Tape() as tape:
        y = x.T
    (dx,) = tape.gradient(y, [x], ng.tensor([[3], [4]]))
    assert (dx.packed_f16, dx.numpy().tolist()) == (True, [[3, 4]])


def test_gradcheck_on_shared_inputs_and_mixed_scales(cpu):
    x = ng.tensor([1.0, 2, 3])
    ng.gradcheck(lambda a, b: a * b * x, [x, x])
    ng.gradcheck(ops.softmax, [np.array([0.3, 1, -1e9])])
    ng.gradcheck(lambda a, mask: ops.softmax(a + mask), [x, np.array([0, 0, -np.inf])])
    ng.gradcheck(ops.log, [np.array([1e-3, 1, 1e4])])
    with pytest.raises(AssertionError, match=re.escape("element (0,)")):
        ng.gradcheck(lambda a: ops.log(a) + ng.tensor(a.numpy()) * np.array([100, 0, 0]), [np.array([1e-3, 1, 1e4])])


@pytest.mark.parametrize("data", [[], "", "some text\nand not a path"])
def test_what_names_no_file_is_refused(data):
    with pytest.raises(ng.UserError, match=r"empty|looks like text"):
        ng.train(data, device="cpu")


def test_a_tilde_after_an_equals_sign_is_the_home_folder(tmp_path, monkeypatch):
    for name in ("HOME", "USERPROFILE"):
        monkeypatch.setenv(name, str(tmp_path))
    Path(tmp_path, "text.txt").write_text("to be or not to be\n" * 9)
    shape = ["--n-layer=1", "--n-embd=8", "--block-size=4", "--max-iters=1", "--device=cpu"]
    assert main(["train", "~/text.txt", "--out-dir=~/run", *shape]) == 0
    assert (tmp_path / "run" / "model.safetensors").exists()
