"""`policy.hf_config_overrides` reaches both engines and the export."""

import json

import numpy as np
import pytest

from rl_core import BadInput
from rl_core.model.checkpoint import fetch_weights
from rl_core.model.source import describe_model
from rl_core.store.ledger import samples_of
from tests.builders import hf_logprobs, recipe
from tests.model.folders import copy_of_model, edit_json
from tests.random_models import hf_model, random_model

YARN = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 512}


def described(folder, overrides, *settings):
    policy = recipe(f"policy.hf_config_overrides={json.dumps(overrides)}", *settings, model=folder).policy
    return describe_model(policy)


def test_yarn_changes_both_engines_and_the_export(train):
    source = random_model("qwen3")
    overrides = f"policy.hf_config_overrides={json.dumps({'rope_scaling': YARN})}"
    still = "policy.megatron_cfg.optimizer.lr=0.0", "grpo={max_num_steps: 1, num_prompts_per_step: 1}"
    run = train(f"policy.model_name={source}", overrides, "policy.max_total_sequence_length=2048", *still)
    unchanged = hf_model(source)
    stretched = hf_model(source, rope_parameters=unchanged.config.rope_parameters | YARN)
    one = samples_of(run.ledger.table(1))[0]
    models = stretched, hf_model(run.final), unchanged
    expected, exported, before = (hf_logprobs(model, one.token_ids, one.positions).detach() for model in models)
    for logprobs in (one.policy_logprobs, one.generation_logprobs, exported):
        np.testing.assert_allclose(logprobs, expected, atol=1e-4)
    assert (before - expected).abs().max() > 0.01


@pytest.mark.parametrize("key", ["rope_scaling", "rope_parameters"])
@pytest.mark.parametrize("is_old_file", [False, True])
def test_every_spelling_keeps_the_models_base(tmp_path, key, is_old_file):
    folder = copy_of_model(tmp_path, "qwen3")
    old = {"rope_parameters": None, "rope_theta": 777.0}
    edit_json(folder / "config.json", **old if is_old_file else {"rope_parameters": {"rope_theta": 777.0}})
    model = described(folder, {key: {"type": "yarn", "factor": 4.0, "original_max_position_embeddings": 512}})
    for config in (model.config, hf_model(fetch_weights(model).folder).config):
        assert config.rope_parameters == YARN | {"rope_theta": 777.0}
        assert config.max_position_embeddings == 2048


@pytest.mark.parametrize("overrides", [{"rope_scaling": YARN}, {"text_config": {"rope_scaling": YARN}}])
def test_a_nested_model_with_two_kinds_of_layer(overrides):
    rope = described(random_model("gemma3"), overrides).config.rope_parameters
    assert (rope["full_attention"]["rope_type"], rope["sliding_attention"]["rope_type"]) == ("yarn", "default")


def test_the_weights_are_linked_and_not_copied():
    folder = fetch_weights(described(random_model("qwen3"), {"max_position_embeddings": 9000})).folder
    assert [file.is_symlink() for file in folder.glob("*.safetensors")] == [True]


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        ({"max_position_embedings": 1}, "no key max_position_embedings.*max_position_embeddings"),
        ({"model_type": "llama"}, "cannot change model_type"),
        ({"rope_scaling": "yarn"}, "should be a mapping"),
        ({"rope_scaling": {"rope_type": "yarn", "factor": 2}}, "original_max_position_embeddings"),
        ({"rope_scaling": {"rope_type": "dynamic", "factor": 2.0}}, "dynamic RoPE"),
        ({"hidden_size": "wide"}, "hf_config_overrides.*hidden_size"),
    ],
)
def test_a_bad_override_is_named(overrides, message):
    with pytest.raises(BadInput, match=message):
        described(random_model("qwen3"), overrides)
