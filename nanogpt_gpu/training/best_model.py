"""Keeping the weights that scored best on the held-out text, without making the GPU wait."""

import math
from collections.abc import Callable
from typing import Self

import numpy as np

from nanogpt_gpu.generation import LanguageModel
from nanogpt_gpu.training.run_folder import RunFolder


class BestModel:
    def __init__(self, model: LanguageModel, folder: RunFolder) -> None:
        self.model, self.folder = model, folder
        self.loss, self.step = math.inf, 0
        self.weights: dict[str, np.ndarray] = {}
        self._unsaved: Callable[[], dict[str, np.ndarray]] | None = None

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.save()

    def consider(self, step: int, val_loss: float) -> None:
        """Take a copy of the present weights, if they are the best so far."""
        self.save()
        if val_loss < self.loss:
            self.loss, self.step = val_loss, step
            self._unsaved = self.model.gpt.weights.numpy_later()

    def save(self) -> None:
        """Write the copy that waits, if there is one."""
        if self._unsaved:
            read, self._unsaved = self._unsaved, None
            self.weights = read()
            self.folder.save(self.weights, self.model.gpt.config, self.model.tokenizer)
