"""Renders a run or an experiment as one self-contained HTML page."""

from collections.abc import Iterable
from itertools import islice
from typing import Any

from jinja2 import Environment, PackageLoader, StrictUndefined

from rl_core.analysis.audit.examine import latest_audit
from rl_core.analysis.audit.finding import stored_audit
from rl_core.analysis.details import SampleDetail, find_samples
from rl_core.analysis.explain import explain
from rl_core.errors import BadInput
from rl_core.experiments.ab.verdict import TRIAL_HEADER, in_words, trial_rows
from rl_core.reports.charts import Chart, arm_chart, run_charts
from rl_core.reports.formatting import cell, printable, shortened, with_parts
from rl_core.reports.summary import BIAS_HEADER, GATE_HEADER, bias_notes, bias_rows, gate_rows, outcome_lines
from rl_core.store.experiment import ARMS, Experiment
from rl_core.store.folder import RunFolder

_EXAMPLES = 3
_TABLE_ROWS = 200


def run_report(run: RunFolder, status: str | None = None, *, may_audit: bool = True) -> str:
    """Returns a run's report as HTML. `status`, if given, is shown in place of the stored status.

    Without `may_audit`, it shows only an audit that the run has stored.
    """
    steps = run.ledger.steps()
    series = run.journal.series()
    manifest = run.manifest
    explanation = explain(run.ledger, steps)

    model_name = run.settings["policy"]["model_name"]
    lines = [f"{manifest.name}: {model_name} on {manifest.hardware}; {status or run.status}"]
    if manifest.error:
        lines.append(manifest.error)
    lines += outcome_lines(series)
    lines += bias_notes(explanation)
    try:
        audit = latest_audit(run) if may_audit else stored_audit(run)
    except BadInput as error:
        audit = None
        lines.append(f"The run cannot be audited: {error}")

    latest_first = steps[::-1]
    fired_gates = [gate.name for gate in explanation.gates if gate.fired]
    examples = {}
    for reason in [*fired_gates, "trained"]:
        examples[reason] = list(islice(find_samples(run, latest_first, reason), _EXAMPLES))

    return _render(
        title=f"Run {manifest.run_id}",
        lines=lines,
        audit=audit,
        charts=run_charts(run.ledger, series, explanation),
        tables={
            "Gates": (GATE_HEADER, list(gate_rows(series))),
            "Bias": (BIAS_HEADER, list(bias_rows(explanation))),
        },
        examples=examples,
    )


def experiment_report(experiment: Experiment) -> str:
    warnings = experiment.result.warnings if experiment.result else []
    return _render(
        title=f"Experiment {experiment.id}",
        lines=[*in_words(experiment), *(f"Warning: {warning}" for warning in warnings)],
        audit=None,
        charts=experiment_charts(experiment, [experiment.metric, "train/reward", "train/masked_fraction"]),
        tables={"Runs": (TRIAL_HEADER, list(trial_rows(experiment)))},
        examples={},
    )


def experiment_charts(experiment: Experiment, metrics: Iterable[str]) -> list[Chart]:
    trials = [trial for trial in experiment.trials if trial.run_dir]
    arms = {}
    for arm in ARMS:
        label = f"{arm}: {experiment.setting(arm)}"
        arms[label] = [trial.run.journal.series() for trial in trials if trial.arm == arm]
    return [arm_chart(metric, arms) for metric in dict.fromkeys(metrics)]


def masked_table(run: RunFolder) -> dict[str, Any]:
    """Returns the latest masked samples, in the shape of an MLflow table."""

    def row(sample: SampleDetail) -> list[Any]:
        prompt = sample.passages[0].text if sample.passages else ""
        texts = [shortened(prompt, 2000), shortened(sample.reply, 2000)]
        reward = with_parts(sample.reward, sample.reward_parts)
        return [sample.step, sample.id, ", ".join(sample.reasons), reward, sample.length, *texts]

    samples = islice(find_samples(run, run.ledger.steps()[::-1], "masked"), _TABLE_ROWS)
    return {
        "columns": ["step", "id", "reasons", "reward", "length", "prompt", "reply"],
        "data": list(map(row, samples)),
    }


def _render(**page: Any) -> str:
    templates = Environment(
        loader=PackageLoader("rl_core.reports", "."),
        autoescape=True,
        undefined=StrictUndefined,
        finalize=lambda value: printable(cell(value)),
    )
    return templates.get_template("report.html.jinja").render(page, shortened=shortened, with_parts=with_parts)
