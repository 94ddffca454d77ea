"""The keys that `grpo`, `sft` and `dpo` have in common."""

from typing import Annotated

from pydantic import Field, NonNegativeInt, PositiveInt, field_validator

from rl_core.config.base import Section, require
from rl_core.config.meaning import OnReplay, OnResume
from rl_core.config.user_code import CustomGate, require_plain_names
from rl_core.samples.gates import GATE_NAMES, PAIR_GATE

_TAKEN_NAMES = (*GATE_NAMES, PAIR_GATE, "trained", "masked", "dropped", "unknown", "advantage_clip")


class Course(Section):
    """How long a run lasts, when it validates, and the gates of its own."""

    max_num_steps: Annotated[PositiveInt | None, OnResume.SAME_RUN] = None
    """The run ends after this many steps, or earlier at `max_num_epochs`. If both are null, it lasts one epoch."""
    max_num_epochs: Annotated[PositiveInt | None, OnResume.SAME_RUN] = None
    """The run ends after this many epochs. An epoch is as many prompts as the training sets have rows."""
    seed: NonNegativeInt = 42
    """The seed for the order of the rows, and for every sample that is generated."""

    val_period: Annotated[NonNegativeInt, OnResume.SAME_RUN] = 0
    """The number of steps between validations. 0 turns periodic validation off."""
    val_at_start: Annotated[bool | None, OnResume.SAME_RUN] = None
    """Validate before the first step. Null means true if there is a validation set."""
    val_at_end: Annotated[bool | None, OnResume.SAME_RUN] = None
    """Validate after the last step. Null means true if there is a validation set."""
    max_val_samples: PositiveInt | None = None
    """The most validation rows to use, taken evenly from all sets."""

    gates: Annotated[dict[str, CustomGate], OnReplay.MASKS_OR_ADVANTAGES] = Field(default_factory=dict)
    """Gates of your own, by name."""

    @property
    def key(self) -> str:
        """The section's name in a recipe."""
        return type(self).__name__.lower()

    @property
    def masks_by_own_gates(self) -> bool:
        return any(gate.enabled for gate in self.gates.values())

    @field_validator("gates")
    @classmethod
    def _free_names(cls, gates: dict[str, CustomGate]) -> dict[str, CustomGate]:
        require_plain_names(gates)
        for name in gates:
            require(name not in _TAKEN_NAMES, f"Winnow uses the name {name} itself. Give your gate another.")
        return gates
