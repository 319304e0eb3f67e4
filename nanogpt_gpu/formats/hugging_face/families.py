"""The architectures of transformers that our GPT can be, and what their config.json may say."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from nanogpt_gpu.config import ARCHITECTURES

ATTENTION, MLP = ("qkv", "out"), ("gate", "up", "down")


@dataclass(frozen=True)
class Family:
    title: str  # what its classes' names start with
    fixed: Mapping[str, Any]  # fields of GPTConfig that its code settles
    fields: Mapping[str, str]  # config.json's name for each field of GPTConfig that it lets vary
    defaults: Mapping[str, Any]  # for what config.json leaves out
    modules: Mapping[str, str]  # its name for each of our weights; a block's start with {block}
    biases: tuple[str, ...] = ()  # the matrices that always have one
    bias_switches: Mapping[str, tuple[str, ...]] = field(default_factory=dict)
    body: str = "model."  # the prefix of every tensor but the head
    block: str = "layers"
    transposed: bool = True  # matrices are (out, in)
    windows: str = "none"  # or "all", or "some" of the layers


_FIELDS = {
    "vocab_size": "vocab_size",
    "block_size": "max_position_embeddings",
    "n_layer": "num_hidden_layers",
    "n_head": "num_attention_heads",
    "n_kv_head": "num_key_value_heads",
    "head_dim": "head_dim",
    "n_embd": "hidden_size",
    "n_hidden": "intermediate_size",
    "activation": "hidden_act",
    "norm_eps": "rms_norm_eps",
    "attention_dropout": "attention_dropout",
    "tied_head": "tie_word_embeddings",
}
_ATTENTION_MODULES = {
    "embedding": "embed_tokens",
    "qkv": "{block}.self_attn.q_proj {block}.self_attn.k_proj {block}.self_attn.v_proj",
    "out": "{block}.self_attn.o_proj",
}
_LLAMA: dict[str, Any] = {
    "fixed": ARCHITECTURES["llama"],
    "fields": _FIELDS,
    "modules": {
        **_ATTENTION_MODULES,
        **{kind: f"{{block}}.mlp.{kind}_proj" for kind in MLP},
        "attention": "{block}.input_layernorm",
        "mlp": "{block}.post_attention_layernorm",
        "q": "{block}.self_attn.q_norm",
        "k": "{block}.self_attn.k_norm",
        "final": "norm",
    },
}
_DEFAULTS = {"rms_norm_eps": 1e-6, "max_position_embeddings": 2048}
_QWEN = {**_DEFAULTS, "max_position_embeddings": 32768, "num_key_value_heads": 32, "sliding_window": 4096}

FAMILIES = {
    "nanochat": Family(
        "NanoChat",
        fixed={},
        fields={**_FIELDS, "logit_softcap": "final_logit_softcapping"},
        defaults={**_DEFAULTS, "final_logit_softcapping": 15.0},
        modules={**_ATTENTION_MODULES, "up": "{block}.mlp.fc1", "down": "{block}.mlp.fc2"},
        bias_switches={"attention_bias": ATTENTION},
    ),
    "gpt2": Family(
        "GPT2",
        fixed=ARCHITECTURES["gpt2"],
        fields={
            **{name: name for name in ("vocab_size", "n_layer", "n_head", "n_embd")},
            "block_size": "n_positions",
            "n_hidden": "n_inner",
            "activation": "activation_function",
            "norm_eps": "layer_norm_epsilon",
            "dropout": "resid_pdrop",
            "attention_dropout": "attn_pdrop",
            "tied_head": "tie_word_embeddings",
        },
        defaults={"n_positions": 1024},
        modules={
            "embedding": "wte",
            "positions": "wpe",
            "attention": "{block}.ln_1",
            "qkv": "{block}.attn.c_attn",
            "out": "{block}.attn.c_proj",
            "mlp": "{block}.ln_2",
            "up": "{block}.mlp.c_fc",
            "down": "{block}.mlp.c_proj",
            "final": "ln_f",
        },
        biases=(*ATTENTION, "up", "down"),
        body="transformer.",
        block="h",
        transposed=False,
    ),
    "llama": Family(
        "Llama", **_LLAMA, defaults=_DEFAULTS, bias_switches={"attention_bias": ATTENTION, "mlp_bias": MLP}
    ),
    "mistral": Family(
        "Mistral",
        **_LLAMA,
        defaults={**_DEFAULTS, "max_position_embeddings": 131072, "num_key_value_heads": 8, "sliding_window": 4096},
        windows="all",
    ),
    "qwen2": Family("Qwen2", **_LLAMA, defaults=_QWEN, biases=("qkv",), windows="some"),
    "qwen3": Family(
        "Qwen3",
        **{**_LLAMA, "fixed": {**ARCHITECTURES["llama"], "qk_norm": "gain"}},
        defaults={**_QWEN, "head_dim": 128},
        bias_switches={"attention_bias": ATTENTION},
        windows="some",
    ),
}

# Each of our activations by its names there. Their "gelu" is the form with erf, which we do not have.
ACTIVATIONS = {
    "gelu": ("gelu_new", "gelu_pytorch_tanh", "gelu_python_tanh", "gelu_fast", "gelu_accurate"),
    "silu": ("silu", "swish"),
    **{name: (name,) for name in ("relu", "relu2", "tanh")},
}

# Switches that we have in one position only.
SETTLED = {
    "scale_attn_weights": True,
    "scale_attn_by_inverse_layer_idx": False,
    "add_cross_attention": False,
    "is_encoder_decoder": False,
    "is_causal": True,
    "pruned_heads": {},
    "rope_interleaved": False,
    "attention_bias": False,
    "mlp_bias": False,
}

# Globs over the fields that cannot change a logit: they record where a model came from, or are settings for
# training, for sampling, for other heads, or for how transformers orders its arithmetic.
WITHOUT_EFFECT = """
    _* *_version *_token_id* dtype torch_dtype tokenizer_class transformers.js_config is_llama_config unsloth_*
    initializer_range embd_pdrop gradient_checkpointing pretraining_tp n_ctx n_special predict_special_tokens
    do_sample temperature top_k top_p typical_p *_penalty max_length min_length num_beam* num_return_sequences
    early_stopping *no_repeat_ngram_size *suppress_tokens remove_invalid_values task_specific_params
    summary_* id2label label2id num_labels problem_type finetuning_task is_decoder tie_encoder_decoder
    use_cache output_* return_dict* reorder_and_upcast_attn chunk_size_feed_forward torchscript use_bfloat16
    tf_legacy_loss use_mrope
""".split()  # noqa: SIM905
