"""`ng.inspect`: looking inside a model, a tape or an op.

Each result holds arrays. Those that are better seen have `plot()`, and in a notebook they draw themselves.
"""

from nanogpt_gpu.inspection.activations import attention, embeddings, hidden_states, logit_lens, next_tokens
from nanogpt_gpu.inspection.graph import graph, tape_svg
from nanogpt_gpu.inspection.kernels import wgsl
from nanogpt_gpu.inspection.pictures import figure, visible
from nanogpt_gpu.inspection.statistics import gradient_stats, memory, stats, weight_stats

__all__ = [
    "attention", "embeddings", "figure", "gradient_stats", "graph", "hidden_states", "logit_lens", "memory",
    "next_tokens", "stats", "tape_svg", "visible", "weight_stats", "wgsl",
]  # fmt: skip
