"""Real MPI ranks, started as a user starts them."""

import json
import os
import re
import shlex
import subprocess
import sys
import time
from pathlib import Path

import pytest
from support import F32_MODEL, TRAIN

import nanogpt_gpu as ng
from nanogpt_gpu.cli import main
from nanogpt_gpu.runtime import devices
from nanogpt_gpu.runtime.adapters import Adapter
from nanogpt_gpu.training import ranks

pytestmark = pytest.mark.usefixtures("in_a_folder_with_text")
MPIEXEC = os.environ.get("MPIEXEC") or Path(sys.executable).with_name("mpiexec")  # where PyPI's mpich puts it


def on_two_ranks(arguments):
    command = [MPIEXEC, "-n", "2", sys.executable, "-m", "nanogpt_gpu", *shlex.split(arguments)]
    return subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True)


def finished(arguments):
    with on_two_ranks(arguments) as job:
        output = job.communicate(timeout=300)[0]
    return job.returncode, output


def losses(folder):
    lines = map(json.loads, Path(folder, "metrics.jsonl").read_text().splitlines())
    return [line[key] for line in lines for key in ("step", "train_loss", "val_loss", "grad_norm")]


@pytest.mark.slow
def test_two_ranks_follow_one(device, run, request):
    name, kernels = ("cpu", "auto") if device is devices.CPU else request.getfixturevalue("adapter")
    # Three sequences do not divide among two ranks.
    flags = (
        f"{TRAIN} --device '{name}' --kernels {kernels} --precision f32 --max-iters 12 --eval-interval 4 --dropout 0.1"
    )
    run(f"{flags} --out-dir one")
    status, output = finished(f"{flags} --out-dir two")
    assert (status, output.count("Held-out loss"), output.count("2 ranks")) == (0, 1, 1), output
    assert losses("two") == pytest.approx(losses("one"), rel=10 * F32_MODEL)  # rounding grows over the steps


@pytest.mark.slow
def test_a_sum_of_more_pieces_than_are_read_ahead(device, request):
    name, kernels = ("cpu", "auto") if device is devices.CPU else request.getfixturevalue("adapter")
    program = f"""
from nanogpt_gpu.training.ranks import join_ranks
ranks = join_ranks()
import numpy as np, nanogpt_gpu as ng
from nanogpt_gpu.training.mpi import PIECE_ROWS, PIECES_AHEAD
ng.set_device({name!r}, {kernels!r})
values = np.arange(8.0 * (PIECE_ROWS * (PIECES_AHEAD + 2) + 3)).reshape(-1, 8)
flat, loss = ng.tensor(values * (ranks.index + 1)), ng.tensor(ranks.index + 0.25)
ranks.sum([flat, loss])
print(np.array_equal(flat.numpy(), 3 * values), loss.item())
"""
    output = subprocess.check_output([MPIEXEC, "-n", "2", sys.executable, "-c", program], text=True, timeout=120)
    assert (output.count("True"), output.count("1.5")) == (2, 2), output


@pytest.mark.slow
def test_killing_one_rank_ends_the_job_and_one_rank_resumes_it(run):
    import psutil

    with on_two_ranks(f"{TRAIN} --max-iters 1000000 --save-interval 0.1s --eval-interval 50 --out-dir run") as job:
        while not Path("run/model.safetensors").exists() or Path("run/state.safetensors").stat().st_size < 10_000:
            assert job.poll() is None, job.stdout.read()
            time.sleep(0.1)
        workers = [p for p in psutil.Process(job.pid).children(recursive=True) if "nanogpt_gpu" in p.cmdline()]
        workers[1].kill()
        job.communicate(timeout=60)
    assert job.returncode != 0
    assert not [p for p in psutil.wait_procs(workers, timeout=20)[1] if p.status() != psutil.STATUS_ZOMBIE]
    steps = json.loads(Path("run/metrics.jsonl").read_text().splitlines()[-1])["step"] + 100
    assert ng.train(resume=True, out_dir="run", max_iters=steps).steps == steps
    assert finished(f"train --resume --out-dir run --max-iters {steps + 20}")[0] == 0


@pytest.mark.slow
@pytest.mark.parametrize(("data", "message"), [("missing.txt", "does not exist"), ("-", "can read standard input")])
def test_a_mistake_is_reported_once(data, message):
    status, output = finished(f"train {data}")
    assert (status != 0, output.count(message), "Traceback" in output) == (True, 1, False)


def test_without_the_extra_the_first_rank_says_so_and_none_trains(refused, monkeypatch):
    monkeypatch.setattr(ranks, "find_spec", lambda name: None)
    monkeypatch.setenv("PMI_SIZE", "4")
    assert re.search(r"4 MPI processes.*pip install", refused(TRAIN))
    monkeypatch.setenv("PMI_RANK", "1")
    with pytest.raises(SystemExit):
        main(shlex.split(TRAIN))
    assert not Path("runs").exists()


def test_each_rank_takes_its_own_gpu():
    found = [("A", "Vulkan", "discrete"), ("B", "Vulkan", "discrete"), ("A", "OpenGL", "discrete")]
    adapters = [Adapter(None, *x) for x in [*found, ("C", "Vulkan", "integrated")]]
    assert [devices._best(adapters, "auto", turn) for turn in range(3)] == [adapters[0], adapters[1], adapters[0]]
