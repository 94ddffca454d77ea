"""Which context each of an agent's calls is sampled in, and the tree that they form."""

import asyncio
from dataclasses import replace

import numpy as np
from hypothesis import given
from hypothesis import strategies as st

from rl_core.envs.endpoint.protocol import ChatRequest
from rl_core.envs.endpoint.rollout import Rollout
from rl_core.samples.arrays import KEPT_TOKENS, ROUTED_EXPERTS
from rl_core.samples.turn_tree import turn_tree
from tests.chat.call_formats import chat_with
from tests.envs.endpoint.policy import assert_each_call_is_a_turn, conversation_with, sample_of


def user(text):
    return {"role": "user", "content": text}


def numbered_replies():
    return conversation_with(chat_with("qwen3"), *(f"<think>t{n}</think>reply {n}<|im_end|>" for n in range(20)))


async def ask(rollout, messages, **options):
    """Returns the history after the reply, as a client that drops reasoning keeps it."""
    response = await rollout.respond(ChatRequest(messages, [], **options))
    return [*messages, {"role": "assistant", "content": response.answer}]


def with_arrays(generator):
    """Has each input token's route, and each generated token's kept set, be the token itself."""
    generate = generator._generate

    async def with_them(request):
        completion = await generate(request)
        inputs = [*request.prompt, *completion.token_ids][request.known_inputs : -1]
        kept = np.array(completion.token_ids, np.int32)[:, None]
        return replace(completion, arrays={ROUTED_EXPERTS: np.array(inputs, np.int16), KEPT_TOKENS: kept})

    generator._generate = with_them


@given(st.lists(st.tuples(st.integers(-1, 9), st.sampled_from(["a", "b"]), st.booleans()), min_size=1, max_size=10))
def test_any_tree_of_calls_keeps_each_context_and_is_found_again(moves):
    """Each move continues an earlier call or begins anew. Equal moves are retries, and some replies are cut."""
    conversation = numbered_replies()
    with_arrays(conversation.sampler.generator)
    rollout = Rollout(conversation)
    histories = []
    parents = []

    async def agent():
        for earlier, text, is_cut in moves:
            parents.append(earlier if 0 <= earlier < len(histories) else None)
            history = [] if parents[-1] is None else histories[earlier]
            histories.append(await ask(rollout, [*history, user(text)]))
            if is_cut:
                await ask(rollout, [user(f"aside {len(histories)}")], stops=["ply"])

    asyncio.run(agent())
    assert_each_call_is_a_turn(conversation)
    assert len({request.seed for request in conversation.sampler.generator.requests}) == conversation.turn_count
    sample = sample_of(conversation)
    ids = sample.token_ids
    np.testing.assert_array_equal(sample.arrays[KEPT_TOKENS][:, 0], ids[sample.positions])
    for turn in sample.turns:
        read = slice(turn.context_start, turn.end - 1)
        np.testing.assert_array_equal(sample.arrays[ROUTED_EXPERTS][read], ids[read])

    replies = conversation.sampler.chat.replies
    answers = [replies.decode(ids[turn.start : turn.end]).partition("</think>")[2] for turn in sample.turns]
    nodes = turn_tree(ids, sample.turns)
    found = {answers[node.number - 1]: node.follows and answers[node.follows - 1] for node in nodes}
    assert sorted(node.number for node in nodes) == list(range(1, len(sample.turns) + 1))
    for history, parent in zip(histories, parents, strict=True):
        assert found[history[-1]["content"]] == (None if parent is None else histories[parent][-1]["content"])


def test_seeds_do_not_depend_on_the_order_in_which_parallel_calls_arrive():
    def seeds(order):
        conversation = numbered_replies()
        rollout = Rollout(conversation)
        for text in order:
            asyncio.run(ask(rollout, [user(text)]))
        return {request.prompt: request.seed for request in conversation.sampler.generator.requests}

    assert seeds("abc") == seeds("cab")


def test_an_edited_reply_or_other_reasoning_begins_a_new_context():
    for edited in ("reply 0, tidied", "<think>Another thought</think>reply 0"):
        conversation = numbered_replies()
        rollout = Rollout(conversation)
        asyncio.run(ask(rollout, [user("a")]))
        asyncio.run(ask(rollout, [user("a"), {"role": "assistant", "content": edited}, user("b")]))
        assert len(sample_of(conversation).context_starts) == 2


def test_a_reply_whose_client_hung_up_goes_to_its_repetition_or_is_awaited_at_the_end():
    conversation = numbered_replies()
    generator = conversation.sampler.generator
    rollout = Rollout(conversation)

    async def hang_up(text):
        generator.may_answer.clear()
        generator.asked.clear()
        call = asyncio.create_task(ask(rollout, [user(text)]))
        await generator.asked.wait()
        call.cancel()
        await asyncio.wait([call])
        generator.may_answer.set()

    async def agent():
        await hang_up("a")
        assert (await ask(rollout, [user("a")]))[-1]["content"] == "reply 0"
        await hang_up("b")
        await rollout.finish()

    asyncio.run(agent())
    assert conversation.turn_count == len(generator.requests) == 2
