"""Which teachers and references a plan takes, and the memory that it counts for them."""

import json
import shutil

import pytest

from rl_core.errors import BadInput
from rl_core.model.frozen.spec import describe_models
from rl_core.run.memory.fit import check_fit
from rl_core.run.memory.trainer import memory_by_stage
from rl_core.run.plan import plan_run
from tests.builders import NO_KL, recipe
from tests.objectives.stored import dpo, sft
from tests.random_models import hf_model, random_model

MEGATRON = "policy.megatron_cfg"


def beside(teacher, *overrides):
    return recipe(f"distillation.teacher={teacher}", *overrides, model=random_model())


@pytest.mark.parametrize("key", ["distillation.teacher", "policy.reference_model_name"])
def test_a_vocabulary_of_the_same_size_with_other_ids_is_refused(key, tmp_path):
    folder = shutil.copytree(random_model("qwen3"), tmp_path / "other")
    tokenizer = json.loads((folder / "tokenizer.json").read_text())
    vocabulary = tokenizer["model"]["vocab"]
    vocabulary["a"], vocabulary["b"] = vocabulary["b"], vocabulary["a"]
    (folder / "tokenizer.json").write_text(json.dumps(tokenizer))
    with pytest.raises(BadInput, match=f"{key}: .* another vocabulary .* 2 of the policy's tokens"):
        plan_run(recipe(f"{key}={folder}", model=random_model()))


@pytest.mark.parametrize(
    ("changes", "overrides", "message"),
    [
        ({"max_position_embeddings": 64}, [], "has 64 positions, and a sample may have 512"),
        (
            {"num_hidden_layers": 1},
            [f"{MEGATRON}.pipeline_model_parallel_size=2", "cluster.gpus_per_node=2"],
            "1 layers",
        ),
    ],
)
def test_a_teacher_that_cannot_follow_the_policy_is_refused(changes, overrides, message):
    with pytest.raises(BadInput, match=f"distillation.teacher: .*{message}"):
        plan_run(beside(random_model("qwen3", **changes), *overrides))


def test_a_fault_in_the_teachers_files_names_its_key(tmp_path):
    folder = shutil.copytree(random_model("qwen3"), tmp_path / "other", ignore=shutil.ignore_patterns("*.safetensors"))
    for teacher in (folder, tmp_path, tmp_path / "missing"):
        with pytest.raises(BadInput, match=r"^distillation\.teacher"):
            plan_run(beside(teacher))


def test_the_teachers_weights_are_counted_and_divided_among_the_stages():
    teacher = random_model("qwen3_moe")
    stored_bytes = 4 * hf_model(teacher).num_parameters()
    for stages in (1, 2):
        config = beside(teacher, f"{MEGATRON}.pipeline_model_parallel_size={stages}")
        memory = memory_by_stage(config, describe_models(config), ranks=stages)
        assert sum(stage.teacher for stage in memory) == pytest.approx(stored_bytes, rel=0.01)
        assert all(stage.teacher and not stage.reference for stage in memory)
    alone = recipe(NO_KL, model=random_model())
    more = plan_run(beside(teacher)).estimate.trainer_gib_per_gpu - plan_run(alone).estimate.trainer_gib_per_gpu
    assert more * 2**30 >= 0.99 * stored_bytes


def test_stored_samples_claim_no_memory_for_a_generator_and_only_dpo_has_a_reference():
    for config in (sft(), dpo()):
        plan = plan_run(config)
        fit = check_fit(config, plan.model, "h100-80gb")
        assert (plan.layout.backend, plan.layout.servers, plan.estimate.weight_sync_gib) == ("none", [], 0)
        assert not (fit.generation_gib or fit.vllm_gib or fit.sync_gib or fit.takes_turns)
        assert not {"vllm", "sleeping_vllm", "embedded_generator"} & fit.training_gib.keys()
        assert ("reference" in fit.training_gib) == bool(config.dpo)
