"""Whether a recipe fits a card. The models are configs of the published shapes, without weights."""

import json
from dataclasses import asdict, replace

import pytest

from benchmarks.gpu_plan.memory import gpu_recipes, without_weights
from rl_core.config.loading import load_recipe
from rl_core.errors import BadInput
from rl_core.model.source import describe_model
from rl_core.run.cards import CARDS
from rl_core.run.memory.fit import check_fit

pytestmark = pytest.mark.slow

MEGATRON = "policy.megatron_cfg"
VLLM = "policy.generation.vllm_cfg"
KEEP_ALL = f"{MEGATRON}.activation_checkpointing=false"
PACK = "policy.sequence_packing.train_mb_tokens"
HOST_OPTIMIZER = f"{MEGATRON}.optimizer.optimizer_cpu_offload=true"
LORA = (
    f"{MEGATRON}.peft.enabled=true",
    f"{MEGATRON}.tensor_model_parallel_size=1",
    f"{MEGATRON}.activation_checkpointing=true",
)
GIB = 2**30
SMALL_PARAMETERS = 596_049_920
LARGE_PARAMETERS = 8_190_735_360


def fit(name, card, *overrides):
    with without_weights(name, overrides) as recipe:
        return check_fit(recipe, describe_model(recipe.policy), card)


def gib(size):
    return pytest.approx(size / GIB, rel=1e-3)


@pytest.mark.parametrize("name", gpu_recipes())
def test_a_bundled_recipe_fits_an_h100(name):
    result = json.loads(json.dumps(asdict(fit(name, "H100-80GB"))))
    assert (result["fits"], result["problems"], result["overrides"], result["advice"]) == (True, [], [], None)


def test_an_unknown_card_is_refused_with_the_nearest():
    with pytest.raises(BadInput, match=r"no GPU named h200-140gb\. Did you mean h200-141gb\?"):
        fit("qwen3-0.6b", "h200-140gb")


def test_the_parts_follow_from_the_published_number_of_parameters():
    result = fit("qwen3-8b", "h100-80gb", "loss_fn.reference_policy_kl_penalty=0.1")
    per_rank = LARGE_PARAMETERS / 2
    state = [result.training_gib[part] for part in ("weights", "reference", "gradient", "optimizer")]
    assert state == [gib(2 * per_rank), gib(2 * per_rank), gib(4 * per_rank), gib(12 * per_rank / 4)]
    assert result.vllm_gib["weights"] == gib(2 * LARGE_PARAMETERS)
    assert result.vllm_gib["cache_of_one_context"] == gib(8192 * 147_456)
    assert result.host_gib["offload"] == gib(8 * 7 * per_rank)
    assert result.host_gib["sleeping_vllm"] == gib(8 * 2 * LARGE_PARAMETERS)
    assert "weight_transfer" not in result.host_gib
    through_files = fit("qwen3-8b", "h100-80gb", "policy.generation.weight_transport=folder")
    assert through_files.host_gib["weight_transfer"] > 4 * LARGE_PARAMETERS / GIB


def test_auto_means_vllm_in_bfloat16_whatever_this_machine_has(monkeypatch):
    monkeypatch.setattr("rl_core.cluster.layout.find_spec", lambda name: None)
    with without_weights("qwen3-0.6b", ["policy.precision=auto", "policy.generation.backend=auto"]) as recipe:
        result = check_fit(recipe, replace(describe_model(recipe.policy), precision="float32"), "h100-80gb")
    assert result == fit("qwen3-0.6b", "h100-80gb")
    assert fit("qwen3-0.6b", "h100-80gb", "policy.precision=float32").vllm_gib["weights"] == gib(4 * SMALL_PARAMETERS)


def test_engines_on_their_own_gpus_leave_nothing_on_each_others_or_on_the_host():
    turns = fit("qwen3-0.6b", "l4-24gb")
    apart = fit("qwen3-0.6b-async", "h100-80gb")
    assert turns.training_gib.keys() - apart.training_gib.keys() == {"sleeping_vllm", "weight_transfer"}
    assert turns.generation_gib.keys() - apart.generation_gib.keys() == {"offloaded_trainer"}
    assert turns.host_gib.keys() - apart.host_gib.keys() == {"offload", "sleeping_vllm"}
    nccl = fit("qwen3-0.6b-async", "h100-80gb", "policy.generation.weight_transport=nccl")
    assert nccl.host_gib["weight_transfer"] < apart.host_gib["weight_transfer"] / 2


@pytest.mark.parametrize("setting", ["policy.generation.backend=transformers", f"{VLLM}.urls=[http://127.0.0.1:1]"])
def test_without_servers_of_its_own_only_training_counts(setting):
    result = fit("qwen3-0.6b", "h100-80gb", setting)
    assert (result.fits, result.generation_gib, result.vllm_gib) == (True, {}, {})
    assert ("embedded_generator" in result.training_gib) == ("transformers" in setting)


def test_the_first_pipeline_stage_holds_a_pack_for_each_stage():
    whole = fit("qwen3-8b", "b200", f"{PACK}=16384").training_gib
    halved = fit("qwen3-8b", "b200", f"{PACK}=16384", f"{MEGATRON}.pipeline_model_parallel_size=2").training_gib
    assert halved["weights"] == pytest.approx(whole["weights"] / 2)
    assert halved["activations"] == pytest.approx(whole["activations"], rel=0.02)


@pytest.mark.parametrize(
    ("name", "card", "settings", "problem", "keys"),
    [
        ("qwen3-0.6b", "l4-24gb", (f"{PACK}=8192",), "Training needs", ["train_mb_tokens"]),
        ("workplace-assistant", "h100-80gb", (KEEP_ALL,), "Training needs", ["activation_checkpointing"]),
        ("qwen3-8b", "h100-80gb", (f"{VLLM}.gpu_memory_utilization=0.2",), "one full context", ["utilization"]),
        ("qwen3-8b", "h100-80gb", (f"{VLLM}.gpu_memory_utilization=0.98",), "outside it", ["utilization"]),
        ("qwen3-8b", "a100-40gb", (), "Training needs", ["tensor_model_parallel_size"]),
        ("qwen3-8b", "h100-80gb", ("cluster.gpus_per_node=2",), "Training needs", ["optimizer_cpu_offload"]),
        ("qwen3-8b", "h100-80gb", ("cluster.gpus_per_node=2", HOST_OPTIMIZER, f"{PACK}=65536"), "Training", ["tokens"]),
        ("qwen3-8b", "a100-40gb", (*LORA, "policy.generation.weight_transport=ipc"), "by IPC", ["weight_transport"]),
    ],
)
def test_the_advice_names_a_setting_with_which_the_recipe_fits(name, card, settings, problem, keys):
    result = fit(name, card, *settings)
    assert not result.fits and problem in result.problems[0]
    assert all(key in override for key, override in zip(keys, result.overrides, strict=True))
    assert result.advice.endswith(" ".join(result.overrides))
    assert fit(name, card, *settings, *result.overrides).fits


@pytest.mark.parametrize("card", CARDS)
def test_the_largest_recipe_fits_every_card_after_its_advice(card):
    assert fit("workplace-assistant", card, *fit("workplace-assistant", card).overrides).fits


def test_all_weights_of_qwen3_17b_train_on_a_24_gb_card_with_the_optimizer_on_the_host():
    larger = "policy.model_name=Qwen/Qwen3-1.7B"
    assert fit("qwen3-0.6b", "rtx4090-24gb", larger).overrides == [HOST_OPTIMIZER]
    result = fit("qwen3-0.6b", "rtx4090-24gb", larger, HOST_OPTIMIZER)
    assert result.fits and result.generation_gib and "optimizer" not in result.training_gib
    assert result.host_gib["optimizer"] == gib(16 * 1_720_574_976)


def test_more_gpus_are_advised_once_the_optimizer_on_the_host_is_not_enough():
    overrides = fit("qwen3-8b", "l4-24gb", "cluster.gpus_per_node=2").overrides
    assert overrides[0] == "cluster.gpus_per_node=4"


def test_ipc_is_not_chosen_where_both_engines_weights_do_not_fit_together():
    assert fit("qwen3-8b", "h100-80gb", *LORA).weight_transport == "ipc"
    result = fit("qwen3-8b", "a100-40gb", *LORA)
    assert (result.fits, result.weight_transport) == (True, "folder")


def test_qwen3_8b_has_a_useful_pack_without_recomputing_layers():
    assert not load_recipe("qwen3-8b").policy.megatron_cfg.activation_checkpointing
    assert fit("qwen3-8b", "h100-80gb").pack_tokens >= 8192


@pytest.mark.parametrize("name", gpu_recipes())
def test_a_bundled_recipe_leaves_its_sizes_to_the_budget_and_srun_to_the_launcher(name):
    recipe = load_recipe(name)
    assert recipe.policy.sequence_packing.train_mb_tokens == "auto"
    assert recipe.policy.generation.vllm_cfg.gpu_memory_utilization == "auto"
    assert recipe.cluster.launcher == ("slurm" if recipe.cluster.num_nodes > 1 else [])


def test_it_says_so_when_no_setting_helps(monkeypatch):
    monkeypatch.setitem(CARDS, "small", 4)
    result = fit("qwen3-8b", "small")
    assert (result.fits, result.overrides) == (False, []) and "use a larger card" in result.advice


@pytest.mark.parametrize("setting", ["policy.precision=float32", "policy.kernels=plain"])
def test_plain_attention_keeps_small_packs(setting):
    assert fit("qwen3-0.6b", "h100-80gb", setting).pack_tokens == 4096
