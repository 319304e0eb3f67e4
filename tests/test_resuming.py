"""A run is never lost: it stops cleanly, goes on exactly, and survives kills, full disks and lost devices."""

import errno
import json
import math
import os
import random
import re
import shlex
import signal
import subprocess
import sys
import time
from dataclasses import replace
from pathlib import Path

import pytest
from numpy.testing import assert_array_equal
from safetensors.numpy import load_file
from support import F32_MODEL, SHAPE, TEXT, TRAIN

import nanogpt_gpu as ng
from nanogpt_gpu.cli import main
from nanogpt_gpu.runtime import devices
from nanogpt_gpu.training.evaluation import Evaluator
from nanogpt_gpu.training.run_folder import RunFolder
from nanogpt_gpu.training.step import Trainer

pytestmark = pytest.mark.usefixtures("in_a_folder_with_text")
NOISY = {"max_iters": 30, "eval_interval": 10, "dropout": 0.1, "attention_dropout": 0.1, "layer_drop": 0.1, **SHAPE}


@pytest.fixture
def after_step(monkeypatch):
    """Have something happen once, right after a step."""

    def arrange(number, event):
        step, events = Trainer.step, [event]

        def stepping(trainer, tokens, targets, n, rate):
            step(trainer, tokens, targets, n, rate)
            if n == number and events:
                events.pop()()

        monkeypatch.setattr(Trainer, "step", stepping)

    return arrange


def ctrl_c():
    signal.raise_signal(signal.SIGINT)


def assert_same_run(a, b):
    assert Path(a, "model.safetensors").read_bytes() == Path(b, "model.safetensors").read_bytes()
    first, second = (load_file(Path(folder, "state.safetensors")) for folder in (a, b))
    assert {name: x.tobytes() for name, x in first.items()} == {name: x.tobytes() for name, x in second.items()}


@pytest.mark.parametrize(
    ("stop_at", "options"),
    [
        (3, {}),
        (10, {"optimizer": "adamw"}),
        (17, {"tokenizer": "bpe", "block_size": 4, "gradient_accumulation_steps": 2}),
    ],
)
def test_an_interrupted_run_ends_with_the_same_bits(stop_at, options, device, after_step, tmp_path, monkeypatch):
    whole = ng.train("text.txt", out_dir="whole", **NOISY | options)
    after_step(stop_at, ctrl_c)
    with pytest.raises(KeyboardInterrupt):
        ng.train("text.txt", out_dir="cut", **NOISY | options)
    assert ng.load("cut").gpt.config == whole.model.gpt.config
    monkeypatch.chdir(tmp_path.parent)
    resumed = ng.train(resume=True, out_dir=tmp_path / "cut")
    assert_same_run(tmp_path / "whole", tmp_path / "cut")
    assert resumed.score == whole.score
    steps = [line["step"] for line in resumed.metrics]
    assert steps == sorted({stop_at, 10, 20, 30})


@pytest.mark.parametrize("stops", [[4], [14], [12, 14]])
def test_a_stop_leaves_the_latest_model_if_it_is_best_and_that_changes_no_later_choice(
    stops, cpu, after_step, monkeypatch
):
    score, step, now = Evaluator.score, Trainer.step, []
    monkeypatch.setattr(Trainer, "step", lambda *arguments: (now.append(arguments[3]), step(*arguments)))
    monkeypatch.setattr(Evaluator, "score", lambda x: replace(score(x), loss={10: 2, 20: 3, 30: 4}.get(now[-1], 1)))
    monkeypatch.setattr(sys, "ps1", ">>>", raising=False)
    ng.train("text.txt", out_dir="whole", **NOISY)
    for stop in stops:
        after_step(stop, ctrl_c)
        run = ng.train("text.txt", out_dir="cut", resume=stop != stops[0], **NOISY)
        assert run.best_step == stop
        assert_array_equal(ng.load("cut").logits([[1]]), ng.load("cut/state.safetensors").logits([[1]]))
    assert run.resume().best_step == 10
    assert_same_run("whole", "cut")
    assert len(list(Path("cut").iterdir())) == len(list(Path("whole").iterdir()))


def test_a_lora_run_resumes_exactly_without_its_base_model(cpu, after_step):
    base = ng.train("text.txt", **NOISY).out_dir
    options = {"init_from": base, "lora_rank": 2, "max_iters": 12, "eval_interval": 4}
    ng.train("text.txt", out_dir="whole", **options)
    after_step(6, ctrl_c)
    with pytest.raises(KeyboardInterrupt):
        ng.train("text.txt", out_dir="cut", **options)
    (base / "model.safetensors").unlink()
    ng.train(resume=True, out_dir="cut")
    assert_same_run("whole", "cut")


def test_at_a_prompt_an_interrupt_returns_the_run_which_can_go_on_and_past_its_end(cpu, after_step, monkeypatch):
    monkeypatch.setattr(sys, "ps1", ">>>", raising=False)
    handler = signal.getsignal(signal.SIGINT)
    after_step(5, ctrl_c)
    run = ng.train("text.txt", **NOISY)
    assert (run.steps, run.stopped_by, len(run.model.generate("the", 9))) == (5, signal.SIGINT, 9)
    assert signal.getsignal(signal.SIGINT) is handler
    assert (run.resume().steps, run.resume().steps, run.resume(max_iters=40).steps) == (30, 30, 40)
    with pytest.raises(ng.UserError, match="40 steps already"):
        run.resume(max_iters=35)


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM])
def test_a_signal_saves_and_prints_the_command_that_goes_on(number, after_step, capsys, run):
    after_step(7, lambda: signal.raise_signal(number))
    assert main(shlex.split(f"{TRAIN} --max-iters 20")) == 128 + number
    command = capsys.readouterr().out.splitlines()[-1]
    assert "Held-out loss" in run(command[command.index("train --resume") :])
    assert json.loads(Path("runs/text-1/metrics.jsonl").read_text().splitlines()[-1])["step"] == 20


def test_resuming_refuses_what_would_make_another_run(run, refused):
    assert "no run to resume" in refused("train --resume")
    run(f"{TRAIN} --max-iters 5 --out-dir run --seed 5")
    before = {path: path.read_bytes() for path in Path("run").iterdir()}
    assert "--n-layer 3 cannot change" in refused("train --resume --out-dir run --n-layer 3")
    assert "--seed 1337 cannot change" in refused("train --resume --out-dir run --seed 1337")
    assert "nothing to resume" in refused("train --resume --out-dir other")
    Path("text.txt").rename("moved.txt")
    Path("text.txt").write_text(TEXT.replace("old", "odd", 1), "utf-8")
    assert "has changed since" in refused("train --resume --out-dir run")
    assert {path: path.read_bytes() for path in Path("run").iterdir()} == before
    run("train moved.txt --resume --out-dir run --max-iters 6 --grad-clip 1 --encoding utf-8")


@pytest.mark.parametrize(
    ("spoil", "message"),
    [
        (lambda state: state[: len(state) // 2], "damaged"),
        (lambda state: state.replace(b'format_version\\": 2', b'format_version\\": 9'), "version 9.*Upgrade"),
        (lambda state: Path("run/model.safetensors").read_bytes(), "not the state of a run"),
    ],
)
def test_a_state_that_cannot_be_used_is_explained(spoil, message, run, refused):
    run(f"{TRAIN} --max-iters 5 --out-dir run")
    Path("run/state.safetensors").write_bytes(spoil(Path("run/state.safetensors").read_bytes()))
    assert re.search(message, refused("train --resume --out-dir run"))


def test_a_run_saved_in_format_version_2_goes_on(cpu):
    """Never write that file again: it stands for users' runs. It stopped at step 6 of 12."""
    Path("run").mkdir()
    Path("run/state.safetensors").write_bytes(
        (Path(__file__).with_name("files") / "version_2_state.safetensors").read_bytes()
    )
    assert ng.train(resume=True, out_dir="run").val_loss == pytest.approx(2.6266136, rel=F32_MODEL)  # as when unbroken


def test_two_processes_cannot_share_a_folder(run, refused):
    run(f"{TRAIN} --max-iters 5 --out-dir old")
    with RunFolder(Path("old")), RunFolder(Path("new")):
        assert "Another process" in refused("train --resume --out-dir old")
        assert "Another process" in refused(f"{TRAIN} --out-dir new")


def test_a_full_disk_stops_the_run_and_leaves_it_whole(cpu, after_step, monkeypatch):
    ng.train("text.txt", out_dir="whole", **NOISY)

    def full(descriptor):
        raise OSError(errno.ENOSPC, "No space left on device")

    with monkeypatch.context() as patch:
        after_step(19, lambda: (time.sleep(0.3), patch.setattr(os, "fsync", full)))  # once the first model is written
        with pytest.raises(ng.UserError, match=r"No space left.*best model so far is whole"):
            ng.train("text.txt", out_dir="cut", **NOISY)
    assert ng.load("cut").generate("the", 5)
    ng.train(resume=True, out_dir="cut")
    assert_same_run("whole", "cut")


def test_a_run_that_diverges_keeps_its_last_good_model_and_state(device, monkeypatch):
    monkeypatch.setattr("nanogpt_gpu.training.keeper.MOST_TIME_SAVING", 1)
    step = Trainer.step
    monkeypatch.setattr(Trainer, "step", lambda self, x, y, n, rate: step(self, x, y, n, rate if n < 15 else math.inf))
    with pytest.raises(ng.UserError, match=r"diverged.*--learning-rate.*best model so far is whole"):
        ng.train("text.txt", out_dir="run", save_interval=1e-6, **NOISY)
    assert ng.load("run").generate("the", 5)
    assert ng.load("run/state.safetensors").gpt.config == ng.load("run").gpt.config


def test_a_lost_device_is_named_and_the_run_goes_on_elsewhere(gpu, adapter):
    script = f"""
import nanogpt_gpu as ng
from nanogpt_gpu.training.step import Trainer
gpu, step = ng.set_device(*{adapter!r}), Trainer.step
Trainer.step = lambda self, x, y, n, rate: (n == 25 and gpu.device.destroy(), step(self, x, y, n, rate))
ng.train("text.txt", out_dir="run", **{NOISY!r})
"""
    result = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True)
    assert re.search(r"UserError: The GPU .* was lost.*best model so far is whole", result.stderr.splitlines()[-1])
    assert ng.load("run").generate("the", 5)
    assert ng.train(resume=True, out_dir="run", device="cpu").model.gpt.device is devices.CPU


@pytest.mark.slow
def test_after_kills_at_random_moments_the_folder_always_loads_or_resumes(run):
    flags = f"{TRAIN} --max-iters 1500 --eval-interval 50 --dropout 0.1 --save-interval 0.01s"
    run(f"{flags} --out-dir whole")
    draw, arguments, kills = random.Random(0), shlex.split(f"{flags} --out-dir cut"), 0
    while kills < 15:
        with subprocess.Popen([sys.executable, "-m", "nanogpt_gpu", *arguments], stderr=subprocess.PIPE) as process:
            assert any(line.startswith(b"Folder") for line in process.stderr)
            time.sleep(draw.uniform(0, 0.03 * kills))
            process.kill()
        kills += 1
        arguments = ["train", "--resume", "--out-dir", "cut"]
        if Path("cut/model.safetensors").exists():
            assert ng.load("cut", device="cpu").generate("the", 5)
    run("train --resume --out-dir cut")
    assert_same_run("whole", "cut")
    lines = [Path(folder, "metrics.jsonl").read_text().splitlines() for folder in ("whole", "cut")]
    assert [json.loads(line)["step"] for line in lines[0]] == [json.loads(line)["step"] for line in lines[1]]
    assert not list(Path("cut").glob(".*partial*"))
