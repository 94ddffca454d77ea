"""Says where the time of a run's steps went, and which setting would shorten the largest part."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from statistics import fmean
from typing import Any

from rl_core.config.base import flatten
from rl_core.store.folder import RunFolder
from rl_core.store.manifest import Manifest

_PREFIX = "timing/parts/"
_FAST_PACK_TOKENS = 16384
"""On an H100, smaller packs leave the card waiting for the host."""


@dataclass(frozen=True)
class TimeSplit:
    seconds: dict[str, float]
    """The mean seconds of a step in `generation`, its `tail`, `training`, `sync` and `other`."""
    largest: str
    """The largest part that a setting can shorten, which `other` is not."""
    setting: str
    advice: str


@dataclass(frozen=True)
class _Run:
    """What the advice depends on."""

    settings: Mapping[str, Any]
    manifest: Manifest
    steps: Sequence[Mapping[str, float]]

    @property
    def has_gpus(self) -> bool:
        return " × " in self.manifest.hardware


type _Advice = tuple[str, str]
"""A recipe key, and a sentence with `{}` in the key's place."""


def split_time(run: RunFolder, steps: Iterable[int]) -> TimeSplit | None:
    """Averages over `steps`, without step 1 if there are others, because it warms up. It is None if none was timed."""
    wanted = set(steps)
    timed = [entry for entry in run.journal.history() if entry["step"] in wanted and f"{_PREFIX}other" in entry]
    timed = [entry for entry in timed if entry["step"] > 1] or timed
    if not timed:
        return None
    seconds = {part: fmean(entry[_PREFIX + part] for entry in timed) for part in [*_ADVISERS, "other"]}
    adjustable = ["training"] if run.manifest.backend == "none" else list(_ADVISERS)  # It has no generator.
    largest = max(adjustable, key=lambda part: seconds[part])
    setting, sentence = _ADVISERS[largest](_Run(flatten(run.settings), run.manifest, timed))
    return TimeSplit(seconds, largest, setting, sentence.format(setting))


def _for_generation(run: _Run) -> _Advice:
    settings = run.settings
    samples = settings["grpo.num_prompts_per_step"] * settings["grpo.num_generations_per_prompt"]
    if run.has_gpus and run.manifest.backend != "vllm":
        return "policy.generation.backend", "Set {} to vllm, which is far faster on a GPU."
    if run.has_gpus and settings["policy.generation.vllm_cfg.enforce_eager"]:
        return "policy.generation.vllm_cfg.enforce_eager", "Set {} to false, so that vLLM uses CUDA graphs."
    if samples > settings["grpo.max_concurrent_rollouts"]:
        return "grpo.max_concurrent_rollouts", f"Raise {{}} to {samples}, so that a step's rollouts all run at once."
    return "policy.generation.max_new_tokens", "Lower {} if replies can be shorter, or give generation more processors."


def _for_tail(run: _Run) -> _Advice:
    settings = run.settings
    if run.manifest.backend != "vllm":  # The embedded generator starts no group until its batch has ended.
        return _for_generation(run)
    if settings["grpo.async_grpo.enabled"]:
        if not settings["grpo.async_grpo.in_flight_weight_updates"]:
            return "grpo.async_grpo.in_flight_weight_updates", "Set {} to true, so that no sync waits for a long reply."
        return "grpo.async_grpo.max_trajectory_age_steps", "Raise {}, so that long replies start sooner."
    groups = settings["grpo.num_prompts_per_step"]
    if not settings["grpo.carry_over_groups"]:
        return "grpo.carry_over_groups", (
            f"Set {{}} to {groups}, so that a step takes the first groups that finish. It needs "
            "loss_fn.use_importance_sampling_correction."
        )
    is_at_limit = settings["grpo.carry_over_groups"] >= groups * settings["grpo.carry_over_max_age"]
    if is_at_limit or fmean(bool(step.get("train/prompts/overdue")) for step in run.steps) >= 0.5:
        return "grpo.carry_over_max_age", "Raise {}, so that fewer steps wait for a group that has reached it."
    return "grpo.carry_over_groups", "Raise {}, so that a step has more groups to choose from."


def _for_training(run: _Run) -> _Advice:
    settings = run.settings
    pack_tokens = settings["policy.sequence_packing.train_mb_tokens"]
    if not settings["policy.sequence_packing.enabled"]:
        return "policy.sequence_packing.enabled", "Set {} to true, so that a group's prompt is computed once."
    if run.has_gpus and isinstance(pack_tokens, int) and pack_tokens < _FAST_PACK_TOKENS:
        return "policy.sequence_packing.train_mb_tokens", "Set {} to auto, because small packs leave a GPU idle."
    if settings["policy.megatron_cfg.activation_checkpointing"]:
        return "policy.megatron_cfg.activation_checkpointing", "Set {} to false if `winnow check` finds the memory."
    if settings["loss_fn.reference_policy_kl_penalty"] and run.manifest.backend != "none":
        return "loss_fn.reference_policy_kl_penalty", "Setting {} to 0 saves the reference's pass, and drops the KL."
    return "cluster.gpus_per_node", "Raise {}, so that more ranks share the packs."


def _for_sync(run: _Run) -> _Advice:
    key = "policy.generation.weight_transport"
    if run.settings["grpo.async_grpo.enabled"] and not run.settings["grpo.async_grpo.in_flight_weight_updates"]:
        return "grpo.async_grpo.in_flight_weight_updates", "Set {} to true, so that no sync waits for running replies."
    if "weight_transport" in run.manifest.fallbacks:
        return key, "{} fell back to files at the start. Mend the cause, which is under `fallbacks` in manifest.json."
    if run.manifest.backend == "vllm" and run.settings[key] == "folder":
        return key, "Set {} to auto, which sends no files where it can reach the servers directly."
    return "grpo.num_prompts_per_step", "Raise {}, so that the same prompts need fewer syncs."


_ADVISERS: dict[str, Callable[[_Run], _Advice]] = {
    "generation": _for_generation,
    "tail": _for_tail,
    "training": _for_training,
    "sync": _for_sync,
}
