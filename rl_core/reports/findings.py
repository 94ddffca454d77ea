"""Summarises an audit for the terminal, Prefect and MLflow."""

from collections.abc import Iterator
from typing import Any

from rl_core.analysis.audit.finding import Audit

_COLUMNS = ("kind", "title", "text", "advice", "command", "p_value")


def finding_lines(audit: Audit) -> Iterator[str]:
    """Yields a line for each finding, or one that says there is none."""
    for finding in audit.findings:
        yield f"Finding ({finding.kind}): {finding.title}."
    if not audit.findings:
        yield "The audit found nothing."


def findings_table(audit: Audit) -> dict[str, Any]:
    """Returns the findings in the shape of an MLflow table."""
    return {"columns": _COLUMNS, "data": [[getattr(finding, name) for name in _COLUMNS] for finding in audit.findings]}
