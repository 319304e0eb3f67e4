"""ng.inspect and ng.debug: the arrays against the model's own results, and labels that stay text."""

import gc
import warnings
import weakref
from dataclasses import replace
from xml.etree import ElementTree

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from support import CONFIG, F32_MODEL, loss_and_gradients, random_model, relative_error, softmax

import nanogpt_gpu as ng
from nanogpt_gpu import ops, registry
from nanogpt_gpu.config import ARCHITECTURES
from nanogpt_gpu.data.tokenizers.characters import CharTokenizer
from nanogpt_gpu.inspection.pictures import png

TEXT = "$a$ \n<中\\\x00_^"
TOKENIZER = CharTokenizer("".join(sorted(set(TEXT + "bcdefghij"))))
IDS = TOKENIZER.encode(TEXT)
CONFIGS = {
    "default": CONFIG,
    "gpt2": replace(CONFIG, **ARCHITECTURES["gpt2"]),
    "grouped, ALiBi, window": replace(CONFIG, n_head=4, n_kv_head=2, position="alibi", window=3, window_layers=[1]),
}
configs = pytest.mark.parametrize("config", CONFIGS.values(), ids=CONFIGS)


def model_of(config=CONFIG):
    return ng.LanguageModel(random_model(config=config), TOKENIZER)


@configs
def test_attention_maps_are_the_weights_that_the_kernel_used(config, device):
    model, calls = model_of(config), []
    maps = ng.inspect.attention(model, TEXT)
    assert maps.tokens == list(TEXT)
    assert np.shape(maps) == (config.n_layer, config.n_head, len(IDS), len(IDS))

    with registry.watching(
        lambda name, outputs, inputs, _: name == "Attention" and calls.append((outputs[0], inputs[2]))
    ):
        model.logits([IDS])
    for weights, (y, v) in zip(maps.values, calls, strict=True):
        mixed = weights @ v.numpy()[0].repeat(config.n_head // config.kv_heads, 0)
        assert relative_error(y.numpy()[0], mixed if y.ndim == 4 else np.concatenate(mixed, -1)) < F32_MODEL


@configs
def test_the_last_stage_of_the_lens_is_the_models_prediction(config, device):
    model = model_of(config)
    expected = softmax(model.logits([IDS]).numpy()[0].astype(np.float64))
    lens = ng.inspect.logit_lens(model, TEXT, top=3)
    assert lens.values.shape == (config.n_layer + 1, len(IDS), 3)
    assert_array_equal(lens.ids[-1], np.argsort(-expected)[:, :3])
    assert relative_error(lens.values[-1], -np.sort(-expected)[:, :3]) < F32_MODEL
    guesses = ng.inspect.next_tokens(model, TEXT)
    assert relative_error(guesses, expected[-1]) < F32_MODEL
    assert guesses.top(1)[0][0] == model.generate(TEXT, 1, temperature=0)


def test_hidden_states_follow_a_subclass(cpu):
    class Doubling(ng.GPT):
        def block(self, x, layer, call):
            return x * 2

    states = ng.inspect.hidden_states(Doubling(CONFIG), IDS).values
    assert_array_equal(states, [states[0], 2 * states[0], 4 * states[0]])
    with pytest.raises(ng.UserError, match=r"never calls ops\.attention"):
        ng.inspect.attention(Doubling(CONFIG), IDS)


def test_embeddings_are_unit_vectors_that_depend_only_on_their_text(cpu):
    model = model_of()
    both = ng.inspect.embeddings(model, ["abc", TEXT])
    assert_allclose(np.diag(both.similarity), 1, 1e-6)
    assert both.similarity[0, 1] < 0.99
    assert_array_equal(ng.inspect.embeddings(model, "abc").values[0], both.values[0])
    last = ng.inspect.hidden_states(model, "abc").values[1, -1]
    assert relative_error(ng.inspect.embeddings(model, "abc", 1, "last").values[0], last / np.linalg.norm(last)) < 1e-6


def test_statistics(cpu):
    row = ng.inspect.stats({"x": ng.tensor([3.0, -4.0, 0.0, np.nan])})["x"]
    assert row == pytest.approx({"mean": -1 / 3, "rms": 5 / 3**0.5, "largest": 4, "zeros": 0.25, "not finite": 0.25})
    model = model_of()
    _, gradients = loss_and_gradients(model.gpt, ng.tensor([IDS[:-1]]), ng.tensor([IDS[1:]]))
    assert relative_error(ng.inspect.gradient_stats(model, TEXT).values, ng.inspect.stats(gradients).values) < F32_MODEL
    model.gpt.add_lora("mine", ng.LoraConfig(rank=2))
    model.gpt.attach("mine")
    assert ng.inspect.weight_stats(model)["blocks.0.qkv.b"]["zeros"] == 1


def test_memory_follows_tensors(device):
    before = ng.inspect.memory().in_use
    x = ng.tensor(np.zeros((1024, 256)))
    assert ng.inspect.memory().in_use - before == 1 << 20
    del x
    assert ng.inspect.memory().in_use == before


RESULTS = {
    "attention": ng.inspect.attention,
    "hidden_states": ng.inspect.hidden_states,
    "logit_lens": ng.inspect.logit_lens,
    "next_tokens": ng.inspect.next_tokens,
    "embeddings": lambda model, text: ng.inspect.embeddings(model, [text, "$_$", "$a^$"]),
    "gradient_stats": ng.inspect.gradient_stats,
}


@pytest.mark.parametrize("name", RESULTS)
def test_a_plot_draws_any_token_and_is_freed(name, cpu):
    result = RESULTS[name](model_of(), TEXT)
    with warnings.catch_warnings(action="error"):  # a missing glyph, or labels that leave no room, are warnings
        picture = result.plot()
        assert png(picture).startswith(b"\x89PNG")
    assert picture.axes[0].get_xlabel()
    assert "\n" not in repr(result) or name == "gradient_stats"
    picture = weakref.ref(picture)
    gc.collect()
    assert picture() is None


def test_labels_show_what_cannot_be_seen(cpu):
    assert [ng.inspect.visible(text) for text in (" the cat ", "\n", "\x00", "é$", "")] == [
        *("␣the cat␣", "\\n", "\\x00", "é$", "∅")
    ]
    assert ng.inspect.visible("中") in ("中", "\\u4e2d")
    assert len(ng.inspect.visible("x" * 1000)) == 24


def test_the_graph_shows_ops_and_names_as_text(cpu):
    x, w = ng.tensor(np.ones((2, 3))), ng.tensor(np.ones((3, 3)))
    with ng.Tape() as tape:
        y = ops.gelu(x @ w)
        ops.exp(y + 1.5) * y
    svg = ElementTree.fromstring(ng.inspect.graph(tape, {"<b>&\x00": w, "y": y}))
    texts = [element.text for element in svg.findall("{*}text")]
    assert [text for text in texts if text.isalpha()] == ["matmul", "gelu", "add", "exp", "multiply"]
    assert {"<b>&\\x00 (3, 3)", "→ y (2, 3)", "1.5"} <= set(texts)
    assert len(svg.findall("{*}polygon")) == 7  # five between ops, and two from inputs


def test_the_graph_of_a_long_tape_is_cut(cpu):
    x = ng.tensor(1.0)
    with ng.Tape() as tape:
        for _ in range(1000):
            x = x + x
    assert "and 700 more ops" in ng.inspect.graph(tape)
    assert "an empty tape" in ng.inspect.graph(ng.Tape())


def test_wgsl_is_the_source_for_these_arguments_and_runs_nothing(gpu):
    x = ng.tensor([1.0, 2.0])
    assert "gelu_gate(x)" in ng.inspect.wgsl(ops.gelu, x)
    assert "pack_quad(v)" not in ng.inspect.wgsl(ops.rms_norm, x)
    assert "y_data[i] = pack_quad(v)" in ng.inspect.wgsl(ops.rms_norm, ops.pack16(x))
    ng.inspect.wgsl(x.assign, 0.0)
    assert_array_equal(x, [1, 2])


@pytest.mark.parametrize("replayed", [False, True])
def test_debug_names_the_first_op_that_makes_a_nan(replayed, device):
    def function(x):
        big = ops.exp(ops.pack16(x))
        return ops.gelu(big * ops.relu(-x))

    function = ng.replay(function) if replayed else function
    x = ng.tensor([1.0, 20.0])
    assert np.isnan(function(x).numpy()[1])
    with (
        pytest.raises(ng.UserError, match=r"(?s)^multiply gave nan at element \(1,\).*was exp, whose result is packed"),
        ng.debug(),
    ):
        function(x)
    with pytest.raises(ng.UserError, match=r"^exp gave inf"), ng.debug(infinities=True):
        function(x)
    assert not registry.watchers


def test_debug_covers_the_backward_pass_and_tells_a_nan_that_came_in(cpu):
    x = ng.tensor([0.0, 4.0])
    with ng.Tape() as tape:
        y = ops.sqrt(x) * x
    with pytest.raises(ng.UserError, match=r"^sqrt gradient gave nan"), ng.debug():
        tape.gradient(y, [x])
    with pytest.raises(ng.UserError, match="It was given a NaN"), ng.debug():
        ng.tensor([np.nan]) + 1


def test_debug_finds_nothing_in_a_sound_run(device, tmp_path):
    shape = {"n_layer": 1, "n_head": 2, "n_embd": 16, "block_size": 12, "batch_size": 3}
    (tmp_path / "text.txt").write_text("the cat sat on the mat. " * 40)
    with ng.debug():
        run = ng.train(tmp_path / "text.txt", out_dir=tmp_path / "run", max_iters=2, precision="f32", **shape)
        assert len(run.model.generate("the", 3)) == 3


@pytest.mark.parametrize(
    ("mistake", "message"),
    [
        (lambda model: ng.inspect.attention("runs/one", "a"), "Give a model"),
        (lambda model: ng.inspect.attention(model.gpt, "a"), "no tokenizer"),
        (lambda model: ng.inspect.attention(model, [IDS]), "one text"),
        (lambda model: ng.inspect.attention(model, "a" * 13), "at most 12 tokens"),
        (lambda model: ng.inspect.attention(model, "a").plot(layer=2), "layers 0 to 1"),
        (lambda model: ng.inspect.embeddings(model, ["a"], layer=3), "a layer from 0 to 2"),
        (lambda model: ng.inspect.next_tokens(model, "a", temperature=0), "above 0"),
        (lambda model: ng.inspect.gradient_stats(model, "a"), "two tokens"),
        (lambda model: ng.inspect.wgsl(ops.gelu, ng.tensor(1.0)), "no WGSL"),
    ],
)
def test_misuse_is_explained(mistake, message, cpu):
    with pytest.raises(ng.UserError, match=message):
        mistake(model_of())
