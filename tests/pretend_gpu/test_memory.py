"""The estimate of a rank's memory against the real trainer's peak on meta tensors."""

import pytest

from benchmarks.gpu_plan.memory import FIRST_LAYERS, compare, compare_state, context_parallel_activations
from rl_core.generator.embedded import engine
from rl_core.model import files
from rl_core.run.memory import footprint
from rl_core.run.memory import trainer as trainer_memory
from rl_core.trainer import logprobs
from rl_core.trainer.kernels import logprobs as fused_logprobs
from rl_core.vllm_plugin import fingerprints
from rl_core.weight_sync import transports

pytestmark = pytest.mark.pretend_gpu


@pytest.mark.parametrize("recipe", ["qwen3-0.6b", "qwen3-8b", "qwen3-30b-a3b"])
def test_the_estimate_is_within_15_percent_of_the_peak(recipe):
    assert abs(compare(recipe, layers=FIRST_LAYERS.get(recipe))["error"]) <= 0.15


def test_it_is_with_lora_too():
    with_reference = "policy.megatron_cfg.peft.enabled=true", "loss_fn.reference_policy_kl_penalty=0.1"
    assert abs(compare("qwen3-0.6b", *with_reference)["error"]) <= 0.15


def test_one_rank_of_the_largest_recipe_is_built_and_holds_what_check_says():
    sizes = compare_state("qwen3.5-397b")
    assert sizes["estimated_weights_gib"] == pytest.approx(sizes["weights_gib"], rel=0.02)
    assert sizes["estimated_state_gib"] == pytest.approx(sizes["state_gib"], rel=0.02)


def test_four_context_parallel_ranks_each_hold_at_most_35_percent_of_a_long_samples_activations():
    assert context_parallel_activations()["ratio"] <= 0.35


def test_the_estimate_has_the_limits_of_the_code_that_it_describes():
    assert trainer_memory.FUSED_SLICE == fused_logprobs.SLICE
    assert logprobs.CHUNK_LOGITS["cuda"] == trainer_memory.PLAIN_CHUNK_LOGITS
    assert footprint._EMBEDDED_CACHE_GIB * 2**30 == engine._MAX_CACHE_BYTES
    assert footprint._WEIGHT_FILE_GIB * 2**30 == files._SHARD_BYTES
    assert footprint._BUCKET_GIB * 2**30 == transports.BUCKET_BYTES
    assert footprint._CHECKSUM_GIB * 2**30 == 8 * fingerprints._SIDE**2
