"""The interface of an objective."""

from collections.abc import Sequence
from typing import TYPE_CHECKING, Literal, Protocol

from rl_core.algorithm.advantages import Advantages
from rl_core.samples.sample import Flags, Floats, Sample

if TYPE_CHECKING:
    from rl_core.algorithm.masking import MaskedBatch

type Reads = frozenset[Literal["policy", "reference", "teacher"]]


class Objective(Protocol):
    reads: Reads
    """The models from whose logprobs the advantages are computed."""
    is_groupwise: bool
    """A group's advantages depend on no other group."""
    needs_whole_groups: bool
    """A sample that is masked masks the rest of its group."""

    def advantages(self, samples: Sequence[Sample], rewards: Floats, in_baseline: Flags, trained: Flags) -> Advantages:
        """Returns finite advantages for every sample. The arrays have one entry a sample."""

    def metrics(self, batch: "MaskedBatch") -> dict[str, float]:
        """Describes the trained samples. A `loss` among these is the objective's own, and is the one reported."""
