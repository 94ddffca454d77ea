"""What an audit returns, and how it is kept in a run's folder."""

from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Literal, get_args

from pydantic import TypeAdapter

from rl_core.store.folder import RunFolder
from rl_core.system.files import write_text

Kind = Literal["collapse", "reward_conflict", "behaviour", "gate_bias", "wrong_reference", "wasted"]
KINDS: tuple[Kind, ...] = get_args(Kind)
"""The kinds of finding, the gravest first."""


@dataclass(frozen=True)
class Example:
    """A training sample that shows a finding. A long text has lost its middle."""

    label: str
    """What the sample stands for, such as `with it` or `same group, without it`."""
    step: int
    id: str
    prompt_id: str
    prompt: str
    completion: str
    reward: float | None
    reference: str | None


@dataclass(frozen=True)
class Finding:
    kind: Kind
    title: str
    text: str
    """What happened, with its figures."""
    advice: str
    """What to do about it. It leads up to `command`."""
    command: str
    share: float
    """The share of the samples that it concerns, by which the findings of one kind are ranked."""
    p_value: float | None
    """The chance of such a finding from noise alone, given all that the audit looked for. A plain count has none."""
    evidence: dict[str, Any]
    """The figures in `text`, by name."""
    examples: list[Example] = field(default_factory=list)
    reward_part: str | None = None
    """The part that paid for a behaviour. A reward without parts has the name of its environment."""
    prompt_ids: list[str] = field(default_factory=list)
    gate: str | None = None
    last_healthy_step: int | None = None
    checkpoint: str | None = None
    """The folder of the last checkpoint from before a collapse, if the run has kept one."""

    @property
    def tag(self) -> str:
        """Its kind, and how sure it is."""
        if self.p_value is None:
            return self.kind
        return f"{self.kind}, p = {self.p_value:.1g}" if self.p_value >= 0.001 else f"{self.kind}, p < 0.001"


@dataclass(frozen=True)
class Audit:
    run_id: str
    last_step: int
    """The ledger's last step when it was read, or 0."""
    samples: int
    findings: list[Finding]
    """They are ranked, the gravest first."""
    notes: list[str]
    """What the audit could not look at, and what it saw and holds to be harmless."""

    @property
    def kinds(self) -> list[Kind]:
        return list(dict.fromkeys(finding.kind for finding in self.findings))


_AUDIT = TypeAdapter(Audit)


def store_audit(run: RunFolder, audit: Audit) -> None:
    write_text(_file(run), _AUDIT.dump_json(audit, indent=1).decode())


def forget_audit(run: RunFolder) -> None:
    _file(run).unlink(missing_ok=True)


def stored_audit(run: RunFolder) -> Audit | None:
    """Returns the audit from the run's end. It returns None if there is none to read, or the run has gone on since."""
    try:
        audit = _AUDIT.validate_json(_file(run).read_bytes())
    except (OSError, ValueError):
        return None
    return audit if audit.last_step == max(run.ledger.steps(), default=0) else None


def _file(run: RunFolder) -> Path:
    return run.path / "audit.json"
