"""The selftest command."""

import pytest

import nanogpt_gpu as ng
from nanogpt_gpu import registry
from nanogpt_gpu.checks.cases import CASES
from nanogpt_gpu.checks.compare import check_case, compile_ahead
from nanogpt_gpu.cli import main
from nanogpt_gpu.training.device_checks import CHECKS


def test_it_checks_every_case(run):
    report = run("selftest --device cpu --precision f16")
    assert "Device: CPU" in report
    assert f"of {len(CASES) + len(CHECKS)} checks passed" in report


def test_a_wrong_kernel_fails_it_and_is_named(adapter, monkeypatch, capsys):
    monkeypatch.setitem(registry.KERNELS, ("Softmax", "webgpu"), lambda y, x, axis: y.assign(0.5))
    assert main(["selftest", "softmax", "exp", "--device", adapter[0], "--kernels", adapter[1]]) == 1
    out, err = capsys.readouterr()
    rows = {line.split()[0]: line for line in reversed(out.splitlines()) if line}
    assert "FAILED" in rows["softmax"]
    assert "FAILED" not in rows["exp"]
    assert "softmax (f32): output 0, element" in out
    assert "checks failed" in err


@pytest.mark.parametrize("name", CHECKS)
def test_the_checks_beyond_the_op_table_pass_in_wgsl(name, gpu):
    assert CHECKS[name](gpu, True) < 0.02


def test_an_unknown_op_is_refused(refused):
    assert "rms_norm" in refused("selftest rmsnorm --device cpu")


@pytest.mark.parametrize("name", ["rms_norm gamma", "matmul odd"])
def test_a_case_compiles_nothing_that_was_not_started_ahead(name, gpu, monkeypatch):
    (case,) = (case for case in CASES if case.name == name)
    monkeypatch.setattr(gpu, "_pipelines", {})
    compile_ahead(case, gpu, packed=True)
    ng.manual_seed(0)  # gradcheck calls it, and it has a launch once any dropout has run
    started = len(gpu._pipelines)
    check_case(case, gpu, packed=True)
    assert len(gpu._pipelines) == started
