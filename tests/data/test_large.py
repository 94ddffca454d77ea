"""The fast ways to prepare many rows give what the plain ways give."""

import os

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from rl_core.config.data import Dataset
from rl_core.config.environments import MathScoring
from rl_core.data.columns import Columns
from rl_core.data.prepare import prepare_datasets
from rl_core.errors import BadInput
from rl_core.run.plan import plan_run
from rl_core.system import forks
from tests.builders import recipe
from tests.running import write_rows

pytestmark = pytest.mark.filterwarnings("ignore:This process .* is multi-threaded")

NAMES = [
    "question",
    "Question",
    "prompt",
    "problem",
    "input",
    "instruction",
    "answer",
    "System",
    "tools",
    "id",
    "audio",
]
CELLS = ["Say 1", " ", "Total", "a.wav", '[{"role": "user", "content": "Hi"}]', " {x}", "<image:>", 7, None, ["a"]]


def outcome(read, row):
    try:
        return read(row)
    except BadInput as error:
        return str(error)


@settings(max_examples=200, derandomize=True, deadline=None)
@given(
    st.dictionaries(st.sampled_from(NAMES), st.sampled_from(CELLS), max_size=2), st.sampled_from(CELLS), st.booleans()
)
def test_a_plain_question_is_read_as_in_full(others, prompt, for_trl):
    columns = Columns(Dataset(data_path="rows"), MathScoring(), from_arrow=False, for_trl=for_trl, rules_version=2)
    row = {"query": prompt} | others
    assert outcome(columns.read, row) == outcome(columns.read_in_full, row)


@pytest.fixture
def prepare(tmp_path, monkeypatch):
    """Prepares rows in batches of four, on so many cores, with a cache of its own."""
    chat = plan_run(recipe()).chat
    monkeypatch.setattr(forks, "BATCH_ITEMS", 4)
    monkeypatch.setattr(forks, "BATCHES_ALONE", 1)

    def prepare(path, cores, *overrides):
        monkeypatch.setenv("WINNOW_HOME", str(tmp_path / str(cores)))
        monkeypatch.setattr(os, "sched_getaffinity", lambda _: range(cores))
        return prepare_datasets(recipe(f"data.train={path}", *overrides), {}, chat, 40)

    return prepare


@pytest.mark.parametrize("overrides", [[], ["sft={}"]])
def test_forks_give_the_rows_and_the_report_of_one_process(prepare, tmp_path, overrides):
    rows = [{"question": "Say " * (number % 13), "answer": number} for number in range(1, 50)]
    path = write_rows(tmp_path / "rows.jsonl", rows)
    alone, forked = (prepare(path, cores, *overrides) for cores in (1, 2))
    assert forked.reports == alone.reports
    assert set(forked.reports[0].left_out) == {"blank_prompt", "too_long"}
    assert forked.train[0].table.equals(alone.train[0].table)


@pytest.mark.parametrize("cores", [1, 2])
def test_the_first_error_in_the_file_is_the_one_reported(prepare, tmp_path, cores):
    path = write_rows(tmp_path / "rows.jsonl", [{"question": "Say 1", "answer": 1}] * 12 + [{"answer": 1}])
    path.write_text(path.read_text() + "{broken\n")
    with pytest.raises(BadInput, match="line 13: no prompt"):
        prepare(path, cores)


def test_later_batches_run_in_other_processes(prepare, monkeypatch):
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: range(2))
    first, *later = forks.map_batches(lambda batch: (os.getpid(), batch), range(10))
    assert first == (os.getpid(), [0, 1, 2, 3])
    assert [batch for _, batch in later] == [[4, 5, 6, 7], [8, 9]]
    assert os.getpid() not in dict(later)
