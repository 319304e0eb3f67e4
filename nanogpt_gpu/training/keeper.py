"""What a run leaves in its folder: the best model, the latest state, the metrics and their curve."""

import shutil
import time
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from importlib import import_module
from importlib.util import find_spec
from pathlib import Path
from threading import Thread

import numpy as np

from nanogpt_gpu.formats.files import replacing
from nanogpt_gpu.formats.model_file import MODEL_FILE, STATE_FILE, save_model
from nanogpt_gpu.formats.stored import Stored
from nanogpt_gpu.training.options import seconds_in
from nanogpt_gpu.training.run_folder import CURVE_FILE, Metrics, RunFolder
from nanogpt_gpu.training.state import State
from nanogpt_gpu.training.step import Trainer

CURVE = "nanogpt_gpu.training.curve"
SET_ASIDE = ".earlier-best.safetensors"
SAVE_INTERVAL = "30s"
MOST_TIME_SAVING = 0.05  # as a share of the run


class Keeper:
    """Without a `folder`, as on all ranks but the first, it keeps only the metrics."""

    def __init__(self, folder: RunFolder | None, trainer: Trainer, start: Stored, state: State) -> None:
        self.folder, self.trainer = folder, trainer
        self.metrics: list[Metrics] = []
        self._frame = start
        self._interval = seconds_in("save_interval", state.options.save_interval or SAVE_INTERVAL)
        self._saved_at = time.perf_counter()
        self._unsaved: Callable[[], Stored] | None = None
        self._until_resumed = False
        self._draws = folder is not None and find_spec("matplotlib") is not None
        if folder:
            if state.position.step == 0:
                folder.write(STATE_FILE, state.write)
            self.metrics = folder.metrics_until(state.position.step)

    def log(self, line: Metrics) -> None:
        self.metrics.append(line)
        if self.folder:
            self.folder.log(line)
        if self._draws and len(self.metrics) == 1:
            Thread(target=import_module, args=[CURVE]).start()  # slow, so done while the GPU is busy

    def keep_model(self, until_resumed: bool = False) -> None:
        """Take a copy of the present weights. `tend` writes it, once the GPU has steps to work on meanwhile.

        A run that is stopped leaves its latest model if that is the best. But a resumed run must choose among
        the same models as an unbroken one, so the best of those is set aside meanwhile.
        """
        self.tend()
        if self.folder:
            if until_resumed:
                self.folder.write_later(MODEL_FILE, _set_aside)
            self._unsaved, self._until_resumed = self._model_later(), until_resumed

    def settle_on_best(self) -> None:
        self.tend()
        if self.folder:
            self.folder.write_later(MODEL_FILE, _put_back)

    def tend(self) -> None:
        if self.folder and self._unsaved:
            model, self._unsaved = self._unsaved(), None
            self.folder.write_later(MODEL_FILE, partial(_save, model, outdoes_all=not self._until_resumed))
        elif self.folder:
            self.folder.wait(leaving=2)

    @property
    def state_is_due(self) -> bool:
        return time.perf_counter() - self._saved_at >= self._interval

    def keep_state(self, state: State) -> None:
        """It is written after the model, so a state never speaks of a best model that is not there."""
        start = time.perf_counter()
        if self.folder:
            model = self._model_later()
            reads = {name: x.numpy_later() for name, x in self.trainer.optimizer.state.items()}
            self.tend()
            arrays = {name: read() for name, read in reads.items()}
            whole = replace(state, position=replace(state.position), model=model(), optimizer=arrays)
            self.folder.write_later(STATE_FILE, partial(_save_unless_diverged, whole))
        self._saved_at = start + (time.perf_counter() - start) / MOST_TIME_SAVING

    def close(self) -> None:
        """Draw the curve, and wait for the files."""
        self.tend()
        if self.folder and self._draws:
            self.folder.write(CURVE_FILE, partial(import_module(CURVE).save_curve, self.metrics))
        if self.folder:
            self.folder.wait()

    def _model_later(self) -> Callable[[], Stored]:
        read, frame = self.trainer.optimizer.weights.numpy_later(), self._frame
        if (name := frame.attached) is None:
            return lambda: replace(frame, weights=read())
        return lambda: replace(frame, adapters={**frame.adapters, name: (frame.adapters[name][0], read())})


def _save(model: Stored, path: Path, outdoes_all: bool) -> None:
    save_model(path, model)
    if outdoes_all:
        path.with_name(SET_ASIDE).unlink(missing_ok=True)


def _save_unless_diverged(state: State, path: Path) -> None:
    """The losses show that only some steps later, and the earlier state must outlast it."""
    assert state.model is not None
    weights = state.model.adapters[name][1] if (name := state.model.attached) else state.model.weights
    if all(np.isfinite(weight).all() for weight in weights.values()):
        state.write(path)


def _set_aside(path: Path) -> None:
    if path.exists() and not path.with_name(SET_ASIDE).exists():
        with replacing(path.with_name(SET_ASIDE)) as draft:
            shutil.copyfile(path, draft)


def _put_back(path: Path) -> None:
    if path.with_name(SET_ASIDE).exists():
        path.with_name(SET_ASIDE).replace(path)
