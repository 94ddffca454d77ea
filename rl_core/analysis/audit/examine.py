"""Audits a run: it makes each search that the run's objective allows, and ranks what they find."""

from collections.abc import Callable, Iterator

from rl_core.analysis.audit.facts import read_facts
from rl_core.analysis.audit.finding import KINDS, Audit, Finding, stored_audit
from rl_core.analysis.audit.searches.behaviour import find_behaviours
from rl_core.analysis.audit.searches.collapse import find_collapse
from rl_core.analysis.audit.searches.conflict import find_conflicts
from rl_core.analysis.audit.searches.gate_bias import find_gate_biases
from rl_core.analysis.audit.searches.references import find_wrong_references
from rl_core.analysis.audit.searches.wasted import find_waste
from rl_core.analysis.audit.subject import Subject
from rl_core.analysis.audit.wording import listed
from rl_core.store.folder import RunFolder

type _Search = Callable[[Subject], Iterator[Finding]]


def audit(run: RunFolder) -> Audit:
    """Reads the ledger as it is now. It needs no model, and writes nothing to the run's folder."""
    run_id = run.manifest.run_id
    steps = run.ledger.steps()
    if not steps:
        return Audit(run_id, 0, 0, [], ["The ledger has no step yet."])
    subject = Subject(run, read_facts(run.ledger, steps))
    if missing := run.missing_steps():
        subject.notes.append(f"The ledger files of these steps are missing: {listed(list(map(str, missing)))}.")
    for search in _searches(subject):
        subject.findings += list(search(subject))
    findings = sorted(subject.findings, key=lambda finding: (KINDS.index(finding.kind), -finding.share))
    return Audit(run_id, steps[-1], len(subject.facts), findings, subject.notes)


def latest_audit(run: RunFolder) -> Audit:
    """Returns the audit from the run's end if it still holds, and otherwise makes one."""
    return stored_audit(run) or audit(run)


def _searches(subject: Subject) -> list[_Search]:
    scored = int(subject.facts.is_scored.sum())
    if not scored:
        subject.notes.append("No sample has a reward, so only the gates were audited.")
        return [find_gate_biases]
    if len(subject.replies) < scored:
        subject.notes.append(
            f"Phrases, formats, answers and diversity were measured on {len(subject.replies):,} of the replies, from "
            "all through the run."
        )
    if subject.recipe.grpo.random_rewards or subject.recipe.distillation:
        subject.notes.append("The run does not train on its rewards, so nothing was blamed on them.")
        return [find_collapse, find_gate_biases]
    # The advice on a collapse depends on whether a reward has been blamed.
    return [find_conflicts, find_behaviours, find_collapse, find_gate_biases, find_wrong_references, find_waste]
