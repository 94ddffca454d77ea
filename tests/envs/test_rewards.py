import math

import pytest

from rl_core import BadInput
from rl_core.algorithm.masking import mask_batch
from rl_core.algorithm.updates import plan_updates
from rl_core.model.tiny import byte_tokenizer
from tests.builders import recipe, smoke
from tests.rollout.scripted import stage
from tests.running import USER_CODE, reward, write_rows


def test_a_reward_that_misbehaves_costs_only_its_own_sample(tmp_path):
    faults = ["hang", "raise", "exit", "nan", "text", "misspelt", "flag", "fine"]
    rows = write_rows(tmp_path / "rows.jsonl", [{"question": "Go", "bonus": 2}])
    shape = f"grpo={{num_prompts_per_step: 1, num_generations_per_prompt: {len(faults)}}}"
    config, replies = recipe(f"data.train={rows}", shape, reward("as_told"), "env.own.timeout_s=2"), iter(faults)
    with stage(config) as scene:
        samples = dict(zip(faults, scene.play(lambda *_: next(replies)), strict=True))
    assert samples["hang"].failure == "timed out after 2 s"
    assert samples["raise"].failure == "ValueError: no grader today"
    assert "died" in samples["exit"].failure and "but got 'good'" in samples["text"].failure
    assert math.isnan(samples["nan"].reward) and (samples["flag"].reward, samples["fine"].reward) == (0.5, 2)
    reasons = [found[:1] for found in mask_batch(list(samples.values()), config).reasons]
    assert reasons == [*[["rollout_failed"]] * 3, ["non_finite"], *[["rollout_failed"]] * 2, ["env_flag"], []]


@pytest.mark.parametrize(
    ("target", "message"),
    [(f"{USER_CODE}:digits", "Did you mean digit"), ("/absent.py:f", "no file /absent.py"), ("absent:f", "absent")],
)
def test_reward_code_that_cannot_be_loaded_is_bad_input(target, message):
    with pytest.raises(BadInput, match=message), stage(recipe(f"env.own.function={target}")):
        pass


def test_an_end_token_that_is_also_the_padding_is_trained_on(tmp_path):
    tokenizer = byte_tokenizer()
    tokenizer.pad_token = tokenizer.eos_token
    tokenizer.save_pretrained(tmp_path)
    config = smoke(reward("digit"), f"policy.tokenizer.name={tmp_path}")
    with stage(config) as scene:
        (update,) = plan_updates(mask_batch(scene.play(lambda *_: [5, 6]), config), 64)
    tokens = update.rows[0].tokens
    assert (
        tokens.ids[tokens.positions].tolist() == [5, 6, tokenizer.pad_token_id] and update.denominators.tokens == 3 * 64
    )
