"""Rewrites tests that are Python, so that the values which they expect stay outside the sandbox.

`assert f(1) == 2` becomes `__report__(0, f(1))`, and the 2 is kept here. An assertion that spells no
expected value can only be checked inside, and reports that it has been reached.
"""

import ast
import warnings
from collections.abc import Collection, Iterator
from dataclasses import dataclass

from rl_core.envs.grading.code.expectations import Equal, Expectation, split_test
from rl_core.envs.grading.code.names import (
    Function,
    names_under_test,
    redefined_names,
    running_statements,
    uncalled_tests,
)
from rl_core.errors import BadInput


@dataclass(frozen=True)
class Assertions:
    source: str
    expected: list[Expectation]
    """What the value of each report must meet, by its number."""
    required: frozenset[int]
    """The reports that every run makes, because no branch or loop surrounds them."""
    under_test: list[list[str]]
    """Groups of names. The program must define one of each group."""


def split_assertions(source: str, entry_point: str | None) -> Assertions:
    """Raises `BadInput` unless the source is Python that, with the calls that are added to it, runs an assertion."""
    try:
        with warnings.catch_warnings(action="ignore", category=SyntaxWarning):
            module = ast.parse(source)
    except (SyntaxError, ValueError, RecursionError) as error:
        raise BadInput(f"The tests {source.strip()!r:.60} are neither JSON nor Python: {error}.") from None
    called = list(uncalled_tests(module, entry_point))
    module.body += [_call_of(test, entry_point) for test in called]
    if not any(
        isinstance(node, ast.Assert) for statement in running_statements(module) for node in ast.walk(statement)
    ):
        raise BadInput(f"The tests {source.strip()!r:.60} run no `assert`, so every program would pass them.")
    certain = [*module.body, *(statement for function in called for statement in _before_any_return(function))]
    under_test = names_under_test(module, certain, entry_point)

    rewriter = _Rewriter(redefined_names(module))
    module = rewriter.visit(module)
    required = frozenset(rewriter.numbers[statement] for statement in certain if statement in rewriter.numbers)
    return Assertions(ast.unparse(module), rewriter.expected, required, under_test)


def _call_of(test: Function, entry_point: str | None) -> ast.stmt:
    call = f"{test.name}({entry_point if test.name == 'check' else ''})"
    return ast.parse(f"__run__({call})" if isinstance(test, ast.AsyncFunctionDef) else call).body[0]


class _Rewriter(ast.NodeTransformer):
    def __init__(self, redefined: Collection[str]) -> None:
        self.redefined = redefined
        self.expected: list[Expectation] = []
        self.numbers: dict[ast.stmt, int] = {}

    def visit_Assert(self, node: ast.Assert) -> list[ast.stmt]:
        node.msg = None  # It may quote the expected value.
        if split := split_test(node.test, self.redefined):
            actual, expectation = split
            return [ast.Expr(_call("__report__", self._number(node, expectation), self.visit(actual)))]
        self.generic_visit(node)
        return self._noted(node)

    def visit_If(self, node: ast.If | ast.Try) -> list[ast.stmt]:
        """One that guards `assert False` is itself the test, because a right program never reaches that."""
        is_test = any(map(_always_fails, [*node.body, *node.orelse]))
        is_test |= isinstance(node, ast.Try) and any(
            _always_fails(line) for each in node.handlers for line in each.body
        )
        self.generic_visit(node)
        return self._noted(node) if is_test else [node]

    def visit_Try(self, node: ast.Try) -> list[ast.stmt]:
        return self.visit_If(node)

    def visit_Call(self, node: ast.Call) -> ast.expr:
        self.generic_visit(node)
        return _call("__screen__", node)

    def visit_Compare(self, node: ast.Compare) -> ast.expr:
        self.generic_visit(node)
        node.left, *node.comparators = (_screened(side) for side in (node.left, *node.comparators))
        return node

    def _noted(self, node: ast.stmt) -> list[ast.stmt]:
        """Puts a report that it has been reached before a test that is checked inside."""
        return [ast.Expr(_call("__reached__", self._number(node, Equal(None)))), node]

    def _number(self, node: ast.stmt, expectation: Expectation) -> ast.Constant:
        self.numbers[node] = len(self.expected)
        self.expected.append(expectation)
        return ast.Constant(self.numbers[node])


def _always_fails(node: ast.stmt) -> bool:
    return isinstance(node, ast.Assert) and isinstance(node.test, ast.Constant) and not node.test.value


def _screened(node: ast.expr) -> ast.expr:
    return node if isinstance(node, ast.Call | ast.Constant) else _call("__screen__", node)


def _call(name: str, *arguments: ast.expr) -> ast.Call:
    return ast.Call(ast.Name(name), list(arguments), [])


def _before_any_return(function: Function) -> Iterator[ast.stmt]:
    for statement in function.body:
        if any(isinstance(node, ast.Return) for node in ast.walk(statement)):
            return
        yield statement
