"""Checks that a run's audit has no finding of the kinds that a suite fails on."""

from collections.abc import Sequence

from rl_core.analysis.audit.examine import latest_audit
from rl_core.analysis.audit.finding import Audit, Kind
from rl_core.errors import describe
from rl_core.experiments.nightly.checks import CheckOutcome
from rl_core.store.folder import RunFolder


def check_findings(kinds: Sequence[Kind], run: RunFolder) -> list[tuple[str, CheckOutcome]]:
    """Returns a named outcome for each kind. They all fail if the run cannot be audited, and the night goes on."""
    if not kinds:
        return []
    try:
        audit = latest_audit(run)
        outcomes = [_outcome(kind, audit) for kind in kinds]
    except Exception as error:
        outcomes = [CheckOutcome(False, f"The audit failed: {describe(error)}")] * len(kinds)
    return [(f"no {kind} finding", outcome) for kind, outcome in zip(kinds, outcomes, strict=True)]


def _outcome(kind: Kind, audit: Audit) -> CheckOutcome:
    titles = [f"{finding.title}." for finding in audit.findings if finding.kind == kind]
    if not titles:
        return CheckOutcome(True, "")
    return CheckOutcome(False, " ".join([*titles, f"See `winnow audit {audit.run_id}`."]))
