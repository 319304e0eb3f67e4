"""From the options, or from a saved state, to a run that is ready for its next step. Nothing is written yet."""

import glob
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any

from nanogpt_gpu.data.corpus import Corpus, Source, read, tokenize
from nanogpt_gpu.errors import UserError
from nanogpt_gpu.formats import loading
from nanogpt_gpu.formats.stored import Stored, class_name
from nanogpt_gpu.generation import LanguageModel
from nanogpt_gpu.model import GPT
from nanogpt_gpu.paths import user_path
from nanogpt_gpu.runtime.devices import Device, open_device, packs_f16
from nanogpt_gpu.training import fitting
from nanogpt_gpu.training.budget import Budget
from nanogpt_gpu.training.defaults import make_plan
from nanogpt_gpu.training.evaluation import Evaluator
from nanogpt_gpu.training.options import TrainOptions, bytes_in, seconds_in
from nanogpt_gpu.training.plan import Plan
from nanogpt_gpu.training.ranks import Ranks
from nanogpt_gpu.training.state import LOCATIONS, State
from nanogpt_gpu.training.step import Trainer
from nanogpt_gpu.training.vocabulary import choose_tokenizer, is_for_browser

DEFAULT_LORA_NAME = "lora"
NANOGPT_STARTS = {"scratch": "leave it out", "resume": "give --resume in its place"}


@dataclass(frozen=True)
class Prepared:
    state: State
    corpus: Corpus
    start: Stored  # the model, of whose arrays only those that training leaves alone are sure to be there
    model: LanguageModel
    trainer: Trainer
    evaluator: Evaluator
    notices: list[str]
    summary: dict[str, str]


def anchored(path: str) -> str:
    """A path or a glob that means the same in any working folder. Any other name stays as it is."""
    place = user_path(path, "a file")
    if place.exists():
        return str(place.absolute())
    return str(Path(glob.escape(str(Path.cwd()))) / place) if glob.has_magic(path) else path


def with_anchored_paths(options: TrainOptions) -> TrainOptions:
    paths = {name: path for name in LOCATIONS if (path := getattr(options, name)) not in (None, "char", "bpe")}
    changes: dict[str, Any] = {name: anchored(path) for name, path in paths.items()}
    return replace(options, **changes)


def prepare(
    data: list[str], options: TrainOptions, saved: State | None, gpt_class: type[GPT], ranks: Ranks
) -> Prepared:
    if ranks.count > 1 and "-" in (*data, options.val_data):
        raise UserError("Only one MPI rank can read standard input, and all need the text. Save it to a file.")
    read_text = partial(read, field=options.field, encoding=options.encoding)
    source, held_out = read_text(data), None if options.val_data is None else read_text([options.val_data])
    fingerprint = source.fingerprint + (held_out.fingerprint if held_out else "")
    _check_same_run(saved, source, fingerprint, gpt_class, ranks)

    notices: list[str] = []  # held back, so that a refusal below is the only message
    device = open_device(options.device, options.kernels or "auto", notices, ranks.index_on_machine)
    packed_f16 = ranks.agreed(packs_f16(device, options.precision))
    time_limit = None if options.time_limit is None else seconds_in("time_limit", options.time_limit)
    budget = saved.budget if saved else ranks.agreed(Budget.of(device, packed_f16, time_limit))

    base = saved.model if saved and saved.model else _base_model(options, notices)
    tokenizer, vocab_size = (base.tokenizer, None) if base else choose_tokenizer(options, source, budget)
    corpus = tokenize(source, held_out, tokenizer, vocab_size, genai=is_for_browser(options))
    plan = saved.plan if saved else make_plan(options, corpus, budget, base.config if base else None)
    if len(corpus.training) <= plan.block_size + 1:
        raise UserError(
            f"{source.name} is too short: it gives {len(corpus.training):,} tokens to train on, "
            f"for a context of {plan.block_size:,}. Give more text, or a smaller --block-size."
        )

    limit = None if options.max_memory is None else bytes_in("max_memory", options.max_memory)
    shapes = plan.learning_shapes
    resting = fitting.resting_bytes(plan.config.weight_shapes() | shapes, plan.recipe.settings(shapes), packed_f16)
    room = fitting.Room.before_building(device, resting, limit)

    start = (
        replace(base, config=plan.config, tokenizer=corpus.tokenizer)
        if base
        else Stored(plan.config, corpus.tokenizer, {})
    )
    start, model = _build(replace(start, gpt_class=class_name(gpt_class)), options, plan, device, packed_f16, gpt_class)
    trainer = Trainer(model.gpt, plan.recipe, (plan.batch_size, plan.block_size), plan.seed, ranks)
    for name, array in saved.optimizer.items() if saved else ():
        if name != "loss_scale" or (saved and saved.packed_f16 == packed_f16):  # f32's scale would not do for f16
            trainer.optimizer.state[name].assign(array)
    evaluator = Evaluator(model.gpt, corpus.held_out, plan.block_size, plan.most_scored_tokens, ranks)
    fit = fitting.fit(trainer, evaluator, plan.batch_size // plan.accumulation, room)

    notices += [*source.notes, *(held_out.notes if held_out else []), *corpus.notes]
    if options.optimizer is None and options.learning_rate is not None and not options.init_from:
        notices.append("A learning rate alone selects AdamW. Add `--optimizer muon` for Muon, near 0.02.")
    summary = {
        "Text": corpus.description,
        "Device": f"{device}, {'packed f16' if packed_f16 else 'f32'}" + f"; {ranks.count} ranks" * (ranks.count > 1),
        **plan.describe(len(corpus.training), options.time_limit),
        "Memory": fit.describe(resting),
    }
    where = [anchored(path) for path in data]
    state = State(with_anchored_paths(options), where, fingerprint, budget, plan, packed_f16, class_name(gpt_class))
    state = replace(state, position=saved.position) if saved else state
    return Prepared(state, corpus, start, model, trainer, evaluator, notices, summary)


def _check_same_run(saved: State | None, source: Source, fingerprint: str, gpt_class: type[GPT], ranks: Ranks) -> None:
    if len(set(ranks.gather(fingerprint))) > 1:
        raise UserError(f"The ranks read different text from {source.name}. Give each the same files.")
    if saved and saved.fingerprint != fingerprint:
        raise UserError(
            f"The text of {source.name} has changed since this run began, so it cannot go on as it would have. "
            "Name the original text, or train its model on the new text with --init-from."
        )
    if saved and saved.gpt_class != class_name(gpt_class):
        name = saved.gpt_class or "ng.GPT"
        raise UserError(f"This run trains a {name}. Resume it in Python, with ng.train(..., gpt_class={name}).")


def _base_model(options: TrainOptions, notices: list[str]) -> Stored | None:
    if options.init_from is None:
        return None
    if options.tokenizer or options.vocab_size:
        raise UserError("--init-from keeps that model's tokenizer. Leave out --tokenizer and --vocab-size.")
    if options.init_from in NANOGPT_STARTS and not Path(options.init_from).exists():
        raise UserError(f"--init-from takes a model. For {options.init_from!r}, {NANOGPT_STARTS[options.init_from]}.")
    base = loading.read(options.init_from)
    if base.adapters and not options.lora_rank:
        notices.append(
            "The attached adapter is merged into the weights. Any other would no longer fit, and is left out."
        )
        return base.merged()
    if base.attached not in (None, options.lora_name or DEFAULT_LORA_NAME):
        notices.append(f"This adapter goes on the plain weights, and the adapter {base.attached!r} is kept beside it.")
    return base


def _build(
    start: Stored, options: TrainOptions, plan: Plan, device: Device, packed_f16: bool, gpt_class: type[GPT]
) -> tuple[Stored, LanguageModel]:
    if not start.weights:
        gpt = gpt_class(plan.config, packed_f16=packed_f16, device=device, seed=plan.seed)
        return start, LanguageModel(gpt, start.tokenizer)
    model = start.build(device, packed_f16, gpt_class)
    if plan.lora is None:
        return replace(start, weights={}), model
    name = options.lora_name or DEFAULT_LORA_NAME
    if name not in start.adapters:
        model.gpt.add_lora(name, plan.lora, seed=plan.seed)
    elif start.adapters[name][0] != plan.lora:
        raise UserError(
            f"This model already has an adapter called {name!r}: {start.adapters[name][0]}. "
            "Give those settings to go on training it, or another --lora-name."
        )
    model.gpt.attach(name)
    return replace(start, adapters={**start.adapters, name: (plan.lora, {})}, attached=name), model
