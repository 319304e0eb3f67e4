"""Every kernel against float64, and every gradient against finite differences."""

from dataclasses import replace

import numpy as np
import pytest

import nanogpt_gpu as ng
from nanogpt_gpu import ops
from nanogpt_gpu.checks.cases import ATTENTION, CASES, Ids, case, w, x
from nanogpt_gpu.checks.compare import check_case
from nanogpt_gpu.ops.attention import tiling as attention_tiling
from nanogpt_gpu.ops.matmul import tiling as matmul_tiling

formats = pytest.mark.parametrize("packed", [False, True], ids=["f32", "packed"])


def named(cases):
    return pytest.mark.parametrize("case", cases, ids=lambda case: case.name)


@formats
@named(CASES)
def test_case(case, packed, device):
    check_case(case, device, packed)


@named(CASES)
def test_case_on_a_grid_that_spills(case, gpu, monkeypatch):
    monkeypatch.setattr(gpu, "limits", replace(gpu.limits, grid_width=2))
    check_case(case, gpu, packed=True)


@pytest.mark.parametrize("index", range(max(len(matmul_tiling.MATRIX_TILES), len(matmul_tiling.PORTABLE_TILES))))
def test_each_matmul_tile(index, gpu, monkeypatch):
    """Small shapes choose small tiles, so the large ones are forced."""

    def forced(shape, transposes, may_split, unit, limits):
        sizes = matmul_tiling.MATRIX_TILES if unit else matmul_tiling.PORTABLE_TILES
        tilings = [matmul_tiling.lay_out(size, *transposes, unit) for size in sizes]
        fitting = [tiling for tiling in tilings if tiling.slots * 16 <= limits.workgroup_bytes]
        return fitting[index % len(fitting)], 1 + may_split

    monkeypatch.setattr(matmul_tiling, "choose_tiling", forced)
    monkeypatch.setattr(gpu, "limits", replace(gpu.limits))  # or a cached layout would answer
    check_case(case("matmul", ops.matmul, x(141, 135), x(135, 137, scale=0.1)), gpu, packed=True)


@formats
def test_a_row_times_a_weight_so_wide_that_few_lanes_share_a_result(packed, gpu, monkeypatch):
    monkeypatch.setattr(matmul_tiling, "BUSY_THREADS", 1)
    monkeypatch.setattr(gpu, "limits", replace(gpu.limits))
    check_case(case("matmul", ops.matmul, x(1, 1100), w(1100, 137)), gpu, packed)


@named(ATTENTION[:2] + ATTENTION[3:4] + ATTENTION[5:6] + ATTENTION[12:13])
def test_largest_attention_tiles(case, gpu, monkeypatch):
    choose = attention_tiling.choose_tiling
    monkeypatch.setattr(attention_tiling, "choose_tiling", lambda role, _, __, *rest: choose(role, 999, 999, *rest))
    check_case(case, gpu, packed=True)


@named(
    [
        case("matmul", ops.matmul, x(66_000, 9, 2), x(66_000, 2, 3)),
        case("attention", ops.attention, *[x(33_000, 2, 2, 4)] * 3),
        case("embedding", ops.embedding, w(66_000, 3), Ids((5,), 66_000)),
    ]
)
def test_more_than_65535_workgroups(case, gpu):
    check_case(replace(case, has_gradient=case.name == "embedding"), gpu, packed=case.name in ("attention", "matmul"))


def test_the_largest_tensor_that_every_device_binds(gpu, rng):
    """128 MiB of short rows takes 65,536 workgroups, in a row kernel and in a copy."""
    a, b = (rng.integers(1, 9, shape).astype(np.float32) for shape in ((256, 1, 2), (32768, 2)))
    result = ops.rms_norm(ops.pack16(ng.tensor(a)) + ng.tensor(b)).transpose(1, 0, 2)
    expected = (a + b) / np.sqrt(np.mean((a + b) ** 2, -1, keepdims=True))
    assert np.abs(result.numpy() - expected.transpose(1, 0, 2)).max() < 1e-3  # one step of f16 between 1 and 2


def test_packing_on_a_driver_that_cannot_be_left_to_overflow(gpu, monkeypatch):
    monkeypatch.setattr(gpu.compiler, "packs_overflow", False)
    monkeypatch.setattr(gpu, "_pipelines", {})
    values = np.array([1.5, -0.25, 65504, 65520, -1e9, np.inf, -np.inf, np.nan, 3], np.float32)
    expected = [1.5, -0.25, 65504, np.inf, -np.inf, np.inf, -np.inf, np.nan, 3]
    np.testing.assert_array_equal(ops.pack16(ng.tensor(values)).numpy(), expected)
