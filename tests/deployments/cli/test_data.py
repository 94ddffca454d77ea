"""Which rows train, which validate and which are refused, through `winnow check`."""

import json
import shutil

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from rl_core.chat.template import Chat
from rl_core.config.loading import load_recipe
from rl_core.data.prepare import prepare_datasets
from rl_core.experiments.nightly.metric_names import check_metric_names, metric_names
from rl_core.experiments.nightly.suite import load_suite
from rl_core.model.tiny import tiny_model
from tests.running import USER_CODE, write_rows

SOLVED = [{"role": "user", "content": "6 + 6?"}, {"role": "assistant", "content": "Six and six make twelve, I think."}]


@pytest.fixture
def check(cli, project):
    def check(train, *others):
        return cli("check", "smoke", f"data.train={train}", "data.validation=null", *others, "--json")

    return check


def numbered(path, numbers):
    return write_rows(path, [{"question": f"Say {number}", "answer": number} for number in numbers])


def counts(done):
    return {(each["split"], each["name"]): (each["rows"], each["left_out"]) for each in done.json["datasets"]}


def test_validation_prompts_are_never_trained_on(check, project, tmp_path):
    for name, numbers in {"all": range(10), "few": range(4), "mixed": range(2, 14)}.items():
        numbered(tmp_path / f"{name}.jsonl", numbers)
    project("system.txt", "Be brief.")
    mixed = "data.validation={data_path: mixed.jsonl, system_prompt_file: system.txt}", "--offline"
    assert counts(check("all.jsonl", *mixed))["train", "all"] == (2, {"in_validation": 8})

    found = counts(check("few.jsonl", "data.validation=all.jsonl", "--offline"))
    assert found == {("train", "few"): (4, {}), ("validation", "all"): (6, {"in_training": 4})}

    found = counts(check("[{data_path: few.jsonl, split_validation_size: 2}, all.jsonl]", "--offline"))
    assert (found["train", "few"], found["train", "all"]) == ((2, {}), (8, {"in_validation": 2}))

    same = "all.jsonl", "data.validation=all.jsonl", "--offline"
    assert (done := check(*same)).status == 2 and "data.allow_validation_overlap=true" in done.err
    assert check(*same, "data.allow_validation_overlap=true").json["datasets"][1]["also_in_train"] == 10


def test_editing_the_prompt_files_or_adding_rows_moves_no_held_out_row(check, project, tmp_path):
    def held_out(rows, template, system):
        numbered(tmp_path / "rows.jsonl", range(rows))
        files = f"prompt_file: {project('user.txt', template)}, system_prompt_file: {project('system.txt', system)}"
        train = f"{{data_path: rows.jsonl, split_validation_size: 0.25, {files}}}"
        recipe = load_recipe("smoke", [f"data.train={train}", "data.validation=null"])
        lines = set(prepare_datasets(recipe, {}, None, 4096).validation[0].column("line"))
        return lines, check(train, "--offline").json["datasets"][1]["rows_hash"]

    before = held_out(200, "{}", "Be brief.")
    assert held_out(200, "Please: {}", "Be very brief.") == before and len(before[0]) == 50
    assert len(held_out(204, "{}", "Be brief.")[0] & before[0]) >= 46


@pytest.mark.parametrize(
    ("row", "cause"),
    [
        ({"question": "<image>How many?", "images": ["cats"]}, "places for 1 images, and the row's columns hold 0"),
        ({"question": "How many?", "image": "photos/1.JPG"}, "in the column image, there is no file"),
        ({"question": "Who speaks?", "audio": {"path": "a.wav", "bytes": None}}, "the column audio cannot reach"),
        ({"question": "What moves?", "videos": ["https://example.com/1"]}, "the column videos cannot reach"),
        ({"question": "Which is red?", "options": ["sky", "rose"]}, "the column options does not reach the model"),
        ({"prompt": [{"role": "user", "content": "Which?"}], "choices": ["sky"]}, "the column choices does not reach"),
        ({"question": "Which interval?", "answer": [2, 5]}, "the reference is a list of numbers"),
        ({"messages": SOLVED}, "may be a finished reply"),
    ],
)
def test_a_row_that_would_need_a_guess_is_refused_with_its_line(check, tmp_path, row, cause):
    write_rows(tmp_path / "rows.jsonl", [{"question": "Say 1", "answer": "1"}, {"answer": "12"} | row])
    done = check("rows.jsonl", "--offline")
    assert done.status == 2 and "rows.jsonl, line 2: " in done.err and cause in done.err


@pytest.mark.parametrize("answer", ["2,5", "-0,125", "1.200,5", "1\xa0200,5", "2,5 m^2", "x = 2,5", r"So \boxed{2,5}."])
def test_a_reference_that_may_have_a_decimal_comma_is_refused(check, project, answer):
    """One row that was mended does not vouch for the others."""
    project("rows.csv", f"question;answer\nFirst?;1.5\nSecond?;{answer}\n")
    done = check("rows.csv", "--offline")
    assert done.status == 2 and "rows.csv, line 3: the reference" in done.err and "decimal comma" in done.err


def test_a_stored_run_reads_commas_as_it_did(check, project):
    project("rows.csv", "question;answer\nFirst?;2,05\nSecond?;2,5\n")
    result = check("rows.csv", "data.rules_version=1", "--offline").json
    assert result["examples"][0]["references"] == ["2,05"]
    assert any("line 2 and 1 more: a reference such as 2,5 is read as a list" in each for each in result["warnings"])


def test_a_comma_that_the_row_or_its_dataset_explains_is_read(check, tmp_path):
    cases = [  # A question, its reference, the dataset's other references, and what is read.
        ("Solve it.", "2,5", ["0.25", "(1,2)", "7"], ["2,5"]),
        ("Solve it.", "2,5", ["1,2,3", r"So \boxed{1,-2}."], ["2,5"]),
        ("Enter the roots, separated by commas.", "2,5", [], ["2,5"]),
        ("Find all $x$ with $x^2 + 10 = 7x$.", "2,5", [], ["2,5"]),
        ("Halve 5.", ["2,5", "2.5"], [], ["2,5", "2.5"]),
        ("Halve 4.1.", "2,05", [], ["2.05"]),
        *(("Solve it.", answer, [], [answer]) for answer in ["2, 5", "(2,5)", "2{,}5", "1,200", "1\xa0200"]),
    ]
    files = []
    for number, (question, answer, others, _) in enumerate(cases):
        rows = [{"question": question, "answer": each} for each in (answer, *others)]
        files.append(write_rows(tmp_path / f"rows{number}.jsonl", rows).name)
    examples = check(json.dumps(files), "--offline").json["examples"]
    assert [(each["references"], each["reward"]) for each in examples] == [(read, 1) for *_, read in cases]


def test_a_broken_image_is_refused_and_a_column_that_only_has_its_name_is_not(check, tmp_path):
    row = {"question": "Say 1", "answer": "1"}
    pq.write_table(pa.Table.from_pylist([row | {"images": [{"bytes": b"\x89PNG"}]}]), tmp_path / "rows.parquet")
    assert "row 1: in the column images, this is no image" in check("rows.parquet", "--offline").err
    write_rows(tmp_path / "rows.jsonl", [row | {"image": "python:3.12", "images": [], "audio": None}])
    assert check("rows.jsonl", "--offline").status == 0


def test_a_quoted_cell_may_hold_a_line_that_looks_like_a_header(check, project):
    project("rows.csv", 'question\n"Fill in:\n| input | output |\n| 1 | 2 |"\nSay 1\n')
    project("score.py", "def reward(completion, row):\n    return 0\n")
    result = check("rows.csv", "env.own.function=score.py:reward", "--offline").json
    assert result["datasets"][0]["rows"] == 2 and "| input | output |" in result["examples"][0]["prompt"]


@pytest.fixture
def roomy_model(tmp_path):
    model = shutil.copytree(tiny_model(), tmp_path / "model")
    config = json.loads((model / "config.json").read_text())
    (model / "config.json").write_text(json.dumps(config | {"max_position_embeddings": 32768}))
    return model


def test_the_context_fits_the_prompts_and_the_replies_and_a_huge_prompt_is_not_tokenised(
    check, tmp_path, roomy_model, monkeypatch
):
    def encode(chat, texts, real=Chat.encode):
        encoded.extend(map(len, texts))
        return real(chat, texts)

    encoded = []
    monkeypatch.setattr(Chat, "encode", encode)
    write_rows(tmp_path / "rows.jsonl", [{"question": "x" * size, "answer": 1} for size in (5997, 16_000_000)])
    done = check("rows.jsonl", f"policy.model_name={roomy_model}", "policy.generation.max_new_tokens=8000")
    assert done.json["context"] == 14000 and counts(done) == {("train", "rows"): (1, {"too_long": 1})}
    assert sum(encoded) < 200_000


@pytest.mark.slow
def test_a_prompt_of_6000_tokens_trains(trained, tmp_path, roomy_model):
    write_rows(tmp_path / "rows.jsonl", [{"question": "x" * 5997, "answer": 1}])
    shape = "grpo={num_prompts_per_step: 1, num_generations_per_prompt: 2, max_num_steps: 1}"
    run = trained("smoke", "data.train=rows.jsonl", "data.validation=null", shape, f"policy.model_name={roomy_model}")
    assert run.ledger.table(1)["turns"].to_pylist()[0][0]["start"] == 6000


def test_memory_is_estimated_for_a_folder_without_weights(cli, roomy_model):
    for file in roomy_model.glob("*.safetensors*"):
        file.unlink()
    assert cli("check", "smoke", f"policy.model_name={roomy_model}", "--gpu", "h100-80gb", "--json").json["fit"]["fits"]
    assert "has no .safetensors weights" in cli("check", "smoke", f"policy.model_name={roomy_model}").err


def test_a_suite_is_checked_and_its_misspelt_metric_is_named(cli, project):
    def check_suite(metric):
        entry = {"recipe": "smoke", "checks": [f'max(data["{metric}"]) > 0']}
        return cli("check", project("suite.yaml", json.dumps({"recipes": [entry]})), "--offline", "--json")

    assert check_suite("train/reward").json["recipes"]["smoke"]["steps"] == 15
    done = check_suite("train/rewad")
    assert done.status == 2 and "no metric train/rewad. Did you mean train/reward?" in done.err


@pytest.mark.parametrize("suite", ["smoke", "gpu"])
def test_the_bundled_suites_read_only_metrics_that_are_logged(suite):
    entries = load_suite(suite, [])
    check_metric_names(entries)
    assert all("train/reward" in metric_names(load_recipe(entry.recipe, entry.overrides)) for entry in entries)


def test_a_validation_prompt_is_recognised_in_another_form_or_under_another_split(check, project, tmp_path):
    def chat(number):
        return [{"role": "system", "content": "Be brief."}, {"role": "user", "content": f"Say {number}"}]

    numbered(tmp_path / "plain.jsonl", range(20))
    write_rows(tmp_path / "chats.jsonl", [{"messages": chat(number), "answer": number} for number in range(5)])
    train = f"{{data_path: plain.jsonl, system_prompt_file: {project('system.txt', 'Be brief.')}}}"
    assert counts(check(train, "data.validation=chats.jsonl", "--offline"))["train", "plain"] == (
        15,
        {"in_validation": 5},
    )

    for split, size in {"fit": 20, "held": 5}.items():
        rows = [
            {"question": "Count", "answer": n, "extra_info": {"split": split, "index": size + n}} for n in range(size)
        ]
        write_rows(tmp_path / f"{split}.jsonl", rows)
    tools = "data.validation=held.jsonl", f"env.own.tools={USER_CODE}:Counter", "--offline"
    assert counts(check("fit.jsonl", *tools))["train", "fit"] == (15, {"in_validation": 5})


def test_a_prompt_file_that_builds_the_question_can_name_more_columns_and_moves_no_row(project, tmp_path):
    write_rows(tmp_path / "sums.jsonl", [{"a": n, "b": 2 * n, "unit": "kg", "answer": 3 * n} for n in range(200)])

    def held_out(template):
        train = f"{{data_path: sums.jsonl, split_validation_size: 20, prompt_file: {project('user.txt', template)}}}"
        recipe = load_recipe("smoke", [f"data.train={train}", "data.validation=null"])
        return set(prepare_datasets(recipe, {}, None, 4096).validation[0].column("line"))

    assert held_out("Add {a} and {b}.") == held_out("Add {a} and {b}, in {unit}.")


def test_check_marks_the_trained_tokens_of_the_first_row(cli, tmp_path):
    data = write_rows(tmp_path / "chats.jsonl", [{"messages": [*SOLVED, *SOLVED]}])
    command = ("check", "smoke-sft", f"data.train={data}", "data.train.env_name=math")
    shown = "<|user|>6 + 6?<|end|><|assistant|>⟦Six and six make twelve, I think.<|end|>⟧"
    done = cli(*command)
    assert "".join((shown * 2).split()) in "".join(done.out.split())
    assert "env_name has no effect in SFT" in done.out
    (context,) = cli(*command, "--json").json["first_rows"][0]["contexts"]
    assert [piece["trained"] for piece in context] == [False, True, False, True]
