"""What packing does to a value. The NumPy backend keeps packed tensors in f32, rounded by this."""

import numpy as np

from nanogpt_gpu.blocks import blockwise

SIGN, EXPONENT = np.uint32(0x80000000), np.uint32(0x7F800000)  # the bits of an f32 that hold them
FEW = 1 << 11  # elements, up to which one call beats several


def rounded_to_f16(values: np.ndarray) -> np.ndarray:
    """`values.astype(np.float16)` as f32. NumPy's own cast is slower, and 40 times so on values near zero."""
    if isinstance(values, np.ndarray) and values.size > FEW and 0 in values.strides:  # what is broadcast, only once
        distinct = values[tuple(slice(None if stride else 1) for stride in values.strides)]
        return np.broadcast_to(rounded_to_f16(distinct.copy()), values.shape)
    x = np.asarray(values, np.float32, order="C")
    with np.errstate(over="ignore", invalid="ignore"):
        y: np.ndarray = x.astype(np.float16).astype(np.float32) if x.size <= FEW else blockwise(_by_adding, x)
    return y


def _by_adding(x: np.ndarray) -> np.ndarray:
    """Adding a number 13 bits larger than x pushes out the 13 bits that f32 has more than f16."""
    bits = x.view(np.uint32) & EXPONENT
    larger = bits.view(np.float32)
    larger.clip(2.0**-14, 2.0**16, out=larger)
    larger *= 1.5 * 2**13
    y: np.ndarray = x + larger
    y -= larger
    y *= 2.0**112  # what passes f16's range now passes f32's
    y *= 2.0**-112
    y.view(np.uint32)[...] |= np.bitwise_and(x.view(np.uint32), SIGN, out=bits)  # a zero has lost its sign
    return y
