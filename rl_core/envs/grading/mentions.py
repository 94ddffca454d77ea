"""Finds the mathematics in prose: boxes, LaTeX between delimiters, and bare runs of numbers and signs."""

import re

from rl_core.envs.grading.claims import Claim, blank_out
from rl_core.envs.grading.units import KNOWN_UNIT

_MASK = "\0"
_DELIMITED = r"""
    \$\$ (?P<display>[^$]{1,2000}+) \$\$
  | \\\[ (?P<bracketed>(?:(?!\\[\[\]])[\s\S]){1,2000}+) \\\]
  | \\\( (?P<parenthesised>(?:(?!\\[()])[\s\S]){1,2000}+) \\\)
  | (?<![\\\d]) \$ (?!\d[\d,.]*+[ ]+[A-Za-z]{2})      # not the dollar sign of "$5 each"
    (?P<inline>(?:\\.|[^$\n\\]){1,2000}+) \$ (?!\d)
"""
# One piece of a bare run.
_PIECE = r"""
    \d+ (?:\.\d+)? (?:[A-Za-z]{1,3}(?![A-Za-z]))?     # 12, 1.5, 2xy, 5km
  | (?<![\w.]) \.\d+
  | (?<=\d):(?=\d)
  | \\(?:text|mathrm|mbox)\{[^{}]{0,80}\}
  | \\[A-Za-z]+ | \\[$%{},;!\\]
  | [$€£¥₹] (?=[ ]?[-−.\d])
  | [-/](?!(?!sqrt)[A-Za-z]{3})                       # not in "18-year" or "15/hour"
  | [+−–*×·÷^_=≈<>≤≥≠±√π∞∪%°(){}\[\]&²³¼-¾⅐-⅞⁰-⁻]
  | (?<=\d)!(?=[ ]?[-+*/=)])                          # a factorial; elsewhere "!" ends a sentence
  | \b(?:sqrt|pi|sin|cos|tan|ln|log)\b
  | (?<![A-Za-z'’]) [A-Za-z] (?=[ ]?[-+−*/^_=<>≤≥)}](?![A-Za-z]{2})|\()   # a variable before a sign
  | (?:(?<=[-+−*/^_=<>≤≥({}])|(?<=[-+−*/=<>≤≥][ ])) [A-Za-z] (?![A-Za-z'’])  # a variable after a sign
"""
# What may stand in a run, but not begin it.
_CONTINUATION = r"""
    , (?=[ ]?[-−(\\$]?[\d\\])
  | (?:x|plus|minus|times|over|divided[ ]by|multiplied[ ]by) (?=[ ]\d)
  | (?:hundred|thousand|million|billion|trillion|squared|cubed|factorial)\b
"""
_MENTION = re.compile(
    rf"""{_DELIMITED}
    | (?<![A-Za-z]) (?P<bare> (?:{_PIECE}) (?:[ \u00a0\u2009\u202f]?(?:{_PIECE}|{_CONTINUATION}))*+
                              (?:[ ](?:[ap]\.m\.|{KNOWN_UNIT})(?:\^\d|[²³])?(?![\w'’-]))? )""",
    re.VERBOSE,
)
# Markup that would pass for signs: bold, and a bullet.
_MARKUP = re.compile(r"(?<!\d)\*\*|\*\*(?!\d)|^[ ]{0,8}[-*•][ ](?=\S)", re.MULTILINE)
_ITEM_NUMBER = re.compile(r"^[ ]{0,8}\d{1,2}[.)][ ](?=\S)", re.MULTILINE)
_HAS_VALUE = re.compile(r"[\dπ∞¼-¾⅐-⅞]|\\(?:pi|infty|frac|sqrt|emptyset)|[A-Za-z] ?[+=^] ?[A-Za-z]")
# The brackets and signs that the prose around a run leaves at its end, as in "18 (".
_LOOSE_END = " ([{*_"
# A remark in brackets after a value: "18 (9 + 9)", or "18 (3" where words follow.
_REMARK = re.compile(r"(?<=[\d%]) \((?:[^()]*\)?)$")


def find_mentions(text: str, boxes: list[Claim]) -> list[Claim]:
    """Returns the boxes and all other mathematics in order. A formula that holds a box is represented by the box."""
    masked = blank_out(_MARKUP, _mask(text, boxes))
    if "\n" in text:  # on a reply's only line, "18. That is all" begins with the answer
        masked = blank_out(_ITEM_NUMBER, masked)
    mentions = list(boxes)
    for match in _MENTION.finditer(masked):
        content = match[match.lastgroup or 0]
        if _MASK in content:
            continue
        if match["bare"] is None:
            mentions.append(Claim(match.start(), match.end(), content))
        elif has_value(content):
            content = _without_prose(content)
            mentions.append(Claim(match.start(), match.start() + len(content), content))
    return sorted(mentions, key=lambda mention: mention.start)


def has_value(text: str) -> bool:
    """Says whether the text is more than a name or a sign."""
    return bool(_HAS_VALUE.search(text))


def _mask(text: str, boxes: list[Claim]) -> str:
    parts = []
    position = 0
    for box in boxes:
        parts += [text[position : box.start], _MASK * (box.end - box.start)]
        position = box.end
    return "".join(parts) + text[position:]


def _without_prose(run: str) -> str:
    run = _REMARK.sub("", run).rstrip(_LOOSE_END).removesuffix(" -")
    opened = run.count("(") + run.count("[")
    closed = run.count(")") + run.count("]")
    if opened > closed:
        return run.lstrip("([")
    return run.rstrip(")]") if closed > opened else run
