"""An MLP that tells three spirals apart, with a hand-written training loop."""

import numpy as np

import nanogpt_gpu as ng

rng = np.random.default_rng(0)
labels, radius = rng.integers(3, size=1024), rng.uniform(0.1, 1, 1024)
angle = 2 * np.pi * labels / 3 + 4 * radius + rng.normal(0, 0.15, 1024)
points = 3 * radius[:, None] * np.stack([np.cos(angle), np.sin(angle)], 1)
weights = w1, b1, w2, b2 = [ng.tensor(rng.normal(0, 0.3, shape)) for shape in [(2, 64), 64, (64, 3), 3]]


def logits(x):
    return ng.ops.relu(x @ w1 + b1) @ w2 + b2


def step(x, y):
    with ng.Tape() as tape:
        loss = ng.ops.cross_entropy(logits(x), y)
    for w, dw in zip(weights, tape.gradient(loss, weights), strict=True):
        w.assign(w - 0.3 * dw)
    return loss


fast_step = ng.replay(step)
for batch in rng.integers(1024, size=(500, 64)):
    loss = fast_step(points[batch], labels[batch])
accuracy = np.mean(logits(ng.tensor(points)).numpy().argmax(1) == labels)
print(f"loss {loss:.3f}, accuracy {accuracy:.1%}")
