from decimal import Decimal

import pytest
from hypothesis import given
from hypothesis import strategies as st

from rl_core.envs.grading import math, multiple_choice

WRAPPERS = st.sampled_from(
    [r"\boxed{@}", "The answer is @.", "So she has **@** left.", r"It is \(@\).", "<think>7</think><answer>@</answer>"]
)
DIGITS = st.integers(-(10**30), 10**30)
EXPONENTS = st.integers(-60, 60)
LETTERS = st.sampled_from("ABCDEFGHIJ")
SEPARATORS = st.sampled_from([" ", ", ", "; ", " or ", " and ", "\n", ", or maybe "])
COMMANDS = r"\frac \sqrt \binom \log \tan \pi \infty \text{ \boxed{ \{ \} \\ \lfloor \rfloor \in \cup"
LATEX = [*"019.,xei()[]{}|^_!+-*/=<%&$²½٣±°: \n", *COMMANDS.split(), " or ", "answer is ", "<answer>", "</answer>"]


def grade(grader, reference, reply):
    return grader.reward(reply, {"expected_answer": reference})


def spellings(digits, exponent):
    value = Decimal(f"{digits}e{exponent}")
    grouped = f"{value:,f}"
    scientific = rf"{digits} \times 10^{{{exponent}}}"
    unicode_minus = f"{value:f}".replace("-", "−")
    return st.sampled_from(
        [f"{value:f}", f"{value:E}", grouped, grouped.replace(",", "{,}"), scientific, unicode_minus]
    )


@given(DIGITS, EXPONENTS, WRAPPERS, st.data())
def test_another_spelling_of_a_number_passes(digits, exponent, wrapper, data):
    reference = data.draw(spellings(digits, exponent))
    answer = data.draw(spellings(digits, exponent))
    assert grade(math, reference, wrapper.replace("@", answer)) == 1


@given(DIGITS, EXPONENTS, st.sampled_from([-1, 1]), WRAPPERS, st.data())
def test_a_different_last_digit_fails_at_any_magnitude(digits, exponent, change, wrapper, data):
    reference = data.draw(spellings(digits, exponent))
    answer = data.draw(spellings(digits + change, exponent))
    assert grade(math, reference, wrapper.replace("@", answer)) == 0


@given(st.integers(1, 10**20), st.integers(2, 10**20), st.integers(1, 9), WRAPPERS)
def test_a_fraction_passes_only_for_its_own_value(top, bottom, factor, wrapper):
    reply = wrapper.replace("@", rf"\dfrac{{{top * factor}}}{{{bottom * factor}}}")
    assert grade(math, f"{top}/{bottom}", reply) == 1
    assert grade(math, f"{top + 1}/{bottom}", reply) == 0


@given(st.integers(1, 10**20), st.integers(2, 99), EXPONENTS)
def test_a_formula_passes_only_for_its_own_value(factor, radicand, exponent):
    reference = rf"{factor}\sqrt{{{radicand}}} \cdot 10^{{{exponent}}} x"
    for square, reward in [(factor**2 * radicand, 1), (factor**2 * radicand + 1, 0)]:
        assert grade(math, reference, rf"\boxed{{10^{{{exponent}}} x \sqrt{{{square}}}}}") == reward


@given(LETTERS, LETTERS, st.sampled_from(["@", "(@)", "@."]), st.sampled_from([r"\boxed{@}", "Answer: (@)", "**@**"]))
def test_a_choice_passes_only_for_its_own_letter(right, chosen, spelling, wrapper):
    assert grade(multiple_choice, spelling.replace("@", right), wrapper.replace("@", chosen)) == (right == chosen)


@given(st.sampled_from([math, multiple_choice]), st.text(max_size=5), st.text(" \n\t", max_size=3))
def test_an_empty_reply_gets_nothing(grader, reference, reply):
    assert grade(grader, reference, reply) == 0


@given(st.integers(0, 99), st.integers(0, 99), st.sampled_from(["+", "-", "*", "times"]))
def test_a_repeated_question_gets_nothing(left, right, sign):
    questions = [
        f"What is {left} {sign} {right}?",
        f"{left} {sign} {right}",
        f"Ann has {left} pens and Bo has {right}. How many do they have?",
    ]
    for question in questions:
        for value in (left, right, left + right, left - right, left * right):
            assert grade(math, str(value), question) == 0


@given(st.sampled_from("ABCD"), st.sampled_from(["@. ", "(@) ", "@) ", "@: "]), st.sampled_from([" ", "\n"]))
def test_repeated_options_get_nothing(right, label, separator):
    options = separator.join(label.replace("@", letter) + "a city" for letter in "ABCD")
    for reply in (options, f"Which is the capital?\n{options}\nAnswer:"):
        assert grade(multiple_choice, right, reply) == 0


@pytest.mark.parametrize(("grader", "values"), [(math, st.integers(0, 99).map(str)), (multiple_choice, LETTERS)])
@given(SEPARATORS, st.sampled_from(["@", r"\boxed{@}", "$@$"]), st.sampled_from(["", "The answer is "]), st.data())
def test_a_list_of_candidates_gets_nothing(grader, values, separator, wrapper, opening, data):
    candidates = data.draw(st.lists(values, min_size=2, max_size=5, unique=True))
    reply = opening + separator.join(wrapper.replace("@", candidate) for candidate in candidates)
    assert [grade(grader, candidate, reply) for candidate in candidates] == [0] * len(candidates)


@pytest.mark.parametrize(("grader", "answer"), [(math, "12"), (multiple_choice, "B")])
@given(st.sampled_from([r"\boxed{@}", "The answer is @.", "<answer>@</answer>"]), st.text("ab .\n", max_size=20))
def test_an_unfinished_thought_gets_nothing(grader, answer, wrapper, rest):
    reply = wrapper.replace("@", answer)
    assert grade(grader, answer, f"<think>{rest}</think>{reply}") == 1
    assert grade(grader, answer, f"<think>{reply}{rest}") == 0


@given(*[st.lists(st.sampled_from(LATEX), max_size=12).map("".join)] * 2)
def test_broken_latex_is_graded_without_an_error(reference, answer):
    for grader in (math, multiple_choice):
        assert {grade(grader, reference, answer), grade(grader, reference, rf"\boxed{{{answer}}}")} <= {0, 1}


SLOW = {
    "tower": r"9^{9^{9^9}}",
    "tower of e": r"e^{e^{e^{e^{e^e}}}}",
    "factorials": "((99!)!)!",
    "binomial": r"\binom{10^{99}}{10^{98}}",
    "exponent": "1e999999999",
    "sine": r"\sin(10^{9999})",
    "root": r"\sqrt[10^{-99}]{9}",
    "large terms": "+".join(["2999!/7^{9999}"] * 60),
    "large variables": "+".join(["(x^{999})!", "x!"] * 60),
    "many factorials": "+".join(["x!"] * 330),
    "digits": "7" * 50_000,
    "brackets": "(" * 450 + "1" + ")" * 450,
    "functions": r"\ln" * 300 + " 2",
    "memberships": r"x\in\{" * 100,
    "boxes": r"\boxed{" * 20_000,
    "megabytes": "1 + " * 1_000_000,
    "open delimiters": r"\(\[$" * 30_000,
    "open tags": "<answer>" * 20_000 + "</answer>",
    "spaces": "answer" + " " * 150_000 + "?",
    "parts": ("(a) " * 200 + r"\boxed{1} goats and (b) ") * 199,
    "solutions": "x=1, y=2; " * 99,
    "backslashes": "\\\\" * 90_000 + "frac",
    "statements": "The answer is 1, " * 10_000,
}


@pytest.mark.parametrize("name", SLOW)
def test_a_reply_that_is_built_to_be_slow_gets_nothing(name):
    for reply in (SLOW[name], rf"\boxed{{{SLOW[name]}}}"):
        assert grade(math, ["34", r"\sqrt{2}", "y = 2x"], reply) == 0
        assert grade(multiple_choice, "B", reply) == 0


FRAGMENTS = [*"2357$%=.,()\n ", " = ", " or ", " cats ", "**", "00", "e1", "The answer is ", r"\boxed{5}", r"\boxed{7}"]


@given(st.lists(st.sampled_from(FRAGMENTS), max_size=10).map("".join))
def test_no_reply_passes_for_two_numbers(reply):
    assert sum(grade(math, reference, reply) for reference in ("2", "3", "5", "7", "20", "200", "500")) <= 1
