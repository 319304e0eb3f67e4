"""What several test files share. One model shape serves them all, since each new one compiles new WGSL."""

import numpy as np

import nanogpt_gpu as ng

CONFIG = ng.GPTConfig(vocab_size=19, block_size=12, n_layer=2, n_head=2, n_embd=16)
BATCH = 3

# Limits on `relative_error`. f32 rounds at 6e-8, and a GPU's exp and log may be off by some hundred times that.
F32_OP = 2e-5
# A whole model chains about a hundred such ops. Packed, each rounds at 5e-4, and a ReLU near zero may flip.
F32_MODEL, PACKED_MODEL = 1e-4, 2e-2


def relative_error(actual, expected):
    """The norm of the difference, as a share of the norm of `expected`. NaN passes no comparison."""
    actual, expected = np.asarray(actual, np.float64), np.asarray(expected, np.float64)
    assert actual.shape == expected.shape
    return np.linalg.norm(actual - expected) / np.linalg.norm(expected)


def random_weights(config=CONFIG, seed=0):
    """A fresh model has zero logits and mostly zero gradients, which any code would reproduce."""
    rng = np.random.default_rng(seed)
    return {
        name: (rng.standard_normal(shape) * (1 if name == "embedding" else shape[0] ** -0.5)).astype(np.float32)
        for name, shape in config.weight_shapes().items()
    }


def random_model(packed=False, config=CONFIG, device=None):
    return ng.GPT(config, random_weights(config), packed_f16=packed, device=device)


def random_windows(seed=0, config=CONFIG, batch=BATCH):
    """(B, T + 1) token ids: inputs and, one later, targets."""
    return np.random.default_rng(seed).integers(config.vocab_size, size=(batch, config.block_size + 1))


def loss_and_gradients(model, tokens, targets, seed=None):
    with ng.Tape() as tape:
        loss = model.loss(tokens, targets, seed)
    return loss, dict(zip(model.weights, tape.gradient(loss, list(model.weights.values())), strict=True))


def softmax(x):
    exponentials = np.exp(x - x.max(-1, keepdims=True))
    return exponentials / exponentials.sum(-1, keepdims=True)


LINE = "the café is by an old mill\n"
TEXT = LINE * 40
SHAPE = {name: getattr(CONFIG, name) for name in ("n_layer", "n_head", "n_embd", "block_size")} | {"batch_size": BATCH}
TRAIN = "train text.txt --device cpu " + " ".join(f"--{name}={value}" for name, value in SHAPE.items())
