"""AdamW, Muon, clipping, the dynamic loss scale and the schedule."""

from dataclasses import replace

import numpy as np
import pytest
from numpy.testing import assert_array_equal
from support import (
    BATCH,
    CONFIG,
    F32_MODEL,
    F32_OP,
    PACKED_MODEL,
    random_model,
    random_weights,
    random_windows,
    relative_error,
)

import nanogpt_gpu as ng
from nanogpt_gpu.optim import Optimizer, Schedule, Setting, control, muon
from nanogpt_gpu.training.recipe import Recipe
from nanogpt_gpu.training.step import Trainer
from nanogpt_gpu.weights import Weights

rules = pytest.mark.parametrize("rule", ["adamw", "muon"])
SHAPES = {"wide": (13, 50), "tall": (50, 13), "square": (40, 40)}
RATE, DECAY = 0.1, 0.2


def draw(seed, scale=1.0):
    rng = np.random.default_rng(seed)
    return {name: np.float32(rng.standard_normal(shape) * scale) for name, shape in SHAPES.items()}


START = draw(0)


def optimizer_on(device, rule, packed=False, **options):
    return Optimizer(Weights(START, device, packed), dict.fromkeys(SHAPES, Setting(RATE, DECAY, rule)), **options)


def step(optimizer, gradients, share=1.0):
    """Apply `gradients` as they are, and return the new weights."""
    for name, gradient in gradients.items():
        optimizer.gradients[name].assign(gradient)
    optimizer.apply(*(ng.tensor(x, device=optimizer.weights["wide"].device) for x in (2.5, share)))
    return optimizer.weights.numpy()


@pytest.mark.parametrize("clip", [0.0, 10.0])
def test_adamw_follows_its_formula_with_clipping(clip, device):
    optimizer = optimizer_on(device, "adamw", betas=(0.8, 0.9), grad_clip=clip)
    expected = {name: np.float64(x) for name, x in START.items()}
    mean, square = dict.fromkeys(SHAPES, 0), dict.fromkeys(SHAPES, 0)
    for t, (scale, share) in enumerate([(1, 0.5), (0.01, 1.0), (30, 0.25)], 1):  # norms near 54, 0.54 and 1,600
        gradients = draw(t, scale)
        actual, norm = step(optimizer, gradients, share), np.sqrt(sum(np.vdot(g, g) for g in gradients.values()))
        for name, gradient in gradients.items():
            g = np.float64(gradient) * (min(1, clip / norm) if clip else 1)
            mean[name], square[name] = 0.8 * mean[name] + 0.2 * g, 0.9 * square[name] + 0.1 * g * g
            direction = mean[name] / (1 - 0.8**t) / (np.sqrt(square[name] / (1 - 0.9**t)) + 1e-8)
            expected[name] -= RATE * share * (direction + DECAY * expected[name])
            assert relative_error(actual[name] - START[name], expected[name] - START[name]) < F32_OP


def test_muon_moves_along_the_nearly_orthogonalised_gradient(cpu):
    gradients = draw(1)
    for name, after in step(optimizer_on(cpu, "muon"), gradients).items():
        rows, columns = SHAPES[name]
        update = (START[name] * (1 - RATE * DECAY) - after) / (RATE * max(1, columns / rows) ** 0.5)
        u, s, vt = np.linalg.svd(np.float64(gradients[name]), full_matrices=False)
        s /= np.linalg.norm(s)
        for _ in range(5):
            s = 3.4445 * s - 4.775 * s**3 + 2.0315 * s**5
        assert relative_error(update, u * s @ vt) < F32_MODEL  # fifteen products in a chain


@rules
@pytest.mark.parametrize("packed", [False, True], ids=["f32", "packed"])
def test_wgsl_equals_numpy_and_keeps_the_packed_copy_current(rule, packed, gpu, cpu):
    optimizers = [optimizer_on(device, rule, packed, loss_scale=64.0) for device in (gpu, cpu)]
    for t in range(1, 4):
        actual, expected = (step(optimizer, draw(t, 64), 1 / t) for optimizer in optimizers)
    # Muon chains fifteen products, as a model does, and they are packed if the model is.
    tolerance = F32_OP if rule == "adamw" else PACKED_MODEL if packed else F32_MODEL
    for name in SHAPES:
        assert relative_error(actual[name] - START[name], expected[name] - START[name]) < tolerance
        for weight in (optimizer.weights[name] for optimizer in optimizers if packed):
            assert relative_error(weight.packed_copy, weight) < 1e-3  # f16's spacing


@rules
@pytest.mark.parametrize("overflow", [np.inf, np.nan])
def test_an_overflow_skips_the_step_and_halves_the_loss_scale(rule, overflow, device):
    optimizer, undisturbed = (optimizer_on(device, rule, packed=True, loss_scale=scale) for scale in (64.0, 32.0))
    spoilt = draw(1)
    spoilt["square"][-1, -1] = overflow
    for name, after in step(optimizer, spoilt).items():
        assert_array_equal(after, START[name])
    assert optimizer.control.loss_scale.item() == 32
    # The moments and the step count are untouched too.
    expected = step(undisturbed, draw(2))
    for name, after in step(optimizer, draw(2)).items():
        assert (after != START[name]).any()
        assert_array_equal(after, expected[name])


def test_the_loss_scale_doubles_after_calm_steps(device, monkeypatch):
    monkeypatch.setattr(control, "CALM_STEPS", 2)
    optimizer, scales = optimizer_on(device, "adamw", packed=True, loss_scale=64.0), []
    for t in range(4):
        step(optimizer, draw(t))
        scales.append(optimizer.control.loss_scale.item())
    assert scales == [64, 128, 128, 256]


def trainer_of(rule):
    return Trainer(random_model(packed=True), Recipe(rule, 0.01, 0.1, 1.0), (BATCH, CONFIG.block_size), seed=0)


def test_training_recovers_from_a_loss_scale_that_overflows_f16(device):
    trainer = trainer_of("adamw")
    trainer.optimizer.control.loss_scale.assign(2.0**24)
    for t in range(16):
        trainer.step(random_windows()[:, :-1], random_windows()[:, 1:], t, 1.0)
    losses, _, scales, skipped = trainer.optimizer.control.log.numpy()[:16].T
    assert (skipped[0], skipped[-1], scales[1]) == (1, 0, 2**23)
    assert losses[-1] < losses[1] == losses[0]


@rules
def test_weights_split_over_several_banks_learn_the_same(rule, gpu, monkeypatch):
    def train():
        trainer = trainer_of(rule)
        for t in range(2):
            trainer.step(random_windows(t)[:, :-1], random_windows(t)[:, 1:], t, 1.0)
        return trainer.model.weights

    whole = train()
    monkeypatch.setattr(gpu, "limits", replace(gpu.limits, binding_bytes=32 << 10))
    split = train()
    assert len(split.banks) > len(whole.banks) == 1
    for name, start in random_weights().items():
        # The gradient's norm is summed in another order, which can flip a rounding to f16.
        assert relative_error(split[name].numpy() - start, whole[name].numpy() - start) < PACKED_MODEL


def test_the_schedule_warms_up_holds_and_decays_but_wastes_no_step():
    shares = list(map(Schedule(steps=10, warmup=4, decay_share=0.5), range(10)))
    assert shares == pytest.approx([0.25, 0.5, 0.75, 1, 1, 1, 0.8, 0.6, 0.4, 0.2], rel=1e-12)  # float64's rounding
    assert Schedule(steps=1, warmup=0)(0) == 1


@rules
def test_a_frozen_weight_has_no_state_and_its_neighbours_learn_as_before(rule, device):
    learning = ["wide", "square"]
    settings = dict.fromkeys(learning, Setting(RATE, DECAY, rule))
    optimizer = Optimizer(Weights(START, device, False), settings, grad_clip=0)
    assert list(optimizer.gradients) == learning
    assert not any("tall" in name for name in optimizer.state)
    after = step(optimizer, {name: draw(1)[name] for name in learning})
    expected = step(optimizer_on(device, rule, grad_clip=0), draw(1))
    assert_array_equal(after["tall"], START["tall"])
    for name in learning:
        assert relative_error(after[name] - START[name], expected[name] - START[name]) < F32_MODEL


def test_muon_in_several_stacks_gives_the_update_of_one(gpu, monkeypatch):
    expected = step(optimizer_on(gpu, "muon"), draw(1))
    monkeypatch.setattr(muon, "LARGEST_STACK", 2 * 16 * 56)
    optimizer = optimizer_on(gpu, "muon")
    assert len(optimizer.rules) == 2
    for name, after in step(optimizer, draw(1)).items():
        assert relative_error(after - START[name], expected[name] - START[name]) < F32_MODEL
