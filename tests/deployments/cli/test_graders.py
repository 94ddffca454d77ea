"""The tables of tests/envs/grading/cases.md, through `winnow eval` and `winnow check`."""

import json
import re

import pytest

from rl_core.envs.grading.references import reference_problem
from tests.envs.grading.tables import GRADERS, PAGE, examples, rows_under
from tests.running import write_rows

SOLVED = {"role": "assistant", "content": "<think>4 + 5</think>The answer is 9."}


def cases():
    """Yields a grader, a reference, a reply and its reward. A reference that is a message ends its row's chat."""
    yield from (case for case in examples() if not reference_problem(*case[:2]))
    for reference, answer in [*rows_under("| Reference | Is read as |", PAGE), (SOLVED, "9")]:
        yield "math", reference, f"\\boxed{{{answer}}}", "1"
        yield "math", reference, "\\boxed{8}", "0"


@pytest.mark.slow
def test_each_reply_gets_the_reward_in_the_table(evaluated, tmp_path):
    def number_in(prompt):
        return int(re.search(r"Case (\d+)", prompt)[1])

    table = list(cases())
    rows = {grader: [] for grader in GRADERS}
    for number, (grader, reference, _, _) in enumerate(table):
        chat = [{"role": "user", "content": f"Case {number}"}]
        rows[grader].append(
            {"messages": [*chat, SOLVED]} if reference is SOLVED else {"messages": chat, "answer": reference}
        )
    sets = [{"data_path": str(write_rows(tmp_path / f"{name}.jsonl", rows[name])), "env_name": name} for name in rows]
    settings = "env.dapo_math.function=dapo_math", "data.train.env_name=math", "policy.generation.max_new_tokens=300"
    replies = evaluated(
        lambda prompt, _: table[number_in(prompt)][2], "smoke", f"data.validation={json.dumps(sets)}", *settings
    )
    rewards = {number_in(reply["prompt"]): reply["reward"] for reply in replies}
    assert len(table) > 350
    assert [case for number, case in enumerate(table) if rewards.get(number) != int(case[3])] == []


@pytest.mark.parametrize(("grader", "reference", "why"), rows_under("| Grader | Reference | Why |", PAGE))
def test_a_reference_that_can_never_match_is_refused_with_its_line(cli, tmp_path, grader, reference, why):
    rows = [{"question": "First?", "answer": "A"}, {"question": "Second?", "answer": reference}]
    train = f"data.train={{data_path: {write_rows(tmp_path / 'rows.jsonl', rows)}, env_name: {grader}}}"
    done = cli("check", "smoke", train, "data.validation=null", "--offline", "--json")
    assert done.status == 2 and "line 2: The reference" in done.json["error"] and why in done.json["error"]
