import asyncio
import json
from contextlib import closing
from functools import partial
from pathlib import Path

import pytest

from rl_core.cluster.children import Child, ProcessMonitor, answers, free_port
from rl_core.envs.stepped.actions import ActionFormat, observation_text
from rl_core.errors import BadInput, RunFailed
from tests.envs.stepped.playing import has_failed, in_turn, staged, text_of
from tests.rollout.scripted import call
from tests.running import ROOT

HERE = Path(__file__).parent
MOVE = '{"row": 1, "column": 2}'
TEXT = {"properties": {"metadata": {}, "code": {"type": "string"}, "tag": {}}, "required": ["code"]}
PAIR = {"properties": {"row": {}, "column": {}}, "required": ["row", "column"]}


def server_command(app, port="{port}"):
    python = str(ROOT / ".cache/openenv/bin/python")
    return [python, "-m", "uvicorn", f"servers:{app}", "--host", "127.0.0.1", "--port", str(port)]


def started(app, **settings):
    return json.dumps({"openenv": {"command": server_command(app), "folder": str(HERE), **settings}, "timeout_s": 240})


@pytest.mark.parametrize(
    ("schema", "reply", "action"),
    [
        (TEXT, 'x = {"a": 1}', {"code": 'x = {"a": 1}'}),
        (TEXT, '{"code": "x", "tag": 1}', {"code": "x", "tag": 1}),
        ({"properties": {"cells": {"type": "array"}}}, "[1, 2]", {"cells": [1, 2]}),
        (PAIR, 'Not {"row": 0} or {this}:\n```json\n{"row": {"a": 1}}\n```', {"row": {"a": 1}}),
        (PAIR, "row 1", None),
    ],
)
def test_a_reply_becomes_an_action(schema, reply, action):
    assert ActionFormat(schema).read(reply) == action


def test_an_observation_is_shown_without_its_metadata():
    assert observation_text({"text": "é", "metadata": {"solution": 1}}) == "é"
    assert observation_text({"text": "é", "left": 2, "metadata": {"solution": 1}}) == '{"text": "é", "left": 2}'


@pytest.mark.slow
def test_a_server_that_ends_at_its_start_is_refused_with_its_error(tmp_path):
    env = json.dumps({"openenv": {"command": ["sh", "-c", "echo 'ImportError: no game' {port}; exit 3"]}})
    with pytest.raises(BadInput, match=r"(?s)env.own.openenv.*status 3.*no game"), staged(tmp_path, env):
        pass


@pytest.mark.verify
def test_rollouts_take_turns_on_a_running_server_that_allows_one_session(tmp_path):
    port = free_port()
    env = f"{{openenv: {{url: 'http://127.0.0.1:{port}/'}}, timeout_s: 240}}"
    rows = [{"prompt": "Play", "seed": 7}, {"prompt": "Again"}]
    with closing(ProcessMonitor()) as monitor:
        monitor.add(Child("The server", server_command("grid", port), tmp_path / "log", cwd=HERE))
        monitor.wait_for(partial(answers, f"http://127.0.0.1:{port}/health"), 240, "the server")
        with staged(tmp_path, env, rows=rows) as scene:
            samples = scene.play(in_turn("Hm", '{"row": 1}', MOVE))
            assert [(sample.reward, len(sample.turns)) for sample in samples] == [(1, 4)] * 6
            texts = sorted({text_of(scene, sample) for sample in samples})
            assert len(texts) == 2 and '"seed": 7' not in texts[0] and "hidden" not in texts[1]
            assert texts[1].startswith('<|user|>Play\n\n{"seed": 7, "moves": 0}\n\nReply with a JSON object')
            assert "no JSON object" in texts[1] and "column: Field required" in texts[1]
            for sample in samples:
                scene.assert_tokens_are_as_sampled(sample)

            assert all(has_failed(each, "the game broke") for each in scene.play(in_turn(MOVE.replace("1", "-1"))))
            assert all(each.had_outage for each in scene.play(in_turn(MOVE.replace("1", "-2"))))
    with pytest.raises(BadInput, match="no working OpenEnv server"), staged(tmp_path, env):
        pass


@pytest.mark.verify
def test_the_tools_of_an_mcp_server_are_called_until_it_is_done(tmp_path):
    with staged(tmp_path, started("adder", num_servers=2)) as scene:
        samples = scene.play(in_turn(call("add", amount="x"), call("add", amount=2), call("add", amount=3) * 2))
        text = text_of(scene, samples[0])
        assert [(sample.reward, len(sample.turns)) for sample in samples] == [(1, 3)] * 3
        assert "Adds to the total." in text and "<|tool|>Error:" in text and "<|tool|>2<|end|>" in text
        assert [sample.reward for sample in scene.play(in_turn("No call"))] == [0] * 3


@pytest.mark.verify
def test_an_episode_outlasts_a_turn_that_is_longer_than_the_servers_patience_with_pings(tmp_path):
    command = [*server_command("grid"), "--ws-ping-interval", "0.5", "--ws-ping-timeout", "5"]
    pauses = iter([8])

    async def slow_at_first(*_):
        await asyncio.sleep(next(pauses, 0))
        return MOVE

    with staged(tmp_path, started("grid", command=command)) as scene:
        assert [(sample.reward, sample.failure) for sample in scene.play(slow_at_first)] == [(1, None)] * 3


@pytest.mark.verify
def test_the_death_of_a_server_that_winnow_started_stops_the_run(tmp_path):
    with staged(tmp_path, started("grid")) as scene, pytest.raises(RunFailed, match=r"OpenEnv server of .* ended"):
        for _ in range(1000):  # Until its supervisor has ended too, the rollouts meet an outage.
            assert all(sample.had_outage for sample in scene.play(in_turn(MOVE.replace("1", "-2"))))
