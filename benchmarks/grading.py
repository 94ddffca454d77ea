"""How many replies a second the built-in graders score."""

import random
import time
from collections.abc import Callable, Mapping
from typing import Any

from rl_core.envs.grading import math, multiple_choice

_COUNT = 500
_WORKING = "First we take {a} boxes of {b} pens, so $n = {a} \\times {b}$. Then we check the result once more.\n" * 5
# References and their right answers, as in the MATH data set. <a> and <b> stand for numbers.
_SYMBOLIC = [
    (r"\frac{<a>}{<b>}", r"\dfrac{<a>}{<b>}"),
    (r"<a>\sqrt{<b>}", r"\sqrt{<b>} \cdot <a>"),
    (r"\frac{<a>\pi}{<b>}", r"\frac{<a>}{<b>}\pi"),
    (r"x^2 + <a>x + <b>", r"<b> + x(x + <a>)"),
    (r"(<a>, -<b>)", r"\left( <a>, -<b> \right)"),
    (r"<a> + <b>i", r"<b>i + <a>"),
    (r"(-\infty, <a>] \cup (<b>, \infty)", r"(<b>,\infty) \cup (-\infty,<a>]"),
    (r"y = <a>x + <b>", r"y = <b> + <a>x"),
]


def grading() -> dict[str, float]:
    """Returns replies a second of CPU time for each kind of reply. Half of the replies are right."""
    return {
        kind: _rate(multiple_choice.reward if kind == "choice" else math.reward, _replies(kind))
        for kind in ("short", "worked", "symbolic", "choice")
    }


def _replies(kind: str) -> list[tuple[str, str]]:
    draw = random.Random(0)
    return [
        _example(kind, draw.randrange(2, 500), draw.randrange(500, 999), error=index % 2) for index in range(_COUNT)
    ]


def _example(kind: str, a: int, b: int, error: int) -> tuple[str, str]:
    """Returns a reference and a reply, which is wrong if `error` is 1."""
    working = _WORKING.format(a=a, b=b)
    if kind == "short":
        return str(a + b), f"{a} + {b} = {a + b + error}."
    if kind == "worked":
        return str(a * b), f"{working}The answer is {a * b + error:,}."
    if kind == "choice":
        return "B", f"{working}Answer: {'BC'[error]}"
    reference, answer = _SYMBOLIC[b % len(_SYMBOLIC)]
    return _fill(reference, a, b), f"{working}So it is $\\boxed{{{_fill(answer, a + error, b)}}}$."


def _fill(template: str, a: int, b: int) -> str:
    return template.replace("<a>", str(a)).replace("<b>", str(b))


def _rate(reward: Callable[[str, Mapping[str, Any]], float], replies: list[tuple[str, str]]) -> float:
    began = time.process_time()
    for reference, reply in replies:
        reward(reply, {"expected_answer": reference})
    return len(replies) / (time.process_time() - began)
