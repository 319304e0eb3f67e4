"""LoRA on a real model and a real set of questions."""

from pathlib import Path

import pytest
from support import F32_MODEL, relative_error

import nanogpt_gpu as ng

pytestmark = pytest.mark.peers
QUESTIONS = Path(__file__).parents[2] / "shared" / "data" / "gsm8k_test.jsonl"


def test_a_few_steps_lower_the_held_out_loss_and_the_adapter_survives_saving_and_merging(cpu, tmp_path):
    (tmp_path / "some.jsonl").write_text("\n".join(QUESTIONS.read_text("utf-8").splitlines()[:80]), "utf-8")
    options = {"lora_rank": 8, "max_iters": 8, "block_size": 256, "batch_size": 1, "out_dir": tmp_path / "run"}
    run = ng.train(tmp_path / "some.jsonl", init_from="HuggingFaceTB/SmolLM2-135M", **options)
    assert run.val_loss < 0.95 * run.initial_score.loss

    ids = [run.model.tokenizer.encode("Natalia sold 48 clips, and then half as many.")]
    expected, model = run.model.logits(ids).numpy(), ng.load(run.out_dir)
    assert relative_error(model.logits(ids), expected) == 0
    model.gpt.detach()
    assert relative_error(model.logits(ids), expected) > 100 * F32_MODEL
    model.gpt.attach("lora")
    model.gpt.merge()
    assert relative_error(model.logits(ids), expected) < F32_MODEL
