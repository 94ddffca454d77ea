"""What follows from a family's declaration at the size of its published models, of which only configs are built."""

import pytest
import torch
from transformers import AutoModelForCausalLM

from benchmarks.gpu_plan.memory import compare, without_weights
from rl_core.errors import BadInput
from rl_core.generator.vllm.command import engine_arguments
from rl_core.model.source import describe_model
from rl_core.model.twin import build_twin
from rl_core.run.memory.footprint import layout_on_gpus
from rl_core.run.memory.server import cache_bytes_per_gpu
from rl_core.run.plan import plan_run
from tests.builders import FP8_CACHE, recipe
from tests.random_models import random_model

MEGATRON = "policy.megatron_cfg"
GEMMA_SMALL = "google/gemma-4-E2B-it"
GEMMA_MIXTURE = "google/gemma-4-26B-A4B-it"
MODELS = (GEMMA_SMALL, GEMMA_MIXTURE, "zai-org/GLM-4.7-Flash", "nvidia/NVIDIA-Nemotron-3-Super-120B-A12B-BF16")
CONTEXT = 8192


def described(name, *overrides):
    settings = [f"policy.model_name={name}", f"policy.max_total_sequence_length={CONTEXT}", "policy.precision=bfloat16"]
    with without_weights("qwen3-8b", [*settings, *overrides]) as config:
        return config, describe_model(config.policy)


@pytest.mark.slow
@pytest.mark.parametrize("name", MODELS)
def test_the_count_is_that_of_transformers_matrices_and_a_twin_has_every_kind_of_layer(name):
    _, model = described(name)
    with torch.device("meta"):
        whole = AutoModelForCausalLM.from_config(model.config)
    matrices = [tensor for key, tensor in whole.named_parameters() if tensor.ndim > 1 and "conv1d" not in key]
    assert model.family.count_parameters(model.config) == sum(matrix.numel() for matrix in matrices)

    twin = describe_model(recipe(model=build_twin(model, 263)).policy)
    assert set(twin.family.layers(twin.config)) == set(model.family.layers(model.config))
    assert twin.family.count_parameters(twin.config) < 2_000_000


def test_the_cache_counts_each_layers_own_heads_and_nothing_for_a_layer_that_shares():
    config, model = described(GEMMA_SMALL)
    assert cache_bytes_per_gpu(config, model, 1) == CONTEXT * 2 * 2 * (12 * 256 + 3 * 512)
    config, model = described(GEMMA_MIXTURE)
    assert cache_bytes_per_gpu(config, model, 4) == CONTEXT * 2 * 2 * (25 * 2 * 256 + 5 * 512)


def test_tensor_parallelism_must_suit_the_key_heads_of_every_layer():
    folder = random_model("gemma4:experts", num_attention_heads=12, num_key_value_heads=6, num_global_key_value_heads=3)
    config = recipe(f"{MEGATRON}.tensor_model_parallel_size=2", "cluster.gpus_per_node=2", model=folder)
    with pytest.raises(BadInput, match=r"must divide the model's num_key_value_heads \(3\)"):
        layout_on_gpus(config, describe_model(config.policy))


def test_an_fp8_cache_reaches_vllm_and_takes_half_the_memory():
    sizes = []
    for overrides, wanted in [((), None), (FP8_CACHE, "fp8")]:
        config, model = described("Qwen/Qwen3-8B", *overrides)
        assert engine_arguments(config.policy, model, layout_on_gpus(config, model))["kv_cache_dtype"] == wanted
        sizes.append(cache_bytes_per_gpu(config, model, 1))
    assert sizes == [CONTEXT * 147_456, CONTEXT * 147_456 / 2]


@pytest.mark.parametrize(
    ("override", "message"),
    [
        ("loss_fn.use_importance_sampling_correction=false", "rounded keys and values, so it needs loss_fn.use_import"),
        ("policy.precision=float32", "fills an FP8 cache from bfloat16"),
        ("policy.generation.backend=auto", "embedded transformers generator"),
    ],
)
def test_an_fp8_cache_is_refused_with_the_cause(override, message):
    with pytest.raises(BadInput, match=message):
        plan_run(recipe(*FP8_CACHE, "policy.precision=bfloat16", "policy.generation.backend=vllm", override))


@pytest.mark.verify
@pytest.mark.parametrize("recomputes", [False, True])
@pytest.mark.parametrize(("name", "layers"), list(zip(MODELS, [None, 6, 3, 2], strict=True)))
def test_the_memory_estimate_is_near_the_peak_on_a_pretend_gpu(name, layers, recomputes):
    settings = [f"policy.model_name={name}", f"{MEGATRON}.activation_checkpointing={recomputes}"]
    result = compare("qwen3-8b", *settings, "policy.sequence_packing.train_mb_tokens=16384", layers=layers)
    assert abs(result["error"]) < 0.1
