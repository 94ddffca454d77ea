"""`winnow compare` and `report`."""

import re
from collections.abc import Iterator
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer
from rich.console import RenderableType

from deployments.cli.arguments import Json, Run
from deployments.cli.output import show, table
from rl_core.errors import BadInput
from rl_core.reports.formatting import shortened

if TYPE_CHECKING:
    from rl_core.analysis.compare import Comparison

_HEADLINES = re.compile(
    r"validation/accuracy|timing/train/total_step_time|train/gates/\w+/(fired|masked)|train/(reward|loss|grad_norm"
    r"|masked_fraction|truncation_rate|mean_gen_tokens_per_sample|token_mult_prob_error|approx_entropy)"
)


def compare(first: Run, second: Run, as_json: Json = False) -> None:
    """Show how two runs differ, and the first step and stage at which they part ways.

    Example: winnow compare 20260114-0931 latest
    """
    from rl_core.analysis.compare import compare
    from tasks.tracking.lookup import locate_run
    from tasks.tracking.mlflow_client import comparison_address

    folders = locate_run(first), locate_run(second)
    comparison, names = compare(*folders), [folder.path.name for folder in folders]
    page = comparison_address([folder.mlflow for folder in folders])
    parts = [*_differences(comparison, names), *([f"MLflow: {page}"] if page else [])]
    show(as_json, {"runs": names, **vars(comparison), "mlflow_comparison": page}, parts)


def report(
    run: Annotated[str, typer.Argument(metavar="RUN", help="A run, or an A/B experiment's id or folder.")],
    output: Annotated[Path | None, typer.Option(metavar="FILE", help="Without it, report.html in its folder.")] = None,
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
        page, target = experiment_report(experiment), output or experiment.folder / "report.html"
    else:
        folder = locate_run(run)
        page, target = run_report(folder), output or folder.report
    target = (target / "report.html" if target.is_dir() else target).absolute()
    try:
        write_text(target, page)
    except OSError as error:
        raise BadInput(f"Cannot write {target}: {error.strerror}. Choose another place with --output.") from None
    show(as_json, {"path": target}, [f"The report is in {target}."])


def _differences(comparison: "Comparison", names: list[str]) -> Iterator[RenderableType]:
    sections = {"recipe": comparison.recipe, "data and code": comparison.data, "versions": comparison.versions}
    for title, differences in sections.items():
        rows = [[key, *(shortened(str(value), 200) for value in pair)] for key, pair in differences.items()]
        yield table([title, *names], rows) if rows else f"Same {title}."
    if at := comparison.divergence:
        where = f", in {len(at.rows)} rows from row {at.rows[0]} on" if at.rows else ""
        yield f"They part ways at step {at.step}, in the {at.stage}{where}."
    elif comparison.common_steps:
        yield f"They are the same in all {comparison.common_steps} steps that both have."
    else:
        yield "They have no step in common."
    shown = {name: v for name, v in comparison.metrics.items() if _HEADLINES.fullmatch(name) and any(v["mean"])}
    header = ["metric", "mean, first run", "mean, second run", "last, first run", "last, second run"]
    yield table(header, ([name, *values["mean"], *values["last"]] for name, values in shown.items()))
