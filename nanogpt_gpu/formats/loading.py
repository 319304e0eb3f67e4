"""From anything that MODEL can be to a model."""

from pathlib import Path

from nanogpt_gpu.errors import UserError
from nanogpt_gpu.formats.model_file import MODEL_FILE, RUNS, read_model
from nanogpt_gpu.formats.stored import Stored
from nanogpt_gpu.generation import LanguageModel
from nanogpt_gpu.model import GPT
from nanogpt_gpu.paths import user_path
from nanogpt_gpu.runtime.devices import open_device, packs_f16


def load(
    model: str | Path | None = None,
    *,
    device: str | None = None,
    kernels: str = "auto",
    precision: str | None = None,
    gpt_class: type[GPT] = GPT,
) -> LanguageModel:
    """Open a run's folder, a model file, a genai zip, a Hugging Face folder or a hub name; with none, the newest run.

    A model that was trained as a subclass of GPT needs that class as `gpt_class`.
    """
    stored = read(model)
    opened = open_device(device, kernels)
    return stored.build(opened, packs_f16(opened, precision), gpt_class)


def read(model: str | Path | None) -> Stored:
    path = newest_run() if model is None else user_path(model, "MODEL")
    path = path / MODEL_FILE if path.is_dir() else path
    if not path.is_file():
        raise UserError(f"{path} does not exist. Name a run's folder or a model file.")
    return read_model(path)[0]


def newest_run() -> Path:
    newest = max(RUNS.glob(f"*/{MODEL_FILE}"), key=lambda path: path.stat().st_mtime, default=None)
    if newest is None:
        raise UserError(f"There is no run under {RUNS}/. Name a model, or make one with `nanogpt-gpu train`.")
    return newest.parent
