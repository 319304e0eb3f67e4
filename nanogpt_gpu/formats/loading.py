"""From anything that MODEL can be to a model."""

import re
from pathlib import Path

from nanogpt_gpu.errors import UserError
from nanogpt_gpu.formats import genai
from nanogpt_gpu.formats.hugging_face.hub import fetch
from nanogpt_gpu.formats.hugging_face.reader import CONFIG, read_folder
from nanogpt_gpu.formats.model_file import MODEL_FILE, RUNS, STATE_FILE, is_model_file, read_model
from nanogpt_gpu.formats.stored import Stored
from nanogpt_gpu.generation import LanguageModel
from nanogpt_gpu.model import GPT
from nanogpt_gpu.paths import user_path
from nanogpt_gpu.runtime.devices import open_device, packs_f16

HUB_NAME = re.compile(r"\w[\w.-]*/\w[\w.-]*", re.ASCII)
FILE_ENDINGS = (".safetensors", ".zip", ".json", ".bin", ".pt", ".txt")
PICKLES, NANOGPT_CHECKPOINT = (".pt", ".pth", ".ckpt", ".bin", ".pkl"), "ckpt.pt"
KINDS = (
    "MODEL is a run's folder, a model file, a genai zip, a Hugging Face folder, "
    "or a hub name with its owner, such as openai-community/gpt2."
)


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
    if path.is_file():
        if path.suffix.lower() in PICKLES and not is_model_file(path):
            raise _pickle_refused(path)
        return genai.read_zip(path) if _is_zip(path) else read_model(path)[0]
    if (path / genai.TOKENIZER).is_file():
        return genai.read_unpacked(path)
    if (path / CONFIG).is_file() and not is_model_file(path / MODEL_FILE):
        return read_folder(path, path)
    for name in MODEL_FILE, STATE_FILE:  # a run has no best model before its first evaluation
        if (path / name).is_file():
            return read_model(path / name)[0]
    if (path / NANOGPT_CHECKPOINT).is_file():
        raise _pickle_refused(path / NANOGPT_CHECKPOINT)
    if path.is_dir():
        raise UserError(f"{path} holds no model: it has neither {MODEL_FILE} nor {CONFIG}. {KINDS}")
    if isinstance(model, str) and _is_hub_name(model):
        return read_folder(fetch(model), model)
    raise UserError(f"{path} does not exist. {KINDS}")


def newest_run() -> Path:
    newest = max(RUNS.glob(f"*/{MODEL_FILE}"), key=lambda path: path.stat().st_mtime, default=None)
    if newest is None:
        raise UserError(f"There is no run under {RUNS}/. Name a model, or make one with `nanogpt-gpu train`.")
    return newest.parent


def note_on_choice(model: str | None) -> list[str]:
    """Which run a MODEL that was left out stands for, if there are several."""
    return [f"The newest model is {newest_run()}."] if model is None and len(list(RUNS.glob("*/"))) > 1 else []


def _pickle_refused(path: Path) -> UserError:
    return UserError(f"{path} is named like a pickle, such as PyTorch's, which can run code and is not read. {KINDS}")


def _is_zip(path: Path) -> bool:
    """By its start, which a truncated zip still has."""
    with path.open("rb") as file:
        return file.read(4) == b"PK\3\4"


def _is_hub_name(name: str) -> bool:
    """Whatever looks like a mistyped path is not sent anywhere."""
    owner = Path(name.partition("/")[0])
    local = owner == RUNS or owner.exists() or name.lower().endswith(FILE_ENDINGS)
    return not local and HUB_NAME.fullmatch(name) is not None
