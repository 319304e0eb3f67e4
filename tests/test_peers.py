"""The whole model and AdamW against PyTorch, and the position schemes against transformers."""

import numpy as np
import pytest
from support import (
    CONFIG,
    F32_MODEL,
    F32_OP,
    PACKED_MODEL,
    loss_and_gradients,
    random_model,
    random_weights,
    random_windows,
    relative_error,
)

import nanogpt_gpu as ng
from nanogpt_gpu.ops.attention import alibi_slopes
from nanogpt_gpu.optim import Optimizer, Schedule, Setting

pytestmark = pytest.mark.peers

CONFIGS = {
    "small": CONFIG,
    "odd": ng.GPTConfig(vocab_size=65, block_size=37, n_layer=2, n_head=3, n_embd=75),
    "several tiles": ng.GPTConfig(vocab_size=131, block_size=150, n_layer=3, n_head=2, n_embd=128),
}


@pytest.fixture
def torch():
    import torch  # here, so that collecting the other tests does not need it

    return torch


def reference_model(config):
    from torch_model import TorchGPT

    return TorchGPT(config).load_weights(random_weights(config)).double()


@pytest.mark.parametrize(("packed", "tolerance"), [(False, F32_MODEL), (True, PACKED_MODEL)], ids=["f32", "packed"])
@pytest.mark.parametrize("config", CONFIGS.values(), ids=CONFIGS)
def test_logits_and_every_gradient_match(config, packed, tolerance, device, torch):
    windows = random_windows(config=config)
    tokens, targets = windows[:, :-1], windows[:, 1:].copy()
    targets[0, :3] = -1
    model, reference = random_model(packed, config), reference_model(config)

    logits = reference(torch.tensor(tokens)).detach().numpy()
    assert relative_error(model(ng.tensor(tokens)), logits) < tolerance

    expected_loss = reference(torch.tensor(tokens), torch.tensor(targets))
    expected_loss.backward()
    expected = reference.arrays(gradients=True)
    loss, gradients = loss_and_gradients(model, ng.tensor(tokens), ng.tensor(targets))
    assert relative_error(loss, expected_loss.item()) < tolerance
    assert gradients.keys() == expected.keys()
    for name, gradient in gradients.items():
        assert expected[name].any(), name
        assert relative_error(gradient, expected[name]) < tolerance, name


def test_twenty_adamw_steps_end_at_the_same_weights(device, torch):
    config, betas, clip, schedule = CONFIGS["odd"], (0.9, 0.99), 1.0, Schedule(steps=20, warmup=4)
    model, reference, start = random_model(config=config), reference_model(config), random_weights(config)
    settings = dict.fromkeys(start, Setting(2e-3, 0.5)) | {"embedding": Setting(1e-2), "head": Setting(4e-3, 0.1)}

    optimizer = Optimizer(model.weights, settings, betas=betas, grad_clip=clip)
    groups = [
        {"params": [reference.get_parameter(f"{name}.weight")], "lr": s.learning_rate, "weight_decay": s.weight_decay}
        for name, s in settings.items()
    ]
    adamw = torch.optim.AdamW(groups, betas=betas)
    scheduler = torch.optim.lr_scheduler.LambdaLR(adamw, schedule)

    @ng.replay
    def learn(tokens, targets, rate):
        with ng.Tape() as tape:
            loss = model.loss(tokens, targets)
        optimizer.step(tape, loss, rate)

    norms = []
    for step in range(schedule.steps):
        windows = random_windows(step, config)
        learn(windows[:, :-1], windows[:, 1:], np.array(schedule(step)))
        adamw.zero_grad()
        reference(torch.tensor(windows[:, :-1]), torch.tensor(windows[:, 1:])).backward()
        norms.append(torch.nn.utils.clip_grad_norm_(reference.parameters(), clip).item())
        adamw.step()
        scheduler.step()

    assert max(norms) > clip, "no step was clipped"
    actual = model.weights.numpy()
    for name, expected in reference.arrays().items():
        assert relative_error(actual[name], expected) < F32_MODEL, name
        # The weights move by about a tenth of their size, so the same error is ten times the share of that.
        assert relative_error(actual[name] - start[name], expected - start[name]) < 10 * F32_MODEL, name


@pytest.mark.parametrize(
    "scaling",
    [
        {"rope_type": "linear", "factor": 3.0},
        {"rope_type": "dynamic", "factor": 3.0},
        {"rope_type": "yarn", "factor": 4.0},
        {"rope_type": "yarn", "factor": 4.0, "beta_fast": 3.0, "beta_slow": 0.5, "truncate": False},
        {"rope_type": "yarn", "factor": 4.0, "mscale": 0.7, "mscale_all_dim": 2.0},
        {"rope_type": "yarn", "factor": 4.0, "attention_factor": 1.5},
        {"rope_type": "llama3", "factor": 8.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0},
    ],
    ids=lambda scaling: " ".join(map(str, scaling.values())),
)
def test_scaled_rope_matches_transformers(scaling, device, torch, rng):
    from transformers.models.llama import modeling_llama as llama

    parameters = {**scaling, "rope_theta": 500.0, "original_max_position_embeddings": 64}
    longest = 64 if scaling["rope_type"] == "dynamic" else 256  # there, it is the trained length
    config = llama.LlamaConfig(head_dim=32, max_position_embeddings=longest, rope_parameters=dict(parameters))
    reference, cache = llama.LlamaRotaryEmbedding(config), ng.RopeCache(32, 256, scaling=parameters)
    for past, time in [(0, 50), (50, 40), (200, 1)]:
        x = torch.tensor(rng.standard_normal((1, 2, time, 32), np.float32))
        expected, _ = llama.apply_rotary_pos_emb(x, x, *reference(x, torch.arange(past, past + time)[None]))
        actual = ng.ops.rope(ng.tensor(x.numpy()), cache, past, interleaved=False)
        assert relative_error(actual, expected) < F32_OP


@pytest.mark.parametrize("heads", [1, 8, 12])
def test_alibi_slopes_match_bloom(heads, torch):
    from transformers.models.bloom.modeling_bloom import build_alibi_tensor

    assert (
        relative_error(alibi_slopes(heads), build_alibi_tensor(torch.ones(1, 2), heads, torch.float32)[:, 0, 1])
        < F32_OP
    )
