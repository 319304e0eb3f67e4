"""A language model's loss with the logits of only one sequence in memory at a time."""

from collections.abc import Callable

from nanogpt_gpu.checkpointing import checkpoint
from nanogpt_gpu.ops.cross_entropy import cross_entropy
from nanogpt_gpu.ops.unary import relu
from nanogpt_gpu.tensors import Tensor


def loss_by_sequence(unembed: Callable[[Tensor], Tensor], x: Tensor, labels: Tensor, label_smoothing: float) -> Tensor:
    """`cross_entropy(unembed(x), labels)` for `x` (B, T, C). The backward pass makes the logits again."""

    @checkpoint
    def loss_of(i: int) -> Tensor:
        return cross_entropy(unembed(x[i : i + 1]), labels[i : i + 1], label_smoothing=label_smoothing)

    counts = (1 - relu(labels * -1.0)).sum(1)  # of the labels that are not -1
    total = counts.sum()
    shares = counts / (total + relu(1 - total))  # all zero, if none counts
    return sum((loss_of(i) * shares[i] for i in range(1, len(x))), start=loss_of(0) * shares[0])
