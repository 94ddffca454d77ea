import pytest

from rl_core import BadInput
from rl_core.config.loading import BUNDLED, load_recipe
from rl_core.config.secrets import redact
from rl_core.config.stages import recipes_of
from rl_core.config.yaml_text import split_values
from tests.builders import smoke

MINIMAL = "policy: {model_name: m}\ndata: {train: rows.csv}\n"


@pytest.fixture
def load(tmp_path):
    def load(text, *overrides, encoding="utf-8"):
        (tmp_path / "recipe.yaml").write_text(text, encoding=encoding)
        return load_recipe(str(tmp_path / "recipe.yaml"), overrides)

    return load


@pytest.mark.parametrize("name", [file.stem for file in BUNDLED.glob("*.yaml")])
def test_bundled_recipes_load_and_have_no_unused_key(name):
    assert [warning for recipe in recipes_of(name, []) for warning in recipe.warnings()] == []


def test_sources_win_in_order_and_interpolation_comes_last(load, tmp_path, monkeypatch):
    (tmp_path / "base").mkdir()
    (tmp_path / "base/a.yaml").write_text(MINIMAL + "grpo: {seed: 1, val_period: 0, max_num_steps: 1}\n")
    (tmp_path / "base/b.yaml").write_text("grpo: {seed: 2, num_prompts_per_step: 2, max_num_epochs: 2}\n")
    monkeypatch.setenv("WINNOW_GRPO__NUM_PROMPTS_PER_STEP", "4")
    monkeypatch.setenv("WINNOW_GRPO__MAX_NUM_EPOCHS", "4")
    text = "defaults: [base/a.yaml, base/b.yaml]\ngrpo:\n  max_num_steps: ${mul:${grpo.max_num_epochs},${add:1,2}}\n"
    config = load(text, "grpo.max_num_epochs=5")
    assert (config.grpo.seed, config.grpo.num_prompts_per_step, config.grpo.max_num_steps) == (2, 4, 15)
    assert config.data.train[0].data_path == str(tmp_path / "base/rows.csv")


def test_variables_do_not_change_a_stored_recipe_but_overrides_do(monkeypatch):
    original = smoke()
    stored = original.model_dump(mode="json")
    monkeypatch.setenv("WINNOW_GRPO__SEED", "7")
    monkeypatch.setenv("WINNOW_GRPO__NO_SUCH_KEY", "1")
    assert load_recipe(stored) == original
    assert load_recipe(stored, ["grpo.seed=8"]).grpo.seed == 8


def test_an_overrides_path_is_relative_to_the_working_folder(load, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path.parent)
    config = load(MINIMAL, "data.train.data_path=mine.csv", "env.own.function=score.py:reward")
    assert config.data.train[0].data_path == str(tmp_path.parent / "mine.csv")
    assert config.env.custom["own"].function == f"{tmp_path.parent}/score.py:reward"


def test_a_file_replaces_a_hub_dataset():
    (dataset,) = load_recipe("qwen3-0.6b", ["data.train.data_path=/mine.csv"]).data.train
    assert (dataset.data_path, dataset.dataset_name) == ("/mine.csv", None)


def test_override_replaces_a_section_and_a_tilde_deletes_a_key(load):
    assert load("defaults: smoke\ngrpo: {_override_: true, seed: 1}\n").grpo.num_prompts_per_step == 32
    nested = load("defaults: smoke\npolicy: {generation: {_override_: true, top_p: 0.5}}\n").policy
    assert (nested.generation.max_new_tokens, nested.model_name) == (None, "builtin:tiny")
    assert smoke("~grpo.num_prompts_per_step").grpo.num_prompts_per_step == 32


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_recipes_as_people_save_them(load, encoding):
    text = MINIMAL + "loss_fn:\r\n  reference_policy_kl_penalty: 1e-5\r\nenv: {should_mask_flagged_samples: null}\n"
    config = load(text, encoding=encoding)
    assert config.loss_fn.reference_policy_kl_penalty == 1e-5 and config.env.should_mask_flagged_samples


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("grpo:\n  seed: 1\n  seed: 2\n", "line 5: .*duplicate key seed"),
        ("grpo:\n  overlong_filterin: true\n", "line 4: unknown key .* Did you mean overlong_filtering"),
        ("grpo: {normalize_rewards: true}\n", "Did you mean grpo.adv_estimator.normalize_rewards"),
        ("grpo: {overlong_filtering: 'false'}\n", "grpo.overlong_filtering should be a valid boolean"),
        ("grpo:\n  seed: ???\n", "grpo.seed is mandatory"),
        ("grpo:\n  seed: ${grpo.sed}\n", "grpo.sed"),
        ("defaults: recipe.yaml\n", "leads back"),
        ("grpo: [1\n", "line 4"),
    ],
)
def test_a_bad_file_is_refused_with_its_line_or_key(load, text, message):
    with pytest.raises(BadInput, match=message):
        load(MINIMAL + text)


@pytest.mark.parametrize(
    ("override", "message"),
    [
        ("grpo={advantage_clip_low: 1.0, advantage_clip_high: -1.0}", "is above advantage_clip_high"),
        ("grpo.seq_logprob_error_threshold=0.5", "greater than or equal to 1"),
        ("grpo.reward_scaling.source_min=1.0", "source_min must be below"),
        ("grpo.exclude_from_baseline=[envflag]", "Did you mean env_flag"),
        ("grpo.batch_multiplier=2", "unless use_dynamic_sampling"),
        ("grpo.async_grpo.enabled=true", "needs loss_fn.use_importance_sampling_correction"),
        ("loss_fn.use_kl_in_reward=true", "the KL would vanish"),
        ("loss_fn.sequence_level_importance_ratios=true", "needs token_level_loss: false"),
        ("loss_fn.positive_example_nll_weight=1", "unknown key"),
        ("policy.generation.top_k=1", "nothing is learned"),
        ("policy.generation.top_p=0", "top_p"),
        ("policy.generation.vllm_cfg.precision=fp8", "fp8"),
        ("policy.train_global_batch_size=7", "must divide the 64 samples"),
        ("env.should_mask_flaged_samples=false", "Did you mean should_mask_flagged_samples"),
        ("data.train.env_name=maths", "Did you mean math"),
        ("+grpo.max_num_steps=3", "already sets"),
        ("grpo.seed", "is not an override"),
    ],
)
def test_a_bad_setting_is_refused(override, message):
    with pytest.raises(BadInput, match=message):
        smoke(override)


def test_validation_cannot_be_asked_for_without_a_set():
    with pytest.raises(BadInput, match="asks for validation"):
        smoke("data.validation=null", "grpo.val_period=2")


@pytest.mark.parametrize(
    "override", ["grpo.reward_scaling.target_max=2.0", "loss_fn.ratio_clip_max=0.3", "grpo.max_rollout_turns=2"]
)
def test_a_setting_that_can_have_no_effect_is_warned_of(override):
    (warning,) = smoke(override).warnings()
    assert warning.startswith(f"{override.partition('=')[0]} has no effect")


def test_values_split_at_top_level_commas_only():
    assert split_values("a.b=[x, y],[],1e-5,null", "--vary") == ("a.b", ['["x", "y"]', "[]", "1e-05", "null"])


def test_credentials_are_hidden_by_name_by_value_and_in_addresses(monkeypatch):
    monkeypatch.setenv("GRADER_API_KEY", "sk-123456789")
    settings = {"api_key": "k", "note": "use sk-123456789", "uri": "postgresql://me:pw@db/x", "eos_token": "</s>"}
    assert redact(settings) == {
        "api_key": "***",
        "note": "use ***",
        "uri": "postgresql://***@db/x",
        "eos_token": "</s>",
    }


@pytest.mark.parametrize(
    ("text", "hint"),
    [
        ("grpo:\n\tseed: 1\n", "Line 2 is indented with a tab"),
        ("defaults:\xa0smoke\ngrpo: {}\n", "Line 1 has a non-breaking space"),
        ("```yaml\ndefaults: smoke\n```\n", "Line 1 is a Markdown fence"),
    ],
)
def test_what_pasting_left_in_a_file_is_named(tmp_path, text, hint):
    (tmp_path / "pasted.yaml").write_text(text)
    with pytest.raises(BadInput, match=hint):
        load_recipe(str(tmp_path / "pasted.yaml"))


@pytest.mark.parametrize(
    "override",
    [
        "policy.generaton.top_p=0.9",
        "policy.megatron_cfg.optimizer.min_lr=1",
        "grpo.batch_multiplier=2",
        "data.train.dataset_name=some/other",
        "data.train.0.repeat=0",
        "policy.train_global_batch_size=7",
        "env.own.timeout_s=3",
    ],
)
def test_an_error_in_an_override_is_blamed_on_it(override):
    with pytest.raises(BadInput, match=rf"^override {override.partition('=')[0]}: "):
        load_recipe("smoke", ["grpo.seed=1", override, "policy.megatron_cfg.optimizer.adam_eps=1e-6"])


def test_an_override_is_not_blamed_for_an_error_of_the_file(tmp_path):
    (tmp_path / "r.yaml").write_text("defaults: smoke\npolicy:\n  megatron_cfg: {optimizer: {min_lr: 1}}\n")
    with pytest.raises(BadInput, match=r"r.yaml, line 3: policy.megatron_cfg"):
        load_recipe(str(tmp_path / "r.yaml"), ["policy.megatron_cfg.optimizer.adam_eps=1e-6"])
