"""The options of `train`, and what it chooses when they are left out."""

import json
import re
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
from numpy.testing import assert_array_equal
from support import F32_MODEL, SHAPE, TEXT, TRAIN, relative_error

import nanogpt_gpu as ng
from nanogpt_gpu.data.corpus import read, tokenize
from nanogpt_gpu.model import initial_weights
from nanogpt_gpu.training import budget, defaults, launching, progress
from nanogpt_gpu.training.options import COUNTS, POSITIVE, TrainOptions, bytes_in, flag, seconds_in
from nanogpt_gpu.training.step import Trainer

pytestmark = pytest.mark.usefixtures("in_a_folder_with_text", "cpu")
GPU_BUDGET = budget.Budget(budget.TYPICAL_SPEEDS["discrete"][1], budget.PATIENCE)
CPU_BUDGET = budget.Budget(budget.NUMPY_SPEED, budget.PATIENCE_WITHOUT_GPU)


def train(*data, **options):
    return ng.train(*data or ["text.txt"], **{**SHAPE, "max_iters": 5} | options)


@pytest.mark.parametrize(
    "name", sorted([*COUNTS.keys() - {"seed"}, *POSITIVE, "time_limit", "max_memory", "save_interval"])
)
@pytest.mark.parametrize("value", [0, -3])
def test_a_negative_or_zero_size_is_refused_by_name(name, value, refused):
    assert name in refused(f"train text.txt {flag(name)}={value}")


def test_times_and_sizes_are_read_as_people_write_them():
    assert [seconds_in("", text) for text in ("90", "90s", "1.5m", "1.5 Min", ".025h", "1m30s")] == [90] * 6
    assert [bytes_in("", text) for text in ("2GiB", "2g", "2048 MiB", "2GB")] == [2**31] * 3 + [2 * 10**9]
    assert TrainOptions(time_limit=90, max_memory=2**31).checked() == TrainOptions(
        time_limit="90.000000s", max_memory="2147483648B"
    )


def plan_for(characters, affordable, **options):
    Path("letters.txt").write_bytes(np.random.default_rng(0).integers(97, 123, characters, np.uint8).tobytes())
    corpus = tokenize(read(["letters.txt"], field=None, encoding=None), None, "char")
    return defaults.make_plan(TrainOptions(**options), corpus, affordable, None)


def test_the_plan_grows_with_the_text_and_the_device():
    small, medium, large = (plan_for(size, GPU_BUDGET) for size in (5_000, 100_000, 1_100_000))
    assert small.config.n_embd < medium.config.n_embd < large.config.n_embd
    assert small.tokens_per_step < medium.tokens_per_step < large.tokens_per_step
    on_a_cpu = plan_for(1_100_000, CPU_BUDGET)
    assert on_a_cpu.config.n_embd < large.config.n_embd
    assert on_a_cpu.config.attention_dropout == 0 < large.config.attention_dropout, "one pass needs no holding back"
    assert plan_for(1_100_000, GPU_BUDGET, max_iters=2000).config.dropout > large.config.dropout
    fixed = plan_for(5_000, CPU_BUDGET, preset="baby")
    assert (fixed.batch_size, fixed.block_size, fixed.config.n_embd) == (64, 256, 384)


@pytest.mark.parametrize("seconds_per_step", [0.05, 1.0])
def test_a_time_limit_fits_the_whole_schedule(seconds_per_step, monkeypatch):
    clock, rates, step = SimpleNamespace(now=0.0), [], Trainer.step

    def timed_step(trainer, tokens, targets, n, rate):
        clock.now += seconds_per_step
        rates.append(rate)
        step(trainer, tokens, targets, n, rate)

    for module in (progress, launching):
        monkeypatch.setattr(module, "time", SimpleNamespace(perf_counter=lambda: clock.now))
    monkeypatch.setattr(Trainer, "step", timed_step)
    limit = 300 * seconds_per_step + 1
    run = train(max_iters=10**6, time_limit=limit, vocab_size=300, block_size=4)
    assert 0.75 * limit < clock.now <= limit
    assert (max(rates), "val_loss" in run.metrics[-1]) == (1, True)
    assert rates[-1] < 0.02


def test_the_verdict_compares_with_counting_letters(run):
    assert re.search(r"0\.\d+ bits per byte, where counting letters needs 3\.\d+", run(f"{TRAIN} --max-iters 150"))
    Path("text.txt").write_bytes(np.random.default_rng(0).integers(97, 123, 900, np.uint8).tobytes())
    assert "learnt nothing" in run(f"{TRAIN} --max-iters 150")


def test_the_metrics_hold_accuracy_perplexity_and_the_gradients_norm():
    Path("other.txt").write_text(TEXT[:13], "utf-8")
    run = train(max_iters=60, val_data="other.txt")
    line, ids = run.metrics[-1], run.model.tokenizer.encode(TEXT[:13])
    assert 0 < line["val_accuracy"] == np.mean(run.model.logits([ids[:-1]]).numpy()[0].argmax(-1) == ids[1:])
    assert line["val_perplexity"] == pytest.approx(np.exp(line["val_loss"]))
    assert 0 < line["grad_norm"] < 100


def test_label_smoothing_raises_the_training_loss_but_is_not_in_the_held_out_loss():
    line = train(max_iters=200, label_smoothing=0.3, dropout=0, attention_dropout=0).metrics[-1]
    assert line["val_loss"] < 0.8 < 1.2 < line["train_loss"]  # the smoothed targets' entropy is 1.3


def test_frozen_weights_stay_as_they_were(refused, capsys):
    gpt = train(freeze=["embedding", "blocks.0"]).model.gpt
    start = initial_weights(gpt.config, defaults.SEED)
    moved = {name for name, x in gpt.weights.numpy().items() if (x != start[name]).any()}
    assert moved == {"head", *(name for name in start if name.startswith("blocks.1."))}
    capsys.readouterr()
    assert "names no weight. There are embedding, head, blocks.*.qkv" in refused(f"{TRAIN} --freeze wte")
    assert "leaves no weight" in refused(f"{TRAIN} --freeze '*'")


@pytest.mark.parametrize(
    "options",
    [
        {"arch": "gpt2"},
        {"arch": "llama", "n_kv_head": 1, "rotary_share": 0.5},
        {"arch": "genai-v1"},
        {"arch": "genai-v2"},
        {"position": "alibi", "window": 5},
        {"position": "learned", "layer_drop": 0.1},
        {"rope_scaling": "yarn", "rope_factor": 2},
    ],
    ids=str,
)
def test_each_architecture_learns_and_writes_the_text(options):
    run = train(max_iters=250, dropout=0, attention_dropout=0, **options)
    assert ng.load(run.out_dir).generate("the c", 20, temperature=0) == TEXT[5:25]


def test_a_conversation_is_learnt_from_its_answers_alone(run):
    words = ["cat", "dog", "hen", "owl"]
    records = [{"prompt": word, "response": word.upper()} for word in words * 30]
    Path("pairs.jsonl").write_text("\n".join(map(json.dumps, records)))
    result = train("pairs.jsonl", max_iters=300, n_embd=32, dropout=0, attention_dropout=0)
    answers = [result.model.chat([{"role": "user", "content": word}], temperature=0) for word in words]
    assert answers == [word.upper() for word in words]
    assert result.val_loss < 0.1, "which word is asked for cannot be predicted, so counting it would cost more"


class TestFineTuning:
    @pytest.fixture
    def base(self):
        Path("other.txt").write_text(TEXT[::-1], "utf-8")
        return train(max_iters=100)

    def test_it_starts_from_the_model_and_learns_the_new_text(self, base, capsys):
        run = ng.train("other.txt", init_from=base.out_dir, max_iters=30)
        assert "AdamW" in capsys.readouterr().err
        assert run.val_loss < run.initial_score.loss
        assert run.initial_score.loss > 2 * base.val_loss

    def test_lora_leaves_the_weights_and_can_be_trained_on(self, base):
        run = ng.train("other.txt", init_from=base.out_dir, lora_rank=2, lora_targets="*.up,head", max_iters=30)
        model, ids = ng.load(run.out_dir), [[1, 2, 3]]
        assert run.val_loss < run.initial_score.loss
        assert_array_equal(model.logits(ids), run.model.logits(ids))
        model.gpt.detach()
        assert_array_equal(model.logits(ids), base.model.logits(ids))
        again = ng.train("other.txt", init_from=run.out_dir, lora_rank=2, lora_targets="*.up,head", max_iters=3)
        merged = ng.train("other.txt", init_from=run.out_dir, max_iters=3)
        for later in (again, merged):
            assert relative_error(later.initial_score.loss, run.val_loss) < F32_MODEL

    def test_the_context_can_be_extended(self, base):
        config = ng.train(
            "text.txt", init_from=base.out_dir, block_size=36, rope_scaling="linear", max_iters=2
        ).model.gpt.config
        assert config.block_size == 36
        assert config.rope_scaling == {"rope_type": "linear", "factor": 3, "original_max_position_embeddings": 12}

    @pytest.mark.parametrize(
        ("flags", "message"),
        [
            ("--n-layer 3", "--n-layer 3 does not go"),
            ("--tokenizer bpe", "keeps that model's"),
            ("--preset tiny", "--preset"),
        ],
    )
    def test_what_the_model_fixes_is_refused(self, flags, message, base, refused, capsys):
        capsys.readouterr()
        assert message in refused(f"train text.txt --init-from '{base.out_dir}' {flags}")

    def test_a_new_model_can_take_its_tokenizer(self, base):
        Path("~$less.txt").write_text("a bed\n" * 50)  # named as Word names its lock files
        assert train("~$less.txt", tokenizer=base).model.tokenizer.to_json() == base.model.tokenizer.to_json()

    def test_lora_needs_a_model(self, refused):
        assert "--lora-rank means nothing without --init-from" in refused(f"{TRAIN} --lora-rank 2")
