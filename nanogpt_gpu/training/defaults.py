"""Filling in the options that were left out, from the text and from what the device can afford."""

from dataclasses import replace
from typing import NamedTuple, TypeVar

import numpy as np

from nanogpt_gpu.config import GPTConfig
from nanogpt_gpu.data.corpus import Corpus
from nanogpt_gpu.data.tokenizers.characters import CharTokenizer
from nanogpt_gpu.errors import UserError
from nanogpt_gpu.lora import LoraConfig
from nanogpt_gpu.registry import power_of_two
from nanogpt_gpu.training.architecture import new_config, tuned_config
from nanogpt_gpu.training.budget import Budget
from nanogpt_gpu.training.options import TrainOptions, globs_in
from nanogpt_gpu.training.plan import Plan
from nanogpt_gpu.training.presets import PRESETS, Preset
from nanogpt_gpu.training.recipe import Recipe

T = TypeVar("T")


class Size(NamedTuple):
    preset: Preset
    least_text: int  # tokens of text, and
    least_training: int  # tokens that the budget trains it on, below which a smaller model does better


SIZES = [
    Size(PRESETS["gpt2"], 200_000_000, 400_000_000),
    Size(
        replace(PRESETS["baby"], n_layer=8, n_head=8, n_embd=512, block_size=512, batch_size=32),
        20_000_000,
        150_000_000,
    ),
    Size(PRESETS["baby"], 150_000, 8_000_000),
    Size(PRESETS["classroom"], 30_000, 2_000_000),
    Size(PRESETS["tiny"], 0, 0),
]
TARGET_PASSES, FINE_TUNING_PASSES = 10, 3  # over the text; beyond that a model mostly memorises it
STEPS_TO_SETTLE, FEWEST_SEQUENCES = 600, 8  # a small text gets small batches, so as to make this many steps
FEWEST_STEPS, FEWEST_FINE_TUNING_STEPS = 100, 20
# The more passes, the more a model must be held back. Between these points the values are interpolated.
PASSES = (2, 5, 10, 25)
DROPOUT = (0.0, 0.0, 0.05, 0.2)
ATTENTION_DROPOUT = (0.0, 0.1, 0.3, 0.3)
WEIGHT_DECAY = (0.1, 0.3, 0.3, 0.6)
MOST_DECAY = 8  # the decay times the rate and the steps: past this, a model forgets faster than it learns
# A larger batch has a less noisy gradient, and bears a higher rate.
TOKENS_PER_STEP, MUON_RATE = (1024, 4096, 16384), (0.02, 0.03, 0.04)
ADAMW_RATE, LORA_RATE = 0.002, 0.0005
FINE_TUNING_RATE_BY_WIDTH = 0.06
MUON_TO_ADAMW = 10  # in fine-tuning
MOST_TOKENS_PER_STEP = 2**26
SEED = 1337
WARMUP_STEPS = {"muon": 10, "adamw": 100}


def make_plan(options: TrainOptions, corpus: Corpus, budget: Budget, base: GPTConfig | None) -> Plan:
    """`base` is the config of the model to fine-tune."""
    text = len(corpus.training)
    if base is None:
        preset = PRESETS[options.preset] if options.preset else _shape_for(corpus, budget)
        config = new_config(options, preset, corpus.tokenizer.vocab_size)
        block_size, rows = config.block_size, preset.batch_size
    else:
        config = tuned_config(options, base)
        block_size, rows = _fine_tuning_batch(options, config, text, budget)
    accumulation = options.gradient_accumulation_steps or 1
    batch_size = _given(options.batch_size, rows) * accumulation
    if (per_step := batch_size * block_size) > MOST_TOKENS_PER_STEP:
        raise UserError(
            f"A step of {per_step:,} tokens passes the limit of {MOST_TOKENS_PER_STEP:,}. Lower --batch-size."
        )

    passes_wanted, fewest = (FINE_TUNING_PASSES, FEWEST_FINE_TUNING_STEPS) if base else (TARGET_PASSES, FEWEST_STEPS)
    most_steps = _given(options.max_iters, max(fewest, _rounded(passes_wanted * text / per_step)))
    affordable = max(1, _rounded(budget.tokens(config, block_size) / per_step))
    if options.time_limit:
        steps = min(most_steps, affordable)
    else:
        steps = most_steps = _given(options.max_iters, min(most_steps, max(fewest, affordable)))
    passes = steps * per_step / text

    def by_passes(given: float | None, values: tuple[float, ...]) -> float:
        return _given(given, 0.0 if base else round(float(np.interp(passes, PASSES, values)), 2))

    dropout, attention_dropout = (
        by_passes(options.dropout, DROPOUT),
        by_passes(options.attention_dropout, ATTENTION_DROPOUT),
    )
    config = replace(config, dropout=dropout, attention_dropout=attention_dropout, layer_drop=options.layer_drop or 0.0)
    # A rate that comes alone was probably chosen for AdamW, and would be 20 times too low for Muon.
    optimizer = options.optimizer or ("muon" if options.learning_rate is None and base is None else "adamw")
    rate = _given(options.learning_rate, _rate(options, optimizer, per_step, base))
    decay = _given(options.weight_decay, min(by_passes(None, WEIGHT_DECAY), float(f"{MOST_DECAY / rate / steps:.2g}")))
    recipe = Recipe(
        optimizer, rate, decay, _given(options.grad_clip, 1.0), options.label_smoothing or 0.0,
        globs_in(options.freeze), fine_tuning=base is not None,
    )  # fmt: skip

    # Scoring a token costs a third of training on it. It gets a small part of a long run, or of the budget.
    most_scored = int(
        min(np.clip(steps * per_step / 4, 2**17, 2**20), max(2**12, 2 * budget.tokens(config, block_size)))
    )
    if options.time_limit:
        most_scored = min(most_scored, max(2**12, steps * per_step // 8))
    most_scored = min(most_scored, len(corpus.held_out))
    evaluations = min(max(round(passes), 2), 4 + steps // 1000, 10, max(1, steps // (20 if passes > 4 else 100)))
    return Plan(
        config, recipe, _lora(options), batch_size, accumulation, block_size, steps, most_steps,
        min(WARMUP_STEPS[optimizer], steps // 10), options.eval_interval, evaluations, most_scored,
        _given(options.seed, SEED),
    )  # fmt: skip


def _shape_for(corpus: Corpus, budget: Budget) -> Preset:
    """The largest size that the text and the budget bear, with a context and a batch to suit the text."""
    text = len(corpus.training)
    rarity = 1 if isinstance(corpus.tokenizer, CharTokenizer) else 2  # rarer tokens are sooner learnt by heart

    def suits(size: Size) -> bool:
        config = new_config(TrainOptions(), size.preset, corpus.tokenizer.vocab_size)
        enough = min(size.least_training, TARGET_PASSES * text)
        return text >= size.least_text * rarity and budget.tokens(config, config.block_size) >= enough

    preset = next(filter(suits, SIZES)).preset
    per_step = min(preset.batch_size * preset.block_size, max(256, TARGET_PASSES * text / STEPS_TO_SETTLE))
    block_size = min(preset.block_size, max(64, power_of_two(int(per_step / FEWEST_SEQUENCES))))
    if turns := corpus.training.turns:  # an answer can only be learnt with its prompt in view
        most_fit = int(np.quantile(np.diff(turns.starts), 0.9))
        longest = power_of_two(int(per_step / FEWEST_SEQUENCES) // 2 + 1)  # but few long sequences teach little
        block_size = max(block_size, min(power_of_two(most_fit), longest))
    return replace(preset, block_size=block_size, batch_size=max(1, round(per_step / block_size)))


def _fine_tuning_batch(options: TrainOptions, config: GPTConfig, text: int, budget: Budget) -> tuple[int, int]:
    """The length and the number of sequences: few enough tokens to leave some hundred steps."""
    if options.preset:
        raise UserError("--preset does not go with --init-from, whose model has its own shape. Leave it out.")
    longest = config.block_size if options.rope_scaling else min(config.block_size, 512, max(16, text // 2))
    block_size = _given(options.block_size, longest)
    tokens = min(FINE_TUNING_PASSES * text, budget.tokens(config, block_size)) / 100
    return block_size, int(np.clip(tokens / block_size, 1, max(1, 8192 // block_size)))


def _rate(options: TrainOptions, optimizer: str, tokens_per_step: int, base: GPTConfig | None) -> float:
    if base is not None:
        rate = LORA_RATE if options.lora_rank else FINE_TUNING_RATE_BY_WIDTH / base.n_embd
        return float(f"{rate * (MUON_TO_ADAMW if optimizer == 'muon' else 1):.1g}")
    return (
        round(float(np.interp(tokens_per_step, TOKENS_PER_STEP, MUON_RATE)), 3) if optimizer == "muon" else ADAMW_RATE
    )


def _lora(options: TrainOptions) -> LoraConfig | None:
    if options.lora_rank is None:
        return None
    alpha = _given(options.lora_alpha, 2.0 * options.lora_rank)
    return LoraConfig(options.lora_rank, alpha, globs_in(options.lora_targets) or LoraConfig.targets)


def _rounded(steps: float) -> int:
    return round(steps / 50) * 50 if steps > 100 else round(steps)


def _given(value: T | None, default: T) -> T:
    return default if value is None else value
