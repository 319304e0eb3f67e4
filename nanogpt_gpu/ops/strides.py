"""Index arithmetic that the broadcasting and copying kernels share."""

from nanogpt_gpu.tensors import Shape, padded


def stored_strides(shape: Shape, rank: int) -> list[int]:
    """The elements between neighbours along each of `rank` axes. An axis that broadcasts has stride 0."""
    shape = (1,) * (rank - len(shape)) + shape
    strides, stride = [0] * rank, 1
    for axis in reversed(range(rank)):
        strides[axis] = stride if shape[axis] > 1 else 0
        stride *= padded(shape[axis]) if axis == rank - 1 else shape[axis]
    return strides


def numbered(name: str, values: list[int] | Shape) -> dict[str, int]:
    """Params `name0`, `name1`, ... A negative value wraps, as the u32 sums that use it do."""
    return {f"{name}{i}": value % 2**32 for i, value in enumerate(values)}
