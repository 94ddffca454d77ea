from contextlib import closing

import pytest

from rl_core import BadInput
from rl_core.cluster.event_loop import EventLoop
from rl_core.run.preflight import preflight
from tests.builders import recipe
from tests.running import UNRELIABLE, write_rows

pytestmark = pytest.mark.slow

FUNCTION = "import json, os, re, time\ndef reward(completion, row):\n    {}\n"
TOOLS = "class Tools:\n  def __init__(self, row): {}\n  def act(self): pass\n  def reward(self, completion): {}\n"


@pytest.fixture
def check(tmp_path):
    def check(*overrides, function=None, tools=None, rows=None):
        rows = rows or [{"question": f"Say {n} after 'Verdict='", "answer": str(n)} for n in range(30)]
        settings = [f"data.train={write_rows(tmp_path / 'rows.jsonl', rows)}", "grpo.num_prompts_per_step=1"]
        if function or tools:
            code = tmp_path / "code_under_test.py"
            code.write_text(FUNCTION.format(function) if function else TOOLS.format(*tools))
            settings.append(f"env.own.function={code}:reward" if function else f"env.own.tools={code}:Tools")
        with closing(EventLoop()) as loop:
            return preflight(recipe(*settings, *overrides), loop, tmp_path, model=False)

    return check


@pytest.mark.parametrize(
    ("function", "cause"),
    [
        ("return completion.strip() == row['anwser']", "KeyError: 'anwser'"),
        ("return re.search('<answer>(.*)</answer>', completion)[1] == row['anwser']", "KeyError: 'anwser'"),
        ("raise ValueError('no rubric')", "ValueError: no rubric"),
        ("return completion", "expected a number"),
        ("os._exit(1)", "the worker process died"),
    ],
)
def test_a_reward_that_raises_on_every_row_is_refused(check, function, cause):
    with pytest.raises(BadInput, match=rf"env.own raises on every row of rows .*\(20\). On rows:1: {cause}"):
        check(function=function)


@pytest.mark.parametrize(
    "function",
    [
        "raise RuntimeError('no verdict') from ConnectionRefusedError()",
        "time.sleep(600)",
        "assert int(row['answer']) > 20; return 1",
        "assert '</think>' in completion; return 1",
        "assert 'Verdict=' in completion; return 1",
        "return re.search('SCORE (.)', completion).group(1) == row['answer']",
        "return json.loads(completion)['move'] == row['answer']",
    ],
)
def test_a_reward_that_may_work_in_the_run_gets_a_warning(check, function):
    (probe,) = check("env.own.timeout_s=3", function=function).reward_probes
    assert probe.problem.startswith("env.own failed on the reference answer of rows:1")


def test_the_unreliable_reward_is_accepted(check):
    assert "the grader is down" in check(UNRELIABLE).reward_probes[0].problem


def test_rows_without_a_reference_are_tried_with_a_reply_that_is_not_empty(check):
    rows = [{"question": "Write a poem"}]
    (probe,) = check(function="return 1 / len(completion)", rows=rows).reward_probes
    assert (probe.reward, probe.problem) == (None, None)
    with pytest.raises(BadInput, match="NameError"):
        check(function="return judge(completion) if completion else 0", rows=rows)


def test_a_set_that_lacks_a_column_is_refused_for_validation_and_warned_of_if_another_trains(check, tmp_path):
    other = write_rows(tmp_path / "other.jsonl", [{"question": "Say one", "target": "1"}])
    function = "return completion == row['answer']"
    with pytest.raises(BadInput, match=r"raises on every row of other.*KeyError"):
        check(f"data.validation={other}", function=function)
    warnings = check(f"data.train=[{other}, {tmp_path}/rows.jsonl]", function=function).warnings
    assert any("raises on every row of other" in warning and "KeyError" in warning for warning in warnings)


@pytest.mark.parametrize("tools", [("int(row['question'])", "return 1"), ("self.row = row", "return self.row['goal']")])
def test_a_tool_class_that_cannot_work_is_refused(check, tools):
    with pytest.raises(BadInput, match="raises on every row"):
        check(tools=tools)


def test_a_tool_class_whose_reward_needs_a_call_first_gets_a_warning(check):
    assert "AttributeError" in check(tools=("pass", "return self.submitted")).reward_probes[0].problem


def test_a_reference_that_can_never_match_is_refused_with_its_line(check):
    rows = [{"question": "Pick", "answer": answer} for answer in ("A", "(B)", ["C", "2"])]
    with pytest.raises(BadInput, match=r"rows.jsonl, line 3: The reference '2' is a number"):
        check("data.default.env_name=multiple_choice", rows=rows)


def test_a_refusal_hides_credentials(check, monkeypatch):
    monkeypatch.setenv("GRADER_TOKEN", "hunter2-hunter2")
    with pytest.raises(BadInput, match=r"ValueError: \*\*\*\."):
        check(function="raise ValueError(os.environ['GRADER_TOKEN'])")
