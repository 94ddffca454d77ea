"""`winnow replay`."""

import json
from collections import Counter
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer
from rich.console import RenderableType

from deployments.cli.arguments import Json, Overrides
from deployments.cli.output import show, table, warn
from rl_core.errors import BadInput

if TYPE_CHECKING:
    from rl_core.analysis.replay import ReplayedStep, Source

_STEP_ROWS, _ROW_NUMBERS = 40, 12


def replay(
    source: Annotated[
        str, typer.Argument(metavar="SOURCE", help="A run, or NeMo-RL's train_data_step*.jsonl: a file or a folder.")
    ],
    overrides: Overrides = None,
    step: Annotated[int | None, typer.Option(help="Only this step.")] = None,
    sweep: Annotated[str | None, typer.Option(metavar="KEY=V1,V2,…", help="Tabulate these values.")] = None,
    train: Annotated[
        bool, typer.Option("--train", help="Put the step through the trainer both ways, and compare the gradients.")
    ] = False,
    as_json: Json = False,
) -> None:
    """Apply other gates, another estimator or another clip to stored batches.

    Example: winnow replay latest grpo.overlong_filtering=true
    """
    from rl_core.analysis.replay import DumpSource, RunSource, replay
    from rl_core.config.loading import split_values
    from tasks.tracking.lookup import locate_run

    path, changes = Path(source).expanduser(), overrides or []
    is_dump = not (path / "manifest.json").exists() and source != "latest" and (path.exists() or ".jsonl" in path.name)
    if train and (is_dump or step is None or sweep):
        raise BadInput("--train takes a Winnow run and --step N, and no --sweep.")
    if train and step is not None:
        return _retrain(source, step, changes, as_json)

    stored: Source = DumpSource(path) if is_dump else RunSource(locate_run(source))
    key, values = split_values(sweep, "--sweep") if sweep else ("", [])
    variants = [changes, *([*changes, f"{key}={value}"] for value in values)]
    configs = [stored.configure(variant) for variant in variants]
    steps, totals = [], [Counter[str]() for _ in configs]
    for results in replay(stored, configs, stored.steps if step is None else [step]):
        steps.append(results[0])
        for total, result in zip(totals, results, strict=True):
            total.update(result.counts())
    warnings = list(dict.fromkeys(w for pair in zip(configs, variants, strict=True) for w in stored.warnings(*pair)))
    warn(warnings)
    swept = [{"value": json.loads(v), **total} for v, total in zip(values, totals[1:], strict=True)]
    parts = [_sweep_table(key, values, totals[1:])] if sweep else _changes(steps, totals[0])
    return show(as_json, {"steps": steps, "total": totals[0], "sweep": swept, "warnings": warnings}, parts)


def _retrain(source: str, step: int, overrides: Sequence[str], as_json: bool) -> None:
    from deployments.cli.display import quiet
    from rl_core.config.loading import load_recipe
    from tasks.tracking.lookup import locate_run

    run = locate_run(source)
    load_recipe(run.settings, overrides)  # refuses a bad override before the trainer's code loads
    with quiet():
        from rl_core.run.retrain import retrain

        result = retrain(run, step, overrides)
    warn(result.warnings)
    passes = {"the run's": result.original, "changed": result.changed}
    rows = [(name, len(done.trained), f"{done.loss:.7g}", f"{done.grad_norm:.7g}") for name, done in passes.items()]
    verdict = (
        f"{'No difference' if result.same else 'They differ'}: the loss moves by {result.loss_difference:.2g}, and "
        f"the gradient by {result.gradient_difference:.2g} of its norm. Rounding alone allows {result.tolerance:g}."
    )
    show(as_json, result, [table(["settings", "trained samples", "loss", "gradient norm"], rows), verdict])


def _sweep_table(key: str, values: Sequence[str], totals: Sequence[Counter[str]]) -> RenderableType:
    columns = ["masked", "masked_correct", "trained_tokens", "advantages_changed"]
    rows = (
        [value, f"{total['masked'] / (total['samples'] or 1):.1%}", *(total[name] for name in columns)]
        for value, total in zip(values, totals, strict=True)
    )
    return table([key, "masked share", *(name.replace("_", " ") for name in columns)], rows)


def _changes(steps: Sequence["ReplayedStep"], total: Counter[str]) -> Iterator[RenderableType]:
    def numbers(rows: list[int]) -> str:
        more = f" and {len(rows) - _ROW_NUMBERS} more" if len(rows) > _ROW_NUMBERS else ""
        return ", ".join(map(str, rows[:_ROW_NUMBERS])) + more

    changed = [step for step in steps if step.newly_trained or step.no_longer_trained or step.advantages_changed]
    rows: list[list[Any]] = [
        [
            s.step,
            numbers(s.no_longer_trained),
            numbers(s.newly_trained),
            s.advantages_changed,
            s.largest_advantage_change,
        ]
        for s in changed[:_STEP_ROWS]
    ]
    if rows:
        yield table(["step", "rows no longer trained", "rows newly trained", "advantages changed", "by at most"], rows)
    yield from [f"{len(changed) - len(rows)} more steps change. --json has all."] if len(changed) > len(rows) else []
    yield from [] if changed else ["No sample changes its fate or its advantage."]
    yield (
        f"Of {total['samples']:,} samples in {len(steps)} steps, {total['masked']:,} are masked "
        f"({total['masked_correct']:,} of them correct). {total['no_longer_trained']:,} are no longer trained on, and "
        f"{total['newly_trained']:,} newly are.\n"
        f"Trained tokens: {total['trained_tokens_before']:,} → {total['trained_tokens']:,}"
    )
