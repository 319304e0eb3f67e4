"""All that a run will do, with no option left open. A resumed run follows the plan that it was saved with."""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from nanogpt_gpu.config import GPTConfig
from nanogpt_gpu.data.wording import counted
from nanogpt_gpu.lora import LoraConfig
from nanogpt_gpu.optim import Schedule
from nanogpt_gpu.tensors import Shape
from nanogpt_gpu.training.recipe import Recipe


@dataclass(frozen=True)
class Plan:
    config: GPTConfig
    recipe: Recipe
    lora: LoraConfig | None
    batch_size: int  # sequences in a step
    accumulation: int  # the fewest pieces that a step is cut into
    block_size: int  # fine-tuning may use less than the model's context
    steps: int  # with a time limit, the present estimate
    most_steps: int
    warmup: int
    eval_interval: int | None  # None spreads `evaluations` over the steps
    evaluations: int
    most_scored_tokens: int
    seed: int

    @classmethod
    def from_json(cls, fields: Mapping[str, Any]) -> "Plan":
        parts = {
            "config": GPTConfig(**fields["config"]),
            "recipe": Recipe(**{**fields["recipe"], "freeze": tuple(fields["recipe"]["freeze"])}),
            "lora": fields["lora"] and LoraConfig(**fields["lora"]),
        }
        return cls(**{**fields, **parts})

    @property
    def tokens_per_step(self) -> int:
        return self.batch_size * self.block_size

    @property
    def schedule(self) -> Schedule:
        return Schedule(self.steps, self.warmup)

    @property
    def steps_between_evaluations(self) -> int:
        return self.eval_interval or math.ceil(self.steps / self.evaluations)

    @property
    def learning_shapes(self) -> dict[str, Shape]:
        return self.lora.weight_shapes(self.config) if self.lora else self.config.weight_shapes()

    def describe(self, training_tokens: int, time_limit: str | None) -> dict[str, str]:
        c, r, shapes = self.config, self.recipe, self.learning_shapes
        parameters = sum(map(math.prod, c.weight_shapes().values()))
        learning = sum(math.prod(shapes[name]) for name in r.settings(shapes))
        heads = counted(c.n_head, "head") + f" sharing {c.kv_heads} for keys" * (c.kv_heads != c.n_head)
        model = f"{counted(c.n_layer, 'layer')}, {heads}, width {c.n_embd}, context {c.block_size:,}"
        model += f": {parameters:,} parameters"
        if self.lora:
            model += f", frozen under a LoRA of rank {self.lora.rank} with {learning:,}"
        elif learning < parameters:
            model += f", of which {learning:,} learn"

        passes = self.steps * self.tokens_per_step / training_tokens
        steps = f"{self.steps:,} of {self.batch_size} x {self.block_size:,} tokens: {passes:.3g} passes over the text"
        if time_limit:
            steps = f"{'about ' * (self.steps < self.most_steps)}{steps}, within {time_limit}"

        amounts = {"weight decay": r.weight_decay, "dropout": c.dropout, "attention dropout": c.attention_dropout}
        amounts |= {name: x for name, x in (("layer drop", c.layer_drop), ("label smoothing", r.label_smoothing)) if x}
        recipe = f"{'Muon' if r.optimizer == 'muon' else 'AdamW'} at {r.learning_rate:g}"
        return {"Model": model, "Steps": steps, "Recipe": recipe + "".join(f", {n} {x:g}" for n, x in amounts.items())}
