"""The commands `winnow compare` and `winnow report`."""

import re
from collections.abc import Iterator
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer
from rich.console import RenderableType

from deployments.cli.arguments import Json, Run
from deployments.cli.output import show, table, warn
from rl_core.errors import BadInput
from rl_core.reports.formatting import shortened

if TYPE_CHECKING:
    from rl_core.analysis.compare import Comparison

_HEADLINE_METRICS = re.compile(
    r"validation/accuracy|timing/train/total_step_time|train/gates/[\w-]+/(fired|masked)|train/(reward|loss|grad_norm"
    r"|masked_fraction|truncation_rate|mean_gen_tokens_per_sample|token_mult_prob_error|approx_entropy)"
    r"|validation/loss|(train|validation)/reward/.+"
)


def compare(first: Run, second: Run, as_json: Json = False) -> None:
    """Show how two runs differ, and the first step and stage at which they diverge.

    Example: winnow compare 20260114-0931 latest
    """
    from rl_core.analysis.compare import compare
    from tasks.tracking.links import link_damage, readable_link
    from tasks.tracking.lookup import locate_run
    from tasks.tracking.mlflow_client import comparison_address, curves_address

    folders = [locate_run(first), locate_run(second)]
    comparison = compare(*folders)
    names = [folder.path.name for folder in folders]
    warn(filter(None, map(link_damage, folders)))
    links = [readable_link(folder) for folder in folders]
    page = comparison_address(links)
    curves = curves_address(links)
    parts = [*_differences(comparison, names), _describe_divergence(comparison), _metrics_table(comparison)]
    if page:
        parts += [f"Reward and masking in MLflow: {curves}", f"Settings and all metrics in MLflow: {page}"]
    show(as_json, {"runs": names, **vars(comparison), "mlflow_comparison": page, "mlflow_curves": curves}, parts)


def report(
    run: Annotated[str, typer.Argument(metavar="RUN", help="A run, or an A/B experiment's id or folder.")],
    output: Annotated[
        Path | None, typer.Option(metavar="FILE", help="The file to write. The default is report.html in RUN's folder.")
    ] = None,
    as_json: Json = False,
) -> None:
    """Write a self-contained HTML page about a run or an A/B experiment.

    Example: winnow report latest --output report.html
    """
    from rl_core.reports.report import experiment_report, run_report
    from rl_core.store.experiment import find_experiment
    from rl_core.system.files import write_text
    from tasks.tracking.lookup import locate_run

    if experiment := find_experiment(run):
        page = experiment_report(experiment)
        target = output or experiment.folder / "report.html"
    else:
        folder = locate_run(run)
        page = run_report(folder)
        target = output or folder.report
    if target.is_dir():
        target = target / "report.html"
    target = target.absolute()
    try:
        write_text(target, page)
    except OSError as error:
        raise BadInput(f"Cannot write {target}: {error.strerror}. Choose another place with --output.") from None
    show(as_json, {"path": target}, [f"The report is in {target}."])


def _differences(comparison: "Comparison", names: list[str]) -> Iterator[RenderableType]:
    """Yields a table of differences for each section, or a line that says there are none."""
    sections = {"recipe": comparison.recipe, "data and code": comparison.data, "versions": comparison.versions}
    for title, differences in sections.items():
        rows = []
        for key, pair in differences.items():
            values = [shortened(str(value), 200) for value in pair]
            rows.append([key, *values])
        if rows:
            yield table([title, *names], rows)
        else:
            yield f"Same {title}."


def _describe_divergence(comparison: "Comparison") -> str:
    if divergence := comparison.divergence:
        where = ""
        if divergence.rows:
            where = f", in {len(divergence.rows)} rows from row {divergence.rows[0]} on"
        return f"They part ways at step {divergence.step}, in the {divergence.stage}{where}."
    if comparison.common_steps:
        return f"They are the same in all {comparison.common_steps} steps that both have."
    return "They have no step in common."


def _metrics_table(comparison: "Comparison") -> RenderableType:
    """Tabulates the headline metrics whose mean is nonzero in at least one run."""
    rows = []
    for name, values in comparison.metrics.items():
        if _HEADLINE_METRICS.fullmatch(name) and any(values["mean"]):
            rows.append([name, *values["mean"], *values["last"]])
    header = ["metric", "mean, first run", "mean, second run", "last, first run", "last, second run"]
    return table(header, rows)
