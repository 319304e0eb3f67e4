"""The training loop: a step, now and then a score and a save, and an eye on the clock and on Ctrl-C."""

from dataclasses import replace

from nanogpt_gpu.data.batches import training_batches
from nanogpt_gpu.training.display import Display
from nanogpt_gpu.training.evaluation import Score
from nanogpt_gpu.training.keeper import Keeper
from nanogpt_gpu.training.plan import Plan
from nanogpt_gpu.training.preparing import Prepared
from nanogpt_gpu.training.progress import Progress
from nanogpt_gpu.training.run_folder import Metrics
from nanogpt_gpu.training.stopping import StopRequest

CLOSING_SECONDS = 1.0  # of a time limit, for the last save


def run_steps(run: Prepared, keeper: Keeper, stop: StopRequest, seconds: float | None) -> Score | None:
    """Train until the plan ends, the run's own clock shows `seconds`, or a stop is asked for.

    A run that stops before its first evaluation gets one, whose score this returns.
    """
    trainer, plan, position, ranks = run.trainer, run.state.plan, run.state.position, run.trainer.ranks
    batches = training_batches(
        run.corpus.training, plan.batch_size, plan.block_size, run.state.options.seed, position.step
    )

    def report(line: Metrics, tokens_per_second: float | None) -> None:
        keeper.log(line)
        display.show(keeper.metrics, tokens_per_second)

    progress = Progress(position, trainer.optimizer.control.log, plan.tokens_per_step, plan.config.vocab_size, report)
    score, stopping = None, False
    with Display(run.model, position.step, plan.steps, ranks.leads) as display:
        while position.step < plan.steps and not stopping:
            trainer.step(*next(batches), position.step + 1, plan.schedule(position.step))
            position.step += 1

            steps = plan.steps if seconds is None else _steps_within(seconds, plan, progress)
            votes = ranks.gather((steps, stop.signal))
            steps, stop.signal = votes[0][0], max(stop.signal, *(signal for _, signal in votes))
            plan, stopping = plan if steps == plan.steps else replace(plan, steps=steps), any(s for _, s in votes)
            is_due = position.step >= min(steps, position.evaluated_at + plan.steps_between_evaluations)

            progress.after_step(steps, needs_line=not is_due and not stopping)
            display.advance(steps)
            if is_due or (stopping and position.best is None):
                score = run.evaluator.score()
                progress.end_line(score)
                if position.best is None or score.loss < position.best.loss:
                    keeper.keep_model()
                    # A score taken only because of a stop must not decide anything, or resuming would not be exact.
                    position.best, position.best_at = (score, position.step) if is_due else (None, 0)
                position.evaluated_at = position.step if is_due else position.evaluated_at
            elif position.step - position.evaluated_at >= 3:
                keeper.tend()
            if keeper.state_is_due and position.step < steps and not stopping:
                progress.catch_up()
                keeper.keep_state(replace(run.state, plan=plan))
        progress.end_line(None)
    keeper.keep_state(replace(run.state, plan=plan))
    return position.best or score


def _steps_within(seconds: float, plan: Plan, progress: Progress) -> int:
    """The steps that will have been made in `seconds`, with time left to score and save the model."""
    step, left = progress.position.step, seconds - CLOSING_SECONDS - progress.elapsed
    if progress.seconds_per_step is None:
        return min(plan.most_steps, max(plan.steps, step + 1)) if left > 0 else step
    scoring = plan.most_scored_tokens / plan.tokens_per_step / 2
    return min(plan.most_steps, max(step, progress.done + int(left / progress.seconds_per_step - scoring)))
