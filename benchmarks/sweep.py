"""How far the default options are from the best of some others, in bits per byte on the held-out text.

    python benchmarks/sweep.py DATA ...

Each variant changes one thing in the plan that the defaults chose.
"""

import io
import sys
import tempfile
from contextlib import redirect_stderr
from typing import Any

import nanogpt_gpu as ng
from nanogpt_gpu.formats.model_file import STATE_FILE
from nanogpt_gpu.training.plan import Plan
from nanogpt_gpu.training.state import State


def trained(path: str, **options: Any) -> tuple[float, Plan]:
    with tempfile.TemporaryDirectory() as folder, redirect_stderr(io.StringIO()):
        run = ng.train(path, out_dir=folder, **options)
        return run.score.bits_per_byte, State.read(run.out_dir / STATE_FILE).plan


def variants(plan: Plan, has_bpe: bool) -> dict[str, dict[str, Any]]:
    config, rows = plan.config, plan.batch_size
    return {
        "characters" if has_bpe else "BPE of 1,024": {"tokenizer": "char"} if has_bpe else {"vocab_size": 1024},
        "a third narrower": {"n_embd": 32 * round(config.n_embd / 48), "n_head": 4},
        "half the context": {"block_size": plan.block_size // 2, "batch_size": 2 * rows},
        "twice the context": {"block_size": 2 * plan.block_size, "batch_size": max(1, rows // 2)},
        "half the steps": {"max_iters": plan.steps // 2},
        "twice the steps": {"max_iters": 2 * plan.steps},
        "half the rate": {"optimizer": "muon", "learning_rate": plan.recipe.learning_rate / 2},
    }


def main(paths: list[str]) -> None:
    print("| Data | Default | Best other | Which | Default's excess |\n| --- | ---: | ---: | --- | ---: |")
    for path in paths:
        default, plan = trained(path)
        options = variants(plan, has_bpe=plan.config.vocab_size in (2**n for n in range(9, 16)))
        others = {name: trained(path, **changes)[0] for name, changes in options.items()}
        print(path, {name: round(score, 4) for name, score in others.items()}, file=sys.stderr)
        which = min(others, key=others.__getitem__)
        print(
            f"| {path} | {default:.3f} | {others[which]:.3f} | {which} | {default / others[which] - 1:+.1%} |",
            flush=True,
        )


if __name__ == "__main__":
    main(sys.argv[1:])
