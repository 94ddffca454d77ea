import json
import re

import pytest

from rl_core.envs.workers.schemas import argument_problems
from rl_core.model.tiny import TEMPLATE
from tests.builders import recipe
from tests.envs.worker_code import Typed
from tests.rollout.scripted import call, stage
from tests.running import USER_CODE, write_rows

# It writes a BOS token, and drops the reasoning of earlier turns, as Qwen3's does.
FORGETFUL = "<|pad|>" + TEMPLATE.replace("message.content", "message.content.split('</think>')[-1]")


@pytest.fixture(scope="module")
def scene(tmp_path_factory):
    folder = tmp_path_factory.mktemp("tools")
    (folder / "chat.jinja").write_text(FORGETFUL)
    chat = [
        {"role": role, "content": text} for role, text in [("user", "Hi"), ("assistant", "Hello"), ("user", "Make 5")]
    ]
    config = recipe(
        f"data.train={write_rows(folder / 'rows.jsonl', [{'messages': chat, 'answer': 5}])}",
        f"env.own={{tools: '{USER_CODE}:Counter', timeout_s: 3}}",
        f"policy.tokenizer.chat_template={folder}/chat.jinja",
        "grpo={num_prompts_per_step: 1, num_generations_per_prompt: 2, max_rollout_turns: 4}",
    )
    with stage(config) as scene:
        yield scene


def in_turn(*replies):
    return lambda text, request: replies[min(text.count("<|tool|>"), len(replies) - 1)]


def test_each_rollout_has_its_own_tools_and_trains_on_the_sampled_tokens_alone(scene):
    unmerged = scene.chat.tokenizer.convert_tokens_to_ids(["u", "m"])  # as text, this would be the one token "um"
    first = "<think>two first</think>" + call("add", amount=2)
    for sample in scene.play(in_turn(first, call("add", amount=3), unmerged)):
        text = scene.chat.tokenizer.decode(sample.token_ids)
        assert (sample.reward, sample.truncated, sample.failure) == (1, False, None)
        assert scene.generated(sample) == [f"{said}<|end|>" for said in (first, call("add", amount=3), "um")]
        assert sample.token_ids[-3:-1].tolist() == unmerged
        assert text.count("<|pad|>") == 1 and "<|end|><|tool|>2<|end|><|assistant|>" in text and "two first" in text
        assert text.index("Hello") < text.index("two first")
        scene.assert_tokens_are_as_sampled(sample)
    assert len({request.seed for request in scene.generator.requests}) == 6


def test_tools_are_described_by_their_hints_and_docstrings(scene):
    add = scene.checked.environments.tools["own"][0]["function"]
    assert (add["description"], add["parameters"]["properties"]) == (
        "Adds to the total.",
        {"amount": {"type": "integer"}},
    )
    assert json.dumps(add["description"]) in scene.checked.reward_probes[0].prompt


def test_running_out_of_turns_is_not_truncation(scene):
    sample = scene.play(in_turn(call("add", amount=1)))[0]
    assert (len(sample.turns), sample.truncated, sample.reward) == (4, False, 0)


def test_tool_output_that_overflows_the_context_truncates_and_is_still_scored(scene):
    sample = scene.play(in_turn(call("add", amount=5), call("dump")))[0]
    assert (len(sample.turns), sample.truncated, sample.reward) == (2, True, 1)
    assert len(sample.token_ids) == sample.turns[-1].end


def test_the_models_mistakes_are_told_to_it_and_a_hung_tool_fails_the_rollout(scene):
    sample = scene.play(in_turn(call("subtract"), call("add", value=1), call("wait")))[0]
    text = scene.chat.tokenizer.decode(sample.token_ids)
    assert "there is no such tool" in text and "missing a required argument" in text
    assert sample.failure == "timed out after 3 s"


def test_an_argument_of_the_wrong_type_is_told_to_the_model_which_goes_on(scene):
    sample = scene.play(in_turn(call("add", amount="five"), call("add", amount=5), "Done"))[0]
    assert "Error: amount: Input should be a valid integer" in scene.chat.tokenizer.decode(sample.token_ids)
    assert (sample.reward, sample.failure) == (1, None)


@pytest.mark.parametrize(
    ("arguments", "wrong"),
    [
        ({"count": 1, "scale": 2, "mode": "fast", "point": {"x": 1}, "pair": [1, "a"], "free": [None]}, []),
        ({"count": 1, "scale": None, "other": 3}, []),
        ({"count": "1", "scale": "2"}, ["count", "scale"]),
        ({"count": True}, ["count"]),
        ({"count": None}, ["count"]),
        ({"count": 0}, ["count"]),
        ({"count": 1, "mode": "quick", "point": {}, "pair": [1, 2]}, ["mode", "point.x", "pair.1"]),
    ],
)
def test_arguments_are_checked_against_their_hints(arguments, wrong):
    assert [problem.partition(":")[0] for problem in argument_problems(Typed.use, arguments)] == wrong


def test_each_instance_draws_its_own_numbers_which_follow_from_the_seed(tmp_path):
    rows = write_rows(tmp_path / "rows.jsonl", [{"question": "Roll"}])
    tools = f"env.own.tools={USER_CODE.parent}/envs/dice.py:Dice"
    config = recipe(f"data.train={rows}", tools, "grpo={num_prompts_per_step: 1, num_generations_per_prompt: 3}")

    def draws():
        samples = scene.play(in_turn(call("roll"), call("roll"), "Done"))
        return re.findall(r"0\.\d+", "".join(scene.chat.tokenizer.decode(sample.token_ids) for sample in samples))

    with stage(config) as scene:
        first = draws()
        assert len(set(first)) == 3 * 2 * 7 and draws() == first


@pytest.mark.parametrize(
    ("said", "invalid", "malformed"),
    [
        ("<tool_call>{oops</tool_call>", True, False),
        ('<tool_call>{"name": "add"', True, False),
        ("<think>a", False, True),
        ("<think>a</think><think>b</think>", False, True),
        ("<think>a</think>5", False, False),
    ],
)
def test_malformed_turns_are_marked(scene, said, invalid, malformed):
    (turn,) = scene.play(in_turn(said))[0].turns
    assert (turn.invalid_tool_call, turn.malformed_thinking) == (invalid, malformed)
