"""`train`: starting or resuming a run, from its files to its saved model."""

import signal
import sys
import time
from collections.abc import Iterator
from contextlib import ExitStack
from dataclasses import fields, replace
from pathlib import Path
from typing import Any

from nanogpt_gpu.errors import UserError
from nanogpt_gpu.formats.model_file import MODEL_FILE, STATE_FILE, read_model
from nanogpt_gpu.model import GPT
from nanogpt_gpu.paths import user_path
from nanogpt_gpu.runtime.devices import lost_devices_explained
from nanogpt_gpu.training.keeper import Keeper
from nanogpt_gpu.training.loop import run_steps
from nanogpt_gpu.training.options import TrainOptions, seconds_in
from nanogpt_gpu.training.preparing import Prepared, prepare, with_anchored_paths
from nanogpt_gpu.training.ranks import Ranks, join_ranks
from nanogpt_gpu.training.run import Run
from nanogpt_gpu.training.run_folder import RunFolder, refuse_if_taken, resumable
from nanogpt_gpu.training.state import State
from nanogpt_gpu.training.stopping import stop_requests


def train(*data: str | Path | list[str | Path], gpt_class: type[GPT] = GPT, **options: Any) -> Run:
    """Train on files or folders, or with none on the built-in text. The options are the command's.

    An interrupt saves the run. In a notebook or at a prompt this then returns it; a script is stopped.
    """
    known = [field.name for field in fields(TrainOptions)]
    if unknown := [name for name in options if name not in known]:
        raise UserError(f"train has no option {unknown[0]!r}. It has {', '.join(known)}.")
    if not (isinstance(gpt_class, type) and issubclass(gpt_class, GPT)):
        raise UserError(f"gpt_class must be a subclass of ng.GPT, not {gpt_class!r}.")
    paths = [path for item in data for path in (item if isinstance(item, list | tuple | Iterator) else [item])]
    if data and not paths:
        raise UserError("train was given an empty list of files.")
    given = TrainOptions(**{name: x for name, x in options.items() if x is not None})
    run = run_training([str(user_path(path, "DATA")) for path in paths], given, join_ranks(), gpt_class)
    if run.stopped_by == signal.SIGINT and not hasattr(sys, "ps1"):  # which IPython sets too
        raise KeyboardInterrupt
    if run.stopped_by not in (0, signal.SIGINT):
        raise SystemExit(128 + run.stopped_by)
    return run


def run_training(data: list[str], options: TrainOptions, ranks: Ranks, gpt_class: type[GPT] = GPT) -> Run:
    began, options = time.perf_counter(), options.checked()
    out_dir = None if options.out_dir is None else user_path(options.out_dir, "out_dir")
    with ranks.failing_together(), ExitStack() as stack:
        folder = saved = None
        if options.resume:
            out_dir = resumable(out_dir)
            folder = stack.enter_context(RunFolder(out_dir)) if ranks.leads else None
            saved = _rescheduled(State.read(out_dir / STATE_FILE), with_anchored_paths(options))
            data, options = data or saved.data, saved.options
        elif out_dir is not None:
            refuse_if_taken(out_dir)
        with lost_devices_explained():
            run = prepare(data, options, saved, gpt_class, ranks)
            initial = run.evaluator.score() if options.init_from and not run.state.position.step else None
        del saved  # its arrays are on the device now
        ranks.gather(None)  # no rank is still looking at the folder

        stop = stack.enter_context(stop_requests())
        if ranks.leads and folder is None:
            folder = stack.enter_context(RunFolder.new(out_dir, _name_of(data)))
        path = ranks.agreed(folder.path if folder else Path())
        position = run.state.position
        limit, spent = options.time_limit, time.perf_counter() - began
        seconds = None if limit is None else seconds_in("time_limit", limit) - spent
        try:
            with lost_devices_explained():
                keeper = Keeper(folder, run.trainer, run.start, run.state)
                if ranks.leads:
                    _announce(run, path)
                score, best_step = run_steps(run, keeper, stop, seconds)
                keeper.close()
        except UserError as error:
            raise UserError(f"{error}{_what_is_left(folder, options.resume)}") from error.__cause__
        ranks.gather(None)  # the model file is whole
        if best_step < position.step:
            best = read_model(path / MODEL_FILE)[0]
            run.trainer.optimizer.weights.load(best.adapters[best.attached][1] if best.attached else best.weights)
    if position.skipped and ranks.leads:
        print(f"Skipped {position.skipped} of the steps, whose gradients overflowed.", file=sys.stderr)
    run.model.gpt.checkpoint = False
    baseline = run.corpus.baseline_bits_per_byte
    return Run(run.model, keeper.metrics, path, score, best_step, baseline, stop.signal, initial)


def _rescheduled(saved: State, given: TrainOptions) -> State:
    """`saved`, with whatever `given` may change. A new time limit counts from now."""
    options, plan, position = saved.options_with(given), saved.plan, saved.position
    options = replace(options, time_limit=saved.options.time_limit)
    if given.max_iters and given.max_iters != saved.options.max_iters:
        if given.max_iters <= position.step and given.max_iters != plan.steps:
            raise UserError(f"This run has made {position.step:,} steps already, so --max-iters must be more.")
        plan = replace(plan, steps=given.max_iters, most_steps=given.max_iters)
        options = replace(options, time_limit=given.time_limit)
    if given.time_limit and given.time_limit != saved.options.time_limit and position.step < plan.most_steps:
        plan = replace(plan, steps=plan.most_steps)
        options = replace(options, time_limit=f"{position.seconds + seconds_in('time_limit', given.time_limit):.1f}s")
    return replace(saved, options=options, plan=replace(plan, eval_interval=options.eval_interval))


def _announce(run: Prepared, path: Path) -> None:
    step, plan = run.state.position.step, run.state.plan
    folder = f"{path}" + f", going on from step {step:,}" * (0 < step < plan.steps)
    lines = [*run.notices, *(f"{title:8}{text}" for title, text in {**run.summary, "Folder": folder}.items())]
    if step == plan.steps:
        lines.append(f"This run is finished. To train it further, add a --max-iters above {step:,}.")
    print("\n".join(lines), file=sys.stderr)


def _what_is_left(folder: RunFolder | None, resumed: bool) -> str:
    """After a failure: what the folder still holds."""
    if folder is None:
        return ""
    folder.finish()
    if (folder.path / MODEL_FILE).exists():
        return f" The best model so far is whole in {folder.path}, and --resume goes on from the last save."
    if State.step_of(folder.path / STATE_FILE) or resumed:
        return f" --resume goes on from the last save in {folder.path}."
    folder.discard()
    return ""


def _name_of(data: list[str]) -> str:
    """For a folder under runs/: the first path's last part that is not a pattern."""
    if not data or data[0] == "-":
        return "stdin" if data else "pydoc"
    parts = [part for part in Path(data[0]).absolute().resolve().parts[1:] if not set(part) & set("*?")]
    return Path(parts[-1]).stem if parts else "run"
