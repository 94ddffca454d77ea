import math
import shutil

import psutil
import pytest

from rl_core import BadInput
from rl_core.algorithm.masking import mask_batch
from rl_core.algorithm.updates import plan_updates
from rl_core.model.tiny import TEMPLATE, byte_tokenizer
from tests.builders import recipe, smoke
from tests.envs.judge import judge
from tests.random_models import random_model
from tests.rollout.scripted import stage
from tests.running import USER_CODE, alive, reward, until, write_rows

WORKER_CODE = USER_CODE.parent / "envs" / "worker_code.py"


def one_group(tmp_path, size, *overrides, **columns):
    rows = write_rows(tmp_path / "rows.jsonl", [{"question": "Go", "answer": "12", **columns}])
    shape = f"grpo={{num_prompts_per_step: 1, num_generations_per_prompt: {size}}}"
    return recipe(f"data.train={rows}", shape, *overrides)


def test_a_reward_that_misbehaves_costs_only_its_own_sample(tmp_path):
    faults = ["hang", "raise", "exit", "nan", "text", "misspelt", "flag", "fine"]
    config = one_group(tmp_path, len(faults), reward("as_told"), "env.own={timeout_s: 2, on_error: mask}", bonus=2)
    replies = iter(faults)
    with stage(config) as scene:
        samples = dict(zip(faults, scene.play(lambda *_: next(replies)), strict=True))
    assert samples["hang"].failure == "timed out after 2 s"
    assert samples["raise"].failure == "ValueError: no grader today"
    assert "died" in samples["exit"].failure and "but got 'good'" in samples["text"].failure
    assert math.isnan(samples["nan"].reward) and (samples["flag"].reward, samples["fine"].reward) == (0.5, 2)
    reasons = [found[:1] for found in mask_batch(list(samples.values()), config).reasons]
    assert reasons == [*[["rollout_failed"]] * 3, ["non_finite"], *[["rollout_failed"]] * 2, ["env_flag"], []]


def test_a_reply_that_hangs_or_crashes_the_reward_gets_its_groups_lowest_reward(tmp_path):
    replies = iter(["hang", "exit", "text", "fine"])
    with stage(one_group(tmp_path, 4, reward("as_told"), "env.own.timeout_s=1", bonus=-2)) as scene:
        samples = scene.play(lambda *_: next(replies))
    assert [(one.reward, one.failure, bool(one.reward_error)) for one in samples] == [
        *[(-2, None, True)] * 3,
        (-2, None, False),
    ]


@pytest.mark.parametrize(
    ("target", "message"),
    [(f"{USER_CODE}:digits", "Did you mean digit"), ("/absent.py:f", "no file /absent.py"), ("absent:f", "absent")],
)
def test_reward_code_that_cannot_be_loaded_is_bad_input(target, message):
    with pytest.raises(BadInput, match=message), stage(recipe(f"env.own.function={target}")):
        pass


def test_async_calls_share_a_client_that_was_made_at_import(tmp_path):
    settings = f"env.own={{function: '{WORKER_CODE}:ask_judge', num_workers: 1}}"
    with judge() as url, stage(one_group(tmp_path, 4, settings, url=f"{url}/200")) as scene:
        assert [(sample.reward, sample.failure) for sample in scene.play(lambda *_: "12")] == [(1, None)] * 4


def test_the_event_loop_runs_between_calls(tmp_path):
    touched = tmp_path / "touched"
    with stage(one_group(tmp_path, 1, f"env.own.function={WORKER_CODE}:touch_later", path=str(touched))):
        assert until(touched.exists, timeout=30)


@pytest.mark.parametrize(("said", "failure", "programs"), [("hang", "timed out", 4), ("crash", "died", 4)])
def test_a_call_that_is_cut_short_takes_its_programs_with_it(tmp_path, said, failure, programs):
    """A crash is tried once more in a new worker, so it starts its two programs twice."""
    record = tmp_path / "pids"
    settings = f"env.own={{function: '{WORKER_CODE}:start_programs', timeout_s: 3}}"
    with stage(one_group(tmp_path, 1, settings, path=str(record))) as scene:
        (sample,) = scene.play(lambda *_: said)
        pids = set(map(int, record.read_text().split()))
        assert failure in sample.failure and len(pids) == programs
        until(lambda: not alive(process for process in psutil.process_iter() if process.pid in pids), timeout=30)


@pytest.mark.parametrize("setting", ["function={}:is_wanted", "tools={}:Wanted"])
def test_special_tokens_reach_the_reward_but_the_end_of_the_turn_does_not(tmp_path, setting):
    tokenizer = byte_tokenizer()
    tokenizer.add_tokens(["<answer>", "</answer>"], special_tokens=True)
    model = shutil.copytree(random_model(), tmp_path / "model")
    tokenizer.save_pretrained(model)
    said = "<|user|><answer>12</answer>"
    overrides = f"env.own.{setting.format(WORKER_CODE)}", f"policy.model_name={model}"
    with stage(one_group(tmp_path, 1, *overrides, wanted=said)) as scene:
        assert scene.play(lambda *_: said)[0].reward == 1


def test_the_graders_get_every_accepted_answer_and_they_alone_the_thought_that_the_template_opened(tmp_path):
    template = tmp_path / "chat.jinja"
    template.write_text(TEMPLATE.replace("<|assistant|>{% endif %}", "<|assistant|><think>\n{% endif %}"))
    opened = f"policy.tokenizer.chat_template={template}"
    replies = iter(["Perhaps \\boxed{12}. But", "Hm.</think>\\boxed{12}", "Hm.</think>\\boxed{twelve}"])
    with stage(one_group(tmp_path, 3, opened, answer=["12", "twelve"])) as scene:
        assert [sample.reward for sample in scene.play(lambda *_: next(replies))] == [0, 1, 1]
    with stage(one_group(tmp_path, 1, opened, f"env.own.function={WORKER_CODE}:is_wanted", wanted="Hm")) as scene:
        assert scene.play(lambda *_: "Hm")[0].reward == 1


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
