"""Weights and logits above the binding limit, on a device whose limit is lowered to keep them small."""

from dataclasses import replace

import numpy as np
import pytest
from numpy.testing import assert_array_equal
from support import F32_MODEL, PACKED_MODEL, random_model, random_weights, random_windows, relative_error

import nanogpt_gpu as ng
from nanogpt_gpu import ops
from nanogpt_gpu.checks.cases import case, w, x
from nanogpt_gpu.checks.compare import check_case
from nanogpt_gpu.errors import OutOfMemory
from nanogpt_gpu.lora import LoraConfig
from nanogpt_gpu.ops.shards import Sharded
from nanogpt_gpu.optim import Optimizer, Setting
from nanogpt_gpu.weights import Weights

LIMIT = 32 << 10  # the optimizer's log takes this much
UNTIED = ng.GPTConfig(vocab_size=451, block_size=13, n_layer=1, n_head=3, n_embd=24, logit_softcap=3.0)
TIED = replace(UNTIED, tied_head=True, logit_softcap=None)
WINDOWS = random_windows(config=UNTIED)
TOKENS, TARGETS = WINDOWS[:, :-1], WINDOWS[:, 1:]
heads = pytest.mark.parametrize(("config", "packed"), [(UNTIED, True), (TIED, False)], ids=["untied", "tied"])


@pytest.fixture
def small(gpu, monkeypatch):
    monkeypatch.setattr(gpu, "limits", replace(gpu.limits, binding_bytes=LIMIT))
    return gpu


@heads
def test_logits_scores_and_decoding(config, packed, small, cpu):
    model, reference = (random_model(packed, config, device) for device in (small, cpu))
    tolerance = PACKED_MODEL if packed else F32_MODEL
    tokens, targets = (ng.tensor(ids, device=small) for ids in (TOKENS, TARGETS))
    logits, expected = model(tokens), reference(ng.tensor(TOKENS)).numpy()
    assert all(isinstance(x, Sharded) for x in (logits, model.weights["embedding"]))
    assert relative_error(logits, expected) < tolerance

    loss, guesses = model.score(tokens, targets)
    assert relative_error(loss, reference.loss(ng.tensor(TOKENS), ng.tensor(TARGETS))) < tolerance
    assert_array_equal(guesses, logits.numpy().argmax(-1))

    first = model(tokens[:, :1], cache=model.new_cache(len(TOKENS)), past_len=ng.tensor(0, device=small))
    assert relative_error(first, expected[:, :1]) < tolerance
    with pytest.raises(OutOfMemory, match="bind"):
        logits[:, -1]


@heads
def test_a_replayed_step_with_accumulation(config, packed, small, cpu):
    def trained(device):
        model = random_model(packed, config, device)
        optimizer = Optimizer(model.weights, dict.fromkeys(model.weights, Setting(1e-2)))

        def learn(tokens, targets, rate):
            for add in (False, True):
                with ng.Tape() as tape:
                    loss = model.loss(tokens, targets)
                optimizer.gather(tape, loss, add=add)
            optimizer.apply(loss, rate)

        ng.replay(learn, device=device)(TOKENS, TARGETS, np.array(1.0))
        return {name: x.numpy() for name, x in (optimizer.gradients | optimizer.state).items()}, model.weights.numpy()

    (actual, weights), (expected, _) = trained(small), trained(cpu)
    assert actual.keys() == expected.keys()
    for name in expected:
        assert relative_error(actual[name], expected[name]) < (PACKED_MODEL if packed else F32_MODEL), name
    for name, before in random_weights(config).items():  # Adam's first step is the rate, against the gradient's sign
        clear = np.abs(actual[name]) > 1e-4
        assert relative_error((before - weights[name])[clear], 1e-2 * np.sign(actual[name])[clear]) < 1e-3, name


def test_an_adapter_on_a_sharded_matrix_merges(small):
    model, config = random_model(config=TIED), LoraConfig(2, targets=("embedding",))
    rng = np.random.default_rng(0)
    model.add_lora("a", config, {name: rng.normal(0, 0.1, s) for name, s in config.weight_shapes(TIED).items()})
    plain = model(ng.tensor(TOKENS)).numpy()
    model.attach("a")
    attached = model(ng.tensor(TOKENS)).numpy()
    model.merge()
    assert relative_error(plain, attached) > 0.01
    assert relative_error(model(ng.tensor(TOKENS)), attached) < F32_MODEL


def test_the_blocks_matrices_may_be_sharded_too(small, cpu):
    config = ng.GPTConfig(19, 5, 1, 2, 80, n_hidden=136, bias="all", activation="gelu", dropout=0.2)

    def gradients(device):
        model, windows = random_model(config=config, device=device), random_windows(config=config)
        with ng.Tape() as tape:
            loss = model.loss(*(ng.tensor(ids, device=device) for ids in (windows[:, :-1], windows[:, 1:], [1, 2])))
        return tape.gradient(loss, model.weights.values())

    actual = gradients(small)
    assert sum(isinstance(x, Sharded) for x in actual) == 3
    for gradient, expected in zip(actual, gradients(cpu), strict=True):
        assert relative_error(gradient, expected) < F32_MODEL


def test_values_go_in_and_out_whole(small, rng):
    first, second = rng.standard_normal((2, 1100, 21), np.float32)
    weights = Weights({"before": first[0], "w": first, "after": first[1]}, small, packed_f16=True)
    assert len(weights["w"].shards) > 2
    assert_array_equal(weights.numpy()["w"], first)
    version = weights["w"].version
    weights["w"].assign(second)
    assert weights["w"].version > version
    assert_array_equal(weights["w"], second)
    assert_array_equal(weights["w"].packed_copy, np.float16(second))
    assert_array_equal(weights["after"], first[1])
    with pytest.raises(ng.UserError, match="adamw"):
        Optimizer(weights, {"w": Setting(1e-2, rule="muon")})


def test_the_largest_head_fits_the_smallest_workgroup_memory(gpu, monkeypatch):
    monkeypatch.setattr(gpu, "limits", replace(gpu.limits, workgroup_bytes=16 << 10))
    check_case(case("attention", ops.attention, x(1, 2, 11, 256), w(1, 1, 19, 256), w(1, 1, 19, 256)), gpu, False)
