"""The command `winnow replay`."""

import json
import shlex
from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, closing
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer
from rich.console import RenderableType

from deployments.cli.arguments import Json, Overrides, step_option
from deployments.cli.output import show, table, warn
from rl_core.errors import BadInput
from rl_core.reports.formatting import cell, shortened

if TYPE_CHECKING:
    from rl_core.analysis.regrade.changes import Changes
    from rl_core.analysis.replay import ReplayedStep, RunSource, Source
    from rl_core.config.recipe import Algorithm
    from rl_core.store.ledger import Ledger

_MAX_STEP_ROWS = 40
_MAX_ROW_NUMBERS = 12
_LAST_VALIDATIONS = 5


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
    regrade: Annotated[
        bool,
        typer.Option("--regrade", help="Grade the replies again, with the reward code that the settings now name."),
    ] = False,
    as_json: Json = False,
) -> None:
    """Apply other gates, another estimator, another clip or other reward code to stored batches.

    Example: winnow replay latest grpo.overlong_filtering=true
    """
    from rl_core.analysis.replay import DumpSource, RunSource, replay, scratch_ledger
    from rl_core.config.yaml_text import split_values
    from tasks.tracking.lookup import locate_run

    path = Path(source).expanduser()
    changes = overrides or []
    is_dump = _is_nemo_dump(source, path)
    if train and (is_dump or step is None or sweep):
        raise BadInput("--train takes a Winnow run and --step N, and no --sweep.")
    if regrade and (is_dump or train):
        raise BadInput("--regrade takes a Winnow run, and no --train.")
    if train and step is not None:
        _retrain(source, step, changes, as_json)
        return

    stored: Source = DumpSource(path) if is_dump else RunSource(locate_run(source), regrade=regrade)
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
    numbers = stored.steps if step is None else [stored.step_named(step)]
    warnings: list[str] = []
    regraded = None
    with closing(stored), ExitStack() as stack:
        ledger = stack.enter_context(scratch_ledger(stored.run)) if regrade and isinstance(stored, RunSource) else None
        for results in replay(stored, configs, numbers, ledger):
            steps.append(results[0])
            for total, result in zip(totals, results, strict=True):
                total.update(result.counts())
        if ledger and isinstance(stored, RunSource):
            regraded = _finish_regrade(stored, configs[0], ledger, warnings, whole_run=step is None)

    for config, variant in zip(configs, variants, strict=True):
        warnings.extend(stored.warnings(config, variant))
    warnings = list(dict.fromkeys(warnings))  # removes duplicates and keeps the order
    warn(warnings)

    overall, *sweep_totals = totals
    sweep_results = [
        {"value": json.loads(value), **total} for value, total in zip(sweep_values, sweep_totals, strict=True)
    ]
    parts = [_sweep_table(sweep_key, sweep_values, sweep_totals)] if sweep else list(_describe_changes(steps, overall))
    outcome: dict[str, Any] = {"steps": steps, "total": overall, "sweep": sweep_results, "warnings": warnings}
    if regraded:
        outcome |= {name: overall[name] for name in ("changed_rewards", "changed_signs")} | {"regrade": regraded}
        parts += _describe_regrade(regraded, overall, source)
    show(as_json, outcome, parts)


def _finish_regrade(
    source: "RunSource", config: "Algorithm", ledger: "Ledger", warnings: list[str], *, whole_run: bool
) -> "Changes":
    """Grades the validations too, and keeps the result. A run that cannot be written to adds to `warnings`."""
    from rl_core.analysis.regrade.changes import keep, summarise

    run = source.run
    validated = [step for step in run.validation.steps() if whole_run or step in ledger.steps()]
    changes = summarise(run, ledger, source.regrader(config), validated)
    try:
        keep(run, ledger)
    except OSError as error:
        warnings.append(f"The table `regraded` is not updated. Cannot write in {run.path}: {error.strerror}.")
    return changes


def _describe_regrade(changes: "Changes", total: Counter[str], run: str) -> Iterator[RenderableType]:
    """Yields the rewards before and after, and the replies whose reward has moved most."""
    before = changes.before
    after = changes.after
    rows = [("reward", before.reward, after.reward), ("accuracy", before.accuracy, after.accuracy)]
    rows += [(f"part {name}", before.parts.get(name), after.parts.get(name)) for name in before.parts | after.parts]
    for each in changes.validations[:1] + changes.validations[1:][-_LAST_VALIDATIONS:]:
        name = f"validation accuracy at step {each.step}"
        rows.append((name, each.correct_before / each.samples, each.correct / each.samples))
    yield table(["mean", "in the run", "regraded"], rows)
    if changes.examples:
        examples = [
            (each.id, each.reward_before, each.reward, shortened(cell(each.reference), 60), shortened(each.reply, 300))
            for each in changes.examples
        ]
        yield table(["sample", "in the run", "regraded", "reference", "reply"], examples)
    yield f"Other code than the run's: {', '.join(changes.changed_code) or 'none'}."
    yield (
        f"{total['changed_rewards']:,} of {total['samples']:,} rewards change, and {total['changed_signs']:,} "
        f"advantages change sign. {total['no_longer_correct']:,} samples are no longer correct, and "
        f"{total['newly_correct']:,} newly are."
    )
    if total["changed_rewards"]:
        sql = "SELECT id, s.reward, r.reward AS regraded, completion FROM samples s JOIN regraded r USING (id)"
        yield f'To read them: winnow query {shlex.quote(run)} "{sql} WHERE s.reward <> r.reward"'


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
