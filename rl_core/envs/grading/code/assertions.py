"""Rewrites tests that are Python, so that the values which they expect stay outside the sandbox.

`assert f(1) == 2` becomes `__report__(0, f(1))`, and the 2 is kept here. Other assertions can only be checked inside.
"""

import ast
import warnings
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from rl_core.errors import BadInput

_NOT_A_LITERAL = (ValueError, TypeError, RecursionError)


@dataclass(frozen=True)
class Assertions:
    source: str
    expected: list[Any]
    """The value that each report must have, by its number."""
    required: frozenset[int]
    """The reports that every run makes, because no branch or loop surrounds them."""


def split_assertions(source: str, entry_point: str | None) -> Assertions:
    """Raises `BadInput` unless the source is Python that, with the calls that are added to it, runs an assertion."""
    try:
        with warnings.catch_warnings(action="ignore", category=SyntaxWarning):
            module = ast.parse(source)
    except (SyntaxError, ValueError, RecursionError) as error:
        raise BadInput(f"The tests {source.strip()!r:.60} are neither JSON nor Python: {error}.") from None
    called = list(_uncalled_tests(module, entry_point))
    if not any(isinstance(node, ast.Assert) for node in _reachable(module, called)):
        raise BadInput(f"The tests {source.strip()!r:.60} run no `assert`, so every program would pass them.")
    certain = [*module.body, *(statement for function in called for statement in _before_any_return(function))]

    rewriter = _Rewriter()
    module = rewriter.visit(module)
    calls = [f"{test.name}({entry_point if test.name == 'check' else ''})" for test in called]
    required = frozenset(rewriter.numbers[statement] for statement in certain if statement in rewriter.numbers)
    return Assertions("\n".join([ast.unparse(module), *calls]), rewriter.expected, required)


class _Rewriter(ast.NodeTransformer):
    def __init__(self) -> None:
        self.expected: list[Any] = []
        self.numbers: dict[ast.stmt, int] = {}

    def visit_Assert(self, node: ast.Assert) -> ast.stmt:
        node.msg = None  # It may quote the expected value.
        for actual, literal in _sides(node.test):
            try:
                value = ast.literal_eval(literal)
            except _NOT_A_LITERAL:
                continue
            self.numbers[node] = len(self.expected)
            self.expected.append(value)
            return ast.Expr(_call("__report__", ast.Constant(self.numbers[node]), self.visit(actual)))
        self.generic_visit(node)
        return node

    def visit_Call(self, node: ast.Call) -> ast.expr:
        self.generic_visit(node)
        return _call("__screen__", node)

    def visit_Compare(self, node: ast.Compare) -> ast.expr:
        self.generic_visit(node)
        node.left, *node.comparators = (_screened(side) for side in (node.left, *node.comparators))
        return node


def _screened(node: ast.expr) -> ast.expr:
    return node if isinstance(node, ast.Call | ast.Constant) else _call("__screen__", node)


def _call(name: str, *arguments: ast.expr) -> ast.Call:
    return ast.Call(ast.Name(name), list(arguments), [])


def _sides(test: ast.expr) -> list[tuple[ast.expr, ast.expr]]:
    """Returns the two sides of an equation, in both orders."""
    match test:
        case ast.Compare(left, [ast.Eq()], [right]):
            return [(left, right), (right, left)]
    return []


def _uncalled_tests(module: ast.Module, entry_point: str | None) -> Iterator[ast.FunctionDef]:
    """Yields HumanEval's `check` and pytest's `test_` functions, unless the source calls them itself."""
    used = {node.id for node in ast.walk(module) if isinstance(node, ast.Name)}
    for node in module.body:
        if isinstance(node, ast.ClassDef) and node.name.startswith("Test") and node.name not in used:
            raise BadInput(f"`code` cannot run the class {node.name}. Write its tests as functions with `assert`.")
        if not isinstance(node, ast.FunctionDef) or node.name in used:
            continue
        if node.name == "check":
            if not entry_point:
                raise BadInput("The tests never call `check`. Add that call, or a column `entry_point`.")
            yield node
        elif node.name.startswith("test"):
            if len(node.args.args) > len(node.args.defaults):
                raise BadInput(f"`code` cannot give {node.name} its arguments, because it does not run pytest.")
            yield node


def _reachable(module: ast.Module, called: list[ast.FunctionDef]) -> Iterator[ast.AST]:
    """Yields all nodes, except those of functions that nothing calls."""
    used = {node.id for node in ast.walk(module) if isinstance(node, ast.Name)}
    for statement in module.body:
        if not isinstance(statement, ast.FunctionDef) or statement in called or statement.name in used:
            yield from ast.walk(statement)


def _before_any_return(function: ast.FunctionDef) -> Iterator[ast.stmt]:
    for statement in function.body:
        if any(isinstance(node, ast.Return) for node in ast.walk(statement)):
            return
        yield statement
