"""Devices for the tests, with every fresh buffer filled with NaN."""

import os
import re
import shlex
import signal
from functools import partial
from pathlib import Path

import numpy as np
import pytest
from hypothesis import settings
from support import TEXT

import nanogpt_gpu as ng
from nanogpt_gpu.cli import main
from nanogpt_gpu.runtime import devices
from nanogpt_gpu.runtime.gpu import Gpu
from nanogpt_gpu.runtime.memory import Pool

settings.register_profile("repeatable", derandomize=True, deadline=None, database=None, max_examples=20)
settings.load_profile("repeatable")

MINIMUM_LIMITS = {
    "max-storage-buffer-binding-size": 128 << 20,
    "max-buffer-size": 256 << 20,
    "max-compute-workgroup-storage-size": 16 << 10,
    "max-storage-buffers-per-shader-stage": 8,
    "max-uniform-buffers-per-shader-stage": 12,
    "max-uniform-buffer-binding-size": 64 << 10,
    "min-storage-buffer-offset-alignment": 256,
    "min-uniform-buffer-offset-alignment": 256,
    "max-compute-invocations-per-workgroup": 256,
    "max-compute-workgroup-size-x": 256,
    "max-compute-workgroups-per-dimension": 65535,
}


def pytest_addoption(parser):
    parser.addoption("--adapter", help="where WGSL runs, as --device names it (default: a GPU, else software)")
    parser.addoption("--kernels", default="auto", help="auto, portable, or matrix to insist on that set")
    parser.addoption("--limits", choices=["minimum"], help="open the device with WebGPU's minimum limits")


def pytest_configure(config):
    # A background job, or one under nohup, starts with these ignored, and so would the runs that tests interrupt.
    signal.signal(signal.SIGINT, signal.default_int_handler)
    if hasattr(signal, "SIGHUP"):
        signal.signal(signal.SIGHUP, signal.SIG_DFL)
    if config.getoption("limits"):
        open_gpu = Gpu.__init__

        def open_limited(gpu, adapter):
            handle = adapter.handle
            handle.request_device_sync = partial(handle.request_device_sync, required_limits=MINIMUM_LIMITS)
            open_gpu(gpu, adapter)

        Gpu.__init__ = open_limited


def pytest_make_parametrize_id(val, argname):
    """Archives hold the time at which they were made, and all of xdist's workers must collect the same names."""
    return argname if isinstance(val, bytes) else None


@pytest.fixture(scope="session")
def adapter(request):
    """The arguments of `set_device` that give the WebGPU device under test."""
    name, kernels = request.config.getoption("adapter"), request.config.getoption("kernels")
    chosen = "auto" if kernels == "matrix" else kernels
    name = name or ("software" if devices.choose("auto", chosen).device is devices.CPU else "gpu")
    try:
        choice = devices.choose(name, chosen)
    except ng.UserError as error:
        (pytest.fail if os.environ.get("CI") else pytest.skip)(f"WGSL is not tested. {error}")
    assert kernels in ("auto", choice.device.kernels), choice.reason
    return name, chosen


@pytest.fixture
def gpu(adapter):
    return ng.set_device(*adapter)


@pytest.fixture
def cpu():
    return ng.set_device("cpu")


@pytest.fixture(params=["cpu", "gpu"])
def device(request):
    return request.getfixturevalue(request.param)


@pytest.fixture
def rng():
    return np.random.default_rng(0)


@pytest.fixture
def in_a_folder_with_text(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("text.txt").write_text(TEXT, "utf-8")


@pytest.fixture
def run(capsys):
    """Run a command line that must succeed, and return its standard output."""

    def run(line):
        status = main(shlex.split(line))
        out, err = capsys.readouterr()
        assert status == 0, err
        return out

    return run


@pytest.fixture
def refused(capsys):
    """Run a command line that must fail with one line, and return that."""

    def refused(line):
        status = main(shlex.split(line))
        out, err = capsys.readouterr()
        assert (status, out) == (1, "")
        assert re.fullmatch(r"error: .+\n", err)
        return err

    return refused


@pytest.fixture(autouse=True, scope="session")
def poisoned_buffers():
    """All bits set is NaN in f32 and in f16, so reading what no kernel wrote spoils the result."""
    create, allocate = Pool.create, Gpu.allocate

    def create_poisoned(pool, buffer):
        create(pool, buffer)
        pool.device.queue.write_buffer(buffer.handle, 0, np.full(buffer.size, 0xFF, np.uint8))
        return buffer

    def allocate_poisoned(gpu, size, format):
        storage = allocate(gpu, size, format)
        if not gpu.recording:
            gpu.write(storage, np.full(size, 0xFF, np.uint8))
        return storage

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(Pool, "create", create_poisoned)
        patch.setattr(Gpu, "allocate", allocate_poisoned)
        yield
