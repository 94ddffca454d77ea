"""Reads the tables of cases.md."""

import re
from pathlib import Path

from rl_core.envs.grading import dapo_math, math, multiple_choice

PAGE = Path(__file__).with_name("cases.md").read_text()
GRADERS = {"math": math, "multiple_choice": multiple_choice, "dapo_math": dapo_math}


def rows_under(header, text):
    tables = re.findall(rf"^{re.escape(header)}\n.*\n((?:\|.*\n)+)", text, re.MULTILINE)
    lines = "".join(tables).splitlines()
    return [[unescape(cell) for cell in re.split(r"(?<!\\)\|", line)[1:-1]] for line in lines]


def unescape(cell):
    return cell.strip().strip("`").replace("\\|", "|").replace("⏎", "\n")


def examples():
    for grader in GRADERS:
        section = PAGE.split(f"\n## `{grader}`\n")[1].split("\n## ")[0]
        for row in rows_under("| Reference | Reply | Reward |", section):
            yield grader, *row
