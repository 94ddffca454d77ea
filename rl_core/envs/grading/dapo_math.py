"""DAPO's reward: 1 if the last `Answer:` line equals the reference as text. docs/rewards.md has the rules.

Both are first normalised by the steps that the Minerva paper lists (Lewkowycz et al., 2022). The tables of those
steps nearly equal those of verl's `math_dapo.py` (Apache-2.0; Bytedance, EleutherAI and Hugging Face). See NOTICE.
"""

import re
from collections.abc import Mapping
from typing import Any

from rl_core.envs.grading.references import accepted_answers

_TAIL_CHARACTERS = 300
_ANSWER_LINE = re.compile(r"answer\s*:\s*([^\n]+)", re.IGNORECASE)
# The order of both lists matters, because each step sees the result of those before it.
_RESPELLINGS = {
    "an ": "",
    "a ": "",
    ".$": "$",
    "\\$": "",
    "\\ ": "",
    " ": "",
    "mbox": "text",
    ",\\text{and}": ",",
    "\\text{and}": ",",
    "\\text{m}": "\\text{}",
}
_UNITS = (
    "square ways integers dollars mph inches hours km units \\ldots sue points feet minutes digits cents degrees cm gm "
    "pounds meters meals edges students childrentickets multiples"
)
_MARKUP = r"""\text{s} \text{.} \text{}^2 \text{}^3 \text{} \mathrm{th} ^\circ ^{\circ} \; ,\! {,} " \dots"""
_WRAPPERS = (r"\\text\{(.*?)\}", r"\\textbf\{(.*?)\}", r"\\overline\{(.*?)\}", r"\\boxed\{(.*)\}")


def reward(completion: str, row: Mapping[str, Any]) -> float:
    lines = _ANSWER_LINE.findall(completion[-_TAIL_CHARACTERS:])
    if not lines:
        return 0.0
    return float(_normalise(lines[-1]) in map(_normalise, accepted_answers(row)))


def _normalise(answer: str) -> str:
    text = answer.rpartition("=")[2]
    for old, new in _RESPELLINGS.items():
        text = text.replace(old, new)
    for removed in (*_UNITS.split(), *_MARKUP.split()):
        text = text.replace(removed, "")
    if formula := re.search(r"\$(.*?)\$", text):
        text = formula[1]
    for wrapper in _WRAPPERS:
        text = re.sub(wrapper, r"\1", text)
    text = re.sub(r"frac([^{])(.)", r"frac{\1}{\2}", text)
    text = re.sub(r"sqrt([^{])", r"sqrt{\1}", text).replace("$", "")
    without_commas = text.replace(",", "")
    return (without_commas if without_commas.isdigit() else text).strip()
