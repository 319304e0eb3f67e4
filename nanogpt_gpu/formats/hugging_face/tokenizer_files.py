"""Our tokenizers as the files that AutoTokenizer reads."""

import json
from typing import Any

from nanogpt_gpu.data.tokenizers import Tokenizer
from nanogpt_gpu.data.tokenizers.characters import CharTokenizer
from nanogpt_gpu.data.tokenizers.library import LibraryTokenizer
from nanogpt_gpu.formats.no_tokenizer import NoTokenizer

QWEN_PIECES = (
    r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+"
)


def tokenizer_files(tokenizer: Tokenizer, block_size: int) -> dict[str, Any]:
    """By name: a text, or what to write as JSON."""
    if isinstance(tokenizer, LibraryTokenizer):
        library_json = tokenizer.tokenizer_json
    elif isinstance(tokenizer, CharTokenizer):
        library_json = _characters_as_bpe(tokenizer)
    else:
        return {}
    spellings = {i: token for token, i in tokenizer.special_tokens.items()}
    markers = {"bos_token": tokenizer.bos, "eos_token": tokenizer.eos, "pad_token": tokenizer.eos}
    config = {
        "tokenizer_class": "PreTrainedTokenizerFast",  # any other class would rebuild it in its own way
        "model_input_names": ["input_ids", "attention_mask"],
        "model_max_length": block_size,
        "clean_up_tokenization_spaces": False,
        **{name: spellings[i] for name, i in markers.items() if i in spellings},
    }
    template = {} if tokenizer.chat_template is None else {"chat_template.jinja": tokenizer.chat_template}
    return {"tokenizer.json": library_json, "tokenizer_config.json": config, **template}


def fits_qwen2(tokenizer: Tokenizer) -> bool:
    """For a qwen2 model, AutoTokenizer splits text as Qwen does, whatever the files say."""
    if isinstance(tokenizer, LibraryTokenizer):
        return json.dumps(QWEN_PIECES) in json.dumps(json.loads(tokenizer.tokenizer_json)["pre_tokenizer"])
    return isinstance(tokenizer, NoTokenizer)


def _characters_as_bpe(tokenizer: CharTokenizer) -> str:
    from tokenizers import Tokenizer, decoders, models

    # Given no unknown token, the library drops an unknown character silently. Given one that it lacks, it raises.
    ids = {character: i for i, character in enumerate(tokenizer.characters)}
    library = Tokenizer(models.BPE(ids, [], unk_token="<a character that the model never saw>"))
    library.decoder = decoders.Fuse()
    library.add_special_tokens(list(tokenizer.special_tokens))
    return str(library.to_str())
