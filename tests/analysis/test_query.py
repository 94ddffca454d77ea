"""SQL over runs, from the command line and from Python."""

import shutil
from dataclasses import replace

import pytest

from benchmarks.synthetic import PLANTED_PHRASE, synthetic_run
from rl_core import BadInput, open_run
from rl_core.analysis.query import query
from rl_core.chat.texts import stored_parser, texts_of
from rl_core.store.folder import RunFolder
from rl_core.store.ledger import samples_of
from rl_core.system.files import hash_content
from tests.builders import HOSTILE, sample, with_samples
from tests.running import rows
from tests.store.test_formats import FORMATS, unpack


def test_the_tables_hold_the_ledger_the_validations_and_the_journal(cli, gamed_run):
    sql = "SELECT id, reward, reward_parts.accuracy, advantage FROM samples WHERE step = 2 ORDER BY row"
    assert cli("query", gamed_run.path, sql, "--json").json == {
        "columns": ["id", "reward", "accuracy", "advantage"],
        "rows": [
            {"id": row["id"], "reward": row["reward"]}
            | {"accuracy": row["reward_parts"]["accuracy"], "advantage": row["advantages"][0]}
            for row in rows(gamed_run, 2)
        ],
    }
    agreement = """SELECT step, accuracy = "validation/accuracy" AS agrees FROM metrics
        JOIN (SELECT step, avg(correct::INT) AS accuracy FROM validation GROUP BY step) USING (step) ORDER BY step"""
    assert open_run(gamed_run.path).query(agreement).to_pydict() == {"step": [0, 2], "agrees": [True, True]}


def test_stored_text_is_what_the_tokens_decode_to_and_the_reference_is_the_rows(gamed_run):
    parser = stored_parser(gamed_run.tokenizer)
    for ledger in (gamed_run.ledger, gamed_run.validation):
        for one in samples_of(ledger.table(2)):
            texts = texts_of(one.token_ids.tolist(), one.turns, parser)
            assert (one.prompt, one.completion) == (texts.prompt, texts.completion)
            assert one.reference.isdigit() and one.reference in one.prompt


@pytest.mark.slow
def test_a_file_without_text_gives_the_same_answers(gamed_run, tmp_path):
    run = RunFolder(shutil.copytree(gamed_run.path, tmp_path / "it's [a] run*", ignore=shutil.ignore_patterns("final")))
    for ledger in (run.ledger, run.validation):
        ledger._write(2, ledger.table(2).drop_columns(["prompt", "completion", "reference"]))
    for table in ("samples", "validation"):
        sql = f"SELECT prompt, completion, reference FROM {table} WHERE completion LIKE '%um%' ORDER BY step, row"
        assert query([run], sql).to_pylist() == query([gamed_run], sql).to_pylist() != []


def test_runs_of_every_release_are_queried_together(cli, gamed_run, tmp_path):
    old = [unpack(archive, tmp_path / archive.name) for archive in sorted(FORMATS.glob("*.tar.xz"))]
    sql = """SELECT run, sum(length) AS tokens, count(*) FILTER (regexp_matches(prompt, '[a-z]+ [0-9]')) AS decoded,
        count(reward_parts.brevity) AS with_parts FROM samples GROUP BY run"""
    found = cli("query", *(run.path for run in [*old, gamed_run, gamed_run]), sql, "--json").json["rows"]
    assert {row.pop("run"): row for row in found} == {
        run.manifest.run_id: {
            "tokens": sum(row["length"] for row in rows(run)),
            "decoded": len(rows(run)),
            "with_parts": len(rows(run)) * (run is gamed_run),
        }
        for run in [*old, gamed_run]
    }


def test_parts_that_differ_between_steps_are_merged_and_a_run_without_steps_is_empty(gamed_run, tmp_path):
    run = with_samples(gamed_run, tmp_path, [sample(reward_parts={"a": 1.0})])
    run.validation.write_samples(0, [sample(reward_parts={"a": 1.0})])
    run.validation.write_samples(2, [sample(reward_parts={"b-c": 2.0})])
    parts = query([run], "SELECT reward_parts.* FROM validation ORDER BY step").to_pylist()
    assert parts == [{"a": 1.0, "b-c": None}, {"a": None, "b-c": 2.0}]
    for ledger in (run.ledger, run.validation):
        shutil.rmtree(ledger.folder)
    run.journal.path.unlink()
    for sql in ("SELECT completion, fate FROM samples", "FROM validation", "FROM metrics", "FROM regraded"):
        assert len(query([run], sql)) == 0


@pytest.mark.parametrize(
    "sql",
    [
        "COPY (SELECT 1) TO '{ledger}' (FORMAT parquet, USE_TMP_FILE false)",
        "SELECT 1; COPY (SELECT 1) TO '{other}'",
        "FROM enable_profiling(save_location = '{ledger}')",
        "SELECT (SELECT 1 FROM query('FROM enable_logging()'))",
        "DESCRIBE FROM read_text('{other}')",
        "FROM '{other}'",
        "ATTACH '{other}.db'",
        "LOAD json",
        "SET enable_external_access = true",
        "DROP VIEW samples",
        "",
    ],
)
def test_a_query_can_only_read_the_tables(gamed_run, tmp_path, sql):
    other = tmp_path / "other.csv"
    other.write_text("a\n1\n")
    before = hash_content(gamed_run.ledger.folder), hash_content(tmp_path)
    with pytest.raises(BadInput, match=r"only reads|cannot call|Permission Error"):
        query([gamed_run], sql.format(ledger=gamed_run.ledger.path(1), other=other))
    assert (hash_content(gamed_run.ledger.folder), hash_content(tmp_path)) == before


@pytest.mark.parametrize(
    ("sql", "cause"),
    [
        ("SELECT rewad FROM samples", '"reward"'),
        ("SELEC 1", "syntax error"),
        ("SELECT id, id FROM samples", "several columns the name id"),
        ("SELECT CASE WHEN range > 900000 THEN error('late') END FROM range(1000000) WHERE range % 300 = 0", "late"),
    ],
)
def test_a_bad_query_leaves_only_its_error(cli, gamed_run, sql, cause):
    done = cli("query", gamed_run.path, sql, "--json")
    assert done.status == 2 and cause in done.json["error"]


def test_people_get_the_first_rows_as_plain_text(cli, gamed_run, tmp_path):
    run = with_samples(gamed_run, tmp_path, [replace(sample(), prompt="", completion=HOSTILE)] * 3)
    said = cli("query", run.path, "SELECT completion FROM samples", "--limit", 2).out
    assert said.count("[bold]x[/bold]\\x1b[2J") == 2 and "the first 2 rows" in said
    assert "seq_logprob_error_fired" in cli("query", run.path, "FROM samples LIMIT 1").out


def test_a_long_reference_is_cut_visibly(gamed_run, tmp_path):
    run = with_samples(gamed_run, tmp_path, [sample(reference="\ud800" + "x" * 10_000)])
    assert query([run], "SELECT reference FROM samples")[0].to_pylist() == ["?" + "x" * 3999 + "…"]


@pytest.mark.slow
def test_the_benchmarks_run_has_the_text_of_its_tokens(tmp_path):
    run = synthetic_run(tmp_path / "run", 400, step_size=160)
    sql = f"SELECT prompt, completion FROM samples WHERE contains(completion, '{PLANTED_PHRASE}') ORDER BY step, row"
    stored = query([run], sql).to_pylist()
    for step in run.ledger.steps():
        run.ledger._write(step, run.ledger.table(step).drop_columns(["prompt", "completion"]))
    assert query([run], sql).to_pylist() == stored != []
    assert len(rows(run)) == 400
