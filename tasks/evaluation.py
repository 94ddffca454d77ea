"""The stages of an evaluation: finding a model, sampling its replies, and recording the result."""

from collections.abc import Iterator
from pathlib import Path

import pyarrow.parquet as pq
from prefect import task
from prefect.artifacts import create_markdown_artifact

from rl_core.algorithm.metrics import subsets
from rl_core.analysis.accuracy import measure_accuracy
from rl_core.analysis.opened import with_texts
from rl_core.config.operation.logger import Mlflow
from rl_core.config.recipe import Recipe
from rl_core.errors import BadInput, RunFailed
from rl_core.reports.evaluation import accuracy_table, evaluation_lines
from rl_core.reports.formatting import markdown
from rl_core.run.evaluation import Candidate, sample_replies
from rl_core.run.lineage.models import LIKE_A_RUN
from rl_core.samples.sample import Samples
from rl_core.store.evaluation import Accuracy, Evaluation, ModelResult
from rl_core.store.folder import NoSuchRun
from rl_core.store.ledger import keep_images, samples_table
from rl_core.system.files import atomic
from rl_core.system.images import ImageStore
from tasks.runtime.messages import say, warn
from tasks.runtime.options import RUN_ONCE
from tasks.runtime.pools import pool_launcher
from tasks.tracking.lookup import locate_run
from tasks.tracking.parent_run import finish_parent, start_parent

type Step = int | str | None


def find_candidates(model: str | None, step: Step, second_model: str | None, second_step: Step) -> list[Candidate]:
    """Each name is a run if there is such a run, and otherwise a model. None is the recipe's own model.

    A lone step applies to each model that is a run.
    """
    wanted = [(model, step)]
    if second_step is not None:
        wanted.append((second_model or model, second_step))
    elif second_model:
        wanted.append((second_model, step))
    candidates = [_find_candidate(name, own_step) if name else Candidate() for name, own_step in wanted]
    takes_step = [candidate.run is not None for candidate in candidates]
    if (step is not None and not any(takes_step)) or (second_step is not None and not takes_step[1]):
        raise BadInput("--step needs a --model that is a run.")
    if step is not None and second_step is not None and not takes_step[0]:
        raise BadInput(f"The first --step goes with {model}, which is no run.")
    if len({candidate.weights for candidate in candidates}) < len(candidates):
        raise BadInput("Both models have the same weights, so there is nothing to compare. Give each its own --step.")
    return candidates


def _find_candidate(name: str, step: Step) -> Candidate:
    try:
        return Candidate.of_run(locate_run(name), step)
    except NoSuchRun:
        if LIKE_A_RUN.fullmatch(name) and not Path(name).is_dir():
            raise
        return Candidate(name=name)


@task(**RUN_ONCE)
def evaluate_model(recipe: Recipe, candidate: Candidate, folder: Path) -> tuple[ModelResult, Samples]:
    """Samples a model's replies, stores them in `folder`, and measures its accuracy."""
    say(f"Evaluating {candidate.name or recipe.policy.model_name}")
    replies = sample_replies(recipe, candidate, folder, pool_launcher(recipe.cluster))
    samples = replies.samples
    keep_images(samples, ImageStore(folder / "images"))
    file = folder / "replies.parquet"
    with atomic(file) as partial:
        pq.write_table(
            with_texts(samples_table(replies.step or 0, samples), replies.parser), partial, compression="zstd"
        )
    for warning in replies.warnings:
        warn(warning)
    if unscored := [sample for sample in samples if sample.had_outage]:
        raise RunFailed(
            f"An outage left {len(unscored)} of {len(samples)} samples unscored, so {replies.model} has no accuracy. "
            f"Its replies are in {file}. The first cause: {unscored[0].failure}"
        )
    if failed := [sample for sample in samples if not sample.has_reward]:
        cause = failed[0].failure or "its reward is not finite"
        warn(f"{len(failed)} of {len(samples)} samples have no reward, and count as wrong: {cause}")

    group_size = recipe.grpo.val_num_generations_per_prompt
    by_kind: dict[str, dict[str, Accuracy]] = {"tasks": {}, "data_source": {}}
    for prefix, rows in subsets(samples).items():
        kind, _, name = prefix.partition("/")
        by_kind[kind][name] = measure_accuracy([samples[row] for row in rows], group_size)
    result = ModelResult(
        **dict(measure_accuracy(samples, group_size)),
        model=replies.model,
        step=replies.step,
        tasks=by_kind["tasks"],
        data_sources=by_kind["data_source"],
        replies=file,
    )
    return result, Samples(samples)


@task(**RUN_ONCE)
def publish_evaluation(evaluation: Evaluation, settings: Mlflow) -> None:
    """Gives each model an MLflow run, and attaches the result to the Prefect run."""
    summary = markdown(list(evaluation_lines(evaluation)), *accuracy_table(evaluation))
    create_markdown_artifact(summary, description="The evaluation")
    for number, result in enumerate(evaluation.models):
        link = start_parent(settings.run_name or f"eval {result.model}", settings)
        evaluation.models[number] = result.model_copy(update={"mlflow": link})
        metrics = dict(_metrics("eval", result))
        for kind, parts in (("tasks", result.tasks), ("data_source", result.data_sources)):
            for name, accuracy in parts.items():
                metrics.update(_metrics(f"eval/{kind}/{name}", accuracy))
        if number and evaluation.comparison:
            metrics |= {
                "eval/difference": evaluation.comparison.difference,
                "eval/p_value": evaluation.comparison.p_value,
            }
        tags = {"winnow.evaluation": evaluation.id, "winnow.model": result.model, "mlflow.note.content": summary}
        finish_parent(link, settings, failed=False, tags=settings.tags | tags, metrics=metrics, files=[result.replies])
    evaluation.save()


def _metrics(prefix: str, result: Accuracy) -> Iterator[tuple[str, float]]:
    for name in ("accuracy", "reward", "prompts", "samples", "failed", "truncated"):
        if getattr(result, name) is not None:
            yield f"{prefix}/{name}", getattr(result, name)
    for k, value in result.pass_at.items():
        low, high = result.pass_at_intervals[k]
        yield f"{prefix}/pass_at_{k}", value
        yield f"{prefix}/pass_at_{k}_low", low
        yield f"{prefix}/pass_at_{k}_high", high
