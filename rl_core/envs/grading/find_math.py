"""Finds the final answer of a reply to a mathematical question."""

import re
from bisect import bisect_left

from rl_core.envs.grading.claims import (
    Claim,
    answer_parts,
    are_listed,
    find_boxes,
    is_correction,
    is_hedge,
    listed_with,
    words_in,
)
from rl_core.envs.grading.mentions import find_mentions, has_value
from rl_core.envs.grading.reply import answering_part

# Announces the answer: "the answer is", "**Final Answer:**", a heading "Answer", GSM8K's "####" on the last line.
STATEMENT = re.compile(
    r"""(?: \banswer[*"]{0,2}[ ]?(?:(?:is|would[ ]be|should[ ]be|must[ ]be)\b|[:=：])
          | \banswer[ ]to[ ][^.!?\n]{1,60}?[ ]is\b
          | \bfinal[ ]answer\b(?:[ ]is\b)?
          | \#\#\#\#(?=[^\n]{1,200}\Z)
          | 答案[是为：:]
        ) (?:[\s:]|\*\*)*+""",
    re.VERBOSE | re.IGNORECASE,
)
# Ends the phrase that a statement announces. The full stop of "a.m." does not.
_PHRASE_END = re.compile(r"(?<!\b[ap]\.m)[.!?](?:\s|$)|\n|,? (?:because|since|as|which|but|not)\b|$")
# A sentence, with the mark that ends it. The point of a decimal does not end one.
_SENTENCE = re.compile(r"(?:[^.!?\n]|[.!](?=\S))++[.!?]?")
# Sets a problem, unlike "Does that help?"
_PROBLEM = re.compile(
    r"""\b(?:what|how|which|when|where|who)\b(?!.{0,40}\b(?:help|else|assist)\b)""",
    re.IGNORECASE,
)
_INSTRUCTION = re.compile(r"(?:^\s*|, )(?:find|calculate|compute|determine|evaluate|simplify|solve)\b", re.IGNORECASE)
# Gives a result within an instruction: "Solve it to get 5", "Calculate the sum: 5".
_RESULT = re.compile(r"\b(?:get|gives?|obtain|is)\b|: ")
# Ends with the result of a calculation: "29 = 34".
_CALCULATION = re.compile(r"[\d)}] ?= ?\S+$")
# Denies or bounds the value that follows.
_DENIAL = re.compile(r"(?:\bnot|n['’]t|\bnever|\b(?:more|less|greater|fewer) than)(?: be| equal to| equal)?[ *$]*$")
# Restates a value in another unit: the "minutes, or" of "120 minutes, or 2 hours".
_CONVERSION = re.compile(r" ?(?P<unit>[a-z]+)?, or ")
# GSM8K's notes: <<9*2=18>>.
_CALCULATOR_NOTE = re.compile(r"<<[^<>\n]{1,80}>>")
# A value that begins a clause of its own: "18. 9 eggs were sold", "18, and 9 are left".
_CLAUSE_BREAK = re.compile(r"\.\s+|, and ")
_WORD_FOLLOWS = re.compile(r" [a-z]{2}")
_MAX_LISTED = 100


def find_answer(completion: str) -> list[str]:
    """Returns the final answer, read as mathematics and as words. Values that are offered together are one list."""
    text = _CALCULATOR_NOTE.sub("", answering_part(completion))
    boxes = find_boxes(text)
    if boxes is None:
        return []
    mentions = find_mentions(text, boxes)
    phrases = _stated_phrases(text, boxes)
    for phrase in reversed(phrases):
        if stated := _mentions_in(phrase, mentions):
            return _stated_answer(text, phrase, stated, mentions)
    if boxes:
        return _boxed_readings(text, boxes, mentions)
    words = phrases[-1].text if phrases else text
    results = _without_problems(text, [mention for mention in mentions if has_value(mention.text)])
    return [*_with_rivals(text, results, results[-1]), words] if results else [words]


def _stated_phrases(text: str, boxes: list[Claim]) -> list[Claim]:
    """Returns what each "the answer is" announces, or nothing if a box outranks them."""
    after_boxes = boxes[-1].end if boxes else 0
    statements = list(STATEMENT.finditer(text, after_boxes))
    if boxes and statements:
        lead_up = text[after_boxes : statements[-1].end()]
        if not is_correction(lead_up) and "final answer is" not in lead_up:
            return []
    return [_phrase_at(text, statement.end()) for statement in statements[-_MAX_LISTED:]]


def _stated_answer(text: str, phrase: Claim, stated: list[Claim], mentions: list[Claim]) -> list[str]:
    """Returns the value that begins the phrase, or else its last, preferring bold ones. Then the phrase itself."""
    bold = [mention for mention in stated if text.endswith("**", 0, mention.start)]
    is_calculation = stated[-1].text.startswith(("*", "+", "×", "="))  # "9 eggs * $2 = $18"
    is_sentence = bool(words_in(text[phrase.start : stated[0].start]))
    chosen = (bold or stated)[-1] if is_sentence or is_calculation else stated[0]
    answer = _with_rivals(text, mentions, chosen)
    return [*answer, phrase.text] if answer == [chosen.text] else answer


def _phrase_at(text: str, start: int) -> Claim:
    ending = _PHRASE_END.search(text, start, start + 1000)
    end = ending.start() if ending else start
    return Claim(start, end, text[start:end])


def _mentions_in(phrase: Claim, mentions: list[Claim]) -> list[Claim]:
    first = bisect_left(mentions, phrase.start, key=lambda mention: mention.start)
    last = bisect_left(mentions, phrase.end, key=lambda mention: mention.start)
    return mentions[first:last]


def _boxed_readings(text: str, boxes: list[Claim], mentions: list[Claim]) -> list[str]:
    """Returns the boxed answer. If the last boxes may be the parts of one answer, their list is a second reading."""
    answer = _boxed_answer(text, boxes, mentions)
    parts = answer_parts(text, boxes)
    if not parts:
        return answer
    only_boxes = ", ".join(listed_with(text, boxes, boxes[-1]))
    has_unboxed_rival = answer != [only_boxes]
    return answer if has_unboxed_rival else [*answer, ", ".join(parts)]


def _boxed_answer(text: str, boxes: list[Claim], mentions: list[Claim]) -> list[str]:
    """Returns the last box with its rivals: other boxes, and unboxed values that only an "or" parts from it."""
    last = boxes[-1]
    index = mentions.index(last)
    claims = set(boxes)
    for neighbour in mentions[max(0, index - 1) : index + 2]:
        gap = text[min(neighbour.end, last.end) : max(neighbour.start, last.start)]
        if words_in(gap) in (["or"], ["or", "maybe"], ["or", "perhaps"], ["or", "possibly"]):
            claims.add(neighbour)
    return _with_rivals(text, sorted(claims, key=lambda claim: claim.start), last)


def _without_problems(text: str, mentions: list[Claim]) -> list[Claim]:
    """Drops what a question mentions, and what leads up to a problem, unless it was calculated."""
    problem_end = 0
    asked: set[Claim] = set()
    for match in _SENTENCE.finditer(text):
        sentence = match[0]
        is_question = sentence.endswith("?") and not sentence.endswith((", right?", ", correct?"))
        is_instruction = _INSTRUCTION.search(sentence) and not _RESULT.search(sentence)
        if is_question:
            asked.update(_mentions_in(Claim(match.start(), match.end(), sentence), mentions))
        if is_instruction or (is_question and _PROBLEM.search(sentence)):
            problem_end = match.end()
    return [
        mention
        for mention in mentions
        if mention not in asked and (mention.start >= problem_end or _CALCULATION.search(mention.text[-80:]))
    ]


def _with_rivals(text: str, claims: list[Claim], chosen: Claim) -> list[str]:
    """Returns the chosen claim and those listed with it as one text, or nothing if the reply denies the claim."""
    if _DENIAL.search(text[max(0, chosen.start - 40) : chosen.start]) and not chosen.boxed:
        return []
    listed = listed_with(text, claims, chosen, _are_rivals)
    return [", ".join(listed)] if len(listed) <= _MAX_LISTED else []


def _are_rivals(text: str, earlier: Claim, later: Claim) -> bool:
    gap = text[earlier.end : later.start]
    if earlier.boxed and later.boxed:
        return are_listed(text, earlier, later)
    if _is_conversion(text, earlier, later):
        return False
    if _CLAUSE_BREAK.fullmatch(gap) and _WORD_FOLLOWS.match(text, later.end):
        return False
    is_next_step = "=" in later.text and _left_side(later) != _left_side(earlier)
    is_label = gap.strip(" *") == ":" or "####" in gap
    if is_label or (is_next_step and not is_hedge(gap) and words_in(gap) != ["and"]):
        return False
    return are_listed(text, earlier, later)


def _left_side(claim: Claim) -> str:
    return claim.text.partition("=")[0].strip()


def _is_conversion(text: str, earlier: Claim, later: Claim) -> bool:
    if not _CONVERSION.fullmatch(text, earlier.end, later.start):
        return False
    earlier_units = words_in(text[earlier.start : later.start])[:-1]
    later_units = words_in(text[later.start : later.end + 20])[:1]
    return bool(earlier_units and later_units) and earlier_units != later_units
