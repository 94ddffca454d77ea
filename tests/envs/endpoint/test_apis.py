"""OpenAI's and Anthropic's real clients against the endpoint."""

import asyncio
import json

import anthropic
import httpx
import openai
import pytest

from rl_core import RunFailed
from rl_core.envs.endpoint.rollout import Refused
from rl_core.envs.endpoint.server import Endpoint
from tests.chat.call_formats import DIALECTS, chat_with
from tests.chat.test_call_formats import ADD, GET_TIME, QUESTION, TOOLS, WRITE_CALLS, after_prompt
from tests.envs.endpoint.policy import (
    CLIENTS,
    ByCompletions,
    ByMessages,
    ByResponses,
    Said,
    anthropic_client,
    assert_each_call_is_a_turn,
    conversation_with,
    openai_client,
    sample_of,
    served,
)
from tests.rollout.scripted import call

SYSTEM = QUESTION[0]["content"]
HI = [{"role": "user", "content": "Hi"}]


def qwen(*texts, **options):
    return conversation_with(chat_with("qwen3"), *(f"{text}<|im_end|>" for text in texts), **options)


def talk(conversation, agent):
    async def run():
        async with served(conversation) as variables:
            return await agent(variables)

    return asyncio.run(run())


def three_turns(conversation, kind, stream):
    async def agent(variables):
        client = kind(variables, SYSTEM, TOOLS, stream)
        async with client.client:
            return [await client.ask(text) for text in ("Go", "result 0", "Thanks")]

    return talk(conversation, agent)


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize("kind", CLIENTS)
def test_reasoning_calls_and_text_arrive_and_the_turns_join_token_for_token(kind, stream):
    conversation = qwen(
        f"<think>Hm.</think>\n\nWait.{call('add', amount=2)}{call('get-time')}", "<think>So</think>4", ""
    )
    said = three_turns(conversation, kind, stream)
    assert said == [
        Said("Hm.", "Wait.", [("add", {"amount": 2}), ("get-time", {})]),
        Said("So", "4", []),
        Said("", "", []),
    ]
    sample = sample_of(conversation)
    assert (len(sample.turns), sample.context_starts) == (3, (0,))
    assert chat_with("qwen3").tokenizer.decode(sample.token_ids).count("result 0") == 2
    assert_each_call_is_a_turn(conversation)


@pytest.mark.slow
@pytest.mark.parametrize("kind", [ByCompletions, ByResponses, ByMessages])
@pytest.mark.parametrize("name", WRITE_CALLS)
def test_each_format_of_calls_works_through_each_api(name, kind):
    calls = [ADD, GET_TIME] if DIALECTS[name].several_calls else [ADD]
    conversation = conversation_with(chat_with(name), after_prompt(name, calls))
    replies = three_turns(conversation, kind, stream=True)
    assert [said.calls for said in replies] == [[(each.name, each.arguments) for each in calls]] * 3
    assert not replies[0].answer.strip()
    assert sample_of(conversation).context_starts == (0,)
    assert_each_call_is_a_turn(conversation)


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("qwen3_5_think", "Hm.</think>\n\nFour"),
        ("mistral_medium_3_5", "[THINK]Hm.[/THINK]Four"),
        (
            "gptoss",
            "<|channel|>analysis<|message|>Hm.<|end|><|start|>assistant<|channel|>final<|message|>Four<|return|>",
        ),
    ],
)
def test_each_familys_reasoning_is_kept_apart_from_the_answer(name, text):
    conversation = conversation_with(chat_with(name), text)
    assert three_turns(conversation, ByCompletions, stream=False) == [Said("Hm.", "Four", [])] * 3
    assert sample_of(conversation).context_starts == (0,)


def test_a_client_that_did_not_ask_for_thinking_gets_the_text_first_and_still_continues():
    conversation = qwen("<think>Hm.</think>Four")

    async def agent(variables):
        client = anthropic_client(variables)
        reply = await client.messages.create(model="m", max_tokens=99, messages=HI)
        counted = await client.messages.count_tokens(model="m", messages=HI)
        echo = {"role": "assistant", "content": reply.content[0].text}
        await client.messages.create(model="m", max_tokens=99, messages=[*HI, echo, *HI])
        return reply, counted

    reply, counted = talk(conversation, agent)
    assert (reply.content[0].text, counted.input_tokens) == ("Four", reply.usage.input_tokens)
    assert sample_of(conversation).context_starts == (0,)


def test_the_recipes_sampling_overrules_the_requests():
    conversation = qwen("Yes")
    sampling = {"temperature": 0, "top_p": 0.1, "presence_penalty": 1, "seed": 5, "reasoning_effort": "high"}
    talk(conversation, lambda given: openai_client(given).chat.completions.create(model="m", messages=HI, **sampling))
    (request,) = conversation.sampler.generator.requests
    assert (request.temperature, bool(request.truncation)) == (0.7, False) and request.seed != 5


def test_a_stop_string_ends_the_turn_and_the_next_context_does_not_hold_it():
    conversation = qwen("Act: go\nSeen: made up")

    async def agent(variables):
        create = anthropic_client(variables).messages.create
        reply = await create(model="m", max_tokens=99, messages=HI, stop_sequences=["never", "\nSeen:"])
        await create(model="m", max_tokens=99, messages=[*HI, {"role": "assistant", "content": reply.content}, *HI])
        return reply

    reply = talk(conversation, agent)
    assert (reply.content[0].text, reply.stop_reason, reply.stop_sequence) == ("Act: go", "stop_sequence", "\nSeen:")
    sample = sample_of(conversation)
    first, second = sample.turns
    decode = chat_with("qwen3").tokenizer.decode
    assert decode(sample.token_ids[first.start : first.end]) == "Act: go\nSeen:"
    assert "Seen" not in decode(sample.token_ids[second.context_start : second.start])


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize("kind", CLIENTS)
def test_a_full_context_gets_the_error_that_the_client_expects(kind, stream):
    conversation = qwen("Yes", context=200)

    async def agent(variables):
        client = kind(variables, "Be brief.", stream=stream)
        await client.ask("Hi")
        with pytest.raises((openai.BadRequestError, anthropic.BadRequestError)) as refusal:
            await client.ask("x" * 200)
        return refusal.value

    error = talk(conversation, agent)
    if kind is ByMessages:
        assert error.body["error"]["message"].startswith("prompt is too long: ")
    else:
        assert error.code == "context_length_exceeded" and "maximum context length is 200 tokens" in error.message
    sample = sample_of(conversation)
    assert sample.truncated and len(sample.token_ids) == sample.turns[0].end


def test_an_agent_that_recovers_from_a_full_context_is_not_truncated():
    conversation = qwen("Yes", context=200)

    async def agent(variables):
        with pytest.raises(openai.BadRequestError):
            await ByCompletions(variables, "").ask("x" * 200)
        await ByCompletions(variables, "").ask("A summary")

    talk(conversation, agent)
    assert not conversation.truncated and conversation.turn_count == 1


IMAGE = [{"role": "user", "content": [{"type": "image", "source": {}}]}]


@pytest.mark.parametrize(
    ("route", "body", "cause"),
    [
        ("chat/completions", {"messages": HI, "logprobs": True}, "logprobs: true"),
        ("chat/completions", {"messages": HI, "tools": [{"type": "custom", "name": "a"}]}, "only function tools"),
        ("chat/completions", {"messages": "Hi"}, "list of objects"),
        ("chat/completions", {"messages": [{"role": "user", "content": "\ud800"}]}, "cannot be read"),
        ("chat/completions", [], "no list of messages"),
        ("responses", {"input": "Hi", "background": True}, "background: true"),
        ("responses", {"input": "Hi", "text": {"format": {"type": "json_schema"}}}, "json_schema"),
        ("responses", {"input": "Hi", "tools": [{"type": "web_search"}]}, "web_search"),
        ("responses", {"input": [{"type": "item_reference", "id": "a"}]}, "item_reference"),
        ("responses", {"input": "Hi", "previous_response_id": "resp_1"}, "no stored response"),
        ("messages", {"messages": IMAGE}, "image"),
        ("messages", {"messages": HI, "tool_choice": {"type": "any"}}, "tool_choice"),
        ("messages", {"messages": [*HI, {"role": "assistant", "content": "{"}]}, "continue an assistant"),
        ("embeddings", {"input": "Hi"}, "POST /v1/embeddings"),
    ],
)
def test_what_cannot_be_served_gets_400_and_fails_the_rollout_with_the_same_cause(route, body, cause):
    replies = []

    async def agent(variables):
        headers = {"Authorization": f"Bearer {variables['OPENAI_API_KEY']}"}
        async with httpx.AsyncClient(verify=False, timeout=60, headers=headers) as client:
            replies.append(await client.post(f"{variables['OPENAI_BASE_URL']}/{route}", content=json.dumps(body)))

    with pytest.raises(Refused, match=cause):
        talk(qwen("Yes"), agent)
    assert replies[0].status_code == 400 and cause in replies[0].json()["error"]["message"]


def test_a_key_reaches_only_its_own_rollout_and_only_while_that_runs():
    mine = qwen("Mine")
    theirs = qwen("Theirs")

    async def assert_shut_out(variables):
        for kind in CLIENTS:
            with pytest.raises((openai.AuthenticationError, anthropic.AuthenticationError)):
                await kind(variables, "").ask("Hi")
        with pytest.raises(anthropic.AuthenticationError):
            await anthropic_client(variables).messages.count_tokens(model="m", messages=HI)

    async def run():
        async with Endpoint().serving() as endpoint, endpoint.expecting(theirs) as other:
            other_variables = endpoint.variables(other)
            secret = await openai_client(other_variables).responses.create(model="m", input="A secret")
            with pytest.raises(Refused, match="no stored response"):
                async with endpoint.expecting(mine) as rollout:
                    own = endpoint.variables(rollout)
                    assert (await ByCompletions(own, "").ask("Hi")).answer == "Mine"
                    await assert_shut_out(other_variables | {key: own[key] for key in own if key.endswith("_KEY")})
                    with pytest.raises(openai.BadRequestError):
                        await openai_client(own).responses.create(model="m", input="?", previous_response_id=secret.id)
            await assert_shut_out(own)
            await assert_shut_out(endpoint.variables(None))
            with pytest.raises(openai.AuthenticationError):  # Nor does it work on Gym's route.
                await ByCompletions(own | {"OPENAI_BASE_URL": endpoint.url}, "").ask("Hi")

    asyncio.run(run())
    assert (mine.turn_count, theirs.turn_count, len(theirs.sampler.generator.requests)) == (1, 1, 1)


def test_a_credential_that_a_tool_prints_does_not_reach_the_sample(monkeypatch):
    monkeypatch.setenv("SEARCH_API_KEY", "sk-0123456789")
    conversation = qwen("Yes")
    talk(conversation, lambda variables: ByCompletions(variables, "").ask("The key is sk-0123456789."))
    assert "The key is ***." in chat_with("qwen3").tokenizer.decode(sample_of(conversation).token_ids)


def test_an_error_of_the_generator_fails_the_run_although_the_agent_hides_it():
    conversation = qwen("Yes")

    async def fail(request):
        raise RunFailed("The server is gone.")

    async def agent(variables):
        with pytest.raises(openai.BadRequestError):
            await ByCompletions(variables, "").ask("Hi")

    conversation.sampler.generator._generate = fail
    with pytest.raises(RunFailed, match="is gone"):
        talk(conversation, agent)


def test_a_call_that_asks_not_to_be_trained_on_is_answered_and_left_out():
    conversation = qwen("As the user", "As the assistant")

    async def agent(variables):
        simulated_user = openai_client(variables, default_headers={"Winnow-Train": "false"})
        reply = await simulated_user.responses.create(model="m", input="Hi")
        await openai_client(variables).responses.create(model="m", input=reply.output_text)

    talk(conversation, agent)
    sample = sample_of(conversation)
    assert chat_with("qwen3").tokenizer.decode(sample.token_ids[sample.positions]) == "As the assistant<|im_end|>"
