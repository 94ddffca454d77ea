"""Parts a normalised answer's unit from its value."""

import re

PERCENT = "%"

# The spellings of each unit. A final "s" is allowed after a spelling of three letters or more.
_SPELLINGS = {
    PERCENT: "percent percentage pct",
    "°": "degree deg",
    "rad": "radian",
    "dollar": "usd",
    "nm": "nanometer nanometre",
    "mm": "millimeter millimetre",
    "cm": "centimeter centimetre",
    "m": "meter metre",
    "km": "kilometer kilometre",
    "inch": "inches",
    "ft": "foot feet",
    "yd": "yard",
    "mi": "mile",
    "mg": "milligram",
    "g": "gram",
    "kg": "kilogram",
    "lb": "lbs pound",
    "oz": "ounce",
    "ml": "mL milliliter millilitre",
    "L": "liter litre",
    "s": "sec second",
    "min": "minute",
    "h": "hr hrs hour",
    "am": "AM",
    "pm": "PM",
    "N": "newton",
    "J": "joule",
    "W": "watt",
    "V": "volt",
    "K": "kelvin",
    "Hz": "hertz",
    "Pa": "pascal",
    "mol": "mole",
    **dict.fromkeys(["cent", "day", "week", "month", "year", "mph", "kph", "rpm", "ms", "ns", "cc", "MB", "GB"], ""),
    **dict.fromkeys(["eV", "kJ", "kN", "kW", "MW", "kWh", "kHz", "MHz", "GHz", "mA", "mV", "kV", "Gyr", "kpc"], ""),
}
_UNITS = {
    spelling + plural: unit
    for unit, others in _SPELLINGS.items()
    for spelling in [unit, *others.split()]
    for plural in (["", "s"] if len(spelling) > 2 else [""])
}
KNOWN_UNIT = "|".join(sorted(_UNITS, key=len, reverse=True))
"""A regular expression for any spelling of a listed unit."""

# Words that change or qualify a value, so they are never dropped as its unit.
_NOT_A_UNIT = re.compile(
    r"""\b(?: or|and|not|than|least|most|plus|minus|times(?=.)|over|factorial|half|halves|thirds?|quarters
            | hundred(?:th)?s?|thousand(?:th)?s?|millions?|billions?|trillions?|dozen|tenths?|fourths?|fifths?
            | sqrt|pi|sin|cos|tan|cot|csc|log|ln|exp|abcd?|wrong|incorrect
            | jan(?:uary)?|feb(?:ruary)?|mar(?:ch)?|apr(?:il)?|may|june?|july?|aug(?:ust)?|sept?(?:ember)?
            | oct(?:ober)?|nov(?:ember)?|dec(?:ember)? )\b
        | ^(?:squared|cubed)""",
    re.VERBOSE | re.IGNORECASE,
)
# What may be a unit, at the end of a value.
_TRAILING = re.compile(
    r"""(?: (?<=[\d})]) | (?<=\\pi) | (?<=illion) | (?<=thousand) ) (?P<space>[ ]?)
        (?P<unit> % | °(?:[ ]?[CF])? | _\{?\d+\}?
                | [\u4e00-\u9fff]{1,3}
                | [/(]?[ ]?(?:[A-Z]-)?[A-Za-z]+ (?: \^\{?-?\d\}? | \.?[ /*(]+[A-Za-z]+ | -[a-z]{3,} )*+ \)? )$""",
    re.VERBOSE,
)
# The v of "2 m v", which shows that m is a variable too.
_LONE_LETTER = re.compile(r"(?<= )[b-z]\b")
# A word of three letters or more with a vowel, unlike a product of variables such as xyz.
_NOUN = re.compile(r"(?=.*[aeiou])[A-Za-z-]{3,}")
_TRIGONOMETRY = re.compile(r"sin|cos|tan|cot|sec|csc")
_POWER_IN_WORDS = [
    (re.compile(r"^(?:square|sq\.?) (\w+)$"), r"\1^2"),
    (re.compile(r"^cubic (\w+)$"), r"\1^3"),
    (re.compile(r" squared$"), "^2"),
    (re.compile(r" per "), "/"),
]
_UNIT_WORD = re.compile(r"(?:[A-Z]-)?[A-Za-z]+")
_UNIT_PUNCTUATION = re.compile(r"[ {}().*]")


def split_unit(text: str) -> tuple[str, str]:
    """Returns the value, and the unit in its standard spelling, which is empty if there is none."""
    position = 0
    while match := _TRAILING.search(text, position):
        value = text[: match.start()]
        if _is_unit(match["unit"], value, spaced=bool(match["space"])):
            return value, _standard_spelling(match["unit"])
        position = match.start("unit") + 1
    return text, ""


def same_unit(first: str, second: str) -> bool:
    """Says whether two units agree. A missing unit agrees with any, and "°" agrees with "°C"."""
    return not first or not second or first == second or {first, second} in ({"°", "°c"}, {"°", "°f"})


def _is_unit(unit: str, value: str, *, spaced: bool) -> bool:
    if unit.startswith("°"):
        return not _TRIGONOMETRY.search(value)
    if unit.startswith("_"):  # the base of 1011_2
        return value.isalnum()
    if unit == PERCENT or not unit.isascii():  # Chinese numerals such as 万 change the value
        return not set(unit) & set("十百千万亿半或")
    word = _UNIT_WORD.findall(unit)[0]
    if _NOT_A_UNIT.search(unit) or unit.count("(") != unit.count(")"):
        return False
    if unit.startswith("/"):  # 15/hour has a unit, but 15/h has a variable
        return len(word) > 1 and (word in _UNITS or bool(_NOUN.fullmatch(word)))
    if any(letter not in _UNITS for letter in _LONE_LETTER.findall(unit)):
        return False
    if not spaced:  # 5cm and 5th have a unit, but 5m has a variable
        return value[-1].isdigit() and len(word) > 1 and (word in _UNITS or unit in ("st", "nd", "rd", "th"))
    return word in _UNITS or word in ("in", "sq") or bool(_NOUN.fullmatch(word))


def _standard_spelling(unit: str) -> str:
    for pattern, replacement in _POWER_IN_WORDS:
        unit = pattern.sub(replacement, unit)
    unit = _UNIT_WORD.sub(lambda word: _standard_word(word[0]), unit)
    return _UNIT_PUNCTUATION.sub("", unit).replace("mi/h", "mph")


def _standard_word(word: str) -> str:
    if word == "in":
        return "inch"
    return _UNITS.get(word) or _UNITS.get(word.lower()) or word.lower().removesuffix("s")
