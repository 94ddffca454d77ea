"""Decides whether a normalised answer equals a normalised reference."""

import re
from collections.abc import Sequence
from fractions import Fraction

from rl_core.envs.grading.arithmetic import Number, close, distance, inexact
from rl_core.envs.grading.formulas import paired_values, values_of
from rl_core.envs.grading.numerals import Numeral, read_numeral
from rl_core.envs.grading.spelling import MAX_ANSWER_LENGTH, text_key
from rl_core.envs.grading.structure import (
    UNORDERED,
    Answer,
    Group,
    Relation,
    bounded_interval,
    by_solution,
    name_of,
    read_structure,
)
from rl_core.envs.grading.units import PERCENT, same_unit, split_unit

_MIN_ROUNDED_DIGITS = 5
_FLOAT_DIGITS = range(15, 18)
"""How many significant digits a spreadsheet or Python writes for a float that it cannot write exactly."""
_WORDS = re.compile(r"[A-Za-z ]+")
# Letters that are a product of variables rather than a word: xy, ab, mgh.
_PRODUCT = re.compile(r"(?:[abcxyz] ?){2,3}|(?:[b-df-hj-np-tv-z] ?){2,3}")


def any_reading_matches(reference: str, readings: Sequence[str]) -> bool:
    """Compares the ways to read one answer. A number is compared with one only, so no reply passes for two."""
    if len(set(readings)) > 1 and _is_number(reference):
        readings = [reading for reading in readings if _is_number(reading)][-1:] or readings[:1]
    return any(_same_answer(reference, reading) for reading in dict.fromkeys(readings))


def _is_number(text: str) -> bool:
    return len(text) <= MAX_ANSWER_LENGTH and read_numeral(split_unit(text)[0]) is not None


def _same_answer(reference: str, answer: str) -> bool:
    if not reference or not answer:
        return False
    if reference == answer:
        return True
    if max(len(reference), len(answer)) > MAX_ANSWER_LENGTH:
        return False
    expected = _read(reference)
    is_set_for_tuple = answer.startswith(r"\{") and isinstance(expected, Group) and expected.brackets == "()"
    if is_set_for_tuple:
        return False
    given = _read(answer)
    if _same(expected, given):
        return True
    regrouped = (by_solution(expected), by_solution(given))
    return regrouped != (expected, given) and _same(*regrouped)


def _read(text: str) -> Answer:
    return text if read_numeral(text) else read_structure(text)


def _same(reference: Answer, answer: Answer) -> bool:
    match reference, answer:
        case str(), str():
            return _same_value(reference, answer)
        case Group(), Group() if len(reference.items) == len(answer.items):
            return _same_group(reference, answer)
        case Group(), Group() if _may_repeat(reference, answer):
            return _same_members(reference.items, answer.items)
        case Relation(), Group(is_inequality=False) if interval := bounded_interval(reference):
            return _same(interval, answer)
        case Group(is_inequality=False), Relation() if interval := bounded_interval(answer):
            return _same(reference, interval)
        case Relation(), Relation():
            return _same_relation(reference, answer)
        case _, Relation():
            return any(_same(reference, _read(result)) for result in _results(answer))
        case _, Group() if answer.brackets == UNORDERED and answer.items:
            return _is_restated(reference, answer.items)
        case Relation(), _:
            return name_of(reference) is not None and _same(_read(reference.sides[-1]), answer)
        case Group(), str():
            return reference.brackets == UNORDERED and len(reference.items) == 1 and _same(reference.items[0], answer)
    return False


def _is_restated(reference: Answer, items: Sequence[Answer]) -> bool:
    """Says whether every item of a list is the reference. One must be worked out, and the others may round it."""
    if name_of(reference) and isinstance(reference, Relation) and isinstance(_read(reference.sides[-1]), Group):
        return _same(_read(reference.sides[-1]), Group(UNORDERED, tuple(items)))
    others = [item for item in items if not _same(reference, item)]
    return len(others) < len(items) and all(_is_working(item, reference) for item in others)


def _is_working(item: Answer, reference: Answer) -> bool:
    working = item.sides[-1] if isinstance(item, Relation) else item
    if not isinstance(working, str) or not isinstance(reference, str):
        return False
    return _same_value(working, reference) or _is_approximation(working, reference)


def _is_approximation(decimal: str, exact: str) -> bool:
    """Says whether a decimal with a point and two significant digits rounds a fraction or a formula."""
    rounded = read_numeral(split_unit(decimal)[0])
    if rounded is None or rounded.significant_digits < 2 or rounded.last_place >= 1:
        return False
    values = _values(split_unit(exact)[0])
    return bool(values) and _rounds_to(values, rounded)


def _same_group(reference: Group, answer: Group) -> bool:
    expected = reference.items
    given = answer.items
    if reference.brackets == answer.brackets == UNORDERED:
        if not _names_differ(expected) or _names_differ(given):
            return _same_in_any_order(expected, given)
    elif _is_solution(reference) and _is_solution(answer):
        return _same_in_any_order(expected, given)
    elif reference.brackets == "()" and (answer.brackets == UNORDERED or _is_solution(answer)):
        given = tuple(sorted(given, key=lambda item: name_of(item) or ""))  # 1, 2 or x = 1, y = 2 for (1, 2)
    elif reference.brackets != answer.brackets and not (_names_differ(expected) and answer.brackets == "()"):
        return False
    return all(map(_same, expected, given))


def _is_solution(group: Group) -> bool:
    """Says whether every item gives the value of a variable of its own, so that their order does not matter."""
    names = {name_of(item) for item in group.items} - {None}
    return group.brackets in ("()", UNORDERED) and len(names) == len(group.items)


def _may_repeat(reference: Group, answer: Group) -> bool:
    """Says whether the answer may name a member twice. A reference that does so itself counts its members."""
    if not reference.brackets == answer.brackets == UNORDERED or _names_differ(reference.items):
        return False
    has_repeats = len(set(reference.items)) < len(reference.items)
    return (reference.is_set or answer.is_set) and not has_repeats and len(answer.items) > len(reference.items)


def _same_members(expected: Sequence[Answer], given: Sequence[Answer]) -> bool:
    has_no_other = all(any(_same(item, other) for item in expected) for other in dict.fromkeys(given))
    return has_no_other and _same_in_any_order(expected, given)


def _same_in_any_order(expected: Sequence[Answer], given: Sequence[Answer]) -> bool:
    unmatched = list(given)
    for item in expected:
        partner = next((other for other in unmatched if _same(item, other)), None)
        if partner is None:
            return False
        unmatched.remove(partner)
    return True


def _names_differ(items: Sequence[Answer]) -> bool:
    return len({name_of(item) for item in items} - {None}) > 1


def _results(equation: Relation) -> list[str]:
    """Returns an equation's last side, and also the one before it if the last side only rounds that."""
    if set(equation.signs) != {"="}:
        return []
    *_, exact, last = equation.sides
    return [last, exact] if _is_approximation(last, exact) else [last]


def _same_relation(reference: Relation, answer: Relation) -> bool:
    name = name_of(reference)
    if name and name == name_of(answer):
        return _same(_read(reference.sides[-1]), answer)
    if reference.signs != answer.signs:
        return False
    if all(map(_same_value, reference.sides, answer.sides)):
        return True
    if name and read_numeral(reference.sides[-1]):  # 2x = 10 is the question to which x = 5 is the answer
        return all(map(_same_value, reference.sides, reversed(answer.sides)))
    return len(reference.signs) == 1 and _is_multiple(reference, answer)


def _is_multiple(reference: Relation, answer: Relation) -> bool:
    """Says whether one relation is the other with its terms moved and multiplied by a constant."""
    pairs = paired_values(*("({})-({})".format(*relation.sides) for relation in (reference, answer)))
    if not pairs or not all(map(all, pairs)):
        return False
    ratios = [inexact(left) / inexact(right) for left, right in pairs]
    keeps_direction = reference.signs[0] in "=≠" or ratios[0].real > 0
    return keeps_direction and all(close(ratios[0], ratio) for ratio in ratios)


def _same_value(reference: str, answer: str) -> bool:
    if text_key(reference) == text_key(answer):
        return True
    expected, expected_unit = split_unit(reference)
    given, given_unit = split_unit(answer)
    if not same_unit(expected_unit, given_unit):
        return False
    if text_key(expected) == text_key(given) or _same_quantity(expected, given):
        return True
    units = (expected_unit, given_unit)
    if units == (PERCENT, ""):
        return _is_percentage(expected, given)
    is_count = expected.isdecimal() and int(expected) > 1  # or else 500% would pass for both 500 and 5
    return units == ("", PERCENT) and not is_count and _is_percentage(given, expected)


def _is_percentage(percentage: str, share: str) -> bool:
    hundredths = read_numeral(percentage)
    number = read_numeral(share)
    return hundredths is not None and number is not None and hundredths.value == 100 * number.value


def _same_quantity(reference: str, answer: str) -> bool:
    expected = read_numeral(reference)
    given = read_numeral(answer)
    if expected and given:
        return _same_numeral(expected, given)
    if expected and not _may_be_rounded(expected):
        return False  # the answer is not worked out
    if _WORDS.fullmatch(reference) and _WORDS.fullmatch(answer) and not _PRODUCT.fullmatch(reference):
        return False  # as products of variables, "no" and "on" would be equal
    expected_values = _values(reference)
    given_values = expected_values and _values(answer)
    if not expected_values or not given_values:
        return False
    if expected:
        return all(not close(value, expected.value) and _is_rounded_from(expected, value) for value in given_values)
    if given:
        return all(close(value, given.value) or _is_rounded_from(given, value) for value in expected_values)
    pairs = paired_values(reference, answer)
    return bool(pairs) and all(close(*pair) for pair in pairs)


def _same_numeral(expected: Numeral, given: Numeral) -> bool:
    if expected.value == given.value:
        is_undone_division = given.is_fraction and not expected.is_fraction and expected.value.denominator == 1
        return not is_undone_division
    is_float = expected.significant_digits in _FLOAT_DIGITS and _may_be_rounded(expected)
    if is_float and given.significant_digits < _FLOAT_DIGITS.start:
        is_float_error = abs(expected.value - given.value) <= abs(expected.value) / 10**15
        if is_float_error or _is_rounded_from(given, expected.value):
            return True
    if not expected.last_place:
        return _is_rounded_from(given, expected.value)
    return not given.last_place and _is_rounded_from(expected, given.value)


def _values(text: str) -> list[Number]:
    numeral = read_numeral(text)
    return list(values_of(text).values()) if numeral is None else [numeral.value]


def _may_be_rounded(numeral: Numeral) -> bool:
    return numeral.significant_digits >= _MIN_ROUNDED_DIGITS and numeral.value.denominator != 1


def _is_rounded_from(numeral: Numeral, value: Number) -> bool:
    is_integer = isinstance(value, Fraction) and value.denominator == 1
    return _may_be_rounded(numeral) and not is_integer and _rounds_to([value], numeral)


def _rounds_to(values: Sequence[Number], numeral: Numeral) -> bool:
    return all(distance(value, numeral.value) <= inexact(numeral.last_place / 2) for value in values)
