"""Rewrites an answer so that spellings that differ only in typography become the same text."""

import re
import unicodedata

from rl_core.envs.grading.claims import closing_brace

MAX_ANSWER_LENGTH = 1000
"""A longer answer is neither normalised nor parsed."""

GREEK = {
    letter: name.capitalize() if letter.isupper() else name
    for letter in "αβγδεζηθκλμνξρστφχψωΓΔΘΛΦΨΩ"
    for name in [unicodedata.name(letter).split()[-1].lower().replace("lamda", "lambda")]
}
"""The Greek letters that stand for variables, with their names in LaTeX."""

_CHARACTERS = str.maketrans(
    {
        **dict.fromkeys("−–—‐", "-"),
        **dict.fromkeys("×·⋅∗", "*"),
        **dict.fromkeys("÷⁄", "/"),
        **dict.fromkeys('`"“”\u200b', ""),
        "~": " ",
        "º": "°",
        "≈": "=",
        **{letter: f"\\{name} " for letter, name in GREEK.items()},
        "π": r"\pi ",
        "∞": r"\infty ",
        "∪": r"\cup ",
        "∈": r"\in ",
        "∅": r"\{\}",
    }
)
# In \frac{1}{2} m and \pi h the letter is a variable, because LaTeX would have a unit in \text{}.
# After a power of ten it is a unit.
_SPACE_BEFORE_VARIABLE = re.compile(r"(10\^\{-?\d+\} )|(?:(?<=\d\})|(?<=\\pi)) (?=[ghmsJKLNVW]\b)")
# Units that would pass for variables without their markup: 5 \text{ A}, 5\,\Omega, 5\,\mu\text{m}.
_MARKED_UNIT = re.compile(
    r"(?<=[\d}])(?:\\?[ ,;~]){0,3}(?:\\(?:text|mathrm)\{[ ~]?([ACFMT])\}|\\(Omega)|\\mu ?\\(?:text|mathrm)\{(\w)\})$"
)
_SUPERSCRIPT = re.compile(r"[⁰¹²³⁴-⁹⁺⁻]+")
_VULGAR_FRACTION = re.compile(r"[¼-¾⅐-⅞]")
# A command that changes only how its argument looks.
_WRAPPER = re.compile(
    r"\\(?:text(?:bf|it|rm|sf|tt|normal)?|math(?:rm|bf|it|sf)|mbox|operatorname|boldsymbol|bm|emph|underline"
    r"|boxed|fbox)\s*(?=\{)"
)
_SYNONYMS = {
    **dict.fromkeys(["dfrac", "tfrac", "cfrac"], r"\frac"),
    **dict.fromkeys(["dbinom", "tbinom"], r"\binom"),
    **dict.fromkeys(["times", "cdot", "ast"], "*"),
    **dict.fromkeys(["le", "leq", "leqslant"], "≤"),
    **dict.fromkeys(["ge", "geq", "geqslant"], "≥"),
    **dict.fromkeys(["ne", "neq"], "≠"),
    **dict.fromkeys(["dots", "cdots", "ldots"], "..."),
    **dict.fromkeys(["emptyset", "varnothing"], r"\{\}"),
    **dict.fromkeys(["vert", "lvert", "rvert", "mid"], "|"),
    **dict.fromkeys(["left", "right", "big", "Big", "bigl", "bigr", "Bigl", "Bigr", "displaystyle"], ""),
    **dict.fromkeys(["bf", "rm", "large", "Large", "huge", "Huge", "textstyle"], ""),
    **dict.fromkeys(["quad", "qquad"], " "),
    **{f"var{name}": f"\\{name}" for name in ("epsilon", "theta", "phi")},
    **dict.fromkeys(["euro", "pounds", "textdollar"], ""),
    "approx": "=",
    "circ": "°",
    "degree": "°",
    "div": "/",
    "lt": "<",
    "gt": ">",
    "pm": "±",
    "mp": "∓",
    "langle": "(",
    "rangle": ")",
    "lbrace": r"\{",
    "rbrace": r"\}",
}
# A command, or an escaped character. Matching both keeps a matrix's \\ from being read as the start of a command.
_COMMAND = re.compile(r"\\([A-Za-z]+|.)", re.DOTALL)
_ESCAPES = {**dict.fromkeys("()[]$!", ""), **dict.fromkeys(",;: ", " "), "%": "%"}
_REWRITES = [
    (re.compile(pattern), replacement)
    for pattern, replacement in [
        (r"[$€£¥₹]", ""),  # currency signs and math delimiters
        (r"(?<=[\w)])\*\*(?=[\d(-])", "^"),  # Python's power
        (r"\*\*|__", ""),  # bold
        (r"\s+", " "),
        (r"\\(?:begin|end)\{(?:align|equation)[a-z*]*\}|(?:\\\\ ?)?&(?= ?=)", ""),  # a chain of equations
        (r"\^ ?(?:°|\{ ?° ?\})", "°"),
        (r"\b([ap])\.m\b\.?", r"\1m"),
        (r"\b([AP])\.?M\b\.?", r"\1M"),
        (r"√ ?(\d+(?:\.\d+)?)", r"\\sqrt{\1}"),
        (r"√", r"\\sqrt "),
        (r"\\(?:phantom|color|textcolor|hspace)\{[^{}]*\}|(?<=\\\\)\[\d+(?:pt|mm|ex)\]", ""),  # spacing and colour
        (r"(?<=\d)\^\{ ?(st|nd|rd|th)\}", r"\1"),
        (r"(?<=\d)\{,\}(?=\d)", "."),  # a decimal comma
        (r"^(?:[a-z] ?\\in ?)?\\mathbb ?\{R\}$", r"(-\\infty, \\infty)"),
        (r"^\\\{ ?([a-z]) ?[|:]([^,]*\1[^,]*)\\\}$", r"\2"),  # the condition that defines a set
        (r"(?<= )!=", "≠"),
        (r"<=", "≤"),
        (r">=", "≥"),
        (r"\+ ?(?=\\infty)", ""),
        (r"(?i)\binfinity\b", r"\\infty"),
        (r"(?:\{|^)([^{}]+)\\over\b([^{}]+)(?:\}|$)", r"\\frac{\1}{\2}"),
        (r"(?:\{|^)([^{}]+)\\choose\b([^{}]+)(?:\}|$)", r"\\binom{\1}{\2}"),
        (r"\\frac ?(\d) ?(\d)", r"\\frac{\1}{\2}"),
        (r"\\frac ?(\d) ?\{", r"\\frac{\1}{"),
        (r"(\\frac ?\{[^{}]*\}) ?(\d)", r"\1{\2}"),
        (r"(?<=\{) | (?=\})", ""),  # a space just inside a brace
        (r"^[ *=]+|(?<!\.\.)[ .,;*]+$", ""),  # italics, a leading "=", and the sentence's punctuation
        (r"^(?i:(?:the )?(?:final )?answer(?: is:?|:)) ", ""),
        (r"^(?i:about|approximately|roughly|exactly) ", ""),
    ]
]
# LaTeX's thousands separators: 1{,}200, 1,\!200 and 1\,200. LaTeX ignores the spaces in and around them.
_LATEX_THOUSANDS = re.compile(r"(?<=\d) ?(?:\{ ?, ?\}(?: ?\\!)?|\\text\{,\}|, ?\\!|\\,) ?(?=\d{3}(?!\d))")
# The backslashes of a command that was escaped once or twice too often: \\frac, \\%.
_DOUBLED = re.compile(r"(?<!\\)(?:\\\\){1,2}(?=[A-Za-z]{2}|[{}()%$,;!\]]|\[(?!\d+[a-z]{2}\]))")
_ENVIRONMENT = re.compile(r"(?<!\\)\\begin")
_BACKSLASHES = re.compile(r"\\+")
# What follows the end of a matrix's row, unlike the name of a command.
_NEXT_ROW = re.compile(r"[-\s\d]|[A-Za-z](?![A-Za-z])")
# What text comparison ignores: spaces, except between digits, and the braces around one character.
_INSIGNIFICANT = re.compile(r"(?<!\d) | (?!\d)|\{(?=\w\})|(?<=\{\w)\}")
# The zero in 09:15 or 01/05/2024.
_LEADING_ZERO = re.compile(r"^0(?=\d[:/])|(?<=/)0(?=\d/)")
# A sign that makes text a formula, in which N and n differ.
_FORMULA_SIGN = re.compile(r"[\\^_+=]|\d[A-Za-z]\b")


def normalise(answer: str) -> str:
    text = answer.strip()
    if len(text) > MAX_ANSWER_LENGTH:
        return text
    text = _undouble(text)
    text = _SPACE_BEFORE_VARIABLE.sub(lambda space: space[1] or "*", text)
    text = _MARKED_UNIT.sub(lambda unit: f" unit{unit[unit.lastindex or 0]}", text)
    text = _SUPERSCRIPT.sub(r"^{\g<0>}", text)
    text = _VULGAR_FRACTION.sub(r" \g<0>", text)
    text = unicodedata.normalize("NFKC", text.translate(_CHARACTERS)).translate(_CHARACTERS)
    text = _LATEX_THOUSANDS.sub("", text)
    text = _unwrap(text)
    text = _COMMAND.sub(_respell_command, text)
    for pattern, replacement in _REWRITES:
        text = pattern.sub(replacement, text)
    return text.strip()


def text_key(text: str) -> str:
    """Returns what two normalised answers must share to be equal as text."""
    text = _LEADING_ZERO.sub("", _INSIGNIFICANT.sub("", text))
    return text if _FORMULA_SIGN.search(text) else text.casefold()


def _undouble(text: str) -> str:
    r"""Turns `\\frac` into `\frac`. The `\\` that ends a matrix's row is kept."""
    if "\\\\" not in text or _ENVIRONMENT.search(text):
        return text
    width = min(map(len, _DOUBLED.findall(text)), default=0)
    if not width:
        return text
    has_plain_row_ends = "\\begin" in text and "\\" * (2 * width) not in text

    def shorten(run: re.Match[str]) -> str:
        count, rest = divmod(len(run[0]), width)
        ends_row = has_plain_row_ends and _NEXT_ROW.match(text, run.end())
        return run[0] if rest or ends_row else "\\" * count

    return _BACKSLASHES.sub(shorten, text)


def _unwrap(text: str) -> str:
    r"""Replaces `\text{cm}` and its like by their content, with a space in front to part a unit from its number."""
    while wrapper := _WRAPPER.search(text):
        closing = closing_brace(text, wrapper.end())
        if closing is None:
            break
        text = f"{text[: wrapper.start()]} {text[wrapper.end() + 1 : closing]}{text[closing + 1 :]}"
    return text


def _respell_command(command: re.Match[str]) -> str:
    return _SYNONYMS.get(command[1], _ESCAPES.get(command[1], command[0]))
