"""A run's audit of itself, at its end."""

import json
import logging

from prefect import task

from rl_core.analysis.audit.finding import Audit, forget_audit, store_audit
from rl_core.errors import describe
from rl_core.reports.findings import findings_table
from rl_core.store.folder import RunFolder
from rl_core.system.files import write_text
from tasks.runtime.messages import warn
from tasks.runtime.options import RUN_ONCE


@task(**RUN_ONCE)
def audit_run(folder: RunFolder) -> Audit | None:
    """Keeps the audit in the run's folder, with a table of it for MLflow. An error is only a warning."""
    table = folder.artifacts / "findings.json"
    try:
        from rl_core.analysis.audit.examine import audit  # loads SciPy and the graders

        forget_audit(folder)  # A resumed run has both files from its earlier end.
        table.unlink(missing_ok=True)
        result = audit(folder)
        store_audit(folder, result)
        write_text(table, json.dumps(findings_table(result)))
    except Exception as error:
        logging.getLogger(__name__).warning("The audit failed:", exc_info=True)
        warn(f"The run's audit failed, and `winnow audit {folder.path.name}` tries again: {describe(error)}")
        return None
    return result
