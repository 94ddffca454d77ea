"""Finds the letter that a reply chooses."""

import re

from rl_core.envs.grading.claims import Claim, are_listed, blank_out, find_boxes
from rl_core.envs.grading.reply import answering_part

# Bold, quotes, math delimiters and LaTeX wrappers.
_MARKUP = re.compile(r"\\(?:text|math)[a-z]*|\\(?:boxed|fbox|left|right)|\\[()\[\], ]|[*$`\"“”{}]|(?<!\w)_|_(?!\w)")
# A letter that is not part of a word, as it is in "I'm", "B-cell" and "C4".
_LETTER = r"(?<![\w'’])(?P<letter>[A-Z]|[a-z](?=[)\]]|[ ]*+\.?[ ]*+$))(?![\w+]|['’-]\w)"
# Announces a choice: "Answer: B", "the correct option is (B)", "I choose B".
_STATED_BEFORE = re.compile(
    rf"""(?i: (?<!wrong[ ])(?<!incorrect[ ])
              (?: \banswer (?!(?-i:[ ]\(?[A-Z]\)?[ ](?!because|since)[a-z]))     # not "Answer C confuses"
                  (?:[ ]to[ ](?:the|this)[ ]question)? (?:[ ]*+(?:is|(?:would|should|must)[ ]be)\b)?
                | \b(?:correct|right|best|final|true|my|the)[ ](?:option|choice|letter|statement) [ ]*+
                  (?:is\b|(?:would|should|must)[ ]be\b|:)
                | ^(?:option|choice)(?:[ ]selected)?: (?=\W{{1,8}}\w\W{{0,8}}\Z)
                | \bit(?:[ ]is|['’]s) (?=\W{{1,8}}\w\W{{0,8}}\Z)
                | \bI(?:[ ]would|[ ]will|['’]d|['’]ll)?[ ](?:choose|pick|select|go[ ]with)
                | 答案[是为]? )
              (?:\.(?=[ ]\w\Z))? [\s:：=>–—-]*+ (?:(?:therefore|thus|clearly|option|choice|letter)[ ]++)*+ )
         [(\[<'‘]?[ ]*+ {_LETTER}""",
    re.VERBOSE | re.MULTILINE,
)
# Confirms a choice: "B is correct", "(B) is the best answer".
_STATED_AFTER = re.compile(
    rf"(?<!\bif )(?<!whether ){_LETTER}[)\]]?[ ]++"
    r"is[ ](?:correct|the[ ](?:answer|(?:correct|right|best)[ ](?:answer|option|choice|one)))\b"
    r"(?! (?:only|in part|if|when)\b)"
)
# What shows that a letter is an article or a pronoun: "A tricky one", "I think".
_WORD_FOLLOWS = re.compile(r" (?!(?:because|since|as|and|or|but|which|given|due|for|so|is|with|based)\b)[a-z]")
_REJECTED = re.compile(r"[)\]]? +(?:is|was) (?:wrong|incorrect|not)\b")
# A box's content, if it is a choice: "B", "(B)", "B. Paris".
_BOXED = re.compile(r"\s*+(?:(?i:option|answer):?\s++)?\(?(?P<letter>[A-Za-z])(?:\s*+\Z|\s*+[).:])")
# A line that is a letter, or a letter with its option's text: "B", "(b)", "B) Paris".
_OPTION_LINE = re.compile(
    r"^[ #-]*+(?:Option[ ])?[(\[]?(?P<letter>[A-Za-z](?=[ ]*+[)\].:!]*+[ ]*+$)|[A-Z](?=[)\].:][ ]))", re.MULTILINE
)
# A second letter that follows the chosen one.
_SECOND_AFTER = re.compile(
    r"""[ )\]]*+ (?: [.,]?\s*+\(? (?:(?:[,/&;]|(?i:or|and|maybe|perhaps|possibly|option|alternatively
                         |another[ ]\w+[ ]is|it[ ](?:could|might|may)[ ](?:also[ ])?be)\b)\s*+)++
                     [(\[]? (?!I[ ][a-z]|A[ ](?!or|and)[a-z]) [A-Z] (?![\w'’-]|\)?[ ](?:is|are|was)\b)  # C or D
                   | \s*+ \(?[A-Z]\)? (?=[ ]*+(?:\n|\Z|\(?[A-Z]\b))                                     # C D
                   | (?!\.?[ ]?[Ee]ither) [^\n]{0,200}? \bor[ ]+(?:\([A-Za-z]\)|[A-Za-z]\))             # C) x or D) y
                 )""",
    re.VERBOSE,
)
# A second letter that comes before the chosen one: the "B or" of "B or C is correct".
_SECOND_BEFORE = re.compile(r"\b[A-Z]\b[ )\]]*+(?:,? ?(?:or|and)|/|,)[ (\[]*+\Z")
_LAST_USUAL_OPTION = "J"


def find_choice(completion: str) -> str | None:
    """Returns the last letter that the reply chooses, or None if it chooses none or offers several."""
    marked_up = answering_part(completion)
    boxes = find_boxes(marked_up)
    if boxes is None:
        return None
    text = blank_out(_MARKUP, marked_up)
    boxed = _boxed_letters(text, boxes)
    # Another letter in a box may be a symbol in the working, so it counts only if nothing else is chosen.
    usual = [claim for claim in boxed if "A" <= claim.text <= _LAST_USUAL_OPTION]
    claims = sorted({*usual, *_stated_letters(text)}, key=lambda claim: claim.start) or boxed or _lone_letter(text)
    if not claims or _is_hedged(text, claims):
        return None
    return claims[-1].text


def _claim(match: re.Match[str]) -> Claim:
    return Claim(match.start("letter"), match.end("letter"), match["letter"])


def _boxed_letters(text: str, boxes: list[Claim]) -> list[Claim]:
    matches = [_BOXED.match(text, box.start, box.end) for box in boxes]
    return [_claim(match) for match in matches if match]


def _stated_letters(text: str) -> list[Claim]:
    claims = [_claim(match) for pattern in (_STATED_BEFORE, _STATED_AFTER) for match in pattern.finditer(text)]
    return [
        claim
        for claim in claims
        if not (claim.text in "AI" and _WORD_FOLLOWS.match(text, claim.end)) and not _REJECTED.match(text, claim.end)
    ]


def _lone_letter(text: str) -> list[Claim]:
    """Returns the letter that begins the first or the last line, if no other line begins with one."""
    claims = [_claim(match) for match in _OPTION_LINE.finditer(text)]
    if len(claims) != 1 or ("\n" in text[: claims[0].start] and "\n" in text[claims[0].end :]):
        return []
    return claims


def _is_hedged(text: str, claims: list[Claim]) -> bool:
    last = claims[-1]
    if _SECOND_AFTER.match(text, last.end) or _SECOND_BEFORE.search(text[max(0, last.start - 40) : last.start]):
        return True
    if _continues_as_options(text, last):
        return True
    for index in range(len(claims) - 1, 0, -1):
        if not are_listed(text, claims[index - 1], claims[index]):
            return False
        if claims[index - 1].text != last.text:
            return True
    return False


def _continues_as_options(text: str, claim: Claim) -> bool:
    """Says whether the letter begins a list of options: "A. Paris B. Rome"."""
    following = chr(ord(claim.text) + 1)
    next_option = re.compile(rf"(?P<mark>[).:]) [^\n]{{1,200}}?\s\(?{re.escape(following)}(?P=mark) (?!is |are )")
    return bool(next_option.match(text, claim.end))
