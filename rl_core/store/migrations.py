"""Opens what earlier releases stored. `tests/store/formats/` has a run of each.

Four readers serve old runs where they stand, because they treat new ones alike:

- `store/ledger.py` gives a sample the default of each column that its file lacks.
- `run/export.py` rewrites the configs of any final weights into their portable form.
- `run/preflight.py` only warns a resumed run of references that a new run is refused for.
- `data/columns.py` keeps a row's question as it was, because that chooses the held-out rows.
"""

from collections.abc import Mapping, Sequence
from typing import Any

from rl_core.config.recipe import Recipe
from rl_core.data.prompts import PromptSet
from rl_core.data.sampler import PromptSampler

_FIRST_GRADERS = (
    "7aa3555a79a8dfbd9e07aad5bf1e793c4ad6f1c27217c3cc5a4db42225dde902",  # math
    "10f6c8a9a9f7edf916a42042d6c9ab3c060850b5e383c6c261725a85c8658f3c",  # multiple_choice
)


def with_grader_versions(reward_hashes: Mapping[str, str]) -> dict[str, str]:
    """Names the built-in graders that a manifest records by the hashes of their files."""
    return {name: "version 1" if digest in _FIRST_GRADERS else digest for name, digest in reward_hashes.items()}


def unrecorded_schedule_length(settings: Mapping[str, Any], training_sets: Sequence[PromptSet]) -> int:
    """Works out the length of a run's learning-rate schedule, for a manifest that lacks it."""
    recipe = Recipe.model_validate(settings)
    return PromptSampler(training_sets, recipe).total_steps * recipe.updates_per_step
