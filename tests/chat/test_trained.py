"""The trained tokens of a stored conversation are those that a model would have had to sample."""

import importlib.util
import json
import re
import shutil
from functools import cache
from pathlib import Path

import pytest

from rl_core.chat.history import ArgumentForm
from rl_core.chat.messages import ToolCall
from rl_core.chat.reasoning import split_reasoning, whole_content
from rl_core.chat.template import Chat
from rl_core.chat.trained import Transcriber, Unusable
from rl_core.errors import BadInput
from rl_core.model.source import describe_model
from rl_core.model.tiny import byte_tokenizer
from rl_core.system.machine import home
from tests.builders import recipe
from tests.chat.call_formats import trl_template
from tests.model.folders import edit_json
from tests.random_models import random_model

TEMPLATES = sorted(
    path.stem for path in (Path(importlib.util.find_spec("trl").origin).parent / "chat_templates").glob("*.jinja")
)
QUICK = ("qwen3", "gptoss", "glm4_7", "deepseekv3", "llama3_1")
NEEDS_PARTS = ("idefics", "llava_next", "smolvlm.", "smolvlm_training")
"""These take only lists of parts, which a model without a vision tower is not given."""
OTHER_MARKUP = ("inkling", "laguna", "muse_", "diffusion_gemma")
"""Winnow's parser of replies does not know their tags."""
TAG = re.compile(
    r"<[|｜][\w▁]+[|｜]?>|<\w+\|>|</?(?:think|tool_call|assistant|arg_key|arg_value)>|<(?:start|end)_of_\w+>|\[/?[A-Z_]{4,}\]"
)
ADD = ToolCall("add", {"first": 20, "second": 22})
PARAMETERS = {
    "type": "object",
    "properties": {name: {"type": "integer", "description": "A number."} for name in ADD.arguments},
}
TOOLS = [{"type": "function", "function": {"name": "add", "description": "Adds.", "parameters": PARAMETERS}}]
CALL = {"type": "function", "id": "abcdefgh0", "function": {"name": ADD.name, "arguments": ADD.arguments}}


def said(role, content, **more):
    return {"role": role, "content": content, **more}


def conversation(*, calls=True, thinks=True):
    def reply(content, reasoning, **more):
        return said("assistant", content, **more, **({"reasoning_content": reasoning} if thinks else {}))

    calling = [
        reply("", "I need the tool.", tool_calls=[CALL]),
        said("tool", "42", name="add", tool_call_id=CALL["id"]),
    ]
    return [
        said("user", "Hello"),
        reply("Good day.", "A greeting."),
        said("user", "What is 20 + 22?"),
        *(calling if calls else []),
        reply("It is 42.", "Now I know."),
        said("user", "Thanks"),
        reply("You are welcome.", "That was all."),
    ]


@cache
def chat_with(name, **options):
    """The template on a byte tokenizer, in which each of its tags is a special token."""
    template = trl_template(name)
    folder = home() / "trained" / name
    shutil.copytree(random_model(vocab_size=400), folder, dirs_exist_ok=True)
    tokenizer = byte_tokenizer()
    tokenizer.add_tokens(sorted(set(TAG.findall(template))), special_tokens=True)
    tokenizer.add_special_tokens({"eos_token": "</s>", "bos_token": "<s>"})
    tokenizer.chat_template = template
    tokenizer.save_pretrained(folder)
    ends = ["</s>", "<|user|>"] if name.startswith("glm") else ["</s>"]
    edit_json(folder / "generation_config.json", eos_token_id=tokenizer.convert_tokens_to_ids(ends))
    settings = [f"policy.tokenizer.chat_template_kwargs={json.dumps(options)}"]
    if name.startswith("inkling"):  # The token that ends a message does not end the turn.
        settings.append(f"policy.generation.stop_token_ids=[{tokenizer.vocab['<|content_model_end_sampling|>']}]")
    policy = recipe(*settings, model=folder).policy
    return Chat(policy, describe_model(policy))


def replies_in(messages):
    return [place for place, message in enumerate(messages) if message["role"] == "assistant"]


def turns_of(chat, messages, tools=()):
    """Returns the transcript, and for each turn the tokens that the model sees and those that it samples."""
    written = Transcriber(chat).conversation(messages, tools, replies_in(messages))
    ids = written.token_ids
    return written, [(ids[turn.context_start : turn.start], ids[turn.start : turn.end]) for turn in written.turns]


def texts_of(chat, messages, tools=()):
    return [chat.tokenizer.decode(sampled) for _, sampled in turns_of(chat, messages, tools)[1]]


def writes_calls(chat):
    return chat._argument_form is not None and chat.result_problem() is None


def by_transformers(chat, messages, tools, *, prompt):
    """Returns what transformers renders, with reasoning under every usual key and with reasoning in the content."""
    texts = []
    for is_inline in (False, True):
        given = json.loads(json.dumps(messages))
        for message in given:
            reasoning = message.pop("reasoning_content", None)
            if reasoning and is_inline:
                message["content"] = f"<think>\n{reasoning}\n</think>\n\n{message['content']}"
            elif reasoning:
                message |= dict.fromkeys(["reasoning_content", "thinking", "reasoning"], reasoning)
            for call in message.get("tool_calls", []) if chat._argument_form is ArgumentForm.TEXT else []:
                call["function"]["arguments"] = json.dumps(call["function"]["arguments"])
        options = {"tools": tools or None, "add_generation_prompt": prompt, "tokenize": False} | chat.template_options
        texts.append(chat.tokenizer.apply_chat_template(given, **options))
    return texts


def without_thought(text, reasoning):
    """A finished turn may spell its thought in another way than the prompt opens it, or lack it."""
    return re.sub(rf"\s|</?think>|<\|channel>thought|<channel\|>|{re.escape(reasoning or ' ')}", "", text)


@pytest.mark.parametrize(
    "name", [name if name in QUICK else pytest.param(name, marks=pytest.mark.verify) for name in TEMPLATES]
)
def test_each_turn_follows_its_served_prompt_and_is_what_the_template_writes(name):
    if f"{name}.".startswith(NEEDS_PARTS):
        with pytest.raises(BadInput, match="the chat template"):
            turns_of(chat_with(name), conversation(calls=False, thinks=False))
        return
    for thinks in (False, True):
        chat = chat_with(name, **({"enable_thinking": True, "thinking": True} if thinks else {}))
        tools = TOOLS if writes_calls(chat) else []
        messages = conversation(calls=bool(tools), thinks=thinks)
        if name.startswith("deepseek"):  # Its templates do not show tools.
            messages.insert(0, said("system", "You can add."))
        written, turns = turns_of(chat, messages, tools)
        for place, (seen, sampled) in zip(replies_in(messages), turns, strict=True):
            message = messages[place]
            reasoning = message.get("reasoning_content", "")
            prompt = chat.tokenizer.decode(seen)
            text = chat.tokenizer.decode(sampled[:-1])
            assert prompt in by_transformers(chat, messages[:place], tools, prompt=True)
            assert [token in chat.stop_ids for token in sampled] == [False] * (len(sampled) - 1) + [True]

            header = prompt[prompt.rindex(messages[place - 1]["content"]) :]
            wholes = by_transformers(chat, messages[: place + 1], tools, prompt=False)
            assert any(without_thought(header + text, reasoning) in without_thought(each, reasoning) for each in wholes)
            if name.startswith("llama3_") and reasoning and "tool_calls" in message:  # A call must stand alone.
                assert written.remarks
                reasoning = ""
            assert reasoning in text
            assert message["content"] in text

            if not name.startswith(OTHER_MARKUP):
                reply = chat.replies.parse(seen, sampled, tools)
                assert [part.strip() for part in split_reasoning(whole_content(reply))] == [
                    reasoning,
                    message["content"],
                ]
                assert reply.tool_calls == ((ADD,) if "tool_calls" in message else ())
                assert not (reply.malformed_thinking or reply.invalid_tool_call)


def test_qwen3_keeps_reasoning_through_a_tool_call_and_drops_it_after_the_next_question():
    chat = chat_with("qwen3")
    written, _ = turns_of(chat, conversation(), TOOLS)
    call = '<tool_call>\n{"name": "add", "arguments": {"first": 20, "second": 22}}\n</tool_call>'
    assert texts_of(chat, conversation(), TOOLS) == [
        "<think>\nA greeting.\n</think>\n\nGood day.<|im_end|>",
        f"<think>\nI need the tool.\n</think>\n\n{call}<|im_end|>",
        "<think>\nNow I know.\n</think>\n\nIt is 42.<|im_end|>",
        "<think>\nThat was all.\n</think>\n\nYou are welcome.<|im_end|>",
    ]
    first, second, third, fourth = (turn.context_start for turn in written.turns)
    assert first < second == third < fourth
    assert written.turns[-1].end - fourth < written.length < len(written.token_ids)


def test_a_template_that_keeps_its_history_gives_one_context():
    written, _ = turns_of(chat_with("llama3_1"), conversation(thinks=False), TOOLS)
    assert {turn.context_start for turn in written.turns} == {0}
    assert written.length == len(written.token_ids)


@pytest.mark.parametrize(
    ("name", "reply", "sampled"),
    [
        ("deepseekv3", said("assistant", "Yes.", thinking="Hm."), "Hm.\n</think>\n\nYes.<｜end▁of▁sentence｜>"),
        ("deepseekv3", said("assistant", "Hm.</think>Yes."), "Hm.\n</think>\n\nYes.<｜end▁of▁sentence｜>"),
        ("deepseekv3", said("assistant", "Yes."), "</think>Yes.<｜end▁of▁sentence｜>"),
        ("glm4_7", said("assistant", "<think>Hm.</think>Yes."), "Hm.</think>Yes.<|user|>"),
        ("gemma4", said("assistant", "<think>Hm.</think>Yes."), "<|channel>thought\nHm.\n<channel|>Yes.<turn|>"),
        ("gptoss", said("assistant", "Yes."), "<|channel|>final<|message|>Yes.<|return|>"),
        ("llama3_1", said("assistant", "<think>Hm.</think> Yes."), "<think>Hm.</think> Yes.<|eot_id|>"),
        ("llama3_1", said("assistant", "Yes.<|eot_id|>"), "Yes.<|eot_id|>"),
    ],
)
def test_a_reply_is_spelled_as_its_prompt_requires(name, reply, sampled):
    assert texts_of(chat_with(name), [said("user", "Well?"), reply]) == [sampled]


def test_a_reply_does_not_merge_with_the_end_of_its_prompt():
    chat = chat_with("llama3_1")
    written = Transcriber(chat).plain("Say u", "m um")
    (turn,) = written.turns
    assert chat.tokenizer.convert_ids_to_tokens(written.token_ids[turn.start - 1 :]) == ["u", "m", "Ġ", "um", "</s>"]


@pytest.mark.parametrize(
    ("content", "reason"), [("Yes.<|im_end|> No.", "stop_token_in_reply"), ("<think>So far", "unfinished_thought")]
)
def test_a_reply_that_no_model_could_finish_is_unusable(content, reason):
    with pytest.raises(Unusable, match=reason):
        turns_of(chat_with("qwen3"), [said("user", "Well?"), said("assistant", content)])


def test_what_the_template_cannot_hold_is_refused():
    with pytest.raises(BadInput, match="closes the thought"):
        turns_of(chat_with("qwen3", enable_thinking=False), conversation(calls=False))
    two_calls = [said("user", "Well?"), said("assistant", "", tool_calls=[CALL, CALL])]
    with pytest.raises(BadInput, match="does not write every tool call"):
        turns_of(chat_with("gptoss"), two_calls, TOOLS)
