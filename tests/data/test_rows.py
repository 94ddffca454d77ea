"""Every part of a row reaches the model, or a warning or an error names it."""

import csv
import json

import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from rl_core import BadInput
from rl_core.data.prepare import prepare_datasets
from tests.builders import recipe
from tests.running import USER_CODE, write_rows

OWN_REWARD = f"env.own={{tools: '{USER_CODE}:Counter'}}"
GYM = "data.train.env_name=nemo_gym"


def said(role, content, **details):
    return {"role": role, "content": content, **details}


def tool(name, **properties):
    return {"type": "function", "function": {"name": name, "parameters": {"type": "object", "properties": properties}}}


def called(name, **arguments):
    call = {"type": "function", "function": {"name": name, "arguments": arguments}, "id": f"call-{name}"}
    return said("assistant", "", tool_calls=[call])


ASK = said("user", 'What\'s "6 + 6", or \\frac{24}{2}?\n} {')
HISTORY = [
    said("user", "Wait, then add."),
    called("wait", seconds=3) | {"reasoning_content": "First wait."},
    said("tool", "done", name="wait", tool_call_id="call-wait"),
    called("add", amount=2),
    said("tool", "2", name="add", tool_call_id="call-add"),
]
TOOLS = [
    tool("wait", seconds={"type": "integer", "default": 5}),
    tool("add", amount={"type": "integer"}),
    tool("sleep", seconds={"type": "number"}, note={"anyOf": [{"type": "string"}, {"type": "null"}], "default": None}),
]


def prepare(path, *overrides):
    return prepare_datasets(recipe(f"data.train.data_path={path}", *overrides), {}, None, 2**30)


@pytest.fixture
def read(tmp_path):
    """Saves rows, and returns the last one's prompt and all warnings."""

    def read(rows, *overrides, save=write_rows):
        save(tmp_path / "rows", rows)
        data = prepare(tmp_path / "rows", *overrides)
        return data.train[0][-1], "\n".join(data.reports[0].warnings())

    return read


def as_parquet(path, rows):
    pq.write_table(pa.Table.from_pylist(rows), path)


def as_pandas_csv(path, rows):
    pd.DataFrame(rows).to_csv(path)


def as_csv_of_parquet(path, rows):
    pa.Table.from_pylist(rows).to_pandas().to_csv(path)


def as_json_of_parquet(path, rows):
    write_rows(path, pa.Table.from_pylist(rows).to_pylist())


def as_json_cells(path, rows):
    with path.open("w", newline="") as file:
        writer = csv.DictWriter(file, rows[0])
        writer.writeheader()
        writer.writerows({name: json.dumps(cell) for name, cell in row.items()} for row in rows)


@pytest.mark.parametrize("save", [write_rows, as_parquet, as_pandas_csv, as_json_cells])
def test_a_history_its_tools_and_its_answers_survive_saving(read, save):
    prompt, warnings = read([{"messages": [*HISTORY, ASK], "tools": TOOLS, "answer": ["12", "twelve"]}], save=save)
    assert (prompt.messages, prompt.tools, warnings) == ([*HISTORY, ASK], TOOLS, "")
    assert (prompt.answer, prompt.accepted_answers) == ("12", ["12", "twelve"])


@pytest.mark.parametrize("save", [as_csv_of_parquet, as_json_of_parquet])
def test_a_file_that_was_exported_from_parquet(read, save):
    messages = [*HISTORY[:3], ASK]
    prompt, _ = read([{"messages": messages, "tools": TOOLS[:2], "answer": ["12", "twelve"]}], save=save)
    assert (prompt.messages, prompt.tools, prompt.accepted_answers) == (messages, TOOLS[:2], ["12", "twelve"])


@pytest.mark.parametrize(
    "cell",
    [
        json.dumps(TOOLS[0]),
        [json.dumps(TOOLS[0])],
        [{"name": "wait", "parameters": json.dumps(TOOLS[0]["function"]["parameters"])}],
    ],
)
def test_any_level_of_the_tools_may_be_text(read, cell):
    assert read([{"question": "Wait.", "tools": cell, "answer": 1}])[0].tools == TOOLS[:1]


@pytest.mark.parametrize("save", [write_rows, as_parquet, as_json_cells])
def test_a_gym_agent_gets_the_request_that_the_author_wrote(read, save):
    tools = [{"type": "function", "strict": None, **each["function"]} for each in TOOLS]
    request = {"input": [ASK, said("assistant", "So")], "tools": tools}
    prompt, warnings = read([{"responses_create_params": request, "system": "x"}], GYM, save=save)
    assert (prompt.row["responses_create_params"], prompt.messages, warnings) == (request, request["input"], "")


def test_a_reward_gets_the_row_with_arrows_nulls(read):
    rows = [{"question": "a", "extra": {"x": 1}}, {"question": "b", "extra": {"y": 2}}]
    assert read(rows, OWN_REWARD, save=as_parquet)[0].row["extra"] == {"x": None, "y": 2}


@pytest.mark.parametrize(
    ("row", "expected"),
    [
        ({"instruction": "Add.", "input": "6, 6"}, [("user", "Add.\n\n6, 6")]),
        ({"Instruction": "Add 6 and 6.", "Input": ""}, [("user", "Add 6 and 6.")]),
        ({"instruction": None, "input": "6 + 6"}, [("user", "6 + 6")]),
        ({"System Prompt": "Be brief.", "question": "6 + 6"}, [("system", "Be brief."), ("user", "6 + 6")]),
        ({"system": "Be brief.", "messages": [said("user", "6")]}, [("system", "Be brief."), ("user", "6")]),
        ({"system": "", "question": "6 + 6"}, [("user", "6 + 6")]),
        ({"question": '[{"role": "admin"}]'}, [("user", '[{"role": "admin"}]')]),
        ({"question": "[6, 6]"}, [("user", "[6, 6]")]),
        ({"question": "A) 12 B) 13", "choices": ["12", "13"]}, [("user", "A) 12 B) 13")]),
    ],
)
def test_the_columns_that_make_a_prompt(read, row, expected):
    prompt, warnings = read([row | {"output": 12}])
    assert (prompt.messages, warnings) == ([said(*message) for message in expected], "")


def test_a_rows_system_prompt_beats_the_file_and_a_template_places_its_own_columns(read, tmp_path):
    (tmp_path / "system.txt").write_text("Be long.")
    (tmp_path / "template.txt").write_text("{system}|{instruction}|{}")
    rows = [{"system": "Be brief.", "instruction": "Add.", "input": "6, 6", "output": 12}]
    prompt, _ = read(rows, f"data.train.system_prompt_file={tmp_path}/system.txt")
    assert prompt.messages == [said("system", "Be brief."), said("user", "Add.\n\n6, 6")]
    prompt, _ = read(rows, f"data.train.prompt_file={tmp_path}/template.txt")
    assert prompt.messages == [said("user", "Be brief.|Add.|6, 6")]
    assert read(rows, "data.train.input_key=input")[0].messages[-1] == said("user", "6, 6")


@pytest.mark.parametrize(
    ("row", "warning"),
    [
        ({"question": "Why?", "answer": ""}, "the reference is blank"),
        ({"question": "Build it.", "tools": "hammer, saw"}, "`tools` is not a list of tool definitions"),
        ({"messages": [ASK, called("add")], "answer": 12}, "the last assistant turn is left out"),
    ],
)
def test_a_doubtful_row_stays_in_use_and_is_named(read, row, warning):
    prompt, warnings = read([{"question": "Fine?", "answer": 1}, row], OWN_REWARD)
    assert prompt.id == "rows:2"
    assert f"line 2: {warning}" in warnings


@pytest.mark.parametrize(
    ("row", "cause"),
    [
        ({"question": "Which?", "choices": ["12", "13"]}, "the column choices does not reach the model"),
        ({"question": "6, 6", "instruction": "Add."}, "the column instruction does not reach the model"),
        ({"messages": [said("system", "A"), ASK], "system": "B"}, "the column system does not reach the model"),
        ({"messages": json.dumps([ASK])[:-9]}, "the prompt looks like a chat"),
        ({"question": "Go", "tools": json.dumps([tool("add")])[:-9]}, "`tools` is not a list of tool definitions"),
        ({"messages": [ASK, said("assistant", "First, 12 is even")]}, "the last assistant turn may be a finished"),
        ({"question": "?", "answer": [1, 2]}, "the reference is a list of numbers"),
        ({"question": "?", "answer": []}, "the list of accepted answers is empty"),
    ],
)
def test_an_ambiguous_row_is_refused_unless_a_stored_run_has_begun_with_it(read, row, cause):
    rows = [{"question": "Fine?", "answer": 1}, {"answer": 12} | row]
    with pytest.raises(BadInput, match=f"line 2: {cause}"):
        read(rows)
    prompt, warnings = read(rows, "data.rules_version=1")
    assert prompt.id == "rows:2" and f"line 2: {cause}" in warnings


@pytest.mark.parametrize("row", [{"question": "Total", "answer": ""}, {"question": "Grand total:", "answer": 78}])
def test_a_spreadsheets_total_is_left_out_and_counted(read, row):
    prompt, warnings = read([{"question": "Fine?", "answer": 1}, row], OWN_REWARD)
    assert prompt.id == "rows:1" and "1 rows are left out (spreadsheet total), the first at line 2" in warnings


@pytest.mark.parametrize(
    ("last_turn", "reference", "setting", "continues", "warning"),
    [
        ("The answer is \\boxed{", {"answer": 12}, "null", True, ""),
        ("First, 12 is even", {"answer": 12}, "true", True, ""),
        ("12", {"answer": 12}, "null", False, "gives an answer"),
        ("So the answer is **12**.", {"answer": 12}, "null", False, "gives an answer"),
        ("So \\boxed{12.0}, I think", {"answer": 12}, "null", False, "gives an answer"),
        ("12", {}, "null", False, ""),
        ("12", {"answer": 12}, "true", True, ""),
        ("Let me see", {"answer": 12}, "false", False, ""),
        ("", {"answer": 12}, "null", False, ""),
    ],
)
def test_a_last_assistant_turn_is_continued_unless_it_answers(read, last_turn, reference, setting, continues, warning):
    rows = [{"messages": [ASK, said("assistant", last_turn)], **reference}]
    prompt, warnings = read(rows, f"data.train.prefill={setting}")
    assert prompt.messages == [ASK] + [said("assistant", last_turn, prefill=True)] * continues
    assert (prompt.answer, warning in warnings, bool(warnings)) == ("12", True, bool(warning))


@pytest.mark.parametrize(
    ("cell", "answers", "warning"),
    [
        (["12", "", "twelve", "12"], ["12", "twelve"], ""),
        ('["12", 12.5]', ["12", "12.5"], ""),
        ('["\\\\frac{1}{2}", "0.5"]', ["\\frac{1}{2}", "0.5"], ""),
        ("[1, 2]", ["[1, 2]"], ""),
        ("[f', g']", ["[f', g']"], ""),
        ("{1, 2}", ["{1, 2}"], ""),
        ("{}", ["{}"], ""),
        ([[1, 2], [3, 4]], ["[[1, 2], [3, 4]]"], ""),
    ],
)
def test_a_list_of_accepted_answers_is_told_from_an_interval(read, cell, answers, warning):
    prompt, warnings = read([{"question": "?", "answer": cell}])
    assert (prompt.accepted_answers, warning in warnings, bool(warnings)) == (answers, True, bool(warning))


STRUCT = {"style": "rule", "ground_truth": "12"}


@pytest.mark.parametrize(
    ("cell", "message"),
    [
        (STRUCT, "output_key: answer.ground_truth"),
        (json.dumps({"gold": STRUCT}), "output_key: answer.gold.ground_truth"),
        ([STRUCT], "a list of objects"),
        ('["\\frac{1}{2}", "0.5"]', "single backslash"),
    ],
)
def test_a_reference_that_no_built_in_grader_can_use_is_refused_on_any_row(read, cell, message):
    rows = [{"question": "a", "answer": 1}, {"question": "b", "answer": cell}]
    with pytest.raises(BadInput, match=f"line 2: .*{message}"):
        read(rows)
    assert read(rows, OWN_REWARD)[0].row == rows[1]


@pytest.mark.parametrize("save", [write_rows, as_pandas_csv])
def test_a_dotted_key_reaches_into_a_struct(read, save):
    prompt, _ = read([{"question": "?", "gold": STRUCT}], "data.train.output_key=gold.ground_truth", save=save)
    assert prompt.answer == "12"


def test_each_distinct_reference_comes_with_its_first_line(tmp_path):
    rows = [{"question": "?", "answer": answer} for answer in ("7", "", ["8", "7"], "8", "9")]
    (prompts,) = prepare(write_rows(tmp_path / "rows.jsonl", rows), "data.train.repeat=2").train
    assert list(prompts.references()) == [(1, "7"), (3, "8"), (5, "9")]


def test_a_stored_run_holds_out_the_same_rows(tmp_path):
    """The expected rows are those that format 1 runs held out."""
    rows = []
    for number in range(20):
        messages = [*HISTORY, said("user", f"Say {number}"), said("assistant", "It is")]
        tools = [tool("add", amount={"type": "integer"}, seconds=None)]
        rows.append({"messages": messages, "tools": tools, "system": "Be brief.", "answer": number})
    settings = "data.train.split_validation_size=4", "data.rules_version=1"
    (held_out,) = prepare(write_rows(tmp_path / "rows.jsonl", rows), *settings).validation
    assert held_out.column("line").tolist() == [13, 14, 15, 19]
