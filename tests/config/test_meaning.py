"""What each key means on resume, on replay and as a path."""

import pytest

from rl_core.config.meaning import OnReplay, OnResume
from rl_core.config.paths import anchor_paths
from rl_core.config.recipe import on_replay, on_resume
from rl_core.samples.gates import GATES


@pytest.mark.parametrize(
    ("key", "expected"),
    [
        ("grpo.max_num_steps", OnResume.SAME_RUN),
        ("grpo.seed", OnResume.NEW_RUN),
        ("logger.mlflow.tags.team", OnResume.SAME_RUN),
        ("env.mine.num_workers", OnResume.SAME_RUN),
        ("env.mine.function", OnResume.NEW_RUN),
        ("env.nemo_gym.port", OnResume.SAME_RUN),
        ("env.nemo_gym.overrides.port", OnResume.NEW_RUN),
        ("data.train.1.data_path", OnResume.SAME_RUN),
        ("data.train.1.repeat", OnResume.FIXED),
        ("data.validation.0.repeat", OnResume.NEW_RUN),
        ("data.default.repeat", OnResume.NEW_RUN),
        ("policy.model_name", OnResume.FIXED),
    ],
)
def test_what_a_changed_key_does_to_a_resumed_run(key, expected):
    assert on_resume(key) is expected


@pytest.mark.parametrize(
    ("key", "expected"),
    [
        ("grpo.reward_scaling.target_max", OnReplay.MASKS_OR_ADVANTAGES),
        ("grpo.seed", OnReplay.NOT_MEASURED),
        ("loss_fn.reference_policy_kl_penalty", OnReplay.ADVANTAGES_IF_KL_IN_REWARD),
        ("loss_fn.token_level_loss", OnReplay.GRADIENT),
        ("policy.sequence_packing.enabled", OnReplay.GRADIENT),
        ("policy.megatron_cfg.optimizer.lr", OnReplay.NOT_MEASURED),
        ("policy.megatron_cfg.optimizer.use_distributed_optimizer", OnReplay.GRADIENT),
        ("policy.generation.temperature", OnReplay.GRADIENT),
        ("policy.generation.vllm_kwargs.temperature", OnReplay.NOT_MEASURED),
    ],
)
def test_what_a_changed_key_does_to_a_stored_batch(key, expected):
    assert on_replay(key) is expected


@pytest.mark.parametrize("key", [gate.key for gate in GATES if gate.key])
def test_every_gates_key_is_replayed(key):
    assert on_replay(key) is OnReplay.MASKS_OR_ADVANTAGES


@pytest.mark.parametrize(
    ("key", "value", "is_path"),
    [
        ("data.train", "rows.csv", True),
        ("data.validation.1", "rows.csv", True),
        ("data.train.0.prompt_file", "prompt.txt", True),
        ("data.train.0.input_key", "found", False),
        ("policy.model_name", "found", True),
        ("policy.model_name", "owner/model", False),
        ("policy.generation.vllm_cfg.command.0", "found", True),
        ("policy.generation.vllm_cfg.command.1", "found", False),
        ("policy.tokenizer.chat_template", "chat.jinja", True),
        ("policy.tokenizer.chat_template", "{{ messages }}", False),
        ("env.mine.function", "score.py:reward", True),
        ("env.mine.function", "score:reward", False),
        ("env.nemo_gym.config_paths.1", "found", True),
        ("env.nemo_gym.overrides.python", "found", False),
    ],
)
def test_only_paths_are_made_absolute(tmp_path, key, value, is_path):
    (tmp_path / "found").touch()
    expected = str(tmp_path / value) if is_path else value
    assert anchor_paths(value, lambda _: tmp_path, tuple(key.split("."))) == expected
