import gzip
import json

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from rl_core import BadInput
from rl_core.data.json_rows import MAX_NESTING
from rl_core.data.prepare import prepare_datasets
from rl_core.system.text import MAX_ROW_CHARACTERS
from tests.builders import recipe

PAIRS = [("Agent?", "007"), ("Half, exactly?", "1/2"), ("二加二是多少？", "4"), ("Price?", "1.50")]
ROWS = [{"question": question, "answer": answer} for question, answer in PAIRS]
LINES = "".join(json.dumps(row, ensure_ascii=False) + "\n" for row in ROWS)


def table(delimiter=",", header=("question", "answer")):
    text = ""
    for row in [header, *PAIRS]:
        cells = [f'"{cell}"' if delimiter in cell else cell for cell in row]
        text += delimiter.join(cells) + "\n"
    return text


def read(path, *overrides):
    (prompts,) = prepare_datasets(recipe(f"data.train.data_path={path}", *overrides), {}, None, 2**30).train
    return [prompts[number] for number in range(len(prompts))]


def pairs(path, *overrides):
    return [(prompt.messages[-1]["content"], prompt.answer) for prompt in read(path, *overrides)]


def as_lines(shape):
    return "".join(json.dumps(shape(*pair)) + "\n" for pair in PAIRS)


def save(path, content):
    path.write_bytes(content if isinstance(content, bytes) else content.encode())


def user(text):
    return {"role": "user", "content": text}


SAVED = {
    "clean.jsonl": LINES,
    "mark.jsonl": LINES.encode("utf-8-sig"),
    "windows.jsonl": LINES.replace("\n", "\r\n\r\n"),
    "wide.jsonl": LINES.encode("utf-16"),
    "zipped.jsonl.gz": gzip.compress(LINES.encode()),
    "numbers.jsonl": LINES.replace('"4"', "4").replace('"1.50"', "1.50"),
    "array.json": json.dumps(ROWS, indent=2),
    "wrapped.json": json.dumps({"data": ROWS}),
    "rows.json": json.dumps({"data": ROWS}).replace("}, ", "},\n"),
    "gym.jsonl": as_lines(lambda q, a: {"responses_create_params": {"input": [user(q)]}, "expected_answer": a}),
    "chat.jsonl": as_lines(lambda q, a: {"messages": [user(q), {"role": "assistant", "content": a}]}),
    "worked.jsonl": as_lines(lambda q, a: {"question": q, "answer": f"First 2 and 3.\n#### {a}"}),
    "clean.csv": table(),
    "semicolons.csv": table(";").encode("utf-8-sig"),
    "tabs.txt": table("\t").replace("\n", "\r\n").encode("utf-16"),
    "titled.csv": "Quiz, week 3\n\n" + table() + "\n,\n",
    "capitals.csv": table(header=("QUESTION", "Expected Answer")),
}


@pytest.mark.parametrize("name", SAVED)
def test_files_as_people_save_them_give_the_same_rows(tmp_path, name):
    save(tmp_path / name, SAVED[name])
    assert pairs(tmp_path / name) == PAIRS


def test_parquet_and_a_hugging_face_folder(tmp_path):
    import datasets

    pq.write_table(pa.Table.from_pylist(ROWS), tmp_path / "rows.parquet")
    datasets.DatasetDict({"test": datasets.Dataset.from_list(ROWS)}).save_to_disk(tmp_path / "hub")
    assert pairs(tmp_path / "rows.parquet") == pairs(tmp_path / "hub", "data.train.split=test") == PAIRS


def test_named_columns_templates_and_system_prompts(tmp_path):
    (tmp_path / "rows.csv").write_text("ask,gold,unit\nHow far?,3,km\n")
    (tmp_path / "template.txt").write_text("{} In {unit}, as \\boxed{}.\n")
    (tmp_path / "system.txt").write_text("Be brief.\n")
    files = f"prompt_file: {tmp_path}/template.txt, system_prompt_file: {tmp_path}/system.txt"
    (prompt,) = read(tmp_path / "rows.csv", f"data.default={{input_key: ask, output_key: gold, {files}}}")
    assert prompt.messages == [{"role": "system", "content": "Be brief."}, user("How far? In km, as \\boxed{}.")]
    assert (prompt.answer, prompt.row) == ("3", {"ask": "How far?", "gold": "3", "unit": "km"})


IMAGE = {"responses_create_params": {"input": [user([{"type": "input_image", "image_url": "x"}])]}, "answer": "1"}
BIG_ROW = {"question": "x" * 2**20, "answer": 1}
REFUSED = {
    "broken.jsonl": (LINES + '{"question": "a",\n', "line 5: not valid JSON"),
    "twice.jsonl": (LINES + '{"question": "a", "answer": 1, "answer": 2}', "line 5: the key answer is given twice"),
    "list.jsonl": (LINES + "[1]", "line 5: a row should be an object"),
    "unnamed.jsonl": ('{"ask": "a", "answer": 1}', "line 1: no prompt among the columns ask, answer"),
    "unanswered.jsonl": ('{"question": "a"}', "line 1: the math environment needs a reference answer"),
    "image.jsonl": (json.dumps(IMAGE), "line 1: in the column responses_create_params, there is no file"),
    "cut.json": (json.dumps(ROWS)[:-1], "ends before its array does"),
    "comma.csv": (table() + "One, two?,3\n", "line 6: the header has 2 columns, and this row has 3"),
    "quote.csv": (table() + '"Open?,3\nNext?,4\n', "line 6: .*quotation mark"),
    "columns.csv": ("question,answer,Answer\na,1,2\n", "line 1: the column answer appears twice"),
    "latin.csv": ("question,answer\nCafé?,1\n".encode("cp1252"), "line 1 or later: not UTF-8"),
    "book.xlsx": (b"PK\x03\x04....", "is a workbook"),
    "pointer.jsonl": ("version https://git-lfs.github.com/spec/v1\n", "Git LFS pointer"),
    "empty.csv": ("\n", "is empty"),
    "long.jsonl": (LINES + '{"question": "' + "x" * MAX_ROW_CHARACTERS + '"}', "line 5: longer than the limit"),
    "wrapped.json": ('{"data": [' + f"{json.dumps(BIG_ROW)}," * 17 + "{}]}", 'all the rows under "data"'),
    "indented.json": (json.dumps({"version": 1, "data": [BIG_ROW] * 17}, indent=1), 'all the rows under "data"'),
    "deep.jsonl": (LINES + '{"a": ' + "[" * MAX_NESTING + "]" * MAX_NESTING + "}", "line 5: nested deeper"),
    "abyss.jsonl": (LINES + '{"a": ' * 10**6, "line 5: nested deeper"),
}


@pytest.mark.parametrize("name", REFUSED)
def test_what_is_broken_or_ambiguous_is_refused_with_its_line(tmp_path, name):
    content, message = REFUSED[name]
    save(tmp_path / name, content)
    with pytest.raises(BadInput, match=f"{name}.*{message}"):
        read(tmp_path / name)
