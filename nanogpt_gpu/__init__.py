"""Train a small GPT on any GPU, in Python and WGSL."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from nanogpt_gpu import inspection
    from nanogpt_gpu import ops as ops
    from nanogpt_gpu.checkpointing import checkpoint as checkpoint
    from nanogpt_gpu.checks.gradcheck import gradcheck as gradcheck
    from nanogpt_gpu.config import GPTConfig as GPTConfig
    from nanogpt_gpu.custom import kernel as kernel
    from nanogpt_gpu.custom import launch as launch
    from nanogpt_gpu.custom import program as program
    from nanogpt_gpu.custom import record as record
    from nanogpt_gpu.custom import run as run
    from nanogpt_gpu.errors import UserError as UserError
    from nanogpt_gpu.formats.loading import load as load
    from nanogpt_gpu.formats.saving import export as export
    from nanogpt_gpu.formats.saving import save as save
    from nanogpt_gpu.generation import LanguageModel as LanguageModel
    from nanogpt_gpu.inspection.kernels import debug as debug
    from nanogpt_gpu.lora import LoraConfig as LoraConfig
    from nanogpt_gpu.model import GPT as GPT
    from nanogpt_gpu.ops import RopeCache as RopeCache
    from nanogpt_gpu.ops import manual_seed as manual_seed
    from nanogpt_gpu.ops.elementwise_op import Elementwise as Elementwise
    from nanogpt_gpu.ops.formula import Formula as Formula
    from nanogpt_gpu.replays import replay as replay
    from nanogpt_gpu.runtime.devices import set_device as set_device
    from nanogpt_gpu.tape import Tape as Tape
    from nanogpt_gpu.tensors import Tensor as Tensor
    from nanogpt_gpu.tensors import tensor as tensor
    from nanogpt_gpu.training.launching import train as train
    from nanogpt_gpu.training.run import Run as Run

    inspect = inspection

# Names load on first use, so that importing the package and `--help` stay quick.
_HOMES = {
    "Elementwise": "ops.elementwise_op",
    "Formula": "ops.formula",
    "GPT": "model",
    "GPTConfig": "config",
    "LanguageModel": "generation",
    "LoraConfig": "lora",
    "RopeCache": "ops",
    "Run": "training.run",
    "Tape": "tape",
    "Tensor": "tensors",
    "UserError": "errors",
    "checkpoint": "checkpointing",
    "debug": "inspection.kernels",
    "export": "formats.saving",
    "gradcheck": "checks.gradcheck",
    "kernel": "custom",
    "launch": "custom",
    "load": "formats.loading",
    "manual_seed": "ops",
    "program": "custom",
    "record": "custom",
    "replay": "replays",
    "run": "custom",
    "save": "formats.saving",
    "set_device": "runtime.devices",
    "tensor": "tensors",
    "train": "training.launching",
}
_MODULES = {"inspect": "inspection", "ops": "ops"}


def __getattr__(name: str) -> Any:
    if name in _MODULES:
        return import_module(f"{__name__}.{_MODULES[name]}")
    if name not in _HOMES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    globals()[name] = getattr(import_module(f"{__name__}.{_HOMES[name]}"), name)
    return globals()[name]


def __dir__() -> list[str]:
    return [*_MODULES, *_HOMES]
