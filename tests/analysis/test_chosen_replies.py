"""A dataset of the replies that a query chooses from a run."""

import csv
import json
import shutil

import pytest

from rl_core.analysis.chosen_replies import with_chosen_replies
from rl_core.analysis.query import query
from rl_core.config.loading import BUNDLED, load_recipe
from rl_core.data.sources import replies_file
from rl_core.errors import BadInput
from rl_core.store.folder import RunFolder
from tests.running import ledger_text, rows, weights

WHOLE = "FROM samples WHERE finish_reason = 'stop'"
RIGHT = f"SELECT id {WHOLE} AND completion LIKE '%' || reference"
PAIRS = f"""SELECT arg_max(id, reward) AS chosen, arg_min(id, reward) AS rejected {WHOLE}
    GROUP BY group_id HAVING max(reward) > min(reward)"""


def choosing(run, sql):
    return [f"data.train.run={run.path}", f"data.train.query={json.dumps(sql)}", "data.validation=null"]


def written(run, sql, *overrides):
    (dataset,) = with_chosen_replies(load_recipe("smoke-sft", [*choosing(run, sql), *overrides])).data.train
    return [json.loads(line) for line in replies_file(dataset).read_text().splitlines()]


def test_the_rows_are_the_chosen_replies_in_the_ledgers_order(gamed_run):
    questions = list(csv.DictReader((BUNDLED / "data/digits-train.csv").read_text().splitlines()))
    expected = [
        {
            "prompt": [{"role": "user", "content": questions[int(row["prompt_id"].partition(":")[2]) - 2]["question"]}],
            "completion": [{"role": "assistant", "content": row["completion"]}],
            "sample_ids": [row["id"]],
        }
        for row in rows(gamed_run)
        if not row["truncated"] and row["completion"].endswith(row["reference"])
    ]
    assert written(gamed_run, f"{RIGHT} ORDER BY random()") == expected != []


def test_two_ids_make_a_pair(gamed_run):
    replies = {row["id"]: row["completion"] for row in rows(gamed_run)}
    pairs = written(gamed_run, PAIRS)
    assert len(pairs) == len(query([gamed_run], PAIRS)) > 0
    for pair in pairs:
        assert [pair[side][0]["content"] for side in ("chosen", "rejected")] == [replies[n] for n in pair["sample_ids"]]


@pytest.mark.parametrize(
    ("sql", "more", "cause"),
    [
        ("SELECT completion FROM samples", [], "one column `id`"),
        ("SELECT id FROM samples WHERE false", [], "chooses no sample"),
        ("SELECT 'x' AS id", [], "no id in the table samples"),
        ("SELECT id FROM validation", [], "no id in the table samples"),
        ("SELECT id FROM samples", [], "no whole reply"),
        (
            f"SELECT arg_min(id, reference) AS chosen, arg_max(id, reference) AS rejected {WHOLE}",
            [],
            "different prompts",
        ),
        (RIGHT, ["data.train.revision=0123abcd"], "now chooses other replies"),
        (RIGHT, ["data.train.query=null"], "go together"),
    ],
)
def test_a_bad_choice_is_refused(gamed_run, sql, more, cause):
    with pytest.raises(BadInput, match=cause):
        written(gamed_run, sql, *more)


@pytest.mark.slow
def test_sft_trains_on_the_replies_and_resumes_on_them_when_their_run_is_gone(train, gamed_run, tmp_path):
    source = RunFolder(shutil.copytree(gamed_run.path, tmp_path / "source"))
    settings = [*choosing(source, RIGHT), "policy.train_global_batch_size=4", "checkpointing.enabled=true"]
    unbroken = train(*settings, "sft.max_num_steps=2", recipe="smoke-sft")
    run = train(*settings, "sft.max_num_steps=1", recipe="smoke-sft")
    chosen = {(row["prompt"], row["completion"]) for row in query([source], RIGHT.replace("id", "*")).to_pylist()}
    trained = {tuple(row.values()) for row in query([unbroken], "SELECT prompt, completion FROM samples").to_pylist()}
    assert trained and trained <= chosen

    shutil.rmtree(source.path)
    resumed = train("sft.max_num_steps=2", resume=run)
    assert resumed.path == run.path
    assert (ledger_text(resumed), weights(resumed)) == (ledger_text(unbroken), weights(unbroken))


@pytest.mark.verify
def test_dpo_trains_on_the_pairs(train, gamed_run):
    run = train(
        *choosing(gamed_run, PAIRS),
        "data.train.split_validation_size=0",
        "dpo.max_num_steps=1",
        "policy.train_global_batch_size=4",
        recipe="smoke-dpo",
    )
    assert {row["preferred"] for row in rows(run)} == {True, False}
