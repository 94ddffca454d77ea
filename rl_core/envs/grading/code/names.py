"""Reads from the names in tests which of their functions run, and what the program has to define."""

import ast
from collections.abc import Iterable, Iterator

from rl_core.errors import BadInput

type Function = ast.FunctionDef | ast.AsyncFunctionDef

_FUNCTIONS = (ast.FunctionDef, ast.AsyncFunctionDef)
_DEFINITIONS = (*_FUNCTIONS, ast.ClassDef)
_INDIRECT = {"solution", "globals", "locals", "vars", "eval", "exec", "open", "__import__", "importlib", "sys"}
"""With these, tests can reach the program without naming anything in it."""


def uncalled_tests(module: ast.Module, entry_point: str | None) -> Iterator[Function]:
    """Yields HumanEval's `check` and pytest's `test` functions, unless code that runs names them."""
    tests = [node for node in module.body if isinstance(node, _FUNCTIONS) and _is_test(node)]
    used = _read(running_statements(module, tests))
    for node in module.body:
        if isinstance(node, ast.ClassDef) and node.name not in used and _has_tests(node):
            raise BadInput(f"`code` cannot run the class {node.name}. Write its tests as functions with `assert`.")
    for test in tests:
        if test.name in used:
            continue
        if test.name == "check" and not entry_point:
            raise BadInput("The tests never call `check`. Add that call, or a column `entry_point`.")
        if test.name != "check" and len(test.args.args) > len(test.args.defaults):
            raise BadInput(f"`code` cannot give {test.name} its arguments, because it does not run pytest.")
        yield test


def running_statements(module: ast.Module, called: Iterable[Function] = ()) -> list[ast.stmt]:
    """Returns the module's statements, without the functions and classes that no running code names."""
    running = [*(node for node in module.body if not isinstance(node, _DEFINITIONS)), *called]
    while True:
        used = _read(running)
        named = [node for node in module.body if isinstance(node, _DEFINITIONS) and node.name in used]
        if set(named) <= set(running):
            return running
        running = list(dict.fromkeys([*running, *named]))


def names_under_test(module: ast.Module, certain: Iterable[ast.stmt], entry_point: str | None) -> list[list[str]]:
    """Returns groups of names. The program must define one of each group, or else Python's own would be tested.

    The groups are the entry point, all that the tests use, and all that one of the `certain` assertions uses if it
    stands by itself.
    """
    running = running_statements(module)
    used = _read(running)
    bound = _assigned(module) | _imported(module)
    groups = [{(entry_point or "").partition("(")[0]} & used]
    if not used & _INDIRECT:
        groups.append(_called(running) | (used - bound) | _from_solution(module))
        if not groups[-1]:
            raise BadInput("The tests use nothing that a program defines, so every program would pass them.")
    for statement in certain:
        names = _read([statement])
        if isinstance(statement, ast.Assert) and _called([statement]) and not names & (bound | _INDIRECT):
            groups.append(names)
    return [list(group) for group in sorted({tuple(sorted(group)) for group in groups if group})]


def redefined_names(module: ast.Module) -> set[str]:
    """Returns the names to which the tests give a meaning of their own. `import math` gives none."""
    plain = {alias.name for node in ast.walk(module) if isinstance(node, ast.Import) for alias in node.names}
    return _assigned(module) | (_imported(module) - plain)


def _is_test(function: Function) -> bool:
    return function.name == "check" or function.name.startswith("test")


def _has_tests(owner: ast.ClassDef) -> bool:
    methods = [node.name for node in owner.body if isinstance(node, _FUNCTIONS)]
    return owner.name.startswith("Test") or any(name.startswith("test") for name in methods)


def _nodes(statements: Iterable[ast.stmt]) -> Iterator[ast.AST]:
    return (node for statement in statements for node in ast.walk(statement))


def _read(statements: Iterable[ast.stmt]) -> set[str]:
    return {node.id for node in _nodes(statements) if isinstance(node, ast.Name) and isinstance(node.ctx, ast.Load)}


def _called(statements: Iterable[ast.stmt]) -> set[str]:
    functions = [node.func for node in _nodes(statements) if isinstance(node, ast.Call)]
    return {function.id for function in functions if isinstance(function, ast.Name)}


def _assigned(module: ast.Module) -> set[str]:
    names = set()
    for node in ast.walk(module):
        match node:
            case ast.Name(name, ast.Store()) | ast.arg(name):
                names.add(name)
            case ast.FunctionDef(name) | ast.AsyncFunctionDef(name) | ast.ClassDef(name):
                names.add(name)
    return names


def _imported(module: ast.Module) -> set[str]:
    return {node.asname or node.name.partition(".")[0] for node in ast.walk(module) if isinstance(node, ast.alias)}


def _from_solution(module: ast.Module) -> set[str]:
    imports = [node for node in ast.walk(module) if isinstance(node, ast.ImportFrom) and node.module == "solution"]
    return {alias.name for node in imports for alias in node.names}
