"""Agents that misbehave, against the real policy endpoint."""

import asyncio
import json
import time

import httpx
import pytest

from rl_core import BadInput
from rl_core.cluster.children import free_port
from rl_core.envs.endpoint.server import Endpoint
from tests.builders import recipe
from tests.rollout.scripted import call, stage
from tests.running import write_rows
from tests.serving import serving

ROW = {"responses_create_params": {"input": [{"role": "user", "content": "Hi"}]}, "own": {"x": [1, 2.5]}}


def gym_rows(folder):
    return f"data.train={{data_path: {write_rows(folder / 'rows.jsonl', [ROW])}, env_name: nemo_gym}}"


@pytest.fixture(scope="module")
def play(tmp_path_factory):
    """Takes what the agent does, given a function that asks the policy. Returns the sample."""
    port, state = free_port(), {}

    def answer(method, path, row):
        def ask(messages, key=None, **options):
            body = {"messages": messages, "metadata": row["responses_create_params"]["metadata"], **options}
            headers = {"Authorization": f"Bearer {key}"} if key else {}
            url = f"http://127.0.0.1:{port}/v1/chat/completions"
            reply = httpx.post(url, json=body, headers=headers, verify=False).json()
            return reply["choices"][0]["message"] if "choices" in reply else reply

        if method == "GET":
            return 200, {}
        assert row["own"] == ROW["own"]
        status = state["agent"](ask, row["responses_create_params"]["input"])
        return status if isinstance(status, int) else 200, {"reward": 1.0}

    data = gym_rows(tmp_path_factory.mktemp("rows"))
    shape = "grpo={num_prompts_per_step: 1, num_generations_per_prompt: 1}", "policy.generation.max_new_tokens=200"
    gym = f"env.nemo_gym={{port: {port}, timeout_s: 2, token: theirs}}"
    with (
        serving(answer) as url,
        stage(recipe(data, *shape, gym, f"env.nemo_gym.agents.a={url}")) as scene,
    ):

        def play(agent, said="Yes"):
            state["agent"] = agent
            return scene.play(lambda *_: said)[0]

        yield play


MORE = {"role": "user", "content": "More"}


def test_a_request_without_a_ticket_needs_the_agents_key(play):
    judged = []

    def agent(ask, opening):
        ask(opening, key="a guess")
        judged.extend(ask([MORE], key=key, metadata={}) for key in (None, "a guess", "theirs"))

    assert len(play(agent).turns) == 1
    assert [reply.get("error", {}).get("code") for reply in judged] == [401, 401, None]


@pytest.mark.parametrize("body", [b"", b"[]", b'{"metadata": 1}', b'{"metadata": {"winnow_rollout": []}}'])
def test_a_malformed_request_without_the_key_gets_401(body):
    async def post():
        async with Endpoint().serving() as endpoint, httpx.AsyncClient(verify=False, timeout=60) as client:
            return await client.post(f"{endpoint.url}/chat/completions", content=body)

    assert asyncio.run(post()).status_code == 401


@pytest.mark.parametrize(
    ("name", "value"),
    [
        ("n", 2),
        ("stop", [1]),
        ("tool_choice", "required"),
        ("response_format", {"type": "json_object"}),
        ("top_logprobs", 5),
        ("max_tokens", 0),
        ("an_option_of_tomorrow", 1),
    ],
)
def test_an_option_that_is_not_served_gets_400_and_the_samples_failure_names_it(play, name, value):
    replies = []
    sample = play(lambda ask, opening: replies.append(ask(opening, **{name: value})))
    error = replies[0]["error"]
    assert error["code"] == 400 and sample.failure in error["message"]
    assert f"{name}: {json.dumps(value)}" in sample.failure


def test_options_that_ask_for_what_is_served_anyway_are_taken(play):
    options = {"stream": False, "n": 1, "stop": None, "tool_choice": "none", "temperature": 0.1, "top_logprobs": 0}
    assert play(lambda ask, opening: ask(opening, **options)).failure is None


@pytest.mark.parametrize(("parallel", "names"), [(True, ["a", "b"]), (False, ["a"])])
def test_an_agent_that_wants_one_call_gets_the_first(play, parallel, names):
    replies = []
    tools = [{"type": "function", "function": {"name": name, "parameters": {}}} for name in "ab"]
    options = {"tools": tools, "parallel_tool_calls": parallel}
    play(lambda ask, opening: replies.append(ask(opening, **options)), said=call("a") + call("b"))
    assert [each["function"]["name"] for each in replies[0]["tool_calls"]] == names


def test_turns_join_by_the_ids_that_gym_sends_back(play):
    def agent(ask, opening):
        ask([*opening, ask(opening) | {"content": "text that the agent tidied"}, MORE])

    sample = play(agent)
    assert (len(sample.turns), sample.failure, sample.length) == (2, None, 8)


@pytest.mark.parametrize(
    "rewrite",
    [
        lambda opening, reply: [MORE, reply, MORE],
        lambda opening, reply: [*opening, MORE],
        lambda opening, reply: [*opening, {"role": "assistant", "content": "A summary"}, MORE],
        lambda opening, reply: [*opening, reply | {"generation_token_ids": [1, 2]}, MORE],
    ],
)
def test_a_rewritten_history_is_one_sample_in_which_each_turn_keeps_its_context(play, rewrite):
    replies = []

    def agent(ask, opening):
        replies.append(ask(opening))
        rewritten = rewrite(opening, replies[0])
        replies.append(ask(rewritten))
        replies.append(ask([*rewritten, replies[1], MORE]))

    sample = play(agent)
    assert (sample.reward, sample.length, len(sample.context_starts)) == (1, 12, 2)
    for turn, reply in zip(sample.turns, replies, strict=True):
        assert sample.token_ids[turn.context_start : turn.start].tolist() == reply["prompt_token_ids"]
        assert sample.token_ids[turn.start : turn.end].tolist() == reply["generation_token_ids"]


def test_a_rewritten_history_that_is_too_long_keeps_the_turns_before_it(play):
    sample = play(lambda ask, opening: (ask(opening), ask([{"role": "user", "content": "x" * 5000}])))
    assert (sample.reward, sample.truncated, len(sample.turns), len(sample.token_ids)) == (
        1,
        True,
        1,
        sample.turns[0].end,
    )


@pytest.mark.parametrize(("asked", "length"), [(2, 2), (999, 200)])
def test_the_smaller_token_limit_wins(play, asked, length):
    sample = play(lambda ask, opening: ask(opening, max_tokens=asked), said="A long answer" * 20)
    assert (sample.length, sample.truncated) == (length, True)


def test_an_agent_that_hangs_or_never_asks_fails_its_rollout(play):
    assert play(lambda *_: time.sleep(3)).failure == "the agent timed out after 2 s"
    assert "made no request" in play(lambda *_: None).failure


@pytest.mark.parametrize(("status", "is_outage"), [(503, True), (429, True), (500, False)])
def test_an_agent_that_is_unavailable_is_an_outage(play, status, is_outage):
    sample = play(lambda *_: status)
    assert f"HTTP {status}" in sample.failure and sample.had_outage == is_outage


def test_an_agent_that_is_not_there_is_found_by_the_preflight(tmp_path):
    agents = f"env.nemo_gym={{agents: {{a: 'http://127.0.0.1:{free_port()}'}}, port: {free_port()}, token: x}}"
    with pytest.raises(BadInput, match="no agent answers"):
        stage(recipe(gym_rows(tmp_path), agents, "grpo.max_num_steps=1")).__enter__()


def test_running_agents_need_their_token_to_train_but_not_to_load(tmp_path):
    config = recipe(gym_rows(tmp_path), "env.nemo_gym={agents: {a: 'http://127.0.0.1:1'}, port: 2}")
    with pytest.raises(BadInput, match=r"needs env\.nemo_gym\.token"):
        stage(config).__enter__()
