"""What a template shows of a tool's schema, and how the values that it writes parse back."""

import json

import pytest

from rl_core.chat.arguments import typed_value
from rl_core.chat.messages import ToolCall
from rl_core.envs.workers.schemas import _arguments_model, tool_schemas
from tests.chat import store_tools
from tests.chat.call_formats import chat_with, model_with, trl_template
from tests.chat.store_tools import Store
from tests.running import write_rows

QUESTION = [{"role": "user", "content": "Go"}]
WORDS = ["shelf_no", "title", "gently", "roughly", "weight_in_grams", "inner_crates", "only_kind", "702", "leftward"]
PYDANTICS = _arguments_model(Store.put).model_json_schema()
ROW_TOOL = {"type": "function", "function": {"name": "put", "description": "Puts.", "parameters": PYDANTICS}}


def test_a_tool_class_has_its_definitions_in_place_unless_they_refer_to_themselves():
    (tool,) = tool_schemas(Store)
    schema = tool["function"]["parameters"]
    assert schema["properties"]["mode"] == {"enum": ["gently", "roughly"], "type": "string"}
    assert schema["properties"]["place"]["properties"] == {"shelf_no": {"type": "integer"}, "title": {"type": "string"}}
    assert list(schema["$defs"]) == ["Crate"]


@pytest.mark.parametrize("name", ["gptoss", "qwen3_coder_v2", "qwen3", "nemotron_3_nano"])
@pytest.mark.parametrize("tool", [*tool_schemas(Store), ROW_TOOL], ids=["class", "row"])
def test_every_field_and_choice_reaches_the_prompt(name, tool):
    prompt = chat_with(name).render(QUESTION, [tool])
    assert [word for word in WORDS if word not in prompt] == []


def test_a_template_that_writes_whole_schemas_gets_a_rows_tool_as_it_is():
    assert json.dumps(ROW_TOOL) in chat_with("qwen3").render(QUESTION, [ROW_TOOL])


@pytest.mark.parametrize(
    ("text", "allowed", "value"),
    [
        ("['a', \"it's\"]", {"array"}, ["a", "it's"]),
        ("{'a': [True, None], 'b': 'x\\ny'}", {"object", "null"}, {"a": [True, None], "b": "x\ny"}),
        ("['a']", set(), ["a"]),
        ("['a']", {"string", "array"}, ["a"]),
        ("['a']", {"string"}, "['a']"),
        ("['a']", {"string", "null"}, "['a']"),
        *((text, {"array", "object"}, text) for text in ["{'a'}", "{1: 2}", "[(1, 2)]", "[b'a']", "[f()]", "['a'"]),
        pytest.param("[" * 5000 + "'a'", {"array"}, "[" * 5000 + "'a'", id="deep"),
    ],
)
def test_a_value_in_pythons_spelling_is_read_if_json_has_it(text, allowed, value):
    assert repr(typed_value(text, allowed)) == repr(value)


def test_lists_and_objects_that_a_template_writes_as_python_parse_back():
    chat = chat_with("qwen3_coder_v2")
    call = ToolCall("put", {"place": {"shelf_no": 1, "title": "it's"}, "parcels": [{"a": None}], "side": "['a']"})
    said = {"role": "assistant", "content": "", "tool_calls": [{"function": vars(call)}]}
    prompt = chat.tokenizer.apply_chat_template(QUESTION, add_generation_prompt=True, tokenize=False)
    whole = chat.tokenizer.apply_chat_template([*QUESTION, said], tokenize=False)
    ids = chat.encode([prompt, whole.removeprefix(prompt).rstrip()])
    assert chat.replies.parse(*ids, tool_schemas(Store)).tool_calls == (call,)


@pytest.fixture
def check(cli, tmp_path):
    rows = write_rows(tmp_path / "rows.jsonl", [{"question": "Go"}] * 8)
    data = [f"data.train={rows}", "data.validation=null", f"env.own.tools={store_tools.__file__}:Store"]
    sizes = ["policy.max_total_sequence_length=8192", "policy.sequence_packing.train_mb_tokens=8192"]

    def check(name, *overrides):
        return cli("check", "smoke", f"policy.model_name={model_with(name)}", *data, *sizes, *overrides, "--json").json

    return check


def test_check_shows_the_whole_schema_in_the_prompt(check):
    prompt = check("gptoss")["examples"][0]["prompt"]
    assert [word for word in WORDS if word not in prompt] == []
    assert 'mode: "gently" | "roughly"' in prompt
    assert "count?: integer | null" in prompt


def test_check_passes_a_template_only_if_its_lists_parse_back(check, tmp_path):
    assert "error" not in check("qwen3_coder_v2")
    joining = tmp_path / "joining.jinja"
    written = "args_value | join(' ') if args_value is iterable else args_value | string"
    joining.write_text(trl_template("qwen3_coder_v2").replace("args_value | string", f"({written})"))
    assert "cannot parse back" in check("qwen3_coder_v2", f"policy.tokenizer.chat_template={joining}")["error"]
