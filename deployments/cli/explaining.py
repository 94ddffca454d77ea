"""The commands `winnow runs` and `winnow explain`."""

from collections.abc import Iterator, Mapping
from contextlib import closing, contextmanager, nullcontext
from typing import TYPE_CHECKING, Annotated, Any

import typer
from rich.console import RenderableType
from rich.table import Table

from deployments.cli.arguments import Json, Overrides, Run, step_option
from deployments.cli.output import show, table, warn
from rl_core.errors import BadInput
from rl_core.reports.formatting import cell, shortened, with_parts

if TYPE_CHECKING:
    from rl_core.analysis.details import SampleDetail
    from rl_core.analysis.explain import Explanation, SampleCounts
    from rl_core.analysis.search import Search
    from rl_core.analysis.timing import TimeSplit
    from rl_core.store.folder import RunFolder
    from rl_core.store.ledger import Ledger

_MAX_STEP_ROWS = 40
_MAX_PASSAGE_CHARACTERS = 1200


def runs(as_json: Json = False) -> None:
    """List the runs in WINNOW_HOME, oldest first.

    Example: winnow runs
    """
    from rl_core.reports.summary import overview
    from rl_core.store.folder import all_runs
    from rl_core.system.machine import home

    rows = [overview(run) for run in all_runs()]
    columns = ["run_id", "run_name", "status", "steps", "reward", "accuracy", "best_accuracy", "masked_fraction"]
    header = [name.replace("_", " ") for name in columns]
    shown = [row | {"reward": with_parts(row["reward"], row["reward_parts"])} for row in rows]
    cells = [[row[name] for name in columns] for row in shown]
    listing = table(header, cells) if rows else f"There are no runs in {home()} yet."
    problems = [row["problem"] for row in rows if row["problem"]]
    warn(problems)
    show(as_json, {"runs": rows}, [listing])


def explain(
    run: Run,
    overrides: Overrides = None,
    step: Annotated[str | None, step_option("Show only this step and its samples, masked samples first.")] = None,
    reason: Annotated[
        str | None,
        typer.Option(help="Show the samples on which this gate fired. Also takes a fate, no_gradient or reward_error."),
    ] = None,
    sample: Annotated[str | None, typer.Option(help="Show one sample, by id, or by row number with --step.")] = None,
    search: Annotated[
        str | None, typer.Option(metavar="TEXT", help="Show the samples whose reply has this text, in either case.")
    ] = None,
    prompt: Annotated[str | None, typer.Option(metavar="ID", help="Show the samples of this prompt_id.")] = None,
    sort: Annotated[
        str | None,
        typer.Option(
            metavar="[-]COLUMN",
            help="Show samples by reward, advantage, length, reward_parts.NAME or another number. - reverses it.",
        ),
    ] = None,
    validation: Annotated[bool, typer.Option("--validation", help="Show the replies of validations.")] = False,
    limit: Annotated[int, typer.Option(min=1, help="The maximum number of samples to show.")] = 5,
    as_json: Json = False,
) -> None:
    """Say what became of a run's samples and why, and where its time went. The run may still be going.

    With overrides, say what would have become of them under those settings.

    Example: winnow explain latest --reason overlong
    """
    from rl_core.analysis.backfill import Backfill
    from rl_core.analysis.best import resolve_step
    from rl_core.analysis.details import details_at
    from rl_core.analysis.explain import explain, reward_means
    from rl_core.analysis.search import Search
    from rl_core.analysis.timing import split_time
    from tasks.tracking.lookup import locate_run

    if validation and (overrides or reason not in (None, "reward_error")):
        raise BadInput("A validation's samples meet no gate, so --validation takes no override, and no gate or fate.")
    folder = locate_run(run)
    stored = folder.validation if validation else folder.ledger
    steps = stored.steps() if step is None else [resolve_step(folder, step)]
    if validation and not (steps and set(steps) <= set(stored.steps())):
        raise BadInput(f"The steps at which the run has validated are: {_listed(stored.steps()) or 'none'}.")
    wanted = Search(reason, sample, prompt, search)
    is_search = wanted != Search() or bool(sort) or validation
    lists_samples = is_search or step is not None
    samples = []
    matches = None
    with _replayed(folder, overrides, steps) if overrides else nullcontext(stored) as ledger:
        if lists_samples:
            backfill = Backfill(folder, "validation" if validation else "train")
            places, matches = wanted.first(ledger, steps, backfill, 1 if sample else limit, sort)
            samples = list(details_at(folder, ledger, places))
        if sample and not samples:
            raise BadInput(f"There is no such sample as {sample}. An id is STEP-GROUP-MEMBER, such as 1-0-3.")
        if sample:
            steps = [samples[0].step]
        explanation = None if validation else explain(ledger, steps)
        means = reward_means(ledger, steps)
    time = None if validation else split_time(folder, steps)
    replayed = f", replayed with {' '.join(overrides)}" if overrides else ""
    parts: list[RenderableType] = [f"Run {folder.manifest.run_id} ({folder.status}){replayed}"]
    missing = folder.missing_steps() if step is None and not validation else []
    if missing:
        parts.append(f"The ledger files of these steps are missing, and are not counted: {_listed(missing)}.")
    if means.reward is not None and not sample:
        parts.append(f"Mean reward {with_parts(means.reward, means.parts)}; {means.accuracy:.1%} are correct.")
    if explanation and not (sample or search or prompt or sort):
        parts.extend(_describe_counts(explanation, by_step=not lists_samples))
    if time and not is_search:
        parts.extend(_describe_time(time))
    for detail in samples:
        parts.extend(_describe_sample(detail, full_text=bool(sample)))
    if is_search and not sample:
        parts.append(_describe_matches(wanted, matches or 0, len(samples)))
    result = {"run_id": folder.manifest.run_id, **(vars(explanation) if explanation else {}), "missing_steps": missing}
    show(as_json, result | {"rewards": means, "matches": matches, "samples": samples, "time": time}, parts)


@contextmanager
def _replayed(run: "RunFolder", overrides: list[str], steps: list[int]) -> Iterator["Ledger"]:
    """Yields the ledger that these steps would have had with the overrides."""
    from rl_core.analysis.replay import RunSource, replay, scratch_ledger

    with scratch_ledger(run) as ledger:
        with closing(RunSource(run)) as source:
            config = source.configure(overrides)
            for _ in replay(source, [config], steps, ledger):
                pass
        warn(dict.fromkeys(source.warnings(config, overrides)))
        yield ledger


def _describe_matches(wanted: "Search", matches: int, shown: int) -> str:
    if matches:
        return f"\nShown are {shown:,} of the {matches:,} samples that match."
    if wanted.reason and not (wanted.text or wanted.prompt_id):
        return f"No sample here has the reason {wanted.reason}."
    return "No sample here matches."


def _listed(steps: list[int]) -> str:
    return shortened(", ".join(map(str, steps)), 200)


def _describe_counts(explanation: "Explanation", *, by_step: bool) -> Iterator[RenderableType]:
    """Yields the sample counts by gate, step and task, then the gates' biases and the causes of failures."""
    from rl_core.reports.summary import BIAS_HEADER, balance, bias_notes, bias_rows, no_gradient_lines

    total = explanation.total
    yield balance(total.trained, sum(total.masked.values()), sum(total.dropped.values()))
    yield from no_gradient_lines(explanation.no_gradient)
    tokens = explanation.tokens
    yield (
        f"{tokens.share_without_gradient:.0%} of the {tokens.generated:,} generated tokens had no gradient from their "
        f"reward: {tokens.masked_or_dropped:,} masked or dropped, {tokens.without_advantage:,} with no advantage, and "
        f"{tokens.zeroed:,} zeroed by the loss."
    )
    rows = [(gate.name, gate.enabled, gate.threshold or None, gate.fired, gate.masked) for gate in explanation.gates]
    yield table(["gate", "on", "threshold", "fired", "masked"], rows)
    if by_step and explanation.steps:
        yield from _describe_steps(explanation.steps, total)
    yield _counts_table("task", explanation.tasks, total)
    if bias := list(bias_rows(explanation)):
        yield table(BIAS_HEADER, bias)
    yield from bias_notes(explanation)
    for cause, count in explanation.failures.items():
        yield f"{count:,} failed: {shortened(cause, 300)}"
    for cause, count in explanation.penalised.items():
        yield f"{count:,} were penalised because the reward failed on them: {shortened(cause, 300)}"


def _describe_time(time: "TimeSplit") -> Iterator[RenderableType]:
    """Yields the parts of a step's time, and what would shorten the largest."""
    total = sum(time.seconds.values())
    rows = [(part, f"{seconds:.2f}", f"{seconds / total:.0%}") for part, seconds in time.seconds.items()]
    yield table(["part of a step", "seconds", "share"], rows)
    yield f"A step takes {total:.2f} s. Its largest part is {time.largest}. {time.advice}"


def _describe_steps(steps: Mapping[int, "SampleCounts"], total: "SampleCounts") -> Iterator[RenderableType]:
    """Yields the counts of the steps that trained on the smallest share of their samples."""
    trained_share = {step: counts.trained / counts.generated for step, counts in steps.items()}
    ranked = sorted(steps, key=lambda step: (trained_share[step], step))
    shown = sorted(ranked[:_MAX_STEP_ROWS])
    yield _counts_table("step", {step: steps[step] for step in shown}, total)
    if len(shown) < len(steps):
        yield f"These are the {len(shown)} of {len(steps)} steps that trained on least. --json has all."


def _counts_table(key_name: str, entries: Mapping[Any, "SampleCounts"], total: "SampleCounts") -> Table:
    """Tabulates each entry's counts, with a column for every cause that occurs in `total`."""
    dropped_columns = [f"dropped: {cause}" for cause in total.dropped]
    header = [key_name, "generated", "trained", *total.masked, *dropped_columns]
    rows = []
    for key, counts in entries.items():
        masked = [counts.masked.get(gate, 0) for gate in total.masked]
        dropped = [counts.dropped.get(cause, 0) for cause in total.dropped]
        rows.append([key, counts.generated, counts.trained, *masked, *dropped])
    return table(header, rows)


def _describe_passages(sample: "SampleDetail", *, full_text: bool) -> Iterator[str]:
    """Yields a sample's text. If its turns form a tree, each gets a heading, and each branch is indented."""
    is_tree = any(passage.turn and (passage.follows or 0) != passage.turn - 1 for passage in sample.passages)
    is_tree |= any(passage.depth for passage in sample.passages)
    last_turn = None
    for passage in sample.passages:
        indent = "  " + "    " * passage.depth
        if is_tree and passage.turn not in (None, last_turn):
            place = f"after turn {passage.follows}" if passage.follows else "in a new context"
            yield f"{indent}Turn {passage.turn}, {place}"
        last_turn = passage.turn
        text = passage.text if full_text else shortened(passage.text, _MAX_PASSAGE_CHARACTERS)
        marker = ">" if passage.generated else "|"
        yield "\n".join(f"{indent}{marker} {line}" for line in text.split("\n"))


def _describe_sample(sample: "SampleDetail", *, full_text: bool) -> Iterator[RenderableType]:
    """Yields a sample's fate, its text, its gate readings and the tokens with the largest logprob gaps."""
    causes = [cause for cause in [*sample.reasons, sample.dropped] if cause]
    by_causes = f" by {', '.join(causes)}" if causes else ""
    facts = f"reward {with_parts(sample.reward, sample.reward_parts)}{', correct' if sample.correct else ''}"
    if sample.fate:
        facts = f"{sample.fate}{by_causes}; {facts}, advantage {cell(sample.advantage)}"
    yield f"\nSample {sample.id} (step {sample.step}, row {sample.row}, {sample.prompt_id}): {facts}"
    if sample.failure:
        yield f"It failed: {sample.failure}"
    elif sample.reward_error:
        yield f"Its reward is a penalty, because the reward failed on it: {sample.reward_error}"
    if sample.zeroed_tokens:
        yield f"{sample.zeroed_tokens:,} of its tokens had no policy gradient: {', '.join(sample.zeroed_by)}"
    yield from _describe_passages(sample, full_text=full_text)
    if sample.reference is not None:
        yield f"Reference: {sample.reference if full_text else shortened(sample.reference, 300)}"
    readings = [(gate.name, gate.enabled, gate.value, gate.threshold, gate.fired) for gate in sample.gates]
    if readings:
        yield table(["gate", "on", "value", "fires above", "fired"], readings)
    gaps = [(gap.position, repr(gap.token), gap.generation_logprob, gap.policy_logprob) for gap in sample.worst_tokens]
    if gaps:
        yield table(["position", "most disputed token", "generator's logprob", "trainer's"], gaps)
