"""Checks on a run's metrics, such as `median(data["train/reward"]) > 0.5`.

A check is parsed and interpreted here. Python never executes it.
"""

import ast
import math
import operator
import statistics
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from itertools import pairwise
from typing import Any

from rl_core.analysis.best import incomplete_validation
from rl_core.errors import BadInput, describe, nearest

type Values = Mapping[int, float]
"""One metric's values by step."""

_MAX_CHECK_LENGTH = 1000


def _select(values: Values, start: int, end: int) -> list[float]:
    """Returns the values from step `start` up to, but not including, step `end`.

    A negative bound counts back from the end of the run, and an `end` of 0 is the end of the run.
    """
    after_last = max(values) + 1
    if start < 0:
        start += after_last
    if end <= 0:
        end += after_last
    chosen = [value for step, value in values.items() if start <= step < end]
    if not chosen:
        raise ValueError(f"there is no value from step {start} to step {end - 1}")
    return chosen


def _mean(values: Values, range_start: int = 1, range_end: int = 0, ignore_top_p: float = 0) -> float:
    """Returns the mean over a range of steps, without the largest `ignore_top_p` share of the values."""
    if not 0 <= ignore_top_p <= 1:
        raise ValueError("ignore_top_p must be from 0 to 1")
    chosen = sorted(_select(values, range_start, range_end))
    count = max(1, math.floor(len(chosen) * (1 - ignore_top_p)))
    return statistics.fmean(chosen[:count])


def _median(values: Values, range_start: int = 1, range_end: int = 0) -> float:
    return statistics.median(_select(values, range_start, range_end))


_FUNCTIONS: dict[str, Callable[..., float]] = {
    "min": lambda values: min(values.values()),
    "max": lambda values: max(values.values()),
    "mean": _mean,
    "median": _median,
    "ratio_above": lambda values, limit: statistics.fmean(value >= limit for value in values.values()),
    "abs": abs,
}
_OPERATORS: dict[type, Callable[..., Any]] = {
    ast.Add: operator.add,
    ast.Sub: operator.sub,
    ast.Mult: operator.mul,
    ast.Div: operator.truediv,
    ast.Lt: operator.lt,
    ast.LtE: operator.le,
    ast.Gt: operator.gt,
    ast.GtE: operator.ge,
    ast.Eq: operator.eq,
    ast.NotEq: operator.ne,
    ast.USub: operator.neg,
    ast.Not: operator.not_,
    ast.And: all,
    ast.Or: any,
}
_ALLOWED_NODES = (
    ast.Compare,
    ast.BoolOp,
    ast.BinOp,
    ast.UnaryOp,
    ast.Call,
    ast.keyword,
    ast.Subscript,
    ast.Constant,
    ast.Load,
)


@dataclass(frozen=True)
class CheckOutcome:
    """Whether a check passed. `detail` has the measured values, or the reason why there are none."""

    passed: bool
    detail: str


def parse_check(text: str) -> ast.expr:
    """Returns a check's syntax tree. It raises `BadInput` unless the check is a comparison in the allowed syntax."""
    try:
        if len(text) > _MAX_CHECK_LENGTH:
            raise SyntaxError(f"it is longer than {_MAX_CHECK_LENGTH} characters")
        tree = ast.parse(text.strip(), mode="eval").body
    except (SyntaxError, ValueError, RecursionError, MemoryError) as error:
        raise BadInput(f"the check {text[:200]!r} cannot be read: {error.args[0]}.") from None
    for node in ast.walk(tree):
        if isinstance(node, ast.Name):
            if node.id != "data" and node.id not in _FUNCTIONS:
                raise BadInput(f"the check {text!r} names {node.id}.{nearest(node.id, ['data', *_FUNCTIONS])}")
        elif not isinstance(node, _ALLOWED_NODES) and type(node) not in _OPERATORS:
            raise BadInput(f"the check {text!r} uses {type(node).__name__} syntax, which checks do not have.")
    if not any(isinstance(node, ast.Name) and node.id == "data" for node in ast.walk(tree)):
        raise BadInput(f"the check {text!r} does not read `data`, so no run could change its result.")
    is_negation = isinstance(tree, ast.UnaryOp) and isinstance(tree.op, ast.Not)
    if not isinstance(tree, ast.Compare | ast.BoolOp) and not is_negation:
        raise BadInput(f"the check {text!r} is not a comparison, such as `… < 1.1`.")
    return tree


def run_check(text: str, series: Mapping[str, Values]) -> CheckOutcome:
    """Evaluates a check on a run's metrics.

    A missing metric or step fails the check, and so does a NaN or an infinity anywhere in a metric that it reads.
    """
    tree = parse_check(text)
    try:
        passed = bool(_evaluate(tree, series))
        sides = [tree.left, *tree.comparators] if isinstance(tree, ast.Compare) else []
        measured = [_evaluate(side, series) for side in sides if not isinstance(side, ast.Constant)]
        return CheckOutcome(passed, ", ".join(f"{value:.6g}" for value in measured))
    except (ValueError, TypeError, AttributeError, ArithmeticError, RecursionError) as error:
        return CheckOutcome(False, str(error) if type(error) is ValueError else describe(error))


def finite_values(series: Mapping[str, Values], metric: str) -> Values:
    """Returns a metric's values. It raises `ValueError` if there are none, or if one is not finite."""
    problem = incomplete_validation(series)
    if problem and metric.startswith("validation/"):
        raise ValueError(problem)
    if not series.get(metric):
        raise ValueError(f"the run has no metric {metric}.{nearest(metric, series)[:120]}")
    for step, value in series[metric].items():
        if not math.isfinite(value):
            raise ValueError(f"{metric} is {value} at step {step}")
    return series[metric]


def _evaluate(node: ast.expr, series: Mapping[str, Values]) -> Any:
    def value(inner: ast.expr) -> Any:
        return _evaluate(inner, series)

    match node:
        case ast.Constant(int() | float() as number):
            return number
        case ast.Subscript(ast.Name("data"), ast.Constant(str() as metric)):
            return finite_values(series, metric)
        case ast.Subscript(values, ast.Constant(str() | int() as step)):
            if int(step) not in value(values):
                raise ValueError(f"{ast.unparse(values)} has no step {step}")
            return value(values)[int(step)]
        case ast.Call(ast.Name(name), arguments, keywords) if name in _FUNCTIONS:
            positional = [value(argument) for argument in arguments]
            named = {str(keyword.arg): value(keyword.value) for keyword in keywords}
            return _FUNCTIONS[name](*positional, **named)
        case ast.UnaryOp(operation, operand):
            return _OPERATORS[type(operation)](value(operand))
        case ast.BinOp(left, operation, right):
            return _OPERATORS[type(operation)](value(left), value(right))
        case ast.BoolOp(operation, operands):
            # Every operand is evaluated, so that a NaN in a later one still fails the check.
            results = [value(operand) for operand in operands]
            return _OPERATORS[type(operation)](results)
        case ast.Compare(left, operations, others):
            sides = [float(value(side)) for side in (left, *others)]
            comparisons = [_OPERATORS[type(operation)] for operation in operations]
            return all(compare(*pair) for compare, pair in zip(comparisons, pairwise(sides), strict=True))
    raise ValueError(f"{ast.unparse(node)} is not a number, a metric or a call")
