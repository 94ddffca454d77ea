"""Checks on a run's metrics, such as `median(data["train/reward"]) > 0.5`. They are parsed, and never executed."""

import ast
import math
import operator
import statistics
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from itertools import pairwise
from typing import Any

from rl_core.errors import BadInput, describe, nearest

type Values = Mapping[int, float]

_LONGEST = 1000


def _select(values: Values, start: int, end: int) -> list[float]:
    after_last = max(values) + 1
    start, end = start + after_last * (start < 0), end + after_last * (end <= 0)
    if not (chosen := [value for step, value in values.items() if start <= step < end]):
        raise ValueError(f"there is no value from step {start} to step {end - 1}")
    return chosen


def _mean(values: Values, range_start: int = 1, range_end: int = 0, ignore_top_p: float = 0) -> float:
    if not 0 <= ignore_top_p <= 1:
        raise ValueError("ignore_top_p must be from 0 to 1")
    chosen = sorted(_select(values, range_start, range_end))
    return statistics.fmean(chosen[: max(1, math.floor(len(chosen) * (1 - ignore_top_p)))])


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
    **{ast.Add: operator.add, ast.Sub: operator.sub, ast.Mult: operator.mul, ast.Div: operator.truediv},
    **{ast.Lt: operator.lt, ast.LtE: operator.le, ast.Gt: operator.gt, ast.GtE: operator.ge},
    **{ast.Eq: operator.eq, ast.NotEq: operator.ne, ast.USub: operator.neg, ast.Not: operator.not_},
    **{ast.And: all, ast.Or: any},
}
_NODES = (ast.Compare, ast.BoolOp, ast.BinOp, ast.UnaryOp, ast.Call, ast.keyword, ast.Subscript, ast.Constant, ast.Load)


@dataclass(frozen=True)
class CheckOutcome:
    passed: bool
    detail: str


def parse_check(text: str) -> ast.expr:
    try:
        if len(text) > _LONGEST:
            raise SyntaxError(f"it is longer than {_LONGEST} characters")
        tree = ast.parse(text.strip(), mode="eval").body
    except (SyntaxError, ValueError, RecursionError, MemoryError) as error:
        raise BadInput(f"the check {text[:200]!r} cannot be read: {error.args[0]}.") from None
    for node in ast.walk(tree):
        if isinstance(node, ast.Name):
            if node.id != "data" and node.id not in _FUNCTIONS:
                raise BadInput(f"the check {text!r} names {node.id}.{nearest(node.id, ['data', *_FUNCTIONS])}")
        elif not isinstance(node, _NODES) and type(node) not in _OPERATORS:
            raise BadInput(f"the check {text!r} uses {type(node).__name__} syntax, which checks do not have.")
    if not any(isinstance(node, ast.Name) and node.id == "data" for node in ast.walk(tree)):
        raise BadInput(f"the check {text!r} does not read `data`, so no run could change its result.")
    if not isinstance(tree, ast.Compare | ast.BoolOp) and not isinstance(getattr(tree, "op", None), ast.Not):
        raise BadInput(f"the check {text!r} is not a comparison, such as `… < 1.1`.")
    return tree


def run_check(text: str, series: Mapping[str, Values]) -> CheckOutcome:
    """A missing metric or step fails the check, and so does a NaN or an infinity anywhere in a metric that it reads."""
    tree = parse_check(text)
    try:
        passed = bool(_evaluate(tree, series))
        sides = [tree.left, *tree.comparators] if isinstance(tree, ast.Compare) else []
        measured = [_evaluate(side, series) for side in sides if not isinstance(side, ast.Constant)]
        return CheckOutcome(passed, ", ".join(f"{value:.6g}" for value in measured))
    except (ValueError, TypeError, AttributeError, ArithmeticError, RecursionError) as error:
        return CheckOutcome(False, str(error) if type(error) is ValueError else describe(error))


def finite_values(series: Mapping[str, Values], metric: str) -> Values:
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
            return _FUNCTIONS[name](*map(value, arguments), **{str(k.arg): value(k.value) for k in keywords})
        case ast.UnaryOp(operation, operand):
            return _OPERATORS[type(operation)](value(operand))
        case ast.BinOp(left, operation, right):
            return _OPERATORS[type(operation)](value(left), value(right))
        case ast.BoolOp(operation, operands):
            return _OPERATORS[type(operation)](list(map(value, operands)))  # all of them: a NaN must not go unseen
        case ast.Compare(left, operations, others):
            sides = pairwise([float(value(side)) for side in (left, *others)])
            return all(_OPERATORS[type(op)](*pair) for op, pair in zip(operations, sides, strict=True))
    raise ValueError(f"{ast.unparse(node)} is not a number, a metric or a call")
