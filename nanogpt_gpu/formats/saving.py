"""Writing a model: as our own file, or in another program's format."""

import os
from pathlib import Path

from nanogpt_gpu.config import GPTConfig
from nanogpt_gpu.errors import UserError
from nanogpt_gpu.formats.files import Damaged, refuse_if_taken
from nanogpt_gpu.formats.genai import write_zip
from nanogpt_gpu.formats.hugging_face.writer import write_folder
from nanogpt_gpu.formats.loading import read
from nanogpt_gpu.formats.model_file import MODEL_FILE, is_model_file, save_model
from nanogpt_gpu.formats.stored import Stored
from nanogpt_gpu.generation import LanguageModel
from nanogpt_gpu.paths import user_path

WRITERS = {"hf": write_folder, "genai": write_zip}


def save(model: LanguageModel, path: str | Path) -> Path:
    """Write `model` with its tokenizer and adapters to one file, or to model.safetensors in a folder.

    It replaces an earlier model file, and nothing else.
    """
    target = user_path(path, "the model file")
    target = target / MODEL_FILE if target.is_dir() or str(path).endswith(("/", os.sep)) else target
    if target.exists() and not is_model_file(target):
        raise UserError(f"{target} is not a model file of nanogpt-gpu, so it is not replaced. Choose another path.")
    stored = _stored(model)
    target.parent.mkdir(parents=True, exist_ok=True)
    save_model(target, stored)
    return target


def export(model: LanguageModel | str | Path | None, format: str, out: str | Path) -> list[str]:
    """Write a folder for transformers ("hf") or a zip for @genai-fi/nanogpt ("genai") at the new path `out`.

    `model` may also be anything that `load` takes. Returns notes, such as which adapter was merged.
    """
    if format not in WRITERS:
        raise UserError(f"The format must be {' or '.join(WRITERS)}, not {format!r}.")
    path = user_path(out, "--out")
    refuse_if_taken(path)
    stored = read(model) if isinstance(model, str | Path | None) else _stored(model)
    if stored.gpt_class:
        raise UserError(f"This model is a {stored.gpt_class}, a subclass of GPT, whose code no other program has.")
    return WRITERS[format](stored, path)


def _stored(model: LanguageModel) -> Stored:
    """Checked as a reader would, so that nothing is written that cannot be opened."""
    if not isinstance(model, LanguageModel):
        raise UserError(
            f"Give a model with its tokenizer, such as run.model or what ng.load returns, not a {type(model).__name__}."
        )
    if type(model.gpt.config) is not GPTConfig:
        raise UserError("A model file holds only the fields of GPTConfig. Keep other settings in your subclass of GPT.")
    try:
        return Stored.of(model).checked()
    except Damaged as error:
        raise UserError(f"The model is not written, since {error}.") from None
