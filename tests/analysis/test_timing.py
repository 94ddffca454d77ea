"""Where a step's time went, and the setting that `explain` names."""

from operator import attrgetter

import pytest

from rl_core.analysis.timing import split_time
from rl_core.rollout import arrivals
from rl_core.rollout.arrivals import Arrival, wait_metrics
from rl_core.samples.sample import Samples
from rl_core.step.clock import step_parts
from rl_core.store.folder import RunFolder
from rl_core.store.manifest import Manifest
from tests.builders import NO_KL, recipe
from tests.running import ASYNC

CARRYING = ("grpo.carry_over_groups=8", "loss_fn.use_importance_sampling_correction=true")
IN_FLIGHT = "grpo.async_grpo.in_flight_weight_updates"
PACK = "policy.sequence_packing.train_mb_tokens"
PARTS = ("generation", "tail", "training", "sync", "other")


@pytest.mark.parametrize(
    ("times", "tail"),
    [([11, 12, 13, 19], 6), ([1, 2, 3, 4], 0), ([1, 2, 3, 15], 5), ([11, 11, 11, 13, 14, 14, 14, 19], 7), ([19], 0)],
    ids=["one late group", "all generated ahead", "most generated ahead", "two draws", "one group"],
)
def test_the_tail_is_the_wait_for_the_last_quarter_of_the_groups(times, tail):
    metrics = wait_metrics([Arrival(Samples([]), time) for time in times], 10, 4, streamed=False)
    assert metrics == {"timing/train/generation_tail": tail}


def test_the_parts_add_up_and_a_pass_that_outlasts_generation_is_training(monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr(arrivals, "perf_counter", lambda: 21)
        waited = wait_metrics([Arrival(Samples([]), time) for time in (11, 12, 13, 19)], 10, 4, streamed=True)
    stages = {"generation": 11, "logprobs": 3, "policy_training": 4, "weight_sync": 1, "total_step_time": 20}
    parts = step_parts(waited | {f"timing/train/{stage}": seconds for stage, seconds in stages.items()})
    assert parts == {f"timing/parts/{part}": seconds for part, seconds in zip(PARTS, (3, 6, 9, 1, 1), strict=True)}
    assert step_parts({"timing/validation": 1}) == {}


def run_with(folder, config, largest, overdue=0, **facts):
    run = RunFolder(folder)
    run.write_recipe(config)
    facts = {"hardware": "1 × NVIDIA H100", "backend": "vllm"} | facts
    unread = {"versions": {}, "datasets": [], "reward_hashes": {}}
    run.write_manifest(Manifest(run_id="a", name="a", host="a", precision="bfloat16", **unread, **facts))
    run.journal.append(1, {f"timing/parts/{part}": 100.0 for part in PARTS})
    for step, seconds in ((2, 4.0), (3, 6.0)):
        parts = {f"timing/parts/{part}": seconds if part == largest else 1.0 for part in PARTS}
        run.journal.append(step, parts | {"train/prompts/overdue": overdue})
    return run


@pytest.mark.parametrize(
    ("largest", "overrides", "facts", "setting"),
    [
        ("generation", [], {"backend": "transformers"}, "policy.generation.backend"),
        ("generation", [], {"backend": "transformers", "hardware": "2 cores"}, "policy.generation.max_new_tokens"),
        ("generation", ["policy.generation.vllm_cfg.enforce_eager=true"], {}, "vllm_cfg.enforce_eager"),
        ("generation", ["grpo.num_prompts_per_step=65"], {}, "grpo.max_concurrent_rollouts"),
        ("tail", [], {}, "grpo.carry_over_groups"),
        ("tail", [], {"backend": "transformers"}, "policy.generation.backend"),
        ("tail", CARRYING, {}, "grpo.carry_over_groups"),
        ("tail", CARRYING, {"overdue": 1}, "grpo.carry_over_max_age"),
        ("tail", ASYNC, {}, IN_FLIGHT),
        ("tail", [*ASYNC, f"{IN_FLIGHT}=true"], {}, "grpo.async_grpo.max_trajectory_age_steps"),
        ("training", ["policy.sequence_packing.enabled=false"], {}, "policy.sequence_packing.enabled"),
        ("training", [f"{PACK}=4096"], {}, PACK),
        ("training", [f"{PACK}=16384", "policy.megatron_cfg.activation_checkpointing=true"], {}, "checkpointing"),
        ("training", [f"{PACK}=16384"], {}, "loss_fn.reference_policy_kl_penalty"),
        ("training", [f"{PACK}=16384", NO_KL], {}, "cluster.gpus_per_node"),
        ("sync", ["policy.generation.weight_transport=folder"], {}, "policy.generation.weight_transport"),
        ("sync", [], {"fallbacks": {"weight_transport": "ipc: refused"}}, "policy.generation.weight_transport"),
        ("sync", ASYNC, {}, IN_FLIGHT),
        ("sync", [], {}, "grpo.num_prompts_per_step"),
    ],
)
def test_the_named_setting_suits_the_largest_part_and_the_recipe(tmp_path, largest, overrides, facts, setting):
    config = recipe(*overrides)
    split = split_time(run_with(tmp_path, config, largest, **facts), [1, 2, 3])
    assert split.seconds == dict.fromkeys(PARTS, 1) | {largest: 5} and split.largest == largest
    assert split.setting.endswith(setting) and split.setting in split.advice
    attrgetter(split.setting)(config)


def test_steps_that_were_not_timed_have_no_split(tmp_path):
    run = run_with(tmp_path, recipe(), "tail")
    assert split_time(run, [4]) is None and split_time(run, [1]).seconds["tail"] == 100
