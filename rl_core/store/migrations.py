"""Opens what earlier releases stored. `tests/store/formats/` has a run of each.

Three readers serve old runs where they stand, because they treat new ones alike:

- `store/ledger.py` gives a sample the default of each column that its file lacks.
- `run/export.py` rewrites the configs of any final weights into their portable form.
- `run/preflight.py` only warns a resumed run of references that a new run is refused for.

A run with `data.rules_version: 1` keeps its rows, its split, its context and the way its rewards are called. Search
for `rules_version` to find the code that does so.
"""

import functools
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from rl_core.config.base import flatten
from rl_core.config.environments import Env
from rl_core.config.policy.generation import PLAIN_VLLM_SHARE
from rl_core.config.recipe import Recipe
from rl_core.data.prompts import PromptSet
from rl_core.data.sampler import PromptSampler
from rl_core.system.files import hash_content

_RULE_KEYS = (
    "data.rules_version",
    "data.allow_validation_overlap",
    "grpo.adv_estimator.std_of",
    "policy.megatron_cfg.peft.match_paths",
)
_FIRST_GRADERS = (
    "7aa3555a79a8dfbd9e07aad5bf1e793c4ad6f1c27217c3cc5a4db42225dde902",  # math
    "10f6c8a9a9f7edf916a42042d6c9ab3c060850b5e383c6c261725a85c8658f3c",  # multiple_choice
)


def with_original_rules(settings: dict[str, Any]) -> dict[str, Any]:
    """Writes out, in a stored recipe that has no `data.rules_version`, the rules under which its run began."""
    data = settings["data"]
    if "rules_version" in data:
        return settings
    data |= {"rules_version": 1, "allow_validation_overlap": True}
    settings["grpo"]["adv_estimator"]["std_of"] = "others"
    peft = settings["policy"].get("megatron_cfg", {}).get("peft", {})
    if peft.get("exclude_modules"):
        peft["match_paths"] = False
    custom = [name for name in settings["env"] if name not in Env.model_fields]
    unnamed = custom[0] if len(custom) == 1 else "math"
    for name in {dataset.get("env_name") or unnamed for dataset in data["train"] + data["validation"]}:
        if name in custom or "on_error" in type(Env().sections[name]).model_fields:
            settings["env"].setdefault(name, {})["on_error"] = "mask"
    return settings


def with_automatic_sizes(settings: dict[str, Any]) -> dict[str, Any]:
    """Resets, in a recipe from before the budget, the old defaults that would now look like choices without effect.

    Packs that are in use keep their size, because it changes the rounding.
    """
    policy = settings["policy"]
    if "optimizer_cpu_offload" in policy.get("megatron_cfg", {}).get("optimizer", {}):
        return settings
    vllm = policy.get("generation", {}).get("vllm_cfg", {})
    if vllm.get("gpu_memory_utilization") == PLAIN_VLLM_SHARE:
        vllm["gpu_memory_utilization"] = "auto"
    packing = policy.get("sequence_packing", {})
    if packing.get("enabled") is False:
        packing["train_mb_tokens"] = "auto"
    return settings


def rules_of(settings: Mapping[str, Any]) -> dict[str, Any]:
    """Returns, by dotted key, the settings that a run keeps when it is resumed with a recipe that leaves them out."""
    flat = flatten(settings)
    masking = {key: "mask" for key, value in flat.items() if key.endswith(".on_error") and value == "mask"}
    return masking | {key: flat[key] for key in _RULE_KEYS if key in flat}


def is_same_code(recorded: str | None, current: str) -> bool:
    """Tells whether a manifest's hash is of the code as it is now. `current` joins the hashes of its files with `+`.

    A manifest may record only one of those files, and for a `functools.partial` Python's own, which says nothing.
    """
    return recorded in (current, *current.split("+"), hash_content(Path(functools.__file__)))


def with_grader_versions(reward_hashes: Mapping[str, str]) -> dict[str, str]:
    """Names the built-in graders that a manifest records by the hashes of their files."""
    return {name: "version 1" if digest in _FIRST_GRADERS else digest for name, digest in reward_hashes.items()}


def with_ambiguity_as_remark(report: Any) -> Any:
    """Turns a dataset report's `first_ambiguous_answer` into the remark that says the same."""
    if not (isinstance(report, dict) and report.get("first_ambiguous_answer")):
        return report
    remark = "an answer such as 0,5 or 1 200 may be read as two numbers."
    remarks = report.get("remarks", {}) | {remark: 1}
    first_remarks = report.get("first_remarks", {}) | {remark: report["first_ambiguous_answer"]}
    return report | {"remarks": remarks, "first_remarks": first_remarks}


def unrecorded_schedule_length(settings: Mapping[str, Any], training_sets: Sequence[PromptSet]) -> int:
    """Works out the length of a run's learning-rate schedule, for a manifest that lacks it."""
    recipe = Recipe.model_validate(settings)
    return PromptSampler(training_sets, recipe).total_steps * recipe.updates_per_step
