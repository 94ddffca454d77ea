import pytest

from rl_core import BadInput
from rl_core.config.loading import load_recipe
from rl_core.config.stages import load_stages, stand_ins

THREE = """
policy: {model_name: some/model, revision: v2, megatron_cfg: {optimizer: {lr: 0.1}}}
stages:
  warm:
    defaults: smoke
    data: {train: {data_path: rows.csv}}
  main:
    defaults: smoke
    policy: {megatron_cfg: {optimizer: {lr: 0.2}}}
  again:
    defaults: smoke
    policy: {model_name: "stage:warm@best"}
"""


@pytest.fixture
def write(tmp_path):
    def write(text=THREE):
        (tmp_path / "all.yaml").write_text(text)
        return str(tmp_path / "all.yaml")

    return write


def test_a_stage_has_its_defaults_then_the_shared_settings_then_its_own(write, tmp_path):
    recipes = [stage.recipe for stage in load_stages(write(), [])]
    assert [recipe.policy.megatron_cfg.optimizer.lr for recipe in recipes] == [0.1, 0.2, 0.1]
    assert recipes[0].data.train[0].data_path == str(tmp_path / "rows.csv")
    assert recipes[1].data == load_recipe("smoke").data


def test_an_override_is_for_all_stages_or_for_the_one_that_it_names(write):
    stages = load_stages(write(), ["stages.main.grpo.seed=2", "grpo.seed=1", "~stages.warm.data.validation"])
    assert [stage.recipe.grpo.seed for stage in stages] == [1, 2, 1]
    assert [stage.recipe.data.has_validation for stage in stages] == [False, True, True]


@pytest.mark.parametrize("override", ["policy.model_name=other/model", "policy={model_name: other/model}"])
def test_a_model_for_all_stages_is_only_the_first_ones(write, override):
    stages = load_stages(write(), [override])
    runs = {"warm": "20270101-000000-aaaaaa", "main": "20270101-000001-bbbbbb"}
    policies = [load_recipe(stage.source, stage.overrides_after(runs)).policy for stage in stages]
    models = [(policy.model_name, policy.revision) for policy in policies]
    assert models == [("other/model", "v2"), (runs["warm"], None), (f"{runs['warm']}@best", None)]
    checkable = [stage.recipe.policy for stage in stand_ins(stages).values()]
    assert {(policy.model_name, policy.revision) for policy in checkable} == {("other/model", "v2")}


def test_a_later_stage_keeps_a_model_of_its_own(write, tmp_path):
    stages = load_stages(write(THREE.replace("stage:warm@best", "./student")), [])
    assert stages[2].recipe.policy.model_name == str(tmp_path / "student")


@pytest.mark.parametrize(
    ("text", "overrides", "cause"),
    [
        ("stages: [smoke, demo]", [], "line 1: `stages` should give each stage's name"),
        ("stages: {}", [], "should give each stage's name"),
        ("stages: {a b: {defaults: smoke}}", [], "not 'a b'"),
        ("stages: {a: {defaults: smoke, stages: {b: {}}}}", [], "cannot have stages of its own"),
        (THREE.replace("lr: 0.2", "lr: fast"), [], "The stage main: .*all.yaml, line 9"),
        (THREE.replace("stage:warm", "stage:again"), [], "again, which is not an earlier stage"),
        (THREE.replace("@best", "@last"), [], "a number or `best`, not 'last'"),
        (THREE, ["stages.mian.grpo.seed=1"], "unknown stage mian. Did you mean main"),
        (THREE, ["stages.main={grpo: {seed: 1}}"], "names one of its keys"),
    ],
)
def test_a_mistake_in_stages_is_named(write, text, overrides, cause):
    with pytest.raises(BadInput, match=cause):
        load_stages(write(text), overrides)


def test_a_command_for_one_recipe_takes_one_stage(write):
    with pytest.raises(BadInput, match=r"Name one stage, as in .*all.yaml#again"):
        load_recipe(write())
    with pytest.raises(BadInput, match=r"has no stage mian\. Did you mean main"):
        load_recipe(f"{write()}#mian")
    assert load_recipe(f"{write()}#main").policy.model_name == "some/model"
