"""Fetching a model from the Hugging Face hub into that library's cache."""

from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path

from nanogpt_gpu.errors import UserError
from nanogpt_gpu.formats.files import read_json, reading
from nanogpt_gpu.formats.hugging_face.configs import read_config
from nanogpt_gpu.formats.hugging_face.reader import BESIDE_TOKENIZER, CONFIG, INDEX, TOKENIZER, weight_files


def fetch(name: str) -> Path:
    """The folder of the model `owner/name`. The config comes first, so that a refusal costs no large download."""
    folder = _download(name, None, [CONFIG], [INDEX])
    if not (folder / CONFIG).exists():
        raise UserError(f"{name} on the hub has no {CONFIG}, so it is not a transformers model.")
    with reading(name):
        read_config(read_json(folder / CONFIG))
        shards = weight_files(folder)
    return _download(name, folder.name, [*shards, TOKENIZER], BESIDE_TOKENIZER)  # the same commit


def _download(name: str, revision: str | None, needed: Sequence[str], optional: Sequence[str]) -> Path:
    from huggingface_hub import snapshot_download

    def snapshot(cached: bool) -> Path:
        files = [*needed, *optional]
        return Path(snapshot_download(name, revision=revision, allow_patterns=files, local_files_only=cached))

    with suppress(OSError):  # what is in the cache opens with no network, and does not change between runs
        folder = snapshot(cached=True)
        if all((folder / file).exists() for file in needed):
            return folder
    try:
        return snapshot(cached=False)
    except Exception as error:  # the hub's own errors, and those of whichever HTTP library it uses
        cause = str(error).strip().partition("\n")[0]
        raise UserError(
            f"There is no file or folder {name} here, and fetching it from the Hugging Face hub failed ({cause}). "
            "Check the name and the network. A gated or private model needs `hf auth login`."
        ) from None
