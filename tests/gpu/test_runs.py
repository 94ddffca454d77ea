"""Whole runs with both engines on one card. No fast path may fall back."""

import pytest

from tests.builders import FP8, FP8_CACHE
from tests.flows.test_images import on_pictures
from tests.generator.vllm.real_vllm import ON_CPU
from tests.gpu.cases import model_folder
from tests.random_models import random_model
from tests.running import ASYNC

ON_GPU = ("policy.precision=bfloat16", "policy.max_total_sequence_length=512")
CORRECTED = "loss_fn.use_importance_sampling_correction=true"
only_on_gpu = pytest.mark.parametrize("tiny", [pytest.param(False, marks=pytest.mark.gpu, id="gpu")], indirect=True)


@pytest.fixture
def train_on_vllm(train, tiny):
    def train_on_vllm(*overrides, recipe=None, largest_error=1.1):
        engines = ON_CPU if tiny else (*ON_GPU, "policy.generation.backend=vllm")
        run = train(*engines, "policy.generation.vllm_cfg.max_restarts=0", *overrides, recipe=recipe)
        assert_sound(run, largest_error)
        assert tiny or run.manifest.choices["weight_transport"] == "ipc"
        return run

    return train_on_vllm


def assert_sound(run, largest_error):
    assert (run.manifest.fallbacks, run.manifest.kernel_fallbacks) == ({}, {})
    assert max(run.journal.series()["train/seq_mult_prob_error_by_age/0"].values()) < largest_error


def assert_learned(run):
    accuracy = run.journal.series()["validation/accuracy"]
    assert accuracy[15] > accuracy[0] + 0.2


def test_smoke_learns_with_the_embedded_generator(train, tiny):
    run = train(*(() if tiny else ON_GPU), "policy.generation.backend=transformers", *ASYNC, recipe="smoke")
    assert_sound(run, largest_error=1.1)
    assert_learned(run)


@pytest.mark.parametrize("recipe", ["smoke", "smoke-moe", "smoke-hybrid"])
def test_a_smoke_recipe_learns(train_on_vllm, recipe):
    run = train_on_vllm(recipe=recipe)
    assert_learned(run)
    assert run.manifest.choices["checkpoint_saving"] == "background"


def test_smoke_learns_with_carried_groups(train_on_vllm):
    run = train_on_vllm("grpo.carry_over_groups=4", CORRECTED, recipe="smoke")
    assert_learned(run)
    assert "train/seq_mult_prob_error_by_age/1" in run.journal.series()


@only_on_gpu
def test_smoke_learns_with_engines_that_take_turns(train_on_vllm, monkeypatch):
    """A large model's trainer has a process of its own, and leaves the card to vLLM. Only a GPU's engines sleep."""
    monkeypatch.setattr("rl_core.run.memory.budget._Card.together", lambda _: None)
    monkeypatch.setattr("rl_core.run.memory.budget._Card._room_for_vllm", lambda *_: 0)
    share = "policy.generation.vllm_cfg.gpu_memory_utilization=0.05"
    cache = "policy.generation.vllm_kwargs.kv_cache_memory_bytes=268435456"
    assert_learned(train_on_vllm(share, cache, "cluster.hang_timeout_s=300", recipe="smoke"))


def test_a_tower_trains_on_images(train_on_vllm, tmp_path):
    train_on_vllm(*on_pictures(tmp_path, "qwen3_vl"), "policy.megatron_cfg.freeze_vision_tower=false")


def test_a_student_nears_its_teacher(train, tiny):
    teacher = f"distillation.teacher={random_model('qwen3')}"
    engines = (*(() if tiny else ON_GPU), "policy.generation.backend=transformers")
    run = train(*engines, teacher, f"policy.model_name={random_model('llama')}", recipe="smoke")
    assert_sound(run, largest_error=1.1)
    losses = run.journal.series()["train/loss"]
    assert losses[15] < losses[1]


@pytest.mark.parametrize("recipe", ["smoke-sft", "smoke-dpo"])
def test_stored_samples_are_learned_with_the_optimizer_on_the_host(train, tiny, recipe):
    on_host = "policy.megatron_cfg.optimizer.optimizer_cpu_offload=true"
    run = train(*(() if tiny else ON_GPU), on_host, recipe=recipe)
    assert (run.manifest.fallbacks, run.manifest.kernel_fallbacks) == ({}, {})
    first, *_, last = run.journal.series()["validation/loss"].values()
    assert last < first


def test_lora_trains_with_top_p(train_on_vllm):
    train_on_vllm("policy.megatron_cfg.peft={enabled: true, dim: 4}", "policy.generation={top_p: 0.9, top_k: 50}")


@only_on_gpu
def test_a_model_trains_on_a_server_with_an_fp8_cache(train_on_vllm):
    """It has no tiny form, because the tests' CPU build of vLLM has no kernel for such a cache."""
    train_on_vllm(*FP8_CACHE, "policy.precision=bfloat16", largest_error=1.3)


def test_a_mixture_trains_on_a_server_that_holds_fp8(train_on_vllm):
    model = random_model("qwen3_moe", hidden_size=128, num_key_value_heads=4, moe_intermediate_size=128)
    train_on_vllm(*FP8, f"policy.model_name={model}", "policy.router_replay.enabled=true", largest_error=1.3)


def test_a_published_shape_trains(train_on_vllm, tiny):
    train_on_vllm(f"policy.model_name={model_folder('tiny-qwen3-0.6b' if tiny else 'qwen3-0.6b')}")
