"""The ops. Each module shows a public function with its gradient, its NumPy twin and its WGSL launch."""

from nanogpt_gpu.ops.argmax import argmax
from nanogpt_gpu.ops.arithmetic import add, divide, multiply, power, scaled_add, subtract
from nanogpt_gpu.ops.attention import attention
from nanogpt_gpu.ops.attention.kv_cache import KVCache
from nanogpt_gpu.ops.cross_entropy import cross_entropy, scatter_sub
from nanogpt_gpu.ops.dropout import Dropout, drop_sequences, dropout, manual_seed
from nanogpt_gpu.ops.elementwise import assign, copy
from nanogpt_gpu.ops.embedding import embedding
from nanogpt_gpu.ops.gating import gated_silu, softcap
from nanogpt_gpu.ops.matmul import linear, matmul, mlp
from nanogpt_gpu.ops.matmul.operands import Affine, LowRank, Normed
from nanogpt_gpu.ops.pack16 import pack16, unpack16
from nanogpt_gpu.ops.qkv import qkv
from nanogpt_gpu.ops.reduction import reduce_max, reduce_mean, reduce_sum
from nanogpt_gpu.ops.repeating import repeat
from nanogpt_gpu.ops.rms_norm import layer_norm, rms_norm, rms_norm_grad
from nanogpt_gpu.ops.rope import rope, rope_qk
from nanogpt_gpu.ops.rope_cache import RopeCache
from nanogpt_gpu.ops.sampling import sample
from nanogpt_gpu.ops.shapes import broadcast_to, concat, index, reshape, transpose
from nanogpt_gpu.ops.softmax import softmax
from nanogpt_gpu.ops.unary import exp, gelu, log, relu, relu2, silu, sqrt, tanh

__all__ = [
    "Affine", "Dropout", "KVCache", "LowRank", "Normed", "RopeCache", "add", "argmax", "assign", "attention",
    "broadcast_to", "concat", "copy", "cross_entropy", "divide", "drop_sequences", "dropout", "embedding", "exp",
    "gated_silu", "gelu", "index", "layer_norm", "linear", "log", "manual_seed", "matmul", "mlp", "multiply",
    "pack16", "power", "qkv", "reduce_max", "reduce_mean", "reduce_sum", "relu", "relu2", "repeat", "reshape",
    "rms_norm", "rms_norm_grad", "rope", "rope_qk", "sample", "scaled_add", "scatter_sub", "silu", "softcap",
    "softmax", "sqrt", "subtract", "tanh", "transpose", "unpack16",
]  # fmt: skip
