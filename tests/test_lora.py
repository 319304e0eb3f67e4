"""Adapters: what they add, what learns, and attaching, detaching and merging."""

from dataclasses import replace

import numpy as np
import pytest
from numpy.testing import assert_array_equal
from support import CONFIG, F32_MODEL, PACKED_MODEL, random_model, random_weights, random_windows, relative_error

import nanogpt_gpu as ng
from nanogpt_gpu.config import ARCHITECTURES
from nanogpt_gpu.lora import LoraConfig
from nanogpt_gpu.optim import Optimizer, Setting

EVERYWHERE = LoraConfig(rank=3, alpha=2, targets=("*",))
TOKENS, TARGETS = random_windows()[:, :-1], random_windows()[:, 1:]


def adapted(config, packed=False, lora=EVERYWHERE, device=None):
    """A model with a random adapter attached, and the plain model that it stands for."""
    rng = np.random.default_rng(1)
    arrays = {name: rng.normal(0, 0.3, shape) for name, shape in lora.weight_shapes(config).items()}
    model, weights = random_model(packed, config, device), random_weights(config)
    model.add_lora("first", lora, arrays)
    model.attach("first")
    for name in lora.adapted(config):
        weights[name] = weights[name] + lora.alpha / lora.rank * arrays[f"{name}.a"] @ arrays[f"{name}.b"]
    return model, ng.GPT(config, weights, packed_f16=packed, device=device)


def gradients(model, weights):
    with ng.Tape() as tape:
        loss = model.loss(ng.tensor(TOKENS), ng.tensor(TARGETS))
    return {name: x.numpy() for name, x in zip(weights, tape.gradient(loss, weights.values()), strict=True)}


@pytest.mark.parametrize("architecture", ARCHITECTURES)
def test_an_adapter_acts_and_learns_as_its_product_would(architecture, cpu):
    model, summed = adapted(replace(CONFIG, **ARCHITECTURES[architecture]))
    assert relative_error(model(ng.tensor(TOKENS)), summed(ng.tensor(TOKENS))) < F32_MODEL
    parts = model.adapters["first"].weights
    actual, full = gradients(model, parts), gradients(summed, summed.weights)
    for name in EVERYWHERE.adapted(model.config):
        a, b = parts[f"{name}.a"].numpy(), parts[f"{name}.b"].numpy()
        assert relative_error(actual[f"{name}.a"], EVERYWHERE.scale * full[name] @ b.T) < F32_MODEL, name
        assert relative_error(actual[f"{name}.b"], EVERYWHERE.scale * a.T @ full[name]) < F32_MODEL, name


def test_decoding_detaching_and_merging(device):
    model, summed = adapted(CONFIG, packed=True)
    tokens = ng.tensor(TOKENS)
    expected, revisions = summed(tokens).numpy(), [model.revision]
    first = model(tokens[:, :1], cache=model.new_cache(len(TOKENS)), past_len=ng.tensor(0))
    assert relative_error(first, expected[:, :1]) < PACKED_MODEL
    model.detach()
    revisions.append(model.revision)
    assert_array_equal(model(tokens), random_model(packed=True)(tokens))
    model.attach("first")
    revisions.append(model.revision)
    model.merge()
    assert relative_error(model(tokens), expected) < PACKED_MODEL
    assert (model.attached, model.adapters, len({*revisions, model.revision})) == (None, {}, 4)


def test_a_new_adapter_changes_nothing_and_then_alone_learns(cpu):
    model, tokens, targets = random_model(), ng.tensor(TOKENS), ng.tensor(TARGETS)
    lora = model.add_lora("new", LoraConfig(rank=2, targets="blocks.*.qkv"))
    model.attach("new")
    assert set(lora.weights) == {f"blocks.{i}.qkv.{part}" for i in (0, 1) for part in "ab"}
    assert_array_equal(model(tokens), random_model()(tokens))
    optimizer, losses = Optimizer(lora.weights, dict.fromkeys(lora.weights, Setting(3e-3))), []
    for _ in range(10):
        with ng.Tape() as tape:
            losses.append(model.loss(tokens, targets))
        optimizer.step(tape, losses[-1], ng.tensor(1.0))
    assert losses[-1].item() < losses[0].item() - 0.2
    for name, array in random_weights().items():
        assert_array_equal(model.weights[name], array)


def test_no_frozen_weight_gets_a_gradient(gpu):
    config = replace(CONFIG, **ARCHITECTURES["llama"], n_embd=24)
    model, _ = adapted(config, packed=True, lora=LoraConfig(rank=3))
    tokens, targets = ng.tensor(TOKENS), ng.tensor(TARGETS)
    with gpu.record() as recording:
        with ng.Tape() as tape:
            loss = model.loss(tokens, targets)
        tape.gradient(loss, model.adapters["first"].weights.values())
    shapes = [x.label.split()[2].split("x")[:2] for x in recording.launches if x.label.startswith("MatMul TN")]
    assert len(shapes) == len(model.adapters["first"].weights)
    assert all("3" in shape for shape in shapes)


def test_mistakes_name_their_cause(cpu):
    model, _ = adapted(CONFIG)
    model.detach()
    for mistake, message in [
        (lambda: LoraConfig(rank=0), "rank"),
        (lambda: LoraConfig(alpha=float("nan")), "alpha"),
        (lambda: LoraConfig(targets=()), "globs"),
        (lambda: model.add_lora("first", LoraConfig()), "already"),
        (lambda: model.add_lora("other", LoraConfig(targets=("q_proj",))), r"no matrix.*blocks\.\*\.qkv"),
        (lambda: model.add_lora("other", LoraConfig(), {}), "no value for"),
        (lambda: model.add_lora("other", LoraConfig(), model.adapters["first"].weights.numpy()), "shape"),
        (lambda: model.attach("other"), "It has first"),
        (model.merge, "attach"),
    ]:
        with pytest.raises(ng.UserError, match=message):
            mistake()
