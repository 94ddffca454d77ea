"""Publishes a run's audit, report and masked samples for MLflow, and its summary in Prefect."""

import json
import logging

from prefect.artifacts import create_markdown_artifact

from rl_core.errors import describe
from rl_core.reports.findings import finding_lines
from rl_core.reports.formatting import markdown
from rl_core.reports.summary import GATE_HEADER, gate_rows, outcome_lines
from rl_core.store.folder import RunFolder
from rl_core.system.files import write_text
from tasks.audit import audit_run
from tasks.runtime.messages import warn


def publish_summary(folder: RunFolder, status: str) -> None:
    """Audits the run, writes its report and its table of masked samples, and attaches a summary to the Prefect run.

    An error here is only a warning, because it must neither fail a finished run nor hide why a run failed.
    """
    try:
        from rl_core.reports.report import masked_table, run_report  # loads matplotlib

        audit = None if folder.manifest.rehearsal else audit_run(folder)
        write_text(folder.report, run_report(folder, status, may_audit=False))
        write_text(folder.artifacts / "masked_samples.json", json.dumps(masked_table(folder)))
        series = folder.journal.series()
        findings = finding_lines(audit) if audit else []
        lines = [f"Run {folder.path.name}: {status}", *outcome_lines(series), *findings, f"Folder: {folder.path}"]
        create_markdown_artifact(markdown(lines, GATE_HEADER, gate_rows(series)), description="What the gates did")
    except Exception as error:
        logging.getLogger(__name__).warning("The summary failed:", exc_info=True)
        warn(f"The run's summary is incomplete: {describe(error)}")
