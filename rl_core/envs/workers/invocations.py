"""Calls the user's function with the arguments that its form takes. This runs in a worker."""

import inspect
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from types import SimpleNamespace
from typing import Any

from rl_core.envs.workers.acting import act_alone, act_beside_others, read_answer
from rl_core.envs.workers.failures import MissingColumn
from rl_core.envs.workers.results import as_json, read_batch, read_measure, read_reward
from rl_core.errors import BadInput


class Row(dict[str, Any]):
    """Holds a row's columns. A name that is not there exactly is looked up again without regard to case."""

    def __missing__(self, key: str) -> Any:
        for name, value in self.items():
            if name.casefold() == str(key).casefold():
                return value
        raise KeyError(key) from MissingColumn(key)

    def get(self, key: str, default: Any = None) -> Any:
        try:
            return self[key]
        except KeyError:
            return default


class GateSample(SimpleNamespace):
    """What a gate's function gets. docs/gates.md lists its attributes."""

    def __init__(self, row: dict[str, Any] | str, turns: Sequence[dict[str, Any]], **fields: Any) -> None:
        """`row` is text if the row could not be read, and then says why."""
        super().__init__(**fields, turns=[SimpleNamespace(**turn) for turn in turns])
        self._row = row

    @property
    def row(self) -> Row:
        if isinstance(self._row, str):
            raise BadInput(self._row)
        return Row(self._row)

    def __getitem__(self, name: str) -> Any:
        return getattr(self, name)


@dataclass(frozen=True)
class Invocation:
    call: Callable[[], Any]
    """Calls the user's function, and returns its result or a coroutine."""
    read: Callable[[Any], Any]
    """Turns the result into the worker's reply."""


def describe_function(function: Callable[..., Any]) -> dict[str, Any]:
    """Returns the names of a function's parameters, whether it has `**kwargs`, and whether it is asynchronous."""
    parameters: list[inspect.Parameter] = []
    with suppress(ValueError, TypeError):  # A function that is written in C may have no signature.
        parameters = list(inspect.signature(function).parameters.values())
    named = [each for each in parameters if each.kind not in (each.VAR_POSITIONAL, each.VAR_KEYWORD)]
    return {
        "names": [each.name for each in named],
        "takes_any": any(each.kind is each.VAR_KEYWORD for each in parameters),
        "is_async": inspect.iscoroutinefunction(function) or inspect.iscoroutinefunction(type(function).__call__),
    }


def invocation(function: Callable[..., Any], request: dict[str, Any]) -> Invocation:
    form = request.get("read_as", "winnow")
    read = partial(read_reward, form=form, may_be_none=request.get("is_part", False))
    match request:
        case {"do": "score", "completion": completion, "row": row}:
            return Invocation(partial(function, completion, Row(row)), read)
        case {"do": "score_as_verl", "arguments": arguments}:
            return Invocation(partial(_call_by_name, function, arguments), read)
        case {"do": "score_as_trl", "arguments": arguments}:
            return _trl_invocation(function, arguments, form)
        case {"do": "score_as_verl_batch", "arguments": arguments}:
            read_all = partial(read_batch, size=len(arguments["solution_strs"]), form=form)
            return Invocation(partial(_call_by_name, function, arguments), read_all)
        case {"do": "act", "row": row, "variables": variables, "seed": seed}:
            return Invocation(partial(act_alone, function, Row(row), variables, seed), read_answer)
        case {"do": "act", "row": row, "variables": variables}:
            return Invocation(partial(act_beside_others, function, Row(row), variables), read_answer)
        case {"do": "call", "arguments": arguments}:
            return Invocation(partial(function, **arguments), as_json)
        case {"do": "measure", "sample": fields}:
            return Invocation(partial(function, GateSample(**fields)), read_measure)
    raise ValueError(f"unknown request {request}")


def _trl_invocation(function: Callable[..., Any], arguments: dict[str, Any], form: str) -> Invocation:
    """Adds TRL's two logging functions to the arguments. What they log becomes part of each sample's `info`."""
    size = len(arguments["completions"])
    logged: list[dict[str, Any]] = [{} for _ in range(size)]

    def log_extra(column: str, values: Sequence[Any]) -> None:
        for info, value in zip(logged, values, strict=True):
            info[column] = value

    def log_metric(name: str, value: float) -> None:
        log_extra(name, [value] * size)

    def read(result: Any) -> list[dict[str, Any]]:
        scores = read_batch(result, size, form)
        return [score | {"info": as_json(info) | score["info"]} for score, info in zip(scores, logged, strict=True)]

    trainer_state = SimpleNamespace(**arguments["trainer_state"])
    additions = {"trainer_state": trainer_state, "log_extra": log_extra, "log_metric": log_metric}
    return Invocation(partial(_call_by_name, function, arguments | additions), read)


def _call_by_name(function: Callable[..., Any], arguments: dict[str, Any]) -> Any:
    """Calls a function with those of the arguments that it takes."""
    signature = describe_function(function)
    if signature["takes_any"]:
        return function(**arguments)
    return function(**{name: arguments[name] for name in signature["names"] if name in arguments})
