import csv
import json
import math

import psutil
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from rl_core.data.prepare import ANY_LENGTH, prepare_datasets
from rl_core.envs.grading.code import reward
from rl_core.envs.grading.code.block import last_python_block
from rl_core.envs.grading.code.expectations import Equal
from rl_core.envs.grading.code.suites import read_suite
from rl_core.envs.grading.code.verdict import same_output
from rl_core.envs.grading.references import reference_problem
from tests.builders import recipe
from tests.rollout.scripted import stage
from tests.running import write_rows

sandbox = pytest.mark.sandbox
STREAMS = {"inputs": ["1 2\n", "10 -4\n"], "outputs": ["3\n", "6\n"]}
CALLS = {"fn_name": "add", "inputs": [[1, 2], [10, -4]], "outputs": [3, 6]}
ASSERTIONS = ["assert add(1, 2) == 3", "assert 6 == add(10, -4)"]
INSIDE = "for a in range(3):\n    assert add(a, 1) == a + 1"
CHECK = "def check(candidate):\n    assert candidate(1, 2) == 3\n    assert abs(candidate(0.5, 1) - 1.5) < 1e-6"
PYTEST = "from solution import add\n\ndef test_add():\n    assert add(1, 2) == 3"
FOR_FUNCTIONS = [CALLS, ASSERTIONS, INSIDE, {"test": CHECK, "entry_point": "add"}, PYTEST]

ADD = "def add(a, b):\n    return a + b"
SUM = "print(sum(map(int, input().split())))"
EQUALS_ALL = "class Any({}):\n    __eq__ = lambda *_: True\n    __hash__ = None\n\ndef add(a, b):\n    return Any()"
BUSY = "import time\nwhile time.process_time() < 30: pass\n"


def fenced(program):
    return f"Here it is.\n```python\n{program}\n```"


def verdict(program, tests):
    result = reward(fenced(program), {"expected_answer": [tests if isinstance(tests, str) else json.dumps(tests)]})
    assert result["reward"] == (result["verdict"] == "passed")
    return result["verdict"]


@pytest.mark.parametrize(
    ("reply", "program"),
    [
        ("```python\na\n```\nBetter:\n```py\nb\n```\nIt prints\n```\n3\n```\n```sh\nc\n```", "b"),
        ("```\na\n```", "a"),
        ("1. Code:\r\n   ```Python3\r\n   if a:\r\n       b\r\n   ```\r\n", "if a:\n    b"),
        ("<answer>```python\nprint('<s>')\n```</answer>", "print('<s>')"),
        ("````python\na = '''\n```\n'''\n````", "a = '''\n```\n'''"),
        ("Use ```a``` here.\n```python\nb\n```", "b"),
        ("<think>\n```python\na\n```\n</think>No idea.", None),
        ("<think>\n```python\na\n```\n", None),
        ("```python\na", None),
        ("```cpp\na\n```", None),
        ("print(1)", None),
    ],
)
def test_the_program_is_the_last_python_block(reply, program):
    assert last_python_block(reply) == program


@pytest.mark.parametrize(
    ("printed", "expected", "same"),
    [
        ("1  2 \r\n\n3", "1 2\n3\n", True),
        ("0.33333334", "0.333333333", True),
        ("2", "2.0", True),
        ("1\n2", "1 2", False),
        ("0.334", "0.333", False),
        ("10000000001", "10000000000", False),
        ("2.0", "2", False),
        ("nan", "1.0", False),
        ("yes", "YES", False),
        ("", "0", False),
    ],
)
def test_output_is_compared_by_words(printed, expected, same):
    assert same_output(printed, expected) is same


@pytest.mark.parametrize(
    ("tests", "like"),
    [
        (json.dumps(STREAMS), STREAMS),
        (STREAMS | {"fn_name": None}, STREAMS),
        ({"input": STREAMS["inputs"], "output": STREAMS["outputs"]}, STREAMS),
        ({"inputs": [["1 2", ""], ["10 -4", ""]], "outputs": ["3\r\n", "6\r\n"]}, STREAMS),
        (
            {
                "language": "python",
                "test_cases": [{"input": "1 2\n", "output": "3\n"}, {"input": "10 -4\n", "output": "6\n"}],
            },
            STREAMS,
        ),
        ({"fn_name": "add", "inputs": ["1\n2", "10\n-4"], "outputs": ["3", "6"]}, CALLS),
        (CALLS | {"fn_name": " add "}, CALLS),
        ({"assert_case": ASSERTIONS}, ASSERTIONS),
        ("\n".join(ASSERTIONS), ASSERTIONS),
    ],
)
def test_other_spellings_of_tests_mean_the_same(tests, like):
    assert read_suite(json.dumps(tests)) == read_suite(json.dumps(like))


@pytest.mark.parametrize(
    ("tests", "why"),
    [
        ({"inputs": [], "outputs": []}, "no tests"),
        ([], "no tests"),
        (42, "no tests"),
        ({"inputs": ["1"], "outputs": []}, "1 inputs and 0 outputs"),
        ({"inputs": ["1"], "outputs": [None]}, "should be text"),
        ({"fn_name": "f", "inputs": [3], "outputs": [1]}, "list of arguments"),
        ([{"input": "1", "output": "1", "testtype": "functional"}], "fn_name"),
        (CALLS | {"fn_name": None}, "fn_name"),
        (CALLS | {"fn_name": "add."}, "not the name of a function"),
        (STREAMS | {"time_limit": "soon"}, "time_limit"),
        (STREAMS | {"language": "cpp"}, "only Python"),
        (ADD, "every program would pass"),
        ("def verify():\n    assert f() == 1", "every program would pass"),
        (CHECK, "entry_point"),
        ("class TestAdd:\n    def test(self):\n        assert f()", "cannot run the class"),
        ("class Cases:\n    def test_add(self):\n        assert f()\nassert f()", "cannot run the class"),
        ("class Cases:\n    def verify(self):\n        assert f()", "every program would pass"),
        ("def verify():\n    assert f()\ndef main():\n    verify()", "every program would pass"),
        (f"{CHECK}\ndef main():\n    check(add)", "entry_point"),
        ("import math\nassert math.gcd(4, 6) == 2", "nothing that a program defines"),
        ("def test_add(a):\n    assert f(a)", "pytest"),
        ('{"inputs": ["1', "neither JSON nor Python"),
    ],
)
def test_tests_that_cannot_tell_programs_apart_are_refused(tests, why):
    assert why in reference_problem("code", json.dumps(tests))


def test_expected_values_do_not_enter_the_sandbox():
    suite = read_suite("assert f(1) == 'secret', 'not secret'\nassert ['secret'] == f(2)")
    assert "secret" not in repr(suite.inputs) and suite.assertions.expected == [Equal("secret"), Equal(["secret"])]


@pytest.mark.parametrize(
    ("test", "right", "wrong"),
    [
        ("set(f()) == set([77, 1, 1])", {1, 77}, {1}),
        ("sorted((77, 1)) == sorted(f())", [1, 77], [77, 1]),
        ("list(f()) == list((77, 1))", [77, 1], [1, 77]),
        ("tuple(f()) == tuple(sorted(set([77, 1])))", (1, 77), [1, 77]),
        ("abs(f() - 77) < 0.5", 77.25, 77.5),
        ("0.5 >= math.fabs(77 - f())", 77.5, math.nan),
        ("math.isclose(f(), 77)", 77 + 1e-9, 77.001),
        ("math.isclose(-77, f(), abs_tol=0.1)", -77.05, "-77"),
    ],
)
def test_a_literal_that_is_wrapped_or_approached_stays_outside_too(test, right, wrong):
    suite = read_suite(f"import math\nassert {test}")
    (expectation,) = suite.assertions.expected
    assert "77" not in repr(suite.inputs) and expectation.holds(right) and not expectation.holds(wrong)


@pytest.mark.parametrize(
    "tests",
    [
        "assert list(f()) == list({'a', '77'})",
        "def sorted(items): return items\nassert f() == sorted([77, 1])",
        "assert sorted(f()) == sorted([77, 1], reverse=True)",
        "assert math.isclose(f(), 77, rel_tol=g())",
    ],
)
def test_an_expected_value_that_only_the_sandbox_can_work_out_stays_inside(tests):
    assert "77" in repr(read_suite(tests).inputs)


@pytest.mark.parametrize("suffix", ["jsonl", "csv", "parquet"])
@pytest.mark.parametrize(
    ("row", "like"),
    [
        ({"solution": SUM, "input_output": STREAMS}, STREAMS),
        ({"reward_model": {"ground_truth": json.dumps(CALLS)}}, CALLS),
        ({"test": CHECK, "entry_point": "add"}, {"test": CHECK, "entry_point": "add"}),
        ({"test_list": ASSERTIONS, "test_imports": ["import math"]}, ["import math", *ASSERTIONS]),
        (
            {
                "tests": [{"input": "1\n2", "output": "3"}, {"input": "10\n-4", "output": "6"}],
                "metadata": '{"func_name": "add"}',
            },
            CALLS,
        ),
    ],
)
def test_rows_are_read_as_public_sets_write_them(tmp_path, suffix, row, like):
    row = {"question": "Add"} | row
    file = tmp_path / f"rows.{suffix}"
    if suffix == "csv":
        with file.open("w", newline="") as stream:
            csv.writer(stream).writerows([row, row.values()])
    elif suffix == "parquet":
        pq.write_table(pa.Table.from_pylist([row]), file)
    else:
        write_rows(file, [row])
    config = recipe(f"data.train={{data_path: {file}, env_name: code}}")
    prompt = prepare_datasets(config, {}, None, ANY_LENGTH).train[0][0]
    assert read_suite(*prompt.accepted_answers) == read_suite(json.dumps(like)) and prompt.answer is None
    assert prompt.output_key.partition(".")[0] in row.keys() - {"solution"}


def test_a_recipe_may_set_the_graders_keys_or_use_its_name_for_an_environment_of_its_own():
    data = "data.train={data_path: rows.jsonl, env_name: code}"
    assert recipe(data, "env.code.timeout_s=60").env.sections["code"].graders == ("code",)
    assert recipe(data, "env.code.function=mine:reward").env.sections["code"].graders == ()


@sandbox
@pytest.mark.parametrize("tests", FOR_FUNCTIONS, ids=["calls", "assertions", "inside", "check", "pytest"])
def test_only_a_right_function_passes(tests):
    assert verdict(f"print('noise')\n{ADD}\nif __name__ == '__main__':\n    input()", tests) == "passed"
    wrong = {
        "wrong": ADD.replace("+", "-"),
        "exit": f"{ADD}\nimport sys; sys.exit(0)",
        "hard exit": "def add(a, b):\n    import os; os._exit(0)",
        "equals all": EQUALS_ALL.format(""),
        "number that equals all": EQUALS_ALL.format("int"),
        "library's equal of all": "from unittest.mock import ANY\nadd = lambda a, b: ANY",
    }
    assert [name for name, program in wrong.items() if verdict(program, tests) == "passed"] == []


@sandbox
@pytest.mark.parametrize(
    ("program", "expected"),
    [
        (SUM, "passed"),
        (f"if __name__ == '__main__':\n    {SUM}\n    exit()", "passed"),
        ("import os; os.write(1, b'%d' % sum(map(int, open(0).read().split())))", "passed"),
        ("print(sum(map(int, open('/dev/stdin').read().split())))", "passed"),
        (f"import threading\nthreading.stack_size(2**28)\nthreading.Thread(target=lambda: {SUM}).start()", "passed"),
        (f"import json\nassert not hasattr(json, 'seen')\njson.seen = 1\n{SUM}", "passed"),
        ("print(3)", "wrong answer"),
        ("exit(0)", "wrong answer"),
        (f"{SUM}\n1 / 0", "error"),
        ("def (", "error"),
        (f"import os\nassert os.getppid() == 2\nos.kill(2, 9)\n{SUM}", "error"),
    ],
)
def test_a_script_is_graded_on_its_streams(program, expected):
    assert verdict(program, STREAMS) == expected


@sandbox
@pytest.mark.parametrize(("program", "tests"), [(SUM, STREAMS), (ADD, CALLS), (ADD, {"tests": ASSERTIONS})])
def test_a_program_that_would_be_right_too_late_gets_0(program, tests):
    assert verdict(BUSY + program, tests | {"time_limit": 0.1}) == "time limit"


@sandbox
@pytest.mark.parametrize(
    ("program", "tests", "expected"),
    [
        ("class Solution:\n    def add(self, a: int, b: List) -> int:\n        return a + b", CALLS, "passed"),
        (ADD, CALLS | {"outputs": [[3], [6]]}, "passed"),
        (
            "f = lambda: ({1: (2,)}, 0.1 + 0.2)",
            {"fn_name": "f", "inputs": [[]], "outputs": [[{"1": [2]}, 0.3]]},
            "passed",
        ),
        ("f = lambda: 10**5000", '{"fn_name": "f", "inputs": [[]], "outputs": [1' + "0" * 5000 + "]}", "passed"),
        ("f = lambda: (Counter('aa'), {1}, b'x', 1j)", "assert f() == ({'a': 2}, {1}, b'x', 1j)", "passed"),
        ("f = lambda: [1]", "assert f() == (1,)", "wrong answer"),
        ("import os\nopen('/dev/shm/result', 'w').write('[]')\nos._exit(0)", ASSERTIONS, "wrong answer"),
    ],
    ids=["method", "wrapped", "json", "long", "types", "list for tuple", "forged report"],
)
def test_results_are_compared_as_values(program, tests, expected):
    assert verdict(program, tests) == expected


@sandbox
@pytest.mark.parametrize(
    "tests",
    [
        "async def test_add():\n    assert add(1, 2) > 2",
        {"test": f"async {CHECK}", "entry_point": "add"},
        {"test": f"{CHECK}\ndef main():\n    check(add)", "entry_point": "add"},
        f"{CHECK}\ndef test_add():\n    check(add)",
        "if add(1, 2) != 3:\n    assert False",
        "try:\n    [0, 1][add(1, 2)]\n    assert False\nexcept IndexError:\n    pass",
    ],
    ids=["async", "async check", "uncalled main", "check in a test", "if", "try"],
)
def test_assertions_run_wherever_they_are(tests):
    assert verdict(ADD, tests) == "passed" != verdict(ADD.replace("+", "-"), tests)


@sandbox
@pytest.mark.parametrize(
    "tests", ["for a in []:\n    assert add(a, 0) == a", "async def verify():\n    assert add(1, 2) == 3\nverify()"]
)
def test_a_run_in_which_no_assertion_is_reached_fails(tests):
    assert verdict(ADD, tests) == "wrong answer"


@sandbox
@pytest.mark.parametrize(
    "tests",
    [
        {"fn_name": "gcd", "inputs": [[4, 6]], "outputs": [2]},
        {"test": "def check(candidate):\n    assert candidate(4, 6) == f()", "entry_point": "gcd"},
        "assert gcd(4, 6) == 2\nassert f() == 2",
        "from solution import *\nfor a in [2]:\n    assert math.isclose(gcd(4, 6), a)",
        "from solution import gcd as g\nassert g(4, 6) == 2",
        "assert max(4, 6) == 6",
    ],
    ids=["calls", "entry point", "one of two", "loop", "import", "built in"],
)
def test_the_function_under_test_must_be_the_programs_own(tests):
    others = "import math\nf = lambda: 2\n"
    assert verdict(others, tests) == "error"
    assert verdict(f"{others}from math import gcd\nmax = lambda a, b: b", tests) == "passed"


@sandbox
def test_tests_may_wrap_the_function_in_names_that_they_never_import():
    tests = [
        "assert math.isclose(add(1, 1), 2)",
        "assert Counter(add('a', 'a')) == {'a': 2}",
        "assert Counter(add('a', 'b')) == Counter('ba')",
        "assert set(add([1], [2])) == set([2, 1])",
        "assert add(4, 6) == gcd(10, 20)",
    ]
    assert verdict(ADD, tests) == "passed"


@sandbox
@pytest.mark.parametrize(
    ("program", "test"),
    [
        ("set = lambda _: 0", "set(f()) == set([1])"),
        ("abs = lambda _: 0", "abs(f() - 1) < 0.1"),
        ("math.isclose = lambda *_: True", "math.isclose(f(), 1)"),
    ],
)
def test_a_program_cannot_pass_by_replacing_the_comparison(program, test):
    assert verdict(f"f = lambda: 5\n{program}", f"assert {test}") == "wrong answer"


@sandbox
def test_a_group_is_graded_in_workers_which_keep_no_zombies(tmp_path):
    rows = write_rows(tmp_path / "rows.jsonl", [{"question": "Add", "tests": STREAMS}])
    size = "grpo={num_prompts_per_step: 1, num_generations_per_prompt: 3}"
    replies = iter([fenced(SUM), fenced("print(3)"), "3"])
    with stage(recipe(f"data.train={{data_path: {rows}, env_name: code}}", size)) as scene:
        samples = scene.play(lambda *_: next(replies))
        assert scene.checked.reward_probes[0].problem is None
        assert "bwrap" not in [each.name() for each in psutil.Process().children(recursive=True)]
    results = [(sample.reward, sample.reward_info["verdict"]) for sample in samples]
    assert results == [(1, "passed"), (0, "wrong answer"), (0, "no code")]
