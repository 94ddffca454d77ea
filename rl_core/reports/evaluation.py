"""Describes the result of an evaluation, for the terminal, Prefect and MLflow."""

from collections.abc import Iterator

from rl_core.store.evaluation import Accuracy, Evaluation, ModelResult


def accuracy_table(evaluation: Evaluation) -> tuple[list[str], list[list[object]]]:
    """Returns a header, and a row for each model. Its tasks and data sources have rows too if there are several."""
    sizes = list(evaluation.models[0].pass_at)
    header = ["model", "set", "prompts", "accuracy", *(f"pass@{k}" for k in sizes[1:])]
    rows = []
    for result in evaluation.models:
        sets: list[tuple[str, Accuracy]] = [("all", result)]
        for parts in (result.tasks, result.data_sources):
            sets += parts.items() if len(parts) > 1 else []
        for name, accuracy in sets:
            rows.append([_label(result), name, accuracy.prompts, *(_with_interval(accuracy, k) for k in sizes)])
    return header, rows


def evaluation_lines(evaluation: Evaluation) -> Iterator[str]:
    for result in evaluation.models:
        yield (
            f"{_label(result)}: {result.samples:,} samples, of which {result.truncated:,} were cut off and "
            f"{result.failed:,} have no reward. They are in {result.replies}."
        )
    if test := evaluation.comparison:
        verdict = "The models differ" if test.differ else "These prompts show no difference between the models"
        yield (
            f"{verdict} (p = {test.p_value:.2g}). The second's accuracy is {test.difference:+.3f} from the first's: "
            f"it is better on {test.better:,} and worse on {test.worse:,} of {test.prompts:,} prompts."
        )


def _label(result: ModelResult) -> str:
    return result.model if result.step is None else f"{result.model}, step {result.step}"


def _with_interval(accuracy: Accuracy, k: str) -> str:
    low, high = accuracy.pass_at_intervals[k]
    return f"{accuracy.pass_at[k]:.3f} ({low:.3f} to {high:.3f})"
