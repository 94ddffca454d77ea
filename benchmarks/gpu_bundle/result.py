"""What one check measured, and what it found wrong."""

from dataclasses import dataclass, field
from typing import Any, Literal

type Status = Literal["passed", "failed", "raised", "crashed", "timed out", "not run"]


@dataclass
class Result:
    status: Status
    measured: dict[str, Any] = field(default_factory=dict)
    problems: list[str] = field(default_factory=list)

    def require(self, condition: bool, problem: str) -> None:
        """Fails the check unless `condition` holds. The check goes on, so that it reports everything else too."""
        if not condition:
            self.status = "failed"
            self.problems.append(problem)

    def at_most(self, name: str, value: float, limit: float) -> None:
        """Records a measurement with its limit. NaN is above every limit."""
        self.measured[name] = {"value": value, "limit": limit}
        self.require(value <= limit, f"{name} is {value:.3g}, and the limit is {limit:.3g}.")
