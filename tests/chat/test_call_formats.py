"""Tool calls and reasoning, as each family's chat template writes them."""

import asyncio
import json
import re
from contextlib import closing
from types import SimpleNamespace

import pytest

from rl_core.chat.arguments import parameter_types, typed_value
from rl_core.chat.messages import PREFILL, ToolCall, chat_messages
from rl_core.cluster.event_loop import EventLoop
from rl_core.envs.conversation import Conversation, SamplingContext
from rl_core.envs.endpoint.completions import GymCompletions
from rl_core.envs.endpoint.rollout import Rollout
from rl_core.envs.grading.math import reward
from rl_core.envs.workers.schemas import tool_schemas
from rl_core.errors import BadInput
from rl_core.generator.protocol import Completion
from rl_core.run.preflight import preflight
from tests.builders import recipe
from tests.chat.call_formats import DIALECTS, chat_with, model_with
from tests.rollout.scripted import stage
from tests.running import USER_CODE, write_rows
from tests.user_code import Counter

# Granite's template writes no calls, and Gemma 3 has no format for them. The first DeepSeek-V3's writes them only for
# a message whose content is None, and transformers removes such content.
WRITE_CALLS = [name for name in DIALECTS if name not in ("granite", "gemma3", "deepseekv3_v3")]
MARKUP = '<b>"a" & b</b>\n</think> </parameter>, </arg_value>, </tool_call> </TOOLCALL> [ARGS] ``` <|message|> to=x }]'
ARGUMENTS = {
    "digits": ("string", "007"),
    "whole": ("string", "12"),
    "word": ("string", "true"),
    "listing": ("string", '{"a": [1]}'),
    "quoted": ("string", '"é"'),
    "spaced": ("string", "\n  indented\n\n"),
    "empty": ("string", ""),
    "markup": ("string", MARKUP),
    "count": ("integer", -12),
    "scale": ("number", 2.0),
    "flag": ("boolean", False),
    "nothing": (["integer", "null"], None),
    "rows": ("array", [1, "2", None, [True]]),
    "nested": ("object", {"name": "x", "deep": {"list": [{"a": 1.5}], "text": "</parameter>"}}),
}


def tool(name, /, **types):
    properties = {key: {"type": kind} for key, kind in types.items()}
    parameters = {"type": "object", "properties": properties}
    return {"type": "function", "function": {"name": name, "description": "A tool.", "parameters": parameters}}


TOOLS = [
    tool("save", **{key: kind for key, (kind, _) in ARGUMENTS.items()}),
    tool("add", amount="integer", note="string"),
    tool("get-time"),
]
SAVE = ToolCall("save", {key: value for key, (_, value) in ARGUMENTS.items()})
ADD = ToolCall("add", {"amount": 2})
GET_TIME = ToolCall("get-time", {})
QUESTION = [{"role": "system", "content": "You can save, add and get-time."}, {"role": "user", "content": "Go"}]


def exact(calls):
    """In Python 2.0 equals 2 and False equals 0, and in JSON they differ."""
    return json.dumps([(call.name, call.arguments) for call in calls], sort_keys=True)


def turn(name, calls):
    """Returns a message with these calls and one with each result, as the template's makers would pass them."""
    message = {"role": "assistant", "content": "", "tool_calls": []}
    results = []
    for index, call in enumerate(calls):
        arguments = json.dumps(call.arguments) if name.startswith("deepseek") else call.arguments
        call_id = f"abcdefgh{index}"
        function = {"name": call.name, "arguments": arguments}
        message["tool_calls"].append({"type": "function", "id": call_id, "function": function})
        results.append({"role": "tool", "name": call.name, "tool_call_id": call_id, "content": f"result {index}"})
    return message, results


def by_transformers(name, messages):
    tokenizer = chat_with(name).tokenizer
    return tokenizer.apply_chat_template(messages, tools=TOOLS, add_generation_prompt=True, tokenize=False)


def after_prompt(name, calls):
    """Returns all that the template writes after the first prompt: the calls, their results and the next header."""
    message, results = turn(name, calls)
    header = DIALECTS[name].header
    opened = by_transformers(name, QUESTION).partition(header)[2]
    written = by_transformers(name, [*QUESTION, message, *results]).partition(header)[2]
    if written.startswith(opened) or opened.endswith("<channel|>"):  # Gemma leaves its empty thought out later.
        return written.removeprefix(opened)
    return "Hm.</think>" + written.removeprefix("<think>").removeprefix("</think>")  # The prompt opened a thought.


class Recital:
    """Goes through each text in turn, and stops where a real generator would: at the first stop token."""

    def __init__(self, chat, texts):
        self.chat = chat
        self.texts = iter(chat.encode(list(texts)))

    async def generate(self, request):
        ids = next(self.texts)
        stops = [place for place, token in enumerate(ids) if token in self.chat.stop_ids]
        kept = ids[: stops[0] + 1] if stops else ids
        return Completion(kept, [-0.5] * len(kept), "stop" if stops else "length")


def converse(name, *texts, messages=QUESTION, tools=TOOLS):
    chat = chat_with(name)
    (ids,) = chat.encode([chat.render(messages, tools)])
    prompt = SimpleNamespace(token_ids=ids, messages=messages, tools=tools, images=())
    return Conversation(SamplingContext(Recital(chat, texts), chat, 16384, 4096, 1.0), prompt, seed=0)


def parsed(name, text, **prompt):
    return asyncio.run(converse(name, text, **prompt).reply())


@pytest.mark.parametrize("name", WRITE_CALLS)
def test_a_call_written_by_the_template_parses_back(name):
    chat = chat_with(name)
    assert (chat.call_problem, chat.result_problem()) == (None, None)
    cases = [[SAVE], [GET_TIME], *([[ADD, SAVE, GET_TIME]] if DIALECTS[name].several_calls else [])]
    for calls in cases:
        reply = parsed(name, after_prompt(name, calls))
        assert exact(reply.tool_calls) == exact(calls)
        assert (reply.invalid_tool_call, reply.malformed_thinking) == (False, False)
        assert not reply.content.rpartition("</think>")[2].strip()


@pytest.mark.parametrize("name", WRITE_CALLS)
def test_a_turn_ends_with_its_call_and_the_next_continues_as_the_template_would(name):
    chat = chat_with(name)
    calls = [ADD, GET_TIME] if DIALECTS[name].several_calls else [ADD]
    message, results = turn(name, calls)
    text = after_prompt(name, calls)
    call_end = DIALECTS[name].call_end
    conversation = converse(name, text, text)
    prompt = list(conversation.token_ids)

    asyncio.run(conversation.reply())
    assert chat.tokenizer.decode(conversation.token_ids[len(prompt) :]) == "".join(text.partition(call_end)[:2])
    conversation.observe(results)
    assert conversation.token_ids == prompt + chat.encode([text])[0]

    asyncio.run(conversation.reply())
    conversation.observe(results)
    between = chat.tokenizer.decode(conversation.token_ids[conversation.turns[1].end :])
    assert "result 0" in between
    assert by_transformers(name, [*QUESTION, message, *results, message, *results]).endswith(call_end + between)


@pytest.mark.parametrize("name", WRITE_CALLS)
def test_a_datasets_earlier_calls_are_rendered_as_the_template_expects_them(name):
    message, results = turn(name, [ADD])
    history = [*QUESTION, message, *results]
    assert chat_with(name).render(chat_messages(history), TOOLS) == by_transformers(name, history)


@pytest.mark.parametrize("name", WRITE_CALLS)
def test_a_call_that_is_cut_short_is_invalid(name):
    text = after_prompt(name, [ToolCall("add", {"amount": 2, "note": "CUT"})])
    reply = parsed(name, text.partition("CUT")[0] + DIALECTS[name].call_end)
    assert (reply.tool_calls, reply.invalid_tool_call) == ((), True)


JSON_CALL = '{"name": "add", "arguments": {"amount": 2}}'
XML_CALL = "<tool_call><function=add><parameter=amount>2</parameter></function></tool_call>"
GEMMA_CALL = "<|tool_call>call:add{amount:2}<tool_call|>"
DEEPSEEK_CALL = (
    '<｜tool▁calls▁begin｜><｜tool▁call▁begin｜>function<｜tool▁sep｜>add\n```json\n{"amount": 2}\n```'
    "<｜tool▁call▁end｜><｜end▁of▁sentence｜>"
)
HARMONY_CALL = '<|channel|>commentary to=functions.add <|constrain|>json<|message|>{"amount": 2}'


def analysis(text):
    return f"<|channel|>analysis<|message|>{text}"


def final(text):
    return f"<|end|><|start|>assistant<|channel|>final<|message|>{text}"


@pytest.mark.parametrize(
    ("name", "text", "count", "content"),
    [
        ("granite", f"<|tool_call|>[{JSON_CALL}, {JSON_CALL}]", 2, ""),
        ("granite", f"Wait.<tool_call> [{JSON_CALL}]", 1, "Wait."),
        ("granite", f"<|tool_call|>{JSON_CALL}", 1, ""),
        ("deepseekv3_v3", DEEPSEEK_CALL, 1, ""),
        ("llama3_1", f"<|python_tag|>{JSON_CALL}<|eom_id|>and on", 1, ""),
        ("llama3_1", f"So <tool_call>{JSON_CALL}</tool_call>", 1, "So "),
        ("gemma3", f"<tool_call>{JSON_CALL}</tool_call><end_of_turn>and on", 1, ""),
        ("gemma4", f"<|channel>thought\n<|tool_call><channel|>{GEMMA_CALL}", 1, "<think>\n<|tool_call></think>"),
        ("gemma4", 'So <|tool_call>call:add{ <|"|>amount<|"|>: 2 }<tool_call|><|tool_response>and on', 1, "So "),
        ("qwen3_5_nothink", f"<tool_call>{JSON_CALL}</tool_call>", 1, ""),
        ("qwen3_5_think", f"{XML_CALL}</think>No.", 0, f"{XML_CALL}</think>No."),
        ("qwen3_5_think", f"{XML_CALL[:43]}</think>{XML_CALL}", 1, f"{XML_CALL[:43]}</think>"),
        (
            "mistral_medium_3_5",
            '[THINK]a[/THINK]b[TOOL_CALLS]add[CALL_ID]x1[ARGS]{"amount": 2}',
            1,
            "<think>a</think>b",
        ),
        ("mistral_medium_3_5", "[THINK][TOOL_CALLS][/THINK]b", 0, "<think>[TOOL_CALLS]</think>b"),
        ("gptoss", f"{analysis('a to=b')}<|end|><|start|>assistant{HARMONY_CALL}<|call|>", 1, "<think>a to=b</think>"),
        ("gptoss", f"<|channel|>commentary<|message|>Wait.<|end|><|start|>assistant{HARMONY_CALL}<|call|>", 1, "Wait."),
        ("gptoss", f"{analysis('a')}{final('b')}<|return|>and on", 0, "<think>a</think>b"),
    ],
)
def test_other_ways_in_which_models_write(name, text, count, content):
    reply = parsed(name, text)
    assert (reply.tool_calls, reply.content) == ((ADD,) * count, content)
    assert (reply.invalid_tool_call, reply.malformed_thinking) == (False, False)


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("qwen3_5_nothink", XML_CALL.removeprefix("<tool_call>").removesuffix("</tool_call>")),
        ("qwen3_5_nothink", XML_CALL.replace("</parameter>", "")),
        ("qwen3_5_nothink", XML_CALL.replace("2<", "2<parameter=note>a<")),
        ("qwen3_5_nothink", XML_CALL.replace("<parameter", "stray<parameter")),
        ("qwen3_5_nothink", f"{XML_CALL}<tool_call>"),
        ("glm4moe", "<tool_call>add<arg_key>amount</arg_key></tool_call>"),
        ("glm4moe", "<tool_call>add two numbers</tool_call>"),
        ("nemotron_nano_v2", f"</think><TOOLCALL>[{JSON_CALL}, 3]</TOOLCALL>"),
        ("nemotron_nano_v2", "</think><TOOLCALL>[]</TOOLCALL>"),
        ("deepseekv3_v5", "<｜tool▁calls▁begin｜>"),
        ("deepseekv3_v5", "<｜tool▁calls▁begin｜><｜tool▁call▁begin｜>add<｜tool▁sep｜>[2]<｜tool▁call▁end｜>"),
        ("mistral_medium_3_5", "So [TOOL_CALLS]"),
        ("mistral_medium_3_5", "[TOOL_CALLS]add[ARGS]" + "[" * 4000),
        ("granite", "<|tool_call|>add(2)"),
        *[("gemma4", GEMMA_CALL.replace("2", value)) for value in ("two", '"2"', "NaN", "2,", "[2 3]", "[" * 4000)],
        ("gemma4", GEMMA_CALL.removesuffix("<tool_call|>")),
        ("gemma4", "<|tool_call>call:add[2]<tool_call|>"),
        ("llama3_1", f"{JSON_CALL} and more"),
        ("gptoss", f"{HARMONY_CALL} and more<|call|>"),
        ("gptoss", "<|channel|>analysis to=python<|message|>print(2)<|call|>"),
    ],
    ids=lambda value: value[:40],
)
def test_a_malformed_call_is_marked(name, text):
    reply = parsed(name, text)
    assert (reply.tool_calls, reply.invalid_tool_call) == ((), True)


BOXED = "\\boxed{12}"


@pytest.mark.parametrize(
    ("name", "text", "paid", "malformed"),
    [
        ("gptoss", f"{analysis('11?')}{final(BOXED)}<|return|>", 1, False),
        ("gptoss", f"{analysis(BOXED)}{final('No idea.')}<|return|>", 0, False),
        ("gptoss", f"{analysis(BOXED)}<|end|><|return|>", 0, False),
        ("gptoss", analysis(BOXED), 0, True),
        ("gptoss", f"{analysis('</think>' + BOXED)}<|return|>", 0, True),
        ("gptoss", f"{analysis('a')}<|channel|>final<|message|>{BOXED}<|return|>", 0, True),
        ("gptoss", f"{analysis('a')}{final(BOXED)}<|end|><|start|>assistant{analysis('Or')}", 0, True),
        ("gptoss", f"{BOXED}<|return|>", 0, True),
        ("mistral_medium_3_5", f"[THINK]11?[/THINK]{BOXED}</s>", 1, False),
        ("mistral_medium_3_5", f"[THINK]{BOXED}</s>", 0, True),
        ("mistral_medium_3_5", f"{BOXED}[THINK]", 0, True),
        ("gemma4", f"<|channel>thought\n11?<channel|>{BOXED}<turn|>", 1, False),
        ("gemma4", f"<|channel>thought\n{BOXED}<channel|>No idea.<turn|>", 0, False),
        ("gemma4", f"<|channel>thought\n{BOXED}<turn|>", 0, True),
        ("glm4moe", f"\n<think>11?</think>\n{BOXED}<|user|>", 1, False),
        *[(name, BOXED, 0, True) for name in ("qwen3_5_think", "nemotron_3_nano", "deepseekv3", "glm4_7")],
        *[(name, BOXED, 1, False) for name in ("qwen3_5_nothink", "deepseekv3_v5", "gemma3")],
    ],
)
def test_a_grader_pays_only_for_an_answer_outside_the_reasoning(name, text, paid, malformed):
    reply = parsed(name, text, tools=[])
    assert (reward(reply.graded, {"expected_answer": ["12"]}), reply.malformed_thinking) == (paid, malformed)


@pytest.mark.parametrize(("prefill", "rest"), [("It is", " 12"), (analysis("Hm"), final("It is 12"))])
def test_a_prefill_continues_its_channel(prefill, rest):
    messages = [*QUESTION, {"role": "assistant", "content": prefill, PREFILL: True}]
    assert parsed("gptoss", f"{rest}<|return|>", messages=messages, tools=[]).graded == "It is 12"


def test_gemma_gets_earlier_reasoning_as_its_thought_and_each_result_under_its_tools_name():
    message, results = turn("gemma4", [ADD, GET_TIME])
    message["content"] = "<think>Hm</think>"
    by_id = [{key: value for key, value in result.items() if key != "name"} for result in results[::-1]]
    text = chat_with("gemma4").render([*QUESTION, message, *by_id], TOOLS)
    assert "<|channel>thought\nHm\n<channel|><|tool_call>" in text
    assert re.findall(r"response:([\w-]+).*?result (\d)", text) == [("get-time", "1"), ("add", "0")]

    for call in message["tool_calls"]:
        del call["id"]
    in_order = [{"role": "tool", "content": result["content"]} for result in results]
    text = chat_with("gemma4").render([*QUESTION, message, *in_order], TOOLS)
    assert re.findall(r"response:([\w-]+).*?result (\d)", text) == [("add", "0"), ("get-time", "1")]


def test_earlier_reasoning_goes_on_the_analysis_channel():
    items = [*QUESTION, {"type": "reasoning", "summary": "Hm"}, {"type": "function_call", "name": "get-time"}]
    text = chat_with("gptoss").render(chat_messages([*items, {"type": "function_call_output", "output": "1"}]), TOOLS)
    assert f"{analysis('Hm')}<|end|><|start|>assistant to=functions.get-time" in text


@pytest.mark.parametrize(
    ("name", "said", "between"),
    [
        ("gptoss", "<|channel|>final<|message|>A<|return|>", "<|start|>user<|message|>B<|end|><|start|>assistant"),
        ("glm4moe", "A<|user|>", "\nB<|assistant|>"),
        ("glm4moe", "A<|observation|>", "<|user|>\nB<|assistant|>"),
        ("mistral_medium_3_5", "A</s>", "[INST]B[/INST]"),
        ("gemma4", "A<turn|>", "\n<|turn>user\nB<turn|>\n<|turn>model\n"),
        ("gemma3", "A<end_of_turn>", "\n<start_of_turn>user\nB<end_of_turn>\n<start_of_turn>model\n"),
    ],
)
def test_a_user_may_answer_a_reply(name, said, between):
    conversation = converse(name, said, said)
    for _ in range(2):
        asyncio.run(conversation.reply())
        conversation.observe([{"role": "user", "content": "B"}])
    assert chat_with(name).tokenizer.decode(conversation.token_ids).endswith((said + between) * 2)


@pytest.mark.parametrize(
    ("schema", "text", "value"),
    [
        ({}, "12", 12),
        ({}, "NaN", "NaN"),
        ({"type": "integer"}, "five", "five"),
        ({"type": "integer"}, '"5"', '"5"'),
        ({"type": "boolean"}, "1", 1),
        ({"type": "string"}, "None", "None"),
        ({"type": "string", "default": None}, "None", None),
        ({"anyOf": [{"type": "string"}, {"type": "null"}]}, "12", "12"),
        ({"type": ["string", "number"]}, "12", 12),
        ({"enum": ["1", "2"]}, "1", "1"),
        ({"$ref": "#/$defs/Code"}, "1", "1"),
        ({"$ref": "#/properties/x"}, "1", 1),
        (True, "[1]", [1]),
    ],
)
def test_the_schema_types_a_value_but_never_converts_it_to_fit(schema, text, value):
    parameters = {"properties": {"x": schema}, "$defs": {"Code": {"type": "string"}}}
    types = parameter_types([{"function": {"name": "f", "parameters": parameters}}], "f")
    assert repr(typed_value(text, types["x"])) == repr(value)


@pytest.mark.parametrize("name", ["gptoss", "qwen3_5_think", "mistral_v0_3", "gemma4"])
def test_gym_gets_the_calls_and_its_results_continue_the_turn(name):
    text = after_prompt(name, [ADD])
    rollout = Rollout(converse(name, text, text))
    api = GymCompletions()

    def ask(messages):
        body = {"messages": messages, "tools": TOOLS}
        return api.write(asyncio.run(rollout.respond(api.read(body))), body)["choices"]

    (choice,) = ask(QUESTION)
    said = choice["message"]
    (call,) = said["tool_calls"]
    assert (choice["finish_reason"], call["function"]) == ("tool_calls", {"name": "add", "arguments": '{"amount": 2}'})

    result = {"role": "tool", "tool_call_id": call["id"], "content": "result 0"}
    (choice,) = ask([*QUESTION, said, result])
    assert choice["message"]["prompt_token_ids"] == said["prompt_token_ids"] + chat_with(name).encode([text])[0]


def recipe_for(name, tmp_path, environment, **row):
    rows = write_rows(tmp_path / "rows.jsonl", [{"question": "Make 2 with add", "answer": 2, **row}])
    grpo = "grpo={num_prompts_per_step: 1, num_generations_per_prompt: 2}"
    return recipe(f"data.train={rows}", grpo, *environment, model=model_with(name))


COUNTER = [f"env.own.tools={USER_CODE}:Counter"]


def test_a_tool_class_gets_typed_arguments_from_a_text_format(tmp_path):
    with stage(recipe_for("qwen3_5_nothink", tmp_path, COUNTER)) as scene:
        sample = scene.play(lambda text, request: "Done" if "<tool_response>" in text else XML_CALL)[0]
    assert (sample.reward, len(sample.turns), sample.failure) == (1, 2, None)
    scene.assert_tokens_are_as_sampled(sample)


def test_a_built_in_grader_reads_the_final_channel(tmp_path):
    replies = iter([analysis("It is 2"), analysis("3?") + final("It is 2")])
    with stage(recipe_for("gptoss", tmp_path, [])) as scene:
        assert [sample.reward for sample in scene.play(lambda *_: next(replies))] == [0, 1]


@pytest.mark.parametrize(
    ("name", "message"),
    [
        ("lfm2_2_5", r"env.own has tools, but the chat template writes a tool call as .*winnow_probe\(.*cannot parse"),
        ("gemma3", "env.own has tools, but a tool's result cannot follow its call.*roles must alternate"),
    ],
)
def test_check_refuses_tools_that_the_template_cannot_carry(tmp_path, name, message):
    question = " ".join(tool["function"]["name"] for tool in tool_schemas(Counter))  # Gemma 3 shows no tools itself.
    with pytest.raises(BadInput, match=message), stage(recipe_for(name, tmp_path, COUNTER, question=question)):
        pass


def test_a_prompt_that_names_only_the_first_tool_is_refused():
    with pytest.raises(BadInput, match="leaves tools out"):
        chat_with("gemma3").render([{"role": "user", "content": "You can save."}], TOOLS)


def test_such_a_template_is_refused_for_gym_but_not_for_a_reward_that_reads_the_text(tmp_path):
    with closing(EventLoop()) as loop:
        preflight(recipe_for("lfm2_2_5", tmp_path, [], tools=TOOLS), loop, tmp_path)
        request = {"input": "Go", "tools": TOOLS}
        rows = write_rows(tmp_path / "gym.jsonl", [{"responses_create_params": request}])
        gym = recipe(f"data.train={{data_path: {rows}, env_name: nemo_gym}}", model=model_with("lfm2_2_5"))
        with pytest.raises(BadInput, match="The rows of gym have tools, but the chat template writes a tool call as"):
            preflight(gym, loop, tmp_path, servers=False)
