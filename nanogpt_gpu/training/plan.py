"""Filling in the options that were left out, from the amount of text and the device."""

import math
from dataclasses import dataclass
from typing import TypeVar

import numpy as np

from nanogpt_gpu.config import GPTConfig
from nanogpt_gpu.optim import Schedule
from nanogpt_gpu.runtime.devices import Device
from nanogpt_gpu.runtime.gpu import Gpu
from nanogpt_gpu.training.options import TrainOptions
from nanogpt_gpu.training.presets import PRESETS
from nanogpt_gpu.training.step import Recipe

T = TypeVar("T")

TARGET_PASSES = 10  # over the text; beyond that a model mostly memorises it
FEWEST_STEPS = 100
MOST_STEPS_ON_GPU, MOST_STEPS_ON_CPU = 5000, 500
# The more passes, the more a model must be held back. Between these points the values are interpolated.
PASSES = (2, 5, 10, 25)
DROPOUT = (0.0, 0.0, 0.05, 0.2)
ATTENTION_DROPOUT = (0.0, 0.1, 0.3, 0.3)
WEIGHT_DECAY = (0.1, 0.3, 0.3, 0.6)
ADAMW_RATE = 0.002
# A larger batch has a less noisy gradient, and bears a higher rate.
TOKENS_PER_STEP, MUON_RATE = (1024, 4096, 16384), (0.02, 0.03, 0.04)
WARMUP_STEPS = {"muon": 10, "adamw": 100}


@dataclass(frozen=True)
class Plan:
    config: GPTConfig
    recipe: Recipe
    schedule: Schedule
    batch_size: int
    eval_interval: int
    log_interval: int
    passes: float

    @property
    def tokens_per_step(self) -> int:
        return self.batch_size * self.config.block_size

    def describe(self) -> str:
        c, r = self.config, self.recipe
        parameters = sum(map(math.prod, c.weight_shapes().values()))
        return (
            f"Model   {c.n_layer} layers, {c.n_head} heads, width {c.n_embd}, context {c.block_size}: "
            f"{parameters:,} parameters\n"
            f"Steps   {self.schedule.steps:,} of {self.batch_size} sequences: {self.passes:.2g} passes over the text\n"
            f"Recipe  {'Muon' if r.optimizer == 'muon' else 'AdamW'} at {r.learning_rate:g}, weight decay "
            f"{r.weight_decay:g}, dropout {c.dropout:g}, attention dropout {c.attention_dropout:g}"
        )


def make_plan(options: TrainOptions, vocab_size: int, tokens: int, device: Device) -> Plan:
    preset = PRESETS[options.preset or _preset_for(tokens, device)]
    batch_size, block_size = (
        _given(options.batch_size, preset.batch_size),
        _given(options.block_size, preset.block_size),
    )
    passes_per_step = batch_size * block_size / tokens
    most_steps = MOST_STEPS_ON_GPU if device.is_hardware_gpu else MOST_STEPS_ON_CPU
    steps = _given(
        options.max_iters, min(most_steps, max(FEWEST_STEPS, round(TARGET_PASSES / passes_per_step / 50) * 50))
    )
    passes = steps * passes_per_step

    def by_passes(given: float | None, values: tuple[float, ...]) -> float:
        return _given(given, round(float(np.interp(passes, PASSES, values)), 2))

    config = GPTConfig(
        vocab_size,
        block_size,
        _given(options.n_layer, preset.n_layer),
        _given(options.n_head, preset.n_head),
        _given(options.n_embd, preset.n_embd),
        by_passes(options.dropout, DROPOUT),
        by_passes(options.attention_dropout, ATTENTION_DROPOUT),
    )
    # A rate that comes alone was probably chosen for AdamW, and would be 20 times too low for Muon.
    optimizer = options.optimizer or ("muon" if options.learning_rate is None else "adamw")
    muon_rate = round(float(np.interp(batch_size * block_size, TOKENS_PER_STEP, MUON_RATE)), 3)
    rate = _given(options.learning_rate, muon_rate if optimizer == "muon" else ADAMW_RATE)
    recipe = Recipe(optimizer, rate, by_passes(options.weight_decay, WEIGHT_DECAY), options.grad_clip)
    schedule = Schedule(steps, min(WARMUP_STEPS[optimizer], steps // 10))
    # Scoring a ninth of the text costs as much as training on a 27th, so short runs score it seldom.
    evaluations = min(max(round(passes), 2), 4 + steps // 1000)
    eval_interval = _given(options.eval_interval, max(FEWEST_STEPS, math.ceil(steps / evaluations)))
    # Reading the log back costs about as much as a small step on a GPU.
    log_interval = 100 if device.is_hardware_gpu and batch_size * block_size < 2048 and steps >= 1000 else 20
    return Plan(config, recipe, schedule, batch_size, eval_interval, log_interval, passes)


def _preset_for(tokens: int, device: Device) -> str:
    if not (isinstance(device, Gpu) and device.is_hardware_gpu) or tokens < 100_000:
        return "tiny"
    return "baby" if tokens >= 500_000 and device.adapter.kind == "discrete" else "classroom"


def _given(value: T | None, default: T) -> T:
    return default if value is None else value
