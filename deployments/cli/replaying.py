"""The command `winnow replay`."""

import json
from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import closing
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer
from rich.console import RenderableType

from deployments.cli.arguments import Json, Overrides, step_option
from deployments.cli.output import show, table, warn
from rl_core.errors import BadInput

if TYPE_CHECKING:
    from rl_core.analysis.replay import ReplayedStep, Source

_MAX_STEP_ROWS = 40
_MAX_ROW_NUMBERS = 12


def replay(
    source: Annotated[
        str, typer.Argument(metavar="SOURCE", help="A run, or NeMo-RL's train_data_step*.jsonl: a file or a folder.")
    ],
    overrides: Overrides = None,
    step: Annotated[str | None, step_option("Replay only this step.")] = None,
    sweep: Annotated[
        str | None,
        typer.Option(
            metavar="KEY=V1,V2,…", help="Replay with each of these values of one setting, and tabulate the results."
        ),
    ] = None,
    train: Annotated[
        bool,
        typer.Option(
            "--train", help="Train --step with the run's settings and with the overrides, and compare the gradients."
        ),
    ] = False,
    as_json: Json = False,
) -> None:
    """Apply other gates, another estimator or another clip to stored batches.

    Example: winnow replay latest grpo.overlong_filtering=true
    """
    from rl_core.analysis.replay import DumpSource, RunSource, replay
    from rl_core.config.yaml_text import split_values
    from tasks.tracking.lookup import locate_run

    path = Path(source).expanduser()
    changes = overrides or []
    is_dump = _is_nemo_dump(source, path)
    if train and (is_dump or step is None or sweep):
        raise BadInput("--train takes a Winnow run and --step N, and no --sweep.")
    if train and step is not None:
        _retrain(source, step, changes, as_json)
        return

    stored: Source = DumpSource(path) if is_dump else RunSource(locate_run(source))
    sweep_key = ""
    sweep_values: list[str] = []
    if sweep:
        sweep_key, sweep_values = split_values(sweep, "--sweep")
    # The first variant has only the overrides. Each later one adds a value of the sweep.
    variants = [changes]
    for value in sweep_values:
        variants.append([*changes, f"{sweep_key}={value}"])
    configs = [stored.configure(variant) for variant in variants]

    steps = []
    totals = [Counter[str]() for _ in configs]
    with closing(stored):
        for results in replay(stored, configs, stored.steps if step is None else [stored.step_named(step)]):
            steps.append(results[0])
            for total, result in zip(totals, results, strict=True):
                total.update(result.counts())

    warnings: list[str] = []
    for config, variant in zip(configs, variants, strict=True):
        warnings.extend(stored.warnings(config, variant))
    warnings = list(dict.fromkeys(warnings))  # removes duplicates and keeps the order
    warn(warnings)

    overall, *sweep_totals = totals
    sweep_results = [
        {"value": json.loads(value), **total} for value, total in zip(sweep_values, sweep_totals, strict=True)
    ]
    parts = [_sweep_table(sweep_key, sweep_values, sweep_totals)] if sweep else _describe_changes(steps, overall)
    show(as_json, {"steps": steps, "total": overall, "sweep": sweep_results, "warnings": warnings}, parts)


def _is_nemo_dump(source: str, path: Path) -> bool:
    """Returns whether the argument names NeMo-RL's dumped batches, and not a Winnow run."""
    if (path / "manifest.json").exists() or source == "latest":
        return False
    return path.exists() or ".jsonl" in path.name


def _retrain(source: str, step: str, overrides: Sequence[str], as_json: bool) -> None:
    """Puts one stored step through the trainer with and without the overrides, and prints the difference."""
    from deployments.cli.display import quiet
    from rl_core.analysis.best import resolve_step
    from rl_core.config.loading import load_recipe
    from tasks.tracking.lookup import locate_run

    run = locate_run(source)
    load_recipe(run.settings, overrides)  # refuses a bad override before the trainer's code loads
    with quiet():
        from rl_core.run.retrain import retrain

        result = retrain(run, resolve_step(run, step), overrides)
    warn(result.warnings)
    passes = {"the run's": result.original, "changed": result.changed}
    rows = [
        (name, len(outcome.trained), f"{outcome.loss:.7g}", f"{outcome.grad_norm:.7g}")
        for name, outcome in passes.items()
    ]
    conclusion = "No difference" if result.same else "They differ"
    verdict = (
        f"{conclusion}: the loss moves by {result.loss_difference:.2g}, and "
        f"the gradient by {result.gradient_difference:.2g} of its norm. Rounding alone allows {result.tolerance:g}."
    )
    show(as_json, result, [table(["settings", "trained samples", "loss", "gradient norm"], rows), verdict])


def _sweep_table(key: str, values: Sequence[str], totals: Sequence[Counter[str]]) -> RenderableType:
    columns = ["masked", "masked_correct", "trained_tokens", "advantages_changed"]
    rows = []
    for value, total in zip(values, totals, strict=True):
        masked_share = total["masked"] / (total["samples"] or 1)
        counts = [total[name] for name in columns]
        rows.append([value, f"{masked_share:.1%}", *counts])
    titles = [name.replace("_", " ") for name in columns]
    return table([key, "masked share", *titles], rows)


def _format_row_numbers(rows: list[int]) -> str:
    text = ", ".join(str(row) for row in rows[:_MAX_ROW_NUMBERS])
    if len(rows) > _MAX_ROW_NUMBERS:
        text += f" and {len(rows) - _MAX_ROW_NUMBERS} more"
    return text


def _describe_changes(steps: Sequence["ReplayedStep"], total: Counter[str]) -> Iterator[RenderableType]:
    """Yields a table of the steps that the replay changed, and then the totals."""
    changed = [step for step in steps if step.newly_trained or step.no_longer_trained or step.advantages_changed]
    rows: list[list[Any]] = [
        [
            step.step,
            _format_row_numbers(step.no_longer_trained),
            _format_row_numbers(step.newly_trained),
            step.advantages_changed,
            step.largest_advantage_change,
        ]
        for step in changed[:_MAX_STEP_ROWS]
    ]
    if rows:
        yield table(["step", "rows no longer trained", "rows newly trained", "advantages changed", "by at most"], rows)
    if len(changed) > len(rows):
        yield f"{len(changed) - len(rows)} more steps change. --json has all."
    if not changed:
        yield "No sample changes its fate or its advantage."
    yield (
        f"Of {total['samples']:,} samples in {len(steps)} steps, {total['masked']:,} are masked "
        f"({total['masked_correct']:,} of them correct). {total['no_longer_trained']:,} are no longer trained on, and "
        f"{total['newly_trained']:,} newly are.\n"
        f"Trained tokens: {total['trained_tokens_before']:,} → {total['trained_tokens']:,}"
    )
