"""Training a GPT on text, from the files to the saved model."""

import math
import sys
from collections.abc import Iterator
from dataclasses import dataclass, fields
from pathlib import Path
from typing import Any

import numpy as np

from nanogpt_gpu.data.batches import training_batches
from nanogpt_gpu.data.reader import describe, read_text
from nanogpt_gpu.data.tokenizers.characters import CharTokenizer
from nanogpt_gpu.errors import UserError
from nanogpt_gpu.generation import LanguageModel
from nanogpt_gpu.model import GPT
from nanogpt_gpu.paths import user_path
from nanogpt_gpu.runtime.devices import open_device, packs_f16
from nanogpt_gpu.training.best_model import BestModel
from nanogpt_gpu.training.evaluation import Evaluator
from nanogpt_gpu.training.options import TrainOptions
from nanogpt_gpu.training.plan import Plan, make_plan
from nanogpt_gpu.training.progress import Progress
from nanogpt_gpu.training.run_folder import RunFolder, refuse_if_taken
from nanogpt_gpu.training.step import Trainer

HELD_OUT_SHARE = 0.1
MOST_HELD_OUT_TOKENS = 1 << 20  # scored at each evaluation


@dataclass(frozen=True, repr=False)
class Run:
    model: LanguageModel  # with the weights that scored best on the held-out text
    metrics: list[dict[str, float]]
    out_dir: Path

    @property
    def val_loss(self) -> float:
        return min(entry["val_loss"] for entry in self.metrics if "val_loss" in entry)

    def __repr__(self) -> str:
        return f"Run({self.out_dir}, {self.metrics[-1]['step']} steps, held-out loss {self.val_loss:.4f})"


def train(*data: str | Path | list[str | Path], **options: Any) -> Run:
    """Train on text files or folders, or with none on the built-in text. The options are the command's."""
    known = [field.name for field in fields(TrainOptions)]
    if unknown := [name for name in options if name not in known]:
        raise UserError(f"train has no option {unknown[0]!r}. It has {', '.join(known)}.")
    paths = [path for item in data for path in (item if isinstance(item, list | tuple | Iterator) else [item])]
    if data and not paths:
        raise UserError("train was given an empty list of files.")
    return run_training(paths, TrainOptions(**{name: x for name, x in options.items() if x is not None}))


def run_training(paths: list[str | Path], options: TrainOptions) -> Run:
    out_dir = None if options.out_dir is None else user_path(options.out_dir, "out_dir")
    if out_dir is not None:
        refuse_if_taken(out_dir)
    text = read_text(paths, options.encoding)
    tokenizer = CharTokenizer.fit(text)
    ids = tokenizer.encode_array(text)
    training, held_out = np.split(ids, [max(1, int(len(ids) * (1 - HELD_OUT_SHARE)))])

    notices: list[str] = []  # held back, so that a refusal below is the only message
    device = open_device(options.device, options.kernels, notices)
    packed_f16 = packs_f16(device, options.precision)
    plan = make_plan(options, tokenizer.vocab_size, len(training), device)
    shortest = max(20, math.ceil((plan.config.block_size + 2) / (1 - HELD_OUT_SHARE)))
    if len(ids) < shortest:
        raise UserError(
            f"{describe(paths)} is too short: it has {len(ids)} characters, and a context of "
            f"{plan.config.block_size} needs {shortest}. Give more text, or a smaller --block-size."
        )

    with RunFolder(out_dir, Path(paths[0]).resolve().stem if paths else "pydoc") as folder:
        for notice in notices:
            _say(notice)
        _say(
            f"Text    {describe(paths)}: {len(ids):,} characters, {tokenizer.vocab_size:,} distinct, last 10% held out"
        )
        _say(f"Device  {device}, {'packed f16' if packed_f16 else 'f32'}\n{plan.describe()}")
        if options.optimizer is None and options.learning_rate is not None:
            _say("        A learning rate alone selects AdamW. Add `--optimizer muon` for Muon, near 0.02.")
        _say(f"Folder  {folder.path}")
        model = LanguageModel(GPT(plan.config, packed_f16=packed_f16, device=device, seed=options.seed), tokenizer)
        _fit(model, plan, training, held_out, options.seed, folder)
        folder.draw_curve()
    return Run(model, folder.metrics, folder.path)


def _fit(
    model: LanguageModel, plan: Plan, training: np.ndarray, held_out: np.ndarray, seed: int, folder: RunFolder
) -> None:
    """Train, saving the model whenever it scores best so far, and end with those weights."""
    gpt, steps = model.gpt, plan.schedule.steps
    trainer = Trainer(gpt, plan.recipe, plan.tokens_per_step, seed)
    evaluator = Evaluator(gpt, plan.batch_size)
    batches = training_batches(training, plan.batch_size, plan.config.block_size, seed)
    progress = Progress(steps, plan.tokens_per_step, trainer.optimizer.control.log, folder.log)
    best = BestModel(model, folder)

    with progress.bar, best:
        for step in range(1, steps + 1):
            trainer.step(next(batches), step, plan.schedule(step - 1))
            if step % plan.eval_interval == 0 or step == steps:
                val_loss = evaluator.mean_loss(held_out, MOST_HELD_OUT_TOKENS)
                progress.note_evaluation(step, val_loss)
                best.consider(step, val_loss)
            elif step % plan.log_interval == 0:
                progress.note(step)
                best.save()  # by now the GPU has steps queued, so it works while the weights are read
            progress.bar.update()

    if progress.skipped:
        _say(f"Skipped {progress.skipped} of the steps, whose gradients overflowed.")
    if best.step < steps:
        _say(f"The held-out loss was lowest at step {best.step}, so that model is the one kept.")
        gpt.weights.load(best.weights)


def _say(line: str) -> None:
    print(line, file=sys.stderr)
