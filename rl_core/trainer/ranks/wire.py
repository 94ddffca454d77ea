"""What passes between the flow and the ranks: JSON on an authenticated socket, and arrays in files that it names.

Only `send_bytes` and `recv_bytes` are used on the socket, and arrays are safetensors, so nothing is ever unpickled.
"""

import json
from collections.abc import Mapping
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any

import numpy as np
from safetensors import safe_open
from safetensors.numpy import save_file

from rl_core.algorithm.updates import Denominators, Row, Tokens, Update
from rl_core.samples.arrays import TokenArrays, arrays_by_name, arrays_used_by
from rl_core.system.files import atomic
from rl_core.trainer.protocol import Logprobs
from rl_core.trainer.ranks.routes import TABLE_PREFIX, FiledTokens, split_off_routes

_MAX_MESSAGE_BYTES = 2**26  # A large model's checksums take megabytes.
_DECLARED = "declared."
"""The prefix that keeps the names of declared per-token arrays apart from the other arrays of a row."""


def send(connection: Connection, **message: Any) -> None:
    connection.send_bytes(json.dumps(message).encode())


def receive(connection: Connection) -> dict[str, Any]:
    return dict(json.loads(connection.recv_bytes(_MAX_MESSAGE_BYTES)))


def write_sequences(path: Path, sequences: Mapping[int, Tokens]) -> None:
    placed, tables = split_off_routes(sequences)
    _write(path, {number: _arrays_of_tokens(tokens) for number, tokens in placed.items()}, tables)


def read_sequences(path: Path) -> dict[int, Tokens]:
    return {number: _tokens(arrays, path) for number, arrays in _read(path).items()}


def write_update(path: Path, update: Update) -> None:
    placed, tables = split_off_routes({number: row.tokens for number, row in update.rows.items()})
    rows = {}
    for number, row in update.rows.items():
        arrays = {name: array for name, array in vars(row).items() if isinstance(array, np.ndarray)}
        if row.open_as_chosen is not None:
            arrays["open_as_chosen"] = np.array([row.open_as_chosen])
        rows[number] = arrays | _arrays_of_tokens(placed[number]) | _name_declared(row.arrays)
    _write(path, rows, tables)


def read_update(path: Path, denominators: Denominators) -> Update:
    rows = {}
    for number, arrays in _read(path).items():
        rows[number] = Row(
            tokens=_tokens(arrays, path),
            advantages=arrays["advantages"],
            generation=arrays.get("generation"),
            previous=arrays.get("previous"),
            reference=arrays.get("reference"),
            arrays=arrays_used_by("loss", _find_declared(arrays)),
            open_as_chosen=arrays["open_as_chosen"].item() if "open_as_chosen" in arrays else None,
        )
    return Update(rows, denominators)


def write_logprobs(path: Path, logprobs: Logprobs) -> None:
    _write(path, {number: {"logprobs": values} for number, values in logprobs.items()}, tables={})


def read_logprobs(path: Path) -> Logprobs:
    return {number: arrays["logprobs"] for number, arrays in _read(path).items()}


def _arrays_of_tokens(tokens: Tokens) -> dict[str, Any]:
    group = np.frombuffer(tokens.group.encode(), np.uint8)
    arrays = {"ids": tokens.ids, "positions": tokens.positions, "context_starts": np.array(tokens.context_starts)}
    return arrays | {"group": group} | _name_declared(tokens.arrays)


def _tokens(arrays: Mapping[str, Any], file: Path) -> Tokens:
    group = arrays["group"].tobytes().decode()
    declared = arrays_used_by("forward", _find_declared(arrays))
    context_starts = tuple(arrays["context_starts"].tolist())
    return FiledTokens(arrays["ids"], arrays["positions"], group, declared, context_starts, file=file)


def _name_declared(arrays: TokenArrays) -> dict[str, Any]:
    return {_DECLARED + array.name: values for array, values in arrays.items()}


def _find_declared(arrays: Mapping[str, Any]) -> TokenArrays:
    declared = {_DECLARED + name: array for name, array in arrays_by_name().items()}
    return {declared[key]: values for key, values in arrays.items() if key.startswith(_DECLARED)}


def _write(path: Path, rows: Mapping[int, Mapping[str, Any]], tables: Mapping[str, Any]) -> None:
    flat = dict(tables)
    for number, arrays in rows.items():
        for name, array in arrays.items():
            flat[f"{number}/{name}"] = np.ascontiguousarray(array)
    with atomic(path, durable=False) as partial:
        save_file(flat, partial)


def _read(path: Path) -> dict[int, dict[str, Any]]:
    """Reads every row's arrays, and leaves the tables of routes in the file."""
    rows: dict[int, dict[str, Any]] = {}
    with safe_open(path, "numpy") as file:
        for key in file.offset_keys():
            if not key.startswith(TABLE_PREFIX):
                number, name = key.split("/")
                rows.setdefault(int(number), {})[name] = file.get_tensor(key)
    return dict(sorted(rows.items()))
