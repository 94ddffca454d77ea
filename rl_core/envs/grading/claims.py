"""The places where a reply gives a value, and whether a later one replaces an earlier one or stands beside it."""

import re
from collections.abc import Callable
from dataclasses import dataclass

_BOX = re.compile(r"\\(?:boxed|fbox|framebox)(?![A-Za-z])[ ]*")
# The argument of a box that has no braces: \boxed 5.
_BARE_ARGUMENT = re.compile(r"-?\w+(?:\.\d+)?")
# A brace, or an escaped character, which is matched so that \{ is passed over.
_BRACE = re.compile(r"\\.|[{}]", re.DOTALL)
_LATEX_COMMAND = re.compile(r"\\[A-Za-z]+")
_WORD = re.compile(r"[^\W\d_]{2,}")
_SENTENCE_BREAK = re.compile(r"[.!?]\s|\n")
_CORRECTION = re.compile(
    r"\b(?:wait|actually|no(?! [a-z])|wrong|mistake|error|incorrect|correction|corrected|instead|rather|sorry|oops)\b",
    re.IGNORECASE,
)
# Words that offer what follows as one more possibility.
_HEDGE = re.compile(
    r"""\b(?: or | maybe | perhaps | possibly | alternatively | otherwise | (?:could|might|may)[ ](?:also[ ])?be
            | guess | candidate | possibility | another )
        (?:[ ](?:the|answer|it|is|s|else|even|just|option))*$""",
    re.VERBOSE,
)
# What may tell the steps of a solution apart: "(b)", a number that is not a list's, a word, a sign, an arrow.
_LABEL_PART = re.compile(r"^ {0,8}\d+[.)] |\\[A-Za-z]+|(\([a-z]\)|\w+|[=+*/→⇒])", re.MULTILINE)
_ARROW = re.compile(r"\\(?:[Rr]ightarrow|implies|to|approx)\b")
_NAMING = re.compile(r"(?:[A-Za-z]\w* =)?")
# The "x =" that ends the text before a box, or that begins the box.
_NAME_BEFORE = re.compile(r"(?<![\w\\])([A-Za-z](?:_\w|_\{\w+\})?) ?=[ $]*\Z")
_NAME_INSIDE = re.compile(r" ?[A-Za-z](?:_\w|_\{\w+\})? ?=")
# Joins the parts of one answer. A LaTeX space is no comma.
_JOINER = re.compile(r"\b(?:and|while|whereas)\b|(?<!\\)[,;]")
# Shows that what follows is worked out from what came before.
_CONSEQUENCE = re.compile(
    r"""\b(?: so|then|thus|therefore|hence|consequently|finally|which|giving|leaving|because|since
            | step|total|altogether|sum|answer )\b
        | (?<![\^_{])\d | [+*→⇒] | \\(?:times|cdot|[Rr]ightarrow|implies)""",
    re.VERBOSE | re.IGNORECASE,
)
# The letter of a question's part, at the start of a line or after punctuation: "(b)", "b)", "Part (b)".
_PART_LETTER = re.compile(r"(?:^[ *]{0,4}\(?|(?:[.,;:$}] |\{|\band |\b[Pp]art )\*{0,2}\()([a-h])\)", re.MULTILINE)
_SINGULAR = {"are": "is", "were": "was", "have": "has"}
_LEAD_IN_LENGTH = 80
_MAX_HEDGE_LENGTH = 200
_MAX_BOXES = 200
_MAX_NESTED_LENGTH = 1000  # a longer box is not searched for boxes, which would take quadratic time


@dataclass(frozen=True)
class Claim:
    start: int
    end: int
    text: str
    boxed: bool = False


type _Test = Callable[[str, Claim, Claim], bool]


def find_boxes(text: str) -> list[Claim] | None:
    r"""Returns the innermost boxes, less empty ones such as a prompt's `\boxed{}`.

    Returns None if a box was cut off, or if there are too many.
    """
    if len(_BOX.findall(text)) > _MAX_BOXES:
        return None
    boxes = []
    position = 0
    while opening := _BOX.search(text, position):
        position = opening.end()
        if text.startswith("{", position):
            closing = closing_brace(text, position)
            if closing is None:
                return None
            content = text[position + 1 : closing]
            if len(content) > _MAX_NESTED_LENGTH or not _BOX.search(content):
                boxes.append(Claim(opening.start(), closing + 1, content, boxed=True))
                position = closing
        elif argument := _BARE_ARGUMENT.match(text, position):
            boxes.append(Claim(opening.start(), argument.end(), argument[0], boxed=True))
        elif position == len(text):
            return None
    return [box for box in boxes if box.text.strip()]


def closing_brace(text: str, opening: int) -> int | None:
    depth = 0
    for brace in _BRACE.finditer(text, opening):
        depth += {"{": 1, "}": -1}.get(brace[0], 0)
        if depth == 0:
            return brace.start()
    return None


def blank_out(pattern: re.Pattern[str], text: str) -> str:
    """Replaces each match by as many spaces, so that positions in the text stay the same."""
    return pattern.sub(lambda match: " " * len(match[0]), text)


def words_in(text: str) -> list[str]:
    """Returns the words of two letters or more, in lower case. LaTeX commands are not words."""
    return _WORD.findall(_LATEX_COMMAND.sub(" ", text).lower())


def is_correction(gap: str) -> bool:
    return bool(_CORRECTION.search(gap))


def is_hedge(gap: str) -> bool:
    """Says whether the text ends by offering another value. After longer working, "or" only restates a result."""
    return len(gap) <= _MAX_HEDGE_LENGTH and bool(_HEDGE.search(" ".join(words_in(gap))))


def are_listed(text: str, earlier: Claim, later: Claim) -> bool:
    """Says whether the text between two claims offers both, so that the later one does not replace the earlier."""
    gap = text[earlier.end : later.start]
    if is_hedge(gap):
        return True
    if is_correction(gap):
        return False
    before = text[max(0, earlier.start - _LEAD_IN_LENGTH) : earlier.start]
    lead_in = _SENTENCE_BREAK.split(before)[-1]
    words = words_in(gap)
    if "step" in words or words not in ([], ["and"], words_in(lead_in)):
        return False
    are_boxes = earlier.boxed and later.boxed
    return not are_boxes or words == ["and"] or "answer" in words or not _is_next_step(lead_in, earlier, gap, later)


def _is_next_step(lead_in: str, earlier: Claim, gap: str, later: Claim) -> bool:
    """Says whether the later box holds another quantity. Named values on one line are parts of one answer."""
    labels = [_label(lead_in, earlier), _label(gap, later)]
    are_names = "\n" not in gap and all(_NAMING.fullmatch(label) for label in labels)
    return not are_names and labels[1] not in ("", labels[0])


def listed_with(text: str, claims: list[Claim], chosen: Claim, are_rivals: _Test = are_listed) -> list[str]:
    """Returns the texts of the chosen claim and of those that are listed with it, without repeats."""
    listed = _run_around(text, claims, chosen, are_rivals)
    equations = _equations(text, listed) if len(listed) > 3 else []
    if _hold_several_solutions(equations):  # Two solutions may share a value.
        return equations
    return list(dict.fromkeys(claim.text for claim in listed))


def answer_parts(text: str, boxes: list[Claim]) -> list[str]:
    r"""Returns the last boxes if each holds a part of one answer, as in `\boxed{5} goats and \boxed{8} ducks`.

    Returns nothing if the last box stands alone, or only in a plain list.
    """
    first = len(boxes) - 1
    is_plain_list = True
    while first > 0:
        if not are_listed(text, boxes[first - 1], boxes[first]):
            if not _is_next_part(text, boxes, first):
                break
            is_plain_list = False
        first -= 1
    parts = [box.text for box in boxes[first:]]
    if is_plain_list or len(set(parts)) == 1:
        return []
    return _equations(text, boxes[first:]) or parts


def _is_next_part(text: str, boxes: list[Claim], index: int) -> bool:
    """Says whether a box and the one before it are lettered parts, or stand in like clauses of one sentence."""
    earlier = boxes[index - 1]
    before = text[boxes[index - 2].end if index > 1 else 0 : earlier.start]
    gap = text[earlier.end : boxes[index].start]
    if any(chr(ord(letter) - 1) in _PART_LETTER.findall(before) for letter in set(_PART_LETTER.findall(gap))):
        return True
    if len(gap) > _LEAD_IN_LENGTH or _SENTENCE_BREAK.search(gap) or _CONSEQUENCE.search(gap) or is_correction(gap):
        return False
    joiners = list(_JOINER.finditer(gap))
    if not joiners:
        return False
    verb = _last_word(gap[joiners[-1].end() :])
    if not verb:
        return True
    ends_with_comma = index == len(boxes) - 1 and joiners[-1][0] == ","  # "If n is 3, the area is 9"
    return not ends_with_comma and verb == _last_word(before[-_LEAD_IN_LENGTH:])


def _last_word(text: str) -> str:
    word = "".join(words_in(text)[-1:])
    return _SINGULAR.get(word, word)


def _equations(text: str, claims: list[Claim]) -> list[str]:
    r"""Returns the values of `x = \boxed{1}, y = \boxed{2}` with their names, or nothing unless each has one."""
    equations = []
    for claim in claims:
        if _NAME_INSIDE.match(claim.text):
            equations.append(claim.text.strip())
        elif name := _NAME_BEFORE.search(text, max(0, claim.start - 20), claim.start):
            equations.append(f"{name[1]} = {claim.text}")
        else:
            return []
    return equations


def _hold_several_solutions(equations: list[str]) -> bool:
    names = {equation.partition("=")[0].strip() for equation in equations}
    return 1 < len(names) <= len(equations) / 2


def _run_around(text: str, claims: list[Claim], chosen: Claim, are_rivals: _Test) -> list[Claim]:
    first = claims.index(chosen)
    last = first
    while first > 0 and are_rivals(text, claims[first - 1], claims[first]):
        first -= 1
    while last + 1 < len(claims) and are_rivals(text, claims[last], claims[last + 1]):
        last += 1
    return claims[first : last + 1]


def _label(lead_in: str, box: Claim) -> str:
    r"""Returns what a box is said to be: the `x + y =` of `x + y = \boxed{7}` and of `\boxed{x + y = 7}`."""
    left, sign, _ = box.text.partition("=")
    label = _ARROW.sub("=", lead_in + (left + sign if sign else ""))
    return " ".join(filter(None, _LABEL_PART.findall(label)))
