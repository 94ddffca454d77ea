"""What a recipe with an objective means, and what it refuses."""

import re

import pytest

from rl_core.cluster.layout import gpus_of_flow
from rl_core.config.loading import load_recipe
from rl_core.config.recipe import Algorithm
from rl_core.errors import BadInput
from rl_core.experiments.ab.plan import plan_experiment, trial_overrides
from rl_core.experiments.sweep import plan_sweep
from rl_core.store.experiment import Trial
from tests.builders import NO_KL, recipe
from tests.running import ROOT

TAUGHT = "distillation.teacher=any"


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        (["sft={}", "dpo={}"], "one objective, and this one has sft and dpo"),
        (["dpo={}", TAUGHT], "one objective"),
        (["sft={}", "grpo.max_num_steps=3"], "For grpo.max_num_steps, write sft.max_num_steps"),
        (["dpo={}", NO_KL], "loss_fn.reference_policy_kl_penalty would have no effect"),
        (["sft={}", "policy.generation.temperature=0.5"], "policy.generation.temperature would have no effect"),
        (["sft={}", "cluster.generator_pool=gpus"], "cluster.generator_pool would have no effect"),
        (["sft={}", "env.should_mask_flagged_samples=false"], "env.should_mask_flagged_samples would have no"),
        (["sft.val_period=2"], "sft.val_period asks for validation"),
        (["dpo.preference_loss_weight=0"], "nothing would be learned"),
        (["dpo.reference_policy_kl_penalty=0"], "greater than 0"),
        (["distillation={}"], "distillation.teacher is required"),
        (["sft={}", "policy.reference_model_name=any"], "only DPO and a KL penalty read a reference"),
        ([TAUGHT, "policy.reference_model_name=any"], "only DPO and a KL penalty read a reference"),
        ([TAUGHT, "loss_fn.use_kl_in_reward=true", "grpo.adv_estimator.name=reinforce_plus_plus"], "with distillation"),
    ],
)
def test_what_cannot_work_or_has_no_effect_is_refused(overrides, message):
    with pytest.raises(BadInput, match=message):
        recipe(*overrides)


def test_distillation_has_no_kl_penalty_unless_the_recipe_gives_one():
    assert recipe().has_reference and not recipe(TAUGHT).has_reference
    assert not Algorithm.model_validate({"distillation": {"teacher": "any"}}).has_reference
    chosen = recipe(TAUGHT, "loss_fn.reference_policy_kl_penalty=0.01")
    assert load_recipe(chosen.model_dump(mode="json")).loss.reference_policy_kl_penalty == 0.01


def test_a_step_has_the_global_batchs_rows_and_one_update():
    for section, samples in (("sft", 6), ("dpo", 12)):
        config = recipe(f"{section}={{}}", "policy.train_global_batch_size=6")
        assert (config.prompts_per_draw, config.samples_per_step, config.updates_per_step) == (6, samples, 1)
        assert not list(config.warnings())


@pytest.mark.parametrize(
    ("overrides", "metric", "sign"),
    [
        (["sft={}"], "train/loss", -1),
        (["dpo={}", "data.validation=/other.jsonl"], "validation/loss", -1),
        (["dpo={}", "checkpointing.metric_name=validation/accuracy"], "validation/accuracy", 1),
        (["sft={}", "checkpointing.higher_is_better=true"], "train/loss", 1),
        ([TAUGHT], "train/reward", 1),
    ],
)
def test_checkpoints_of_stored_samples_are_ranked_by_the_lowest_loss(overrides, metric, sign):
    ranking = recipe(*overrides).ranking
    assert (ranking.metric_name, ranking.sign) == (metric, sign)


def test_a_flow_whose_trainer_is_on_a_pool_claims_no_gpu_for_a_generator_that_it_lacks():
    pool = "cluster.trainer_pool=gpus"
    assert (gpus_of_flow(recipe(pool)), gpus_of_flow(recipe(pool, "sft={}"))) == (1, 0)


def test_experiments_vary_the_sections_own_seed_and_prefer_the_lower_loss():
    rate = "policy.megatron_cfg.optimizer.lr=0.1,0.2"
    experiment = plan_experiment("smoke-dpo", ["dpo.seed=7"], rate, 2, None, True, 0.2).experiment
    assert (experiment.metric, experiment.higher_is_better, experiment.seeds) == ("validation/loss", False, [7, 8])
    assert load_recipe("smoke-dpo", trial_overrides(experiment, Trial(arm="b", seed=8))).dpo.seed == 8
    sweep = plan_sweep("smoke-sft", [], [rate], 2, None, True).sweep
    assert not sweep.higher_is_better and load_recipe("smoke-sft", sweep.runs[1].overrides).sft.seed == 43
    with pytest.raises(BadInput, match=r"paired by sft\.seed"):
        plan_experiment("smoke-sft", [], "sft.seed=1,2", 2, None, True, 0.2)


def test_the_loop_names_no_objective():
    source = (ROOT / "flows/grpo.py").read_text()
    assert not re.search(r"sft|dpo|distil|teacher|objective|\.generates|recipe\.grpo", source, re.IGNORECASE)
