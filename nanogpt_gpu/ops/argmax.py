"""The place of each row's largest element."""

from nanogpt_gpu.ops.arguments import mismatch, require_floats
from nanogpt_gpu.ops.sampling import likeliest
from nanogpt_gpu.ops.shapes import concat, reshape
from nanogpt_gpu.ops.shards import shards_of
from nanogpt_gpu.tensors import Tensor


def argmax(x: Tensor) -> Tensor:
    """(..., V) gives integers (...). A row whose largest element is not finite gives -1."""
    require_floats("argmax", x)
    if not x.ndim:
        raise mismatch("argmax", "x needs an axis", x=x)
    parts = [likeliest(shard, x.width) for shard in shards_of(x).values()]
    return reshape(concat(parts) if parts[1:] else parts[0], x.shape[:-1])
