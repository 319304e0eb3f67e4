"""A batch in pieces, with checkpoints, or under a memory limit: the gradient is the same."""

import gc
import re
from dataclasses import replace

import pytest
from support import CONFIG, F32_MODEL, PACKED_MODEL, SHAPE, TRAIN, random_model, random_windows, relative_error

import nanogpt_gpu as ng
from nanogpt_gpu.training.recipe import Recipe
from nanogpt_gpu.training.step import Trainer

NOISY = replace(CONFIG, dropout=0.1, attention_dropout=0.2, layer_drop=0.3)
WORDY = replace(NOISY, vocab_size=300, tied_head=True)  # checkpointing takes its logits a sequence at a time
ROWS = 5
# Activations are most of its memory, and sizes are rounded by little.
ROOMY = SHAPE | {"batch_size": 64, "max_iters": 3, "dropout": 0.1, "precision": "f32"}


def loss_and_gradients(config, packed, rows, checkpoint):
    windows = random_windows(batch=ROWS)
    targets = windows[:, 1:].copy()
    targets[0, 2:], targets[2], targets[3, ::2] = -1, -1, -1
    trainer = Trainer(random_model(packed, config), Recipe("adamw", 0.01, 0, 0, 0.1), targets.shape, seed=3)
    trainer.split(rows, checkpoint)
    trainer.step(windows[:, :-1], targets, 1, 1.0)
    loss, _, _, skipped = trainer.optimizer.control.log.numpy()[0]
    assert not skipped
    return loss, {name: gradient.numpy() for name, gradient in trainer.optimizer.gradients.items()}


@pytest.mark.parametrize("packed", [False, True], ids=["f32", "packed"])
@pytest.mark.parametrize(
    ("config", "rows", "checkpoint"), [(NOISY, 2, False), (NOISY, 1, False), (NOISY, ROWS, True), (WORDY, 2, True)]
)
def test_pieces_and_checkpoints_give_the_whole_batchs_gradient(config, rows, checkpoint, packed, device):
    (loss, gradients), (whole_loss, whole) = (
        loss_and_gradients(config, packed, *x) for x in ((rows, checkpoint), (ROWS, False))
    )
    tolerance = PACKED_MODEL if packed else F32_MODEL
    assert relative_error(loss, whole_loss) < tolerance
    for name, gradient in whole.items():
        assert gradient.any()
        assert relative_error(gradients[name], gradient) < tolerance, name


@pytest.mark.usefixtures("in_a_folder_with_text")
class TestFitting:
    def train(self, capsys, **options):
        run = ng.train("text.txt", **ROOMY | options)
        (memory,) = re.findall("^Memory +(.*)", capsys.readouterr().err, re.MULTILINE)
        return run.val_loss, memory

    def test_accumulation_steps_multiply_the_batch(self, cpu, capsys):
        loss, memory = self.train(capsys, batch_size=16, gradient_accumulation_steps=4)
        assert "4 pieces of 16" in memory
        assert loss == pytest.approx(self.train(capsys)[0], rel=F32_MODEL)

    def test_a_limit_splits_the_batch_and_leaves_the_result(self, device, capsys):
        loss, memory = self.train(capsys, max_memory="600KiB")
        assert "pieces" in memory
        assert loss == pytest.approx(self.train(capsys)[0], rel=F32_MODEL)

    def test_the_limit_holds_and_checkpointing_is_the_last_resort(self, gpu, capsys):
        deep = {"n_layer": 6, "block_size": 96, "batch_size": 2, "max_iters": 1}
        with pytest.raises(ng.UserError, match=r"alone need.*--max-memory.*would fit"):
            self.train(capsys, **deep, max_memory="100KiB")
        with pytest.raises(ng.UserError, match=r"Even one sequence.*It needs.*--block-size"):
            self.train(capsys, **deep, max_memory="300KiB")
        gpu.reset_peak()
        before = gpu.pool.meter.current
        assert "checkpointed" in self.train(capsys, **deep, max_memory="800KiB")[1]
        assert gpu.pool.meter.peak - before <= 800 << 10

    def test_a_binding_limit_splits_the_batch(self, gpu, capsys, monkeypatch):
        expected, _ = self.train(capsys)
        monkeypatch.setattr(gpu, "limits", replace(gpu.limits, binding_bytes=64 << 10))
        loss, memory = self.train(capsys)
        assert "pieces" in memory
        assert loss == pytest.approx(expected, rel=F32_MODEL)

    def test_an_allocation_that_fails_splits_the_batch(self, gpu, capsys, monkeypatch):
        expected, _ = self.train(capsys)
        gc.collect()
        gpu.reset_peak()
        create, room = gpu.device.create_buffer, gpu.pool.meter.current + (900 << 10)

        def create_within_room(size, usage):
            if gpu.pool.meter.current + size > room:
                raise MemoryError
            return create(size=size, usage=usage)

        monkeypatch.setattr(gpu.device, "create_buffer", create_within_room)
        loss, memory = self.train(capsys)
        assert "pieces" in memory
        assert loss == pytest.approx(expected, rel=F32_MODEL)

    def test_a_size_needs_its_unit(self, refused):
        assert "max_memory must be a size such as" in refused(f"{TRAIN} --max-memory 2")
