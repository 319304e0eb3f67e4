"""The command line, `ng.train` and `ng.load`, as a user meets them."""

import json
import math
import re
import shlex
import subprocess
import sys
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
from support import BATCH, CONFIG, F32_MODEL, LINE, SHAPE, TEXT, TRAIN, softmax

import nanogpt_gpu as ng
from nanogpt_gpu.cli import COMMANDS, main
from nanogpt_gpu.runtime import dawn, devices
from nanogpt_gpu.training import presets

pytestmark = pytest.mark.usefixtures("in_a_folder_with_text")
TRAIN_PY = Path(__file__).parents[1] / "train.py"


@pytest.fixture(scope="module")
def trained(tmp_path_factory):
    folder = tmp_path_factory.mktemp("trained")
    (folder / "text.txt").write_text(TEXT, "utf-8")
    return ng.train(folder / "text.txt", out_dir=folder / "run", device="cpu", max_iters=90, eval_interval=50, **SHAPE)


@pytest.fixture
def model_path(trained):
    return shlex.quote(str(trained.out_dir))


def test_train_then_sample_and_eval_on_each_device(device, run, request):
    name, kernels = ("cpu", "auto") if device is devices.CPU else request.getfixturevalue("adapter")
    flags = f"--device '{name}' --kernels {kernels}"
    memorize = "--max-iters 300 --dropout 0 --attention-dropout 0 --weight-decay 0"
    assert f"sample {Path('runs/text-1')}" in run(f"{TRAIN} {memorize} {flags}")
    assert run(f"sample --start 'the c' --max-new-tokens 49 --temperature 0 {flags}") == LINE * 2 + "\n"
    score = json.loads(run(f"eval runs/text-1 text.txt --json {flags}"))
    assert score.keys() == {"loss", "bits_per_byte", "tokens"}
    assert score["loss"] < 0.3  # guessing gives 2.8, and only a window's first tokens are in doubt


def test_one_seed_writes_identical_files(device):
    options = {"max_iters": 5, "dropout": 0.1, "attention_dropout": 0.2, **SHAPE}
    runs = [ng.train("text.txt", seed=seed, **options) for seed in (1, np.int64(1), 2)]
    assert [run.out_dir for run in runs] == [Path(f"runs/text-{n}") for n in (1, 2, 3)]
    assert runs[0].model.gpt.device is device
    first, again, other = ((run.out_dir / "model.safetensors").read_bytes() for run in runs)
    assert first == again != other


def test_a_runs_folder_holds_the_model_the_metrics_and_the_curve(trained):
    names = {path.name for path in trained.out_dir.glob("[!.]*")}
    assert names == {"model.safetensors", "state.safetensors", "metrics.jsonl", "loss.png"}
    lines = [json.loads(line) for line in (trained.out_dir / "metrics.jsonl").read_text().splitlines()]
    assert lines == trained.metrics
    for line in lines:
        scores = {"val_loss", "val_bits_per_byte", "val_perplexity", "val_accuracy"} if "val_loss" in line else set()
        assert line.keys() == {"step", "tokens", "seconds", "train_loss", "grad_norm", *scores}
        assert line["tokens"] == line["step"] * BATCH * CONFIG.block_size
    assert (np.diff([[line["step"], line["seconds"]] for line in lines], axis=0) > 0).all()
    assert [line["step"] for line in lines if "val_loss" in line] == [50, 90]
    assert lines[-1]["train_loss"] < lines[0]["train_loss"]


def test_the_model_that_scored_best_on_the_last_tenth_is_kept(run):
    held_out = LINE[::-1] * 4  # backwards, so the more that is learnt, the worse it scores
    Path("text.txt").write_text(LINE * 36 + held_out, "utf-8")
    Path("held_out.txt").write_text(held_out, "utf-8")
    result = ng.train("text.txt", device="cpu", max_iters=30, eval_interval=10, **SHAPE)
    assert result.val_loss < result.metrics[-1]["val_loss"]
    assert "The model overfitted" in result.verdict()[-1]
    score = json.loads(run("eval runs/text-1 held_out.txt --json --device cpu"))
    assert score["loss"] == pytest.approx(result.val_loss, rel=F32_MODEL)
    loaded = ng.load(result.out_dir, device="cpu")
    np.testing.assert_array_equal(loaded.logits([[1, 2, 3]]), result.model.logits([[1, 2, 3]]))


def test_eval_scores_consecutive_windows(trained, model_path, run):
    text = "an old café by the mill is\nan old"
    Path("other.txt").write_text(text, "utf-8")
    ids, nats = trained.model.tokenizer.encode(text), 0.0
    for start in range(0, len(ids) - 1, CONFIG.block_size):
        window = ids[start : start + CONFIG.block_size + 1]
        probabilities = softmax(np.float64(trained.model.logits([window[:-1]]).numpy()[0]))
        nats -= np.log(probabilities[range(len(window) - 1), window[1:]]).sum()
    tokens = len(ids) - 1
    expected = {"loss": nats / tokens, "bits_per_byte": nats / math.log(2) / (tokens + 1), "tokens": tokens}  # é is 2
    score = json.loads(run(f"eval {model_path} other.txt --json --device cpu"))
    assert score == pytest.approx(expected, rel=F32_MODEL)


def test_sample_prints_what_generate_returns_and_each_sample_differs(trained, model_path, run):
    line = f"sample {model_path} --device cpu --start the --max_new_tokens=40 --temperature 3 --seed 4"
    assert run(line) == "the" + trained.model.generate("the", max_new_tokens=40, temperature=3, seed=4) + "\n"
    samples = run(f"{line} --num-samples 3").split("-" * 15 + "\n")
    assert len(set(samples)) == 3
    assert all(sample.startswith("the") and len(sample) == 44 for sample in samples)


def test_devices_marks_the_choice(adapter, gpu, run):
    listing = run(f"devices --device '{adapter[0]}' --kernels {adapter[1]}")
    (marked,) = [line for line in listing.splitlines() if line.startswith("*")]
    assert gpu.name in marked
    assert f"{gpu.kernels} kernels" in listing


def test_bench_prints_a_json_line(device, run, monkeypatch):
    small = replace(presets.PRESETS["tiny"], bench_vocab_size=CONFIG.vocab_size, **SHAPE)
    monkeypatch.setitem(presets.PRESETS, "tiny", small)
    result = json.loads(run("bench tiny --json" + ("" if device is devices.CPU else " --profile")))
    tokens = result.pop("ms_per_step") * result.pop("tokens_per_second") / 1000
    assert round(tokens) == BATCH * CONFIG.block_size
    assert result.pop("peak_bytes") > 0
    precision = "f32" if device is devices.CPU else "f16"
    assert result == {"workload": "tiny", "adapter": device.name, "kernels": device.kernels, "precision": precision}


@pytest.mark.parametrize(
    ("content", "flags", "message"),
    [
        (None, "", "text.txt does not exist"),
        (b"", "", "text.txt is empty"),
        (b"Too short.", "", "text.txt is too short"),
        (LINE.encode(), "--block-size 30", "text.txt is too short.*--block-size"),
        (TEXT.encode("cp1252"), "", "not utf-8 text.*--encoding"),
        (TEXT.encode("utf-16-le"), "--encoding cp1252", "--encoding utf-16"),
        (TEXT.encode(), "--encoding runes", "no encoding called 'runes'"),
        (TEXT.encode(), "--n-head 3", r"n_embd \(16\) must be a multiple of n_head \(3\)"),
        (TEXT.encode(), "--dropout 1", "dropout must be"),
        (TEXT.encode(), "--out-dir text.txt", "Cannot write.*--out-dir"),
        (TEXT.encode(), "--device abacus", "'abacus'"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_mistake_gives_one_message_and_leaves_no_folder(content, flags, message, refused):
    Path("text.txt").unlink()
    if content is not None:
        Path("text.txt").write_bytes(content)
    assert re.search(message, refused(f"{TRAIN} {flags}"))
    assert not Path("runs").exists()


def test_without_a_gpu_auto_says_so_and_gpu_is_refused(run, refused, monkeypatch):
    monkeypatch.setattr(devices, "wgpu_adapters", list)
    monkeypatch.setattr(dawn, "dawn_adapters", list)
    assert re.search("No GPU found.*--device cpu", refused(f"{TRAIN} --device gpu"))
    assert "No GPU found, so NumPy runs" in run("devices")


def test_mistakes_in_sample_and_eval_give_one_message(model_path, refused):
    assert "no run under" in refused("sample")
    assert "no token for 'Z'" in refused(f"sample {model_path} --device cpu --start Z")
    assert "top_p must be" in refused(f"sample {model_path} --device cpu --top-p 2")
    assert "num_samples" in refused(f"sample {model_path} --device cpu --num-samples 0")
    assert "Name the text" in refused(f"eval {model_path} --device cpu")


def test_a_folder_that_holds_a_run_is_not_overwritten(trained, model_path, refused):
    before = {path: path.read_bytes() for path in trained.out_dir.iterdir()}
    assert re.search("already holds a run.*--resume", refused(f"{TRAIN} --out-dir {model_path}"))
    assert {path: path.read_bytes() for path in trained.out_dir.iterdir()} == before


def test_python_mistakes_are_named():
    with pytest.raises(ng.UserError, match="no option 'steps'"):
        ng.train("text.txt", steps=3)
    with pytest.raises(ng.UserError, match="max_iters must be a whole number"):
        ng.train("text.txt", max_iters=0.5)
    with pytest.raises(ng.UserError, match="preset must be one of"):
        ng.train("text.txt", preset="huge")
    with pytest.raises(ng.UserError, match=r"diverged.*--learning-rate"):
        ng.train("text.txt", device="cpu", learning_rate=1e30, max_iters=5, **SHAPE)
    assert not Path("runs/text-1").exists(), "a run with nothing to show must free its folder"


def python(*arguments):
    return subprocess.run([sys.executable, *arguments], capture_output=True, encoding="utf-8", errors="replace")


def test_train_py_runs_on_the_built_in_text_and_its_last_line_samples():
    result = python(TRAIN_PY, *TRAIN.split()[2:], "--max-iters=9")
    assert result.returncode == 0, result.stderr
    assert "tokens/s" in result.stderr
    sampled = subprocess.run(result.stdout.splitlines()[-1] + " --device cpu", shell=True, capture_output=True)
    assert sampled.returncode == 0, sampled.stderr
    assert len(sampled.stdout) > 500


@pytest.mark.parametrize("arguments", ["train missing.txt", "train --no-such-option", "train --max-iters 0", "fly"])
def test_a_failing_process_prints_no_traceback(arguments):
    result = python("-m", "nanogpt_gpu", *arguments.split())
    assert result.returncode != 0
    assert arguments.split()[-1] in result.stderr
    assert "Traceback" not in result.stderr


def test_importing_and_help_load_neither_numpy_nor_wgpu():
    script = f"""
import contextlib, sys
from nanogpt_gpu.cli import main
for command in {[[], *([name] for name in COMMANDS)]}:
    with contextlib.suppress(SystemExit):
        main([*command, "--help"])
sys.exit(" ".join({{"numpy", "wgpu", "wgpudawn"}} & set(sys.modules)) or 0)
"""
    result = python("-c", script)
    assert result.returncode == 0, result.stderr
    assert "--max-iters" in result.stdout


def test_the_notice_of_a_missing_gpu_waits_until_a_run_can_start(refused, capsys, monkeypatch):
    monkeypatch.setattr(devices, "choose", lambda *_: devices.Choice(devices.CPU, "No GPU found."))
    assert "too short" in refused(f"{TRAIN} --device auto --block-size 5000")
    assert "multiple of n_head" in refused(f"{TRAIN} --device auto --n-head 3")
    assert main(shlex.split(f"{TRAIN} --device auto --max-iters 1")) == 0
    assert capsys.readouterr().err.startswith("No GPU found.\n")
