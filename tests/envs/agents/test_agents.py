"""Programs and functions as agents, through the real rollout code and a scripted generator."""

import json
import re
import shutil
from contextlib import closing, contextmanager
from dataclasses import replace
from pathlib import Path

import psutil
import pytest

from rl_core import BadInput
from rl_core.cluster.event_loop import EventLoop
from rl_core.config.loading import load_recipe
from rl_core.data.prompts import Prompt
from rl_core.envs.agents.inputs import row_for_agent
from rl_core.envs.conversation import Conversation, SamplingContext
from rl_core.envs.registry import start_environments
from rl_core.model.tiny import tiny_model
from rl_core.run.plan import plan_run
from tests.builders import recipe
from tests.rollout.scripted import Scripted, stage
from tests.running import alive, until, write_rows

PLAIN = Path(__file__).with_name("plain.py")
KINDS = {
    "program": f"command: [python, {PLAIN}, as_told]",
    "function": f"function: '{PLAIN}:as_told'",
    "async": f"function: '{PLAIN}:as_told_async'",
}


def settings(kind, *more):
    return f"env.own={{function: '{PLAIN}:reward', agent: {{{', '.join([KINDS[kind], *more])}}}}}"


@contextmanager
def playing(kind, logs, *more):
    """Yields a function that runs one group, with a member for each task, and returns the samples."""
    config = recipe(settings(kind, *more))
    chat = plan_run(config).chat
    with closing(EventLoop()) as loop:
        environment = loop.enter(start_environments(config, logs)).by_name["own"]

        def play(*tasks, said="7", **columns):
            sampler = SamplingContext(Scripted(chat, lambda *_: said), chat, 512, 32, 1.0)
            rows = [{"prompt": task, "answer": "7", **columns} for task in tasks]
            prompts = [Prompt("a", "task", "own", [], [], [], row, prompt_column="prompt") for row in rows]
            conversations = [Conversation(sampler, prompt, seed) for seed, prompt in enumerate(prompts)]
            outcomes = loop.run(lambda: environment.roll_out_group(conversations))
            return [each.to_sample("a", "a", outcome) for each, outcome in zip(conversations, outcomes, strict=True)]

        yield play


@pytest.fixture(scope="module", params=KINDS)
def play(request, tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        for name in ("NAMED", "UNNAMED", "OPENAI_API_KEY"):
            patch.setenv(name, "from the flow")
        with playing(request.param, tmp_path_factory.mktemp("logs"), "inherit_env: [NAMED]") as play:
            play.kind = request.param
            yield play


def assert_nothing_is_left(folder):
    pids = [int(file.name) for file in folder.iterdir()]
    assert pids

    def running():
        found = []
        for pid in pids:
            try:
                found.append(psutil.Process(pid))
            except psutil.NoSuchProcess:
                continue
        return alive(found)

    until(lambda: not running())


@pytest.mark.slow
def test_the_answer_is_graded_and_both_turns_are_one_context(play):
    for sample in play("Hi", "Hi", "Hi"):
        assert (sample.reward, len(sample.turns), sample.context_starts) == (1, 2, (0,))
        assert sample.reward_info == {"agent_answer": "7"}
    assert play("Hi", said="8")[0].reward == 0


@pytest.mark.slow
def test_an_agent_gets_no_reference_no_unnamed_variable_and_a_key_of_its_own(play):
    seen = [sample.reward_info["seen"] for sample in play("report", "report", level=3)]
    assert [each["row"] for each in seen] == [{"prompt": "report", "level": 3}] * 2
    first, second = (each["variables"] for each in seen)
    assert [name for name, value in first.items() if value == "from the flow"] == ["NAMED"]
    for name in ("OPENAI_BASE_URL", "OPENAI_API_KEY", "ANTHROPIC_BASE_URL", "ANTHROPIC_API_KEY"):
        assert first[name] != second[name]


@pytest.mark.slow
def test_a_crash_after_a_reply_is_the_replys_error_and_ends_all_that_the_agent_started(play, tmp_path):
    (sample,) = play("Hi", said="crash", folder=str(tmp_path))
    assert "ValueError: cannot read the reply" in sample.reward_error and len(sample.turns) == 1
    assert_nothing_is_left(tmp_path)
    if play.kind == "program":
        kept = Path(sample.failure.rpartition(" ")[2]).read_text()
        assert "Said before the end" in kept and "Traceback" in kept


@pytest.mark.slow
def test_failures_that_no_reply_explains_are_masked_and_spare_the_other_rollouts(play):
    *failed, healthy = reversed(play("Hi", "silent", "broken", "unserved", "outage", "stale"))
    causes = ["401", "search server", "n: 2", "no such setting", "made no request"]
    for sample, cause in zip(failed, causes, strict=True):
        assert cause in sample.failure and sample.reward_error is None
    assert healthy.reward == 1 and failed[1].had_outage


@pytest.mark.slow
def test_a_reply_cannot_pass_a_crash_off_as_an_outage_nor_hide_one(play):
    crashed, down = play("count", "outage", said="Rate limit")
    assert "invalid literal" in crashed.reward_error and not crashed.had_outage
    assert down.had_outage


@pytest.mark.slow
def test_an_agent_whose_process_dies_fails_alone(play):
    first, dead, last = play("Hi", "die", "Hi")
    assert [(each.reward, len(each.turns)) for each in (first, last)] == [(1, 2)] * 2
    assert dead.reward_error and len(dead.turns) == 1


@pytest.mark.slow
def test_an_agent_that_a_full_context_ends_is_truncated_and_scored(play):
    (sample,) = play("overflow")
    assert (sample.truncated, sample.reward, sample.failure) == (True, 0, None)


@pytest.mark.verify
@pytest.mark.parametrize("kind", KINDS)
def test_an_agent_that_hangs_is_masked_and_ends_with_all_that_it_started(kind, tmp_path):
    (tmp_path / "pids").mkdir()
    with playing(kind, tmp_path / "logs", "timeout_s: 10") as play:
        (sample,) = play("hang", folder=str(tmp_path / "pids"))
        assert "timed out after 10 s" in sample.failure and sample.reward_error is None
        assert_nothing_is_left(tmp_path / "pids")
    assert any("Said before the end" in log.read_text() for log in (tmp_path / "logs").rglob("*.log"))


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["program", "function"])
def test_what_a_healthy_agent_leaves_running_is_ended(kind, tmp_path):
    (tmp_path / "pids").mkdir()
    with playing(kind, tmp_path / "logs") as play:
        assert play("leave", folder=str(tmp_path / "pids"))[0].failure is None
        assert_nothing_is_left(tmp_path / "pids")


CHAT = [{"role": "user", "content": "Hi"}]
REPLY = {"role": "assistant", "content": "1"}
TOOLS = [{"name": "submit", "parameters": {"type": "object", "properties": {"answer": {}, "tests": {}}}}]
HISTORY = [{"role": "assistant", "tool_calls": [{"function": {"arguments": '{"answer": 2}'}}]}, *CHAT]
HARMLESS = {"code": "FR", "tools": TOOLS, "history": HISTORY, "sizes": "[1, 2]"}


@pytest.mark.parametrize(
    ("row", "output_key", "expected"),
    [
        ({"Expected Answer": 1, "solution": "so 1", "target": 5}, None, {"target": 5}),
        ({"label": 1, "tests": ["assert f()"], "level": 2}, None, {"level": 2}),
        ({"gold": 1, "label": "easy"}, "gold", {"label": "easy"}),
        (
            {"meta": '{"gold": 1, "id": 2}', "other": '{"id": 2}'},
            "meta.gold",
            {"meta": {"id": 2}, "other": '{"id": 2}'},
        ),
        ({"reward_model": {"ground_truth": 1}, "extra_info": {"answer": 1, "id": 2}}, None, {"extra_info": {"id": 2}}),
        ({"reward_model.ground_truth": 1}, None, {}),
        ({"prompt": [*CHAT, {"role": "assistant", "content": "1"}]}, None, {}),
        ({"messages": json.dumps([*CHAT, REPLY, REPLY]), "chosen": [REPLY]}, None, {"messages": CHAT, "chosen": []}),
        ({"meta": {"chats": [[*CHAT, REPLY]]}}, None, {"meta": {"chats": [CHAT]}}),
        ({"talk": [{"from": "human"}, {"from": "gpt", "value": "1"}]}, None, {"talk": [{"from": "human"}]}),
        ({"parts": [{"id": 2, "answer": 1}, '{"solution": 1}']}, None, {"parts": [{"id": 2}, {}]}),
        ({"prompt": [CHAT[0] | {"answer": 1}]}, None, {}),
        ({"prompt": '{"answer": "?"}'}, None, {"prompt": '{"answer": "?"}'}),
        ({"meta": {"test_cases": [1], "code": "f", "id": 2}, "meta.tests": 1}, None, {"meta": {"id": 2}}),
        ({"canonical_solution": "f", "solutions": ["f"], "private_tests": [1]}, None, {}),
        ({"code": "f", "test_list": ["assert f()"], "challenge_test_list": []}, None, {}),
        (HARMLESS, None, HARMLESS),
    ],
)
def test_the_reference_is_withheld_wherever_the_row_has_it(row, output_key, expected):
    prompt = Prompt("a", "t", "own", [], [], [], {"prompt": CHAT} | row, output_key=output_key, prompt_column="prompt")
    assert row_for_agent(prompt, []) == {"prompt": CHAT} | expected
    with_target = replace(prompt, row={"prompt": CHAT, "target": 24}, output_key=None)
    assert [list(row_for_agent(with_target, shown)) for shown in ([], ["Target"])] == [["prompt"], ["prompt", "target"]]


def rows(folder, task):
    return f"data.train={write_rows(folder / 'rows.jsonl', [{'prompt': task, 'answer': '7'}])}"


@pytest.mark.slow
def test_check_tries_the_agent_in_the_recipes_folder(cli, tmp_path):
    shutil.copy(PLAIN, tmp_path)
    rows(tmp_path, "Hi")
    own = {"function": "plain.py:reward", "agent": {"command": ["python", "plain.py", "as_told"]}}
    tree = {"policy": {"model_name": str(tiny_model())}, "data": {"train": "rows.jsonl"}, "env": {"own": own}}
    (tmp_path / "recipe.yaml").write_text(json.dumps(tree | {"grpo": {"max_num_steps": 1}}))
    (probe,) = cli("check", tmp_path / "recipe.yaml", "--json").json["agents"]
    assert probe == {"environment": "own", "prompt_id": "rows:1", "calls": 2, "contexts": 1, "problem": None}
    stored = load_recipe(str(tmp_path / "recipe.yaml"), ["env.own.agent.timeout_s=5"]).model_dump(mode="json")
    assert load_recipe(stored).env.custom["own"].agent.folder == str(tmp_path)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("task", "cause"), [("silent", "made no request"), ("broken", "no such setting"), ("unserved", "n: 2")]
)
def test_check_refuses_an_agent_that_no_reply_could_help(tmp_path, task, cause):
    with pytest.raises(BadInput, match=cause):
        stage(recipe(settings("function"), rows(tmp_path, task), "grpo.max_num_steps=1")).__enter__()


@pytest.mark.slow
@pytest.mark.parametrize(("task", "warning"), [("endless", r"stopped after \d+ calls"), ("die", "process died")])
def test_check_only_warns_of_what_real_replies_may_avoid(tmp_path, task, warning):
    with stage(recipe(settings("function"), rows(tmp_path, task), "grpo.max_num_steps=1")) as scene:
        assert re.search(warning, "\n".join(scene.checked.warnings))


@pytest.mark.parametrize(
    ("own", "cause"),
    [
        ("{agent: {command: [a]}}", "give either `function`"),
        ("{agent: {command: [a]}, tools: 'a.py:A'}", "an agent needs `function` or `rewards`"),
        ("{agent: {}, function: math}", "give either `command` or `function`"),
        ("{agent: {command: 'python a.py'}, function: math}", "should be a valid list"),
    ],
)
def test_an_agent_that_cannot_work_is_refused_with_the_recipe(own, cause):
    with pytest.raises(BadInput, match=cause):
        recipe(f"env.own={own}")


@pytest.mark.slow
def test_a_program_that_is_not_there_is_named(tmp_path):
    config = recipe("env.own={function: math, agent: {command: ['python a.py']}}")
    with closing(EventLoop()) as loop, pytest.raises(BadInput, match=r"python a\.py is not a program"):
        loop.enter(start_environments(config, tmp_path))
