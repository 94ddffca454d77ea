"""`winnow runs` and `explain`."""

from collections.abc import Iterator, Mapping
from itertools import islice
from typing import TYPE_CHECKING, Annotated, Any

import typer
from rich.console import RenderableType
from rich.table import Table

from deployments.cli.arguments import Json, Run
from deployments.cli.output import show, table
from rl_core.errors import BadInput
from rl_core.reports.formatting import cell, shortened

if TYPE_CHECKING:
    from rl_core.analysis.details import SampleDetail
    from rl_core.analysis.explain import Explanation, SampleCounts

_STEP_ROWS = 40
_PASSAGE_CHARACTERS = 1200


def runs(as_json: Json = False) -> None:
    """List the runs in WINNOW_HOME, oldest first.

    Example: winnow runs
    """
    from rl_core.reports.summary import overview
    from rl_core.store.folder import all_runs
    from rl_core.system.machine import home

    rows = [overview(run) for run in all_runs()]
    columns = ["run_id", "name", "status", "steps", "reward", "accuracy", "masked_fraction"]
    listing = table([name.replace("_", " ") for name in columns], ([row[name] for name in columns] for row in rows))
    show(as_json, {"runs": rows}, [listing if rows else f"There are no runs in {home()} yet."])


def explain(
    run: Run,
    step: Annotated[int | None, typer.Option(help="Only this step, with its samples, the masked ones first.")] = None,
    reason: Annotated[
        str | None, typer.Option(help="Show samples on which this gate fired; or trained, masked or dropped ones.")
    ] = None,
    sample: Annotated[str | None, typer.Option(help="Show one sample, by id, or by row number with --step.")] = None,
    limit: Annotated[int, typer.Option(min=1, help="The most samples to show.")] = 5,
    as_json: Json = False,
) -> None:
    """Say what became of a run's samples, and why. The run may still be going.

    Example: winnow explain latest --reason overlong
    """
    from rl_core.analysis.details import find_samples
    from rl_core.analysis.explain import explain
    from tasks.tracking.lookup import locate_run

    folder = locate_run(run)
    steps = folder.ledger.steps() if step is None else [step]
    detailed = step is not None or reason or sample
    samples = list(islice(find_samples(folder, steps, reason, sample), 1 if sample else limit)) if detailed else []
    if sample and not samples:
        raise BadInput(f"There is no such sample as {sample}. An id is STEP-GROUP-MEMBER, such as 1-0-3.")
    books = explain(folder.ledger, [samples[0].step] if sample else steps)
    parts: list[RenderableType] = [f"Run {folder.manifest.run_id} ({folder.status})"]
    parts += [] if sample else _account(books, by_step=not detailed)
    parts += [part for detail in samples for part in _sample(detail, whole=bool(sample))]
    parts += [f"No sample here has the reason {reason}."] if reason and not samples else []
    show(as_json, {"run_id": folder.manifest.run_id, **vars(books), "samples": samples}, parts)


def _account(explanation: "Explanation", *, by_step: bool) -> Iterator[RenderableType]:
    from rl_core.reports.summary import BIAS_HEADER, balance, bias_notes, bias_rows

    total = explanation.total
    yield balance(total.trained, sum(total.masked.values()), sum(total.dropped.values()))
    rows = [(gate.name, gate.enabled, gate.threshold or None, gate.fired, gate.masked) for gate in explanation.gates]
    yield table(["gate", "on", "threshold", "fired", "masked"], rows)
    if by_step and (steps := explanation.steps):
        worst = sorted(steps, key=lambda step: (steps[step].trained / steps[step].generated, step))[:_STEP_ROWS]
        yield _books("step", {step: steps[step] for step in sorted(worst)}, total)
        if len(worst) < len(steps):
            yield f"These are the {len(worst)} of {len(steps)} steps that trained on least. --json has all."
    yield _books("task", explanation.tasks, total)
    if bias := list(bias_rows(explanation)):
        yield table(BIAS_HEADER, bias)
    yield from bias_notes(explanation)
    yield from (f"{count:,} failed: {shortened(cause, 300)}" for cause, count in explanation.failures.items())


def _books(name: str, entries: Mapping[Any, "SampleCounts"], total: "SampleCounts") -> Table:
    header = [name, "generated", "trained", *total.masked, *(f"dropped: {cause}" for cause in total.dropped)]
    rows = (
        [key, b.generated, b.trained, *(b.masked.get(c, 0) for c in total.masked)]
        + [b.dropped.get(cause, 0) for cause in total.dropped]
        for key, b in entries.items()
    )
    return table(header, rows)


def _sample(sample: "SampleDetail", *, whole: bool) -> Iterator[RenderableType]:
    causes = ", ".join(filter(None, [*sample.reasons, sample.dropped]))
    yield (
        f"\nSample {sample.id} (step {sample.step}, row {sample.row}, {sample.prompt_id}): {sample.fate}"
        f"{causes and f' by {causes}'}; reward {cell(sample.reward)}, advantage {cell(sample.advantage)}"
    )
    yield from [f"It failed: {sample.failure}"] if sample.failure else []
    for passage in sample.passages:
        text = passage.text if whole else shortened(passage.text, _PASSAGE_CHARACTERS)
        yield "\n".join(f"  {'>' if passage.generated else '|'} {line}" for line in text.split("\n"))
    readings = [(gate.name, gate.enabled, gate.value, gate.threshold, gate.fired) for gate in sample.gates]
    yield table(["gate", "on", "value", "fires above", "fired"], readings)
    if gaps := [(t.position, repr(t.token), t.generation_logprob, t.policy_logprob) for t in sample.worst_tokens]:
        yield table(["position", "most disputed token", "generator's logprob", "trainer's"], gaps)
