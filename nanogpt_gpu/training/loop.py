"""The training loop: a step, now and then a score and a save, and an eye on the clock and on Ctrl-C."""

from dataclasses import replace

from nanogpt_gpu.data.batches import training_batches
from nanogpt_gpu.training.display import Display
from nanogpt_gpu.training.evaluation import Score
from nanogpt_gpu.training.keeper import Keeper
from nanogpt_gpu.training.plan import Plan
from nanogpt_gpu.training.preparing import Prepared
from nanogpt_gpu.training.progress import Progress
from nanogpt_gpu.training.stopping import StopRequest

CLOSING_SECONDS = 1.0  # of a time limit, for the last save
STEPS_AHEAD = 3  # queued before a copy of the weights is waited for, so that the GPU has work meanwhile


def run_steps(run: Prepared, keeper: Keeper, stop: StopRequest, seconds: float | None) -> tuple[Score, int]:
    """Train until the plan ends, the run's own clock shows `seconds`, or a stop is asked for.

    Gives the score and the step of the model that is kept.
    """
    trainer, plan, position = run.trainer, run.state.plan, run.state.position
    batches = training_batches(run.corpus.training, plan.batch_size, plan.block_size, plan.seed, position.step)
    display = Display(run.model, keeper.metrics, position.step, plan.steps, visible=trainer.ranks.leads)
    progress = Progress(position, trainer.optimizer.control.log, plan, listeners=(keeper.log, display.show))

    with display:
        stopping = False
        while position.step < plan.steps and not stopping:
            tokens, targets = next(batches)
            trainer.step(tokens, targets, position.step + 1, plan.schedule(position.step))
            position.step += 1

            plan, stopping = _agreed_course(run, _within(seconds, plan, progress), stop)
            evaluating = position.step >= min(plan.steps, position.evaluated_at + plan.steps_between_evaluations)
            progress.after_step(plan.steps, may_end_line=not evaluating and not stopping)
            display.advance(plan.steps)

            if evaluating:
                score, position.evaluated_at = run.evaluator.score(), position.step
                progress.end_line(score)
                if position.best is None or score.loss < position.best.loss:
                    position.best, position.best_at = score, position.step
                    keeper.keep_model()
            elif position.step >= position.evaluated_at + STEPS_AHEAD:
                keeper.tend()
            if keeper.state_is_due and position.step < plan.steps and not stopping:
                progress.catch_up()
                keeper.keep_state(replace(run.state, plan=plan))

        # The state comes first, since whoever asked for a stop may not wait for a score.
        progress.catch_up()
        keeper.keep_state(replace(run.state, plan=plan))
        if position.evaluated_at < position.step:
            score = run.evaluator.score()
            progress.end_line(score)
            if position.best is None or score.loss < position.best.loss:
                keeper.keep_model(until_resumed=True)
                return score, position.step
    keeper.settle_on_best()
    assert position.best is not None
    return position.best, position.best_at


def _within(seconds: float | None, plan: Plan, progress: Progress) -> Plan:
    """`plan` with the steps that will have been made in `seconds`, and time left to score and save the model."""
    if seconds is None:
        return plan
    step, left = progress.position.step, seconds - CLOSING_SECONDS - progress.elapsed
    if progress.seconds_per_step is None:
        steps = max(plan.steps, step + 1) if left > 0 else step
    else:
        scoring = plan.most_scored_tokens / plan.tokens_per_step / 2
        steps = max(step, progress.done + int(left / progress.seconds_per_step - scoring))
    return replace(plan, steps=min(steps, plan.most_steps))


def _agreed_course(run: Prepared, plan: Plan, stop: StopRequest) -> tuple[Plan, bool]:
    """All ranks go by the first one's clock, and stop if any has been told to."""
    steps, signals = zip(*run.trainer.ranks.gather((plan.steps, stop.signal)), strict=True)
    if any(signals):
        stop.signal = max(signals)
    return plan if steps[0] == plan.steps else replace(plan, steps=steps[0]), any(signals)
