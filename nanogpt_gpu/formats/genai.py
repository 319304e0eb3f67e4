"""The zips of @genai-fi/nanogpt, the trainer that runs in a browser."""

import json
import zipfile
import zlib
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import safetensors.numpy

from nanogpt_gpu.config import ARCHITECTURES, GPTConfig
from nanogpt_gpu.data.tokenizers.characters import CharTokenizer
from nanogpt_gpu.data.tokenizers.chat import END
from nanogpt_gpu.data.tokenizers.genai import COMPLETION, SPECIALS, GenaiTokenizer, refuse_wide
from nanogpt_gpu.data.wording import listed
from nanogpt_gpu.errors import UserError
from nanogpt_gpu.formats.files import LARGEST_JSON, Damaged, creating, reading, refuse_if_larger
from nanogpt_gpu.formats.stored import Stored, check_claims
from nanogpt_gpu.formats.traits import lacking
from nanogpt_gpu.lora import LoraConfig

APPLICATION, VERSION = "@genai-fi/nanogpt", 2
V1, V2 = "GenAI_NanoGPT_v1", "GenAI_NanoGPT_v2"
MODEL_TYPES = {V1: "genai-v1", V2: "genai-v2"}
CONFIG, WEIGHTS, TOKENIZER, META = "config.json", "model.safetensors", "tokeniser.json", "meta.json"
SIZES = {
    "vocab_size": "vocab_size",
    "block_size": "block_size",
    "n_layer": "num_hidden_layers",
    "n_head": "num_attention_heads",
    "n_embd": "hidden_size",
}
NAMES = {
    **{"embedding": "token_embedding", "final_gain": "final_rms_norm", "attention_gain": "rms1", "mlp_gain": "rms2"},
    **{"qkv": "cAttn", "out": "cProj", "up": "mlpHidden", "down": "mlpOut"},
}
LARGEST_WEIGHTS = 2**31  # bytes: what a browser holds in one array
MOST_EXPANSION = 100  # for a member above LARGEST_JSON. Trained weights hardly compress at all


def read_zip(path: Path) -> Stored:
    with reading(path):
        try:
            with zipfile.ZipFile(path) as archive:
                return _read(archive.namelist(), partial(_member, archive))
        except (zipfile.BadZipFile, zlib.error, EOFError, NotImplementedError) as error:
            raise Damaged(f"it is not a whole zip ({error})") from None


def read_unpacked(folder: Path) -> Stored:
    """Some browsers unpack a zip as they download it."""

    def member(name: str, limit: int) -> bytes:
        refuse_if_larger(name, (folder / name).stat().st_size, limit)
        return (folder / name).read_bytes()

    with reading(folder):
        return _read([path.name for path in folder.iterdir()], member)


def _read(members: list[str], member: Callable[[str, int], bytes]) -> Stored:
    if "manifest.json" in members:
        raise UserError(f"Its manifest.json marks an older format. Open it in {APPLICATION} and save it again.")
    meta = json.loads(member(META, LARGEST_JSON)) if META in members else {}
    if meta.get("reference"):
        raise UserError(
            f"It holds only changes to its reference, {meta['reference']!r:.200}, which is not fetched. "
            "Save the whole model in the browser."
        )
    if meta.get("version", VERSION) > VERSION:
        raise UserError(f"It has version {meta['version']}, and this release reads {VERSION}. Upgrade nanogpt-gpu.")
    if missing := [name for name in (CONFIG, TOKENIZER, WEIGHTS) if name not in members]:
        raise UserError(f"It has no {missing[0]}, so it is not a model of {APPLICATION}.")
    fields = json.loads(member(CONFIG, LARGEST_JSON))
    config = _read_config(fields)
    spelt = json.loads(member(TOKENIZER, LARGEST_JSON))
    tokenizer = GenaiTokenizer(spelt.get("type", "char"), spelt["vocab"], spelt.get("merges") or (), meta.get("mode"))

    tensors = safetensors.numpy.load(member(WEIGHTS, LARGEST_WEIGHTS))
    tensors = {name: np.asarray(tensor, np.float32) for name, tensor in tensors.items()}
    weights = {name: tensors.pop(_their(name)) for name in config.weight_shapes()}
    adapters = {}
    for adapter, settings in (fields.get("loraConfig") or {}).items():
        # Only what was trained is saved, and the rest of what its globs name adds nothing.
        if targets := [name for name in weights if _their(f"{name}.a", adapter) in tensors]:
            lora = LoraConfig(settings["rank"], settings["alpha"], tuple(targets))
            adapters[adapter] = lora, {name: tensors.pop(_their(name, adapter)) for name in lora.weight_shapes(config)}
    if tensors:
        raise UserError(f"It has a weight {min(tensors)}, which its config does not account for.")
    attached = fields.get("loraName")
    untrained = attached in (fields.get("loraConfig") or {}) and attached not in adapters
    return Stored(config, tokenizer, weights, adapters, None if untrained else attached).checked()


def _member(archive: zipfile.ZipFile, name: str, limit: int) -> bytes:
    entry = archive.getinfo(name)
    # Python's other decompressors take no bound on their output.
    if entry.compress_type not in (zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED) or entry.flag_bits & 1:
        raise UserError(f"Its {name} is encrypted or unusually compressed. Use the zip as the browser saved it.")
    packed = min(entry.compress_size, Path(str(archive.filename)).stat().st_size)
    refuse_if_larger(f"unpacked {name}", entry.file_size, min(limit, max(LARGEST_JSON, MOST_EXPANSION * packed)))
    with archive.open(entry) as file:
        return file.read(entry.file_size)


def _read_config(fields: dict[str, Any]) -> GPTConfig:
    if (model_type := fields.get("model_type")) not in MODEL_TYPES:
        raise UserError(f"Its model_type is {model_type!r}, and a zip must hold {V1} or {V2}.")
    if model_type == V1 and not fields.get("useRope"):
        raise UserError("Its useRope is false, and such a zip lacks its position weights. Train it with RoPE.")
    known = {"model_type", "mlpFactor", "useRope", "loraConfig", "loraName", *SIZES.values()}
    if unknown := [key for key, value in fields.items() if key not in known and value is not None]:
        raise UserError(f"Its {CONFIG} has {listed(unknown)}, which is not implemented.")
    sizes = {ours: fields[theirs] for ours, theirs in SIZES.items()}
    check_claims(sizes["n_layer"], sizes["block_size"])
    config = GPTConfig(**sizes, **ARCHITECTURES[MODEL_TYPES[model_type]])
    if config.head_size % 2:
        raise UserError(f"{APPLICATION} rotates only heads of an even size, and these have {config.head_size}.")
    hidden = round(float(fields["mlpFactor"]) * config.n_embd)
    return config if hidden == config.hidden_size else replace(config, n_hidden=hidden)


def _their(name: str, adapter: str | None = None) -> str:
    """The name there of one of our weights, or of an adapter's matrix."""
    if adapter is not None:
        weight, _, matrix = name.rpartition(".")
        return f"{_their(weight)}_{adapter}_lora{matrix.upper()}"
    *block, kind = name.split(".")
    return f"block_{block[1]}_{NAMES[kind]}" if block else NAMES[kind]


def write_zip(stored: Stored, out: Path) -> list[str]:
    """Returns what the user should know about the result."""
    fields = _write_config(stored.config)
    notes: list[str] = []
    # Version 1.3.0 of the library loads an attached adapter but does not apply it, and v1 has no place for any.
    if stored.attached is not None or fields["model_type"] == V1:
        notes, stored = stored.notes_on_merging(), stored.merged()
    tokenizer = _for_the_browser(stored)
    added = tokenizer.vocab_size - stored.config.vocab_size
    tensors = {_their(name): np.ascontiguousarray(weight) for name, weight in stored.weights.items()}
    tensors[NAMES["embedding"]] = _with_more_rows(stored.weights["embedding"], added)
    for adapter, (lora, arrays) in stored.adapters.items():
        variables = [_their(name) for name in lora.adapted(stored.config)]
        fields.setdefault("loraConfig", {})[adapter] = {"rank": lora.rank, "alpha": lora.alpha, "variables": variables}
        for name, array in arrays.items():
            tensors[_their(name, adapter)] = _with_more_rows(array, added if name == "embedding.a" else 0)
    refuse_if_larger(WEIGHTS, sum(tensor.nbytes for tensor in tensors.values()), LARGEST_WEIGHTS)

    members = {
        CONFIG: fields | {"vocab_size": tokenizer.vocab_size},
        META: {"version": VERSION, "application": APPLICATION, "mode": tokenizer.mode or COMPLETION},
        TOKENIZER: {"type": tokenizer.kind, "vocab": tokenizer.vocab, "merges": tokenizer.merges},
    }
    with creating(out) as draft, zipfile.ZipFile(draft, "w") as archive:
        for name, content in members.items():
            archive.writestr(zipfile.ZipInfo(name), json.dumps(content))  # undated, so equal models are equal zips
        archive.writestr(zipfile.ZipInfo(WEIGHTS), safetensors.numpy.save(tensors))
    return notes + ([f"{added} special tokens that the browser needs follow the model's own."] if added else [])


def _write_config(config: GPTConfig) -> dict[str, Any]:
    fields: dict[str, Any] = {"model_type": V1, "useRope": True} if config.norm_gain else {"model_type": V2}
    fields |= {theirs: getattr(config, ours) for ours, theirs in SIZES.items()}
    fields["mlpFactor"] = config.hidden_size / config.n_embd
    lost = lacking(config, _read_config(fields))
    if config.bias != "none":
        lost.append(f"bias = {config.bias}")
    if fields["mlpFactor"] * config.n_embd != config.hidden_size:
        lost.append(f"n_hidden = {config.hidden_size}")
    if lost:
        raise UserError(
            f"{APPLICATION} has two architectures, and cannot express {listed(lost)}. "
            "Train with --arch genai-v2 or --arch genai-v1, and no other change to the architecture."
        )
    return fields


def _for_the_browser(stored: Stored) -> GenaiTokenizer:
    tokenizer = stored.tokenizer
    if isinstance(tokenizer, GenaiTokenizer):
        return tokenizer
    if not isinstance(tokenizer, CharTokenizer) or not tokenizer.special_tokens.keys() <= {END}:
        reason = "its own conversation format" if isinstance(tokenizer, CharTokenizer) else "no BPE over bytes"
        raise UserError(
            f"{APPLICATION} has {reason}, so it cannot have this model's tokenizer. "
            "With --arch genai-v2 or genai-v1, --tokenizer char or bpe trains one that it can."
        )
    refuse_wide(tokenizer.characters)
    # The browser finds special tokens by their spelling, so they can come last, and every id stays as it is.
    return GenaiTokenizer("char", [*tokenizer.characters, *SPECIALS])  # our end of text, if any, is its <eos>


def _with_more_rows(table: np.ndarray, count: int) -> np.ndarray:
    """A new token gets the mean row. Its logit is then the mean logit, so it is never the likeliest."""
    return np.concatenate([table, np.tile(table.mean(axis=0), (count, 1))])
