"""The place of each row's largest element."""

from nanogpt_gpu.ops.arguments import mismatch, require_floats
from nanogpt_gpu.ops.sampling import sample
from nanogpt_gpu.ops.shapes import concat, reshape
from nanogpt_gpu.ops.shards import shards_of
from nanogpt_gpu.tensors import I32, Tensor, empty


def argmax(x: Tensor) -> Tensor:
    """(..., V) gives integers (...). A row whose largest element is not finite gives -1."""
    require_floats("argmax", x)
    if not x.ndim:
        raise mismatch("argmax", "x needs an axis", x=x)
    seed = empty((2,), x.device, I32).filled(0)  # an upload would cost a submit
    parts = [sample(shard, seed, temperature=0) for shard in shards_of(x).values()]
    return reshape(concat(parts) if parts[1:] else parts[0], x.shape[:-1])
