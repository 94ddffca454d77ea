"""How a card is divided, and what vLLM is then told. The models are configs of the published shapes."""

from functools import cache

import pytest
from hypothesis import given
from hypothesis import strategies as st

from benchmarks.gpu_plan.memory import without_weights
from rl_core.errors import BadInput
from rl_core.generator.vllm.command import engine_arguments
from rl_core.model.source import describe_model
from rl_core.run.memory.budget import FAST_PACK_TOKENS, divide_card, plain_budget
from rl_core.run.memory.footprint import estimate_footprint, layout_on_gpus, with_pack_tokens, with_settings
from rl_core.run.memory.server import state_bytes_per_gpu
from rl_core.run.plan import plan_run
from tests.builders import smoke

pytestmark = pytest.mark.slow

PACK = "policy.sequence_packing.train_mb_tokens"
SHARE = "policy.generation.vllm_cfg.gpu_memory_utilization"
GIB = 2**30


@cache
def described(name):
    with without_weights(name) as recipe:
        return recipe, describe_model(recipe.policy)


def divided(name, card_gib, settings=None, divide=divide_card):
    """Returns the budget, its footprint and vLLM's arguments."""
    recipe, model = described(name)
    recipe = with_settings(recipe, settings or {})
    budget = divide(recipe, model, layout_on_gpus(recipe, model), card_gib)
    footprint = estimate_footprint(with_pack_tokens(recipe, budget.pack_tokens), model, budget.layout, card_gib)
    return budget, footprint, engine_arguments(recipe.policy, model, budget.layout)


@given(st.floats(20, 200), st.integers(1, 128))
def test_no_card_is_given_away_twice(card_gib, prompts):
    budget, footprint, arguments = divided("qwen3-0.6b", card_gib, {"grpo.num_prompts_per_step": prompts})
    for parts in (footprint.training, footprint.generation, footprint.sync):
        assert sum(parts.values()) <= card_gib
    assert sum(footprint.vllm.values()) <= footprint.generation["vllm_share"]
    assert (arguments["kv_cache_memory_bytes"] is None) == budget.layout.takes_turns
    if not budget.layout.takes_turns:
        assert budget.pack_tokens >= FAST_PACK_TOKENS
        trainer_gib = budget.layout.shares.trainer_bytes / GIB
        assert footprint.generation["trainer"] < trainer_gib + 1 <= card_gib - footprint.training["vllm"]


@pytest.mark.parametrize(
    ("name", "card_gib", "takes_turns", "stays"),
    [
        ("qwen3-0.6b", 79, False, "nothing"),
        ("qwen3-0.6b", 39, True, "state"),
        ("qwen3-0.6b", 22, True, "weights"),
        ("qwen3-8b", 79, True, "nothing"),
    ],
)
def test_the_less_room_there_is_the_more_moves(name, card_gib, takes_turns, stays):
    budget, footprint, _ = divided(name, card_gib)
    assert (budget.layout.takes_turns, budget.layout.shares.stays) == (takes_turns, stays)
    assert ("offload" in footprint.host) == (takes_turns and stays != "state")


def test_what_the_recipe_sets_is_kept_and_the_rest_is_fitted_around_it():
    automatic, *_ = divided("qwen3-0.6b", 79)
    small_packs, *_ = divided("qwen3-0.6b", 79, {PACK: 2048})
    assert small_packs.pack_tokens == 2048 and small_packs.layout.shares.vllm > automatic.layout.shares.vllm
    small_share, _, arguments = divided("qwen3-0.6b", 79, {SHARE: 0.2})
    assert arguments["gpu_memory_utilization"] == 0.2 and small_share.pack_tokens > automatic.pack_tokens
    assert divided("qwen3-0.6b", 79, {SHARE: 0.8})[0].layout.takes_turns
    *_, arguments = divided("qwen3-0.6b", 79, {"policy.generation.vllm_kwargs": {"kv-cache-memory-bytes": GIB}})
    assert arguments["kv_cache_memory_bytes"] == GIB and arguments["gpu_memory_utilization"] < 0.07


@pytest.mark.parametrize("divide", [divide_card, plain_budget])
def test_a_hybrid_runs_no_more_sequences_than_its_cache_has_states_for(divide):
    _, footprint, arguments = divided("workplace-assistant", 39, divide=divide)
    cache_gib = footprint.generation["vllm_share"] - footprint.vllm["weights"] - footprint.vllm["workspace"]
    _, model = described("workplace-assistant")
    assert state_bytes_per_gpu(model, 1) == pytest.approx(27 * 128 * 80 * 128 * 4, rel=0.02)
    assert 16 < arguments["max_num_seqs"] == int(cache_gib * GIB / state_bytes_per_gpu(model, 1)) < 190
    assert divided("qwen3-8b", 39, divide=divide)[2]["max_num_seqs"] is None


def test_a_pipeline_gets_smaller_packs_than_would_fit():
    stages = "policy.megatron_cfg.pipeline_model_parallel_size"
    sizes = [divided("qwen3-8b", 1000, {stages: count})[0].pack_tokens for count in (1, 2)]
    assert sizes == [2 * FAST_PACK_TOKENS, FAST_PACK_TOKENS]


def test_a_work_pools_card_is_not_taken_for_this_hosts():
    *_, arguments = divided("qwen3-0.6b", 79, {"cluster.generator_pool": "elsewhere"})
    assert arguments["gpu_memory_utilization"] == 0.6


def test_without_a_gpu_the_sizes_are_fixed(monkeypatch):
    monkeypatch.setattr("torch.cuda.device_count", lambda: 0)
    config = smoke("policy.generation.backend=vllm")
    plan = plan_run(config)
    assert (plan.pack_tokens, plan.layout.takes_turns) == (4096, True)
    assert engine_arguments(config.policy, plan.model, plan.layout)["gpu_memory_utilization"] == 0.6
    assert plan_run(smoke(f"{PACK}=100")).pack_tokens == 100


@pytest.mark.parametrize(("key", "value"), [(PACK, 0), (PACK, "largest"), (SHARE, 1.5)])
def test_a_bad_size_is_refused_in_one_line(key, value):
    with pytest.raises(BadInput, match=rf"^[^\n]*{key}: it should be `auto` or [^\n]*$"):
        smoke(f"{key}={value}")
