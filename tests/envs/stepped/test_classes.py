import re
from itertools import cycle
from pathlib import Path

import psutil
import pytest

from rl_core.errors import BadInput
from tests.builders import recipe
from tests.envs.stepped.playing import has_failed, in_turn, staged, text_of
from tests.rollout.scripted import call
from tests.running import until

GAMES = Path(__file__).with_name("games.py")


@pytest.fixture(scope="module")
def scene(tmp_path_factory):
    rows = [{"prompt": "Play", "level": level} for level in ("easy", "hard")]
    with staged(tmp_path_factory.mktemp("stepped"), f"{{stepped: '{GAMES}:Guess'}}", rows=rows) as scene:
        yield scene


def test_the_model_sees_every_observation_and_the_rewards_are_summed(scene):
    for sample in scene.play(in_turn("<think>hm</think> 7", "stop")):
        seen = r'<\|user\|>Play\n\n\{"secret": \d+\}<\|end\|>.* 7<\|end\|><\|user\|>not 7<\|end\|><\|assistant\|>stop'
        assert re.match(seen, text_of(scene, sample))
        assert (sample.reward, sample.stated_correct, sample.reward_info["level"]) == (1.25, True, sample.row["level"])
        assert scene.generated(sample) == ["<think>hm</think> 7<|end|>", "stop<|end|>"]
        scene.assert_tokens_are_as_sampled(sample)


def test_a_group_shares_its_first_observation_which_a_repeated_step_gets_again(scene):
    def beginnings():
        return {(sample.group_id, text_of(scene, sample)) for sample in scene.play(in_turn("stop"))}

    first = beginnings()
    assert len(first) == len({text for _, text in first}) == 2 and beginnings() == first


def test_an_episode_that_runs_out_of_turns_or_tokens_keeps_what_it_has_earned(scene):
    def ending(*replies):
        sample = scene.play(in_turn(*replies), context=200)[0]
        return len(sample.turns), sample.truncated, sample.reward

    assert ending("7") == (4, False, 1.0)
    assert ending("7", "flood") == (2, True, 0.5)
    assert ending("7", "y" * 300) == (2, True, 0.25)


@pytest.mark.parametrize(("action", "cause"), [("raise", "the game broke"), ("shapeless", "step should return")])
def test_a_failed_episode_is_masked_and_not_a_reward_of_0(scene, action, cause):
    replies = cycle(["stop", action])
    samples = scene.play(lambda *_: next(replies))
    assert sum(has_failed(sample, cause) for sample in samples if sample.failure) == 3
    assert [sample.reward for sample in samples if not sample.failure] == [1, 1, 1]


@pytest.mark.slow
def test_failures_can_be_penalised_but_not_those_before_the_first_reply(tmp_path):
    rows = [{"prompt": "Play", "level": "easy", "seed": "5"}, {"prompt": "Play", "level": "huge"}]
    replies = cycle(["stop", "raise", "stop"])
    with staged(tmp_path, f"{{stepped: '{GAMES}:Guess', on_error: penalise}}", rows=rows) as scene:
        samples = scene.play(lambda *_: next(replies))
    assert sorted(sample.reward for sample in samples if sample.row["level"] == "easy") == [0, 1, 1]
    huge = [sample for sample in samples if sample.row["level"] == "huge"]
    assert [has_failed(sample, "leaves no room") for sample in huge] == [True] * 3


@pytest.mark.slow
def test_what_an_episode_has_started_ends_with_it_and_an_earlier_reply_is_no_outage(tmp_path):
    pids = tmp_path / "pids"
    pids.mkdir()
    with staged(tmp_path, f"{{stepped: '{GAMES}:Shell'}}", rows=[{"prompt": "Play", "folder": str(pids)}]) as scene:
        assert [sample.reward for sample in scene.play(in_turn("1"))] == [1] * 3
        for sample in scene.play(in_turn("rate limit", "1")):
            assert has_failed(sample, "invalid literal") and not sample.had_outage
        started = {int(file.name) for file in pids.iterdir()}
        assert len(started) >= 6

        def running():
            return {each.pid for each in psutil.process_iter(["status"]) if each.info["status"] != "zombie"}

        until(lambda: started.isdisjoint(running()))


def test_a_class_for_trl_has_tools_and_is_scored_by_itself_and_by_functions_that_read_it(tmp_path):
    rewards = f"{{read: {{function: '{GAMES}:reads_the_instance', weight: 0.5}}}}"
    with staged(tmp_path, f"{{trl: '{GAMES}:ScoredLamp', rewards: {rewards}, correctness: read}}") as scene:
        sample = scene.play(in_turn(call("step", times=-1), call("step", times=2), "Done"))[0]
        text = text_of(scene, sample)
        assert [tool["function"]["name"] for tool in scene.checked.environments.tools["own"]] == ["step"]
        scene.assert_tokens_are_as_sampled(sample)
    assert "Presses the switch." in text and "<|user|>Play at easy<|end|>" in text
    assert "<|tool|>Error: ValueError: too few" in text and "<|tool|>2 presses" in text
    assert (sample.reward, sample.reward_parts, sample.stated_correct) == (2.5, {"get_reward": 2, "read": 1}, True)
    assert sample.reward_info == {"read/roles": "assistant tool assistant tool assistant"}


@pytest.mark.slow
def test_trls_lone_function_sees_a_reply_that_was_cut_off(tmp_path):
    with staged(tmp_path, f"{{trl: '{GAMES}:Lamp', function: '{GAMES}:reads_the_instance'}}") as scene:
        sample = scene.play(in_turn(call("step", times=2), "y" * 900), context=900)[0]
    assert (sample.reward, sample.truncated, sample.reward_parts) == (1, True, {})
    assert sample.reward_info == {"roles": "assistant tool assistant"}


@pytest.mark.slow
@pytest.mark.parametrize(
    ("env", "message"),
    [
        (f"{{stepped: '{GAMES}:Broken'}}", "raises on every row.*reset.*missing_column"),
        (f"{{stepped: '{GAMES}:reads_the_instance'}}", "should be a class"),
        (f"{{trl: '{GAMES}:Lamp'}}", "has no reward"),
    ],
)
def test_the_preflight_refuses_a_class_that_cannot_play(tmp_path, env, message):
    with pytest.raises(BadInput, match=message), staged(tmp_path, env):
        pass


@pytest.mark.parametrize(
    ("env", "message"),
    [
        ("{stepped: 'a:B', function: 'a:b'}", "give either"),
        ("{stepped: 'a:B', trl: 'a:B'}", "give either"),
        ("{trl: 'a:B', function: math}", "file.py:name"),
        ("{openenv: {num_servers: 2}}", "either url or command"),
        ("{openenv: {url: 'localhost:8000'}}", "http://"),
        ("{openenv: {command: [uvicorn, app]}}", "{port}"),
    ],
)
def test_settings_that_cannot_work_are_refused(env, message):
    with pytest.raises(BadInput, match=re.escape(message)):
        recipe("data.train=rows.jsonl", f"env.own={env}")
