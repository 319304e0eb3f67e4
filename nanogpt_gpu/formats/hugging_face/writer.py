"""A model to a folder that AutoModelForCausalLM and AutoTokenizer load."""

import json
from pathlib import Path

import numpy as np

from nanogpt_gpu.blocks import on_threads
from nanogpt_gpu.formats.files import creating, save_arrays
from nanogpt_gpu.formats.hugging_face.layout import layout
from nanogpt_gpu.formats.hugging_face.matching import match
from nanogpt_gpu.formats.hugging_face.reader import CONFIG, WEIGHTS
from nanogpt_gpu.formats.hugging_face.tokenizer_files import tokenizer_files
from nanogpt_gpu.formats.stored import Stored


def write_folder(stored: Stored, out: Path) -> list[str]:
    """Returns what the user should know about the result."""
    found, tokenizer = match(stored.merged()), stored.tokenizer
    shapes, weights = found.described.config.weight_shapes(), found.stored.weights
    sources = {
        part: weights[name] if name in weights else np.zeros(shapes[name], np.float32)
        for name, parts in layout(found.described).items()
        for part in parts
    }
    tensors = dict(on_threads(lambda part: (part.name, part.give(sources[part])), list(sources)))
    # Left out, these take defaults such as eos = 1, which in a vocabulary of characters is the space.
    markers = {"bos_token_id": tokenizer.bos, "eos_token_id": tokenizer.eos, "pad_token_id": None}
    stops = {"eos_token_id": sorted(tokenizer.stop_ids) or None, "pad_token_id": tokenizer.eos}
    files = {CONFIG: found.fields | markers, "generation_config.json": markers | stops}
    with creating(out) as folder:
        folder.mkdir()
        for name, content in (files | tokenizer_files(tokenizer, stored.config.block_size)).items():
            text = content if isinstance(content, str) else json.dumps(content, indent=2) + "\n"
            (folder / name).write_bytes(text.encode())
        save_arrays(folder / WEIGHTS, tensors, {"format": "pt"})
    return [f"Its architecture there is {found.fields['model_type']}.", *stored.notes_on_merging()]
