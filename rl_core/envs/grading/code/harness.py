"""Runs a program on each test's input, in a new process each time. This file is the script that the sandbox runs.

It gets no expected value, and imports nothing of Winnow. It writes a line of JSON for each test, up to the first that
fails to give a result. The program could forge those lines, which would gain it nothing that printing would not.
"""

import builtins
import gc
import json
import marshal
import numbers
import os
import signal
import sys
from collections.abc import Callable, Coroutine, Iterator, Set
from types import ModuleType

# As on LeetCode, a function may use these without importing them. They join the built-in names, so that the program's
# module holds only what the program has defined.
_PRELUDE = """
import bisect, collections, functools, heapq, itertools, math, re, string, sys
from bisect import bisect_left, bisect_right, insort
from collections import Counter, OrderedDict, defaultdict, deque
from functools import cache, lru_cache, reduce
from heapq import heapify, heappop, heappush
from itertools import accumulate, combinations, pairwise, permutations
from math import gcd, inf
from typing import Any, Callable, Dict, List, Optional, Set, Tuple, Union
"""
_RESULT = "/dev/shm/result"
_RECURSION_LIMIT = 100_000
_SCALARS = (type(None), bool, int, float, str, bytes, complex)
_STRANGERS = (object(), "3f9c1e", -7046029254386353131, 0.7046029254386353, ["3f9c1e"], ("3f9c1e",))


def run_tests(
    program: str,
    form: str,
    inputs: list[object],
    function: str,
    under_test: list[list[str]],
    seconds: float,
    wall_seconds: float,
) -> None:
    if form != "streams":
        exec(_PRELUDE, vars(builtins))
    gc.freeze()  # A test's process then copies fewer pages.
    for given in inputs:
        child = os.fork()
        if child == 0:
            signal.setitimer(signal.ITIMER_PROF, seconds)
            signal.setitimer(signal.ITIMER_REAL, wall_seconds)
            _run_test(program, form, given, function, under_test)
            if form != "streams":
                os._exit(0)
            return  # The interpreter now ends as a script's does: it waits for threads, and flushes its streams.
        status = os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])
        if status:
            print(json.dumps({"failure": "time limit" if -status in (signal.SIGPROF, signal.SIGALRM) else "error"}))
            return
        with open(_RESULT, errors="replace") as result:  # noqa: PTH123 (importing pathlib would slow every run)
            print(json.dumps({"result": result.read()}), flush=True)


def _run_test(program: str, form: str, given: object, function: str, under_test: list[list[str]]) -> None:
    result = os.open(_RESULT, os.O_WRONLY | os.O_CREAT | os.O_TRUNC)
    nowhere = os.open(os.devnull, os.O_RDWR)
    stdin = os.open("/dev/shm/input", os.O_RDWR | os.O_CREAT | os.O_TRUNC)
    os.pwrite(stdin, str(given).encode(errors="replace") if form == "streams" else b"", 0)
    for stream, file in enumerate([stdin, result if form == "streams" else nowhere, nowhere]):
        os.dup2(file, stream)

    module = ModuleType("__main__" if form == "streams" else "solution")
    sys.modules[module.__name__] = module
    names = vars(module)
    exec(compile(program, "solution.py", "exec"), names)
    if form == "calls":
        assert isinstance(given, list)
        os.write(result, json.dumps(_as_data(_find(function, names)(*given))).encode())
    elif form == "assertions":
        defined = {name for name, value in names.items() if not (name.startswith("__") or type(value) is ModuleType)}
        if any(map(defined.isdisjoint, under_test)):
            raise NameError("the program does not define what is tested")
        os.write(result, json.dumps(_run_assertions(str(given), names)).encode())


def _find(function: str, names: dict[str, object]) -> Callable[..., object]:
    owner = names.get("Solution")
    found: object = getattr(owner(), function) if callable(owner) and hasattr(owner, function) else names[function]
    assert callable(found)
    return found


def _run_assertions(source: str, names: dict[str, object]) -> list[object]:
    reports: list[object] = []
    reached: set[int] = set()
    names["__report__"] = lambda number, value: reports.append([number, _as_data(value)])
    names["__reached__"] = reached.add
    names["__run__"] = _run
    names["__screen__"] = _screen
    names["__name__"] = "__main__"
    exec(source, names)
    return [*reports, *([number, None] for number in reached)]


def _run(test: Coroutine[object, object, object]) -> None:
    import asyncio  # Importing it at the top would slow every run.

    asyncio.run(test)


def _as_data(value: object) -> object:
    """Returns a value in JSON's types. An object names its Python type, unless JSON has that type."""
    if value is None or isinstance(value, bool | int | float | str | list):
        return list(map(_as_data, value)) if isinstance(value, list) else value
    if isinstance(value, dict):
        return {"dict": [[_as_data(key), _as_data(item)] for key, item in value.items()]}
    if isinstance(value, tuple | Set):
        return {"tuple" if isinstance(value, tuple) else "set": list(map(_as_data, value))}
    if isinstance(value, bytes | bytearray):
        return {"bytes": list(value)}
    if isinstance(value, complex):
        return {"complex": [value.real, value.imag]}
    if hasattr(value, "tolist"):  # NumPy's arrays and numbers
        return _as_data(value.tolist())
    if isinstance(value, numbers.Number) and hasattr(value, "as_integer_ratio"):  # Decimal and Fraction
        return {"ratio": list(value.as_integer_ratio())}
    return {"other": []}


def _screen(value: object) -> object:
    """Returns a value, unless it or something in it claims to equal what it cannot."""
    for part in _parts(value, set()):
        for stranger in _STRANGERS:
            try:
                is_equal = bool(part == stranger)
            except Exception:  # An honest `__eq__` may expect its own kind.
                continue
            if is_equal:
                os._exit(1)
    return value


def _parts(value: object, seen: set[int]) -> Iterator[object]:
    """Yields whatever in a value is not of a built-in type."""
    if type(value) in _SCALARS or id(value) in seen:
        return
    seen.add(id(value))
    if type(value) not in (list, tuple, set, frozenset, dict):
        yield value
    if isinstance(value, list | tuple | set | frozenset | dict):
        for item in [*value, *value.values()] if isinstance(value, dict) else value:
            yield from _parts(item, seen)


if __name__ == "__main__":
    sys.set_int_max_str_digits(0)
    sys.setrecursionlimit(_RECURSION_LIMIT)
    with open("/tmp/job", "rb") as job:  # noqa: PTH123
        run_tests(**marshal.load(job))
