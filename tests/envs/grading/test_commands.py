"""Runs the `math` grader through `winnow check`, which scores the first row of each dataset."""

import json

import pytest

from tests.running import write_rows

GOATS = r"There are \boxed{5} goats and \boxed{8} ducks."
SOLUTIONS = r"x=1, y=2 \text{ or } x=3, y=4"
AS_REPLIES = ["<answer> 9 </answer>", "4 + 5 = 9.\nThe answer is: 9", "4 + 5 = 9\n#### 9\nThe answer is: 9"]
CASES = [
    *((reference, r"\boxed{9}", 1) for reference in AS_REPLIES),
    (GOATS, r"\boxed{7} goats and \boxed{8} ducks", 0),
    (GOATS, r"\boxed{8}", 0),
    (GOATS, r"\boxed{5, 8}", 1),
    (SOLUTIONS, r"\boxed{x=1, y=4 \text{ or } x=3, y=2}", 0),
    (SOLUTIONS, r"\boxed{(1,2),(3,4)}", 1),
    (r"\\frac{2}{7}", r"\boxed{\frac{2}{7}}", 1),
    (r"\{2, 6\}", r"\boxed{\{2, 6, 2\}}", 1),
    ("2<g(t)<5", r"\boxed{(2,5)}", 1),
    ("23500", r"\boxed{23 {, }500}", 1),
]
CHAT = [{"role": "user", "content": "Add"}, {"role": "assistant", "content": "<think>4 + 5</think>The answer is 9."}]
# `check` scores only the reference itself, so this reward has the grader read a reply from the row.
REWARD = """
from rl_core.envs.grading import math

def reward(completion, row):
    return math.reward(row["reply"], {"expected_answer": row.get("answer") or row["messages"][-1]["content"]})
"""


@pytest.fixture
def check(cli, tmp_path):
    def check(datasets, *overrides):
        paths = [write_rows(tmp_path / f"rows{number}.jsonl", rows) for number, rows in enumerate(datasets)]
        train = json.dumps([{"data_path": str(path)} for path in paths])
        recipe = tmp_path / "recipe.yaml"
        recipe.write_text(f"policy: {{model_name: 'builtin:tiny'}}\ndata: {{train: {train}}}\n")
        return cli("check", recipe, "grpo.num_prompts_per_step=1", *overrides, "--offline", "--json").json

    return check


def test_replies_get_their_rewards(check, tmp_path):
    (tmp_path / "own.py").write_text(REWARD)
    datasets = [[{"question": "Add", "answer": reference, "reply": reply}] for reference, reply, _ in CASES]
    datasets.append([{"messages": CHAT, "reply": r"\boxed{9}"}])
    result = check(datasets, f"env.own.function={tmp_path}/own.py:reward")
    assert "error" not in result
    assert [example["reward"] for example in result["examples"]] == [*(reward for _, _, reward in CASES), 1]


def test_the_built_in_grader_accepts_these_references_and_passes_each_for_itself(check):
    references = dict.fromkeys(reference for reference, _, _ in CASES)
    result = check([[{"question": "Add", "answer": reference}] for reference in references] + [[{"messages": CHAT}]])
    assert {example["reward"] for example in result["examples"]} == {1}


def test_prose_that_marks_no_answer_is_refused_with_its_line(check):
    rows = [{"question": "Add", "answer": "9"}, {"question": "Count", "answer": "She has 9 eggs left."}]
    assert "line 2: The reference 'She has 9 eggs left.' is prose" in check([rows])["error"]
