"""What passes between the flow and the ranks: JSON on an authenticated socket, and arrays in files that it names.

Only `send_bytes` and `recv_bytes` are used on the socket, and arrays are safetensors, so nothing is ever unpickled.
"""

import json
from collections.abc import Mapping
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any

import numpy as np
from safetensors.numpy import load_file, save_file

from rl_core.algorithm.updates import Denominators, Row, Tokens, Update
from rl_core.system.files import atomic
from rl_core.trainer.protocol import Logprobs

_MAX_MESSAGE_BYTES = 2**20


def send(connection: Connection, **message: Any) -> None:
    connection.send_bytes(json.dumps(message).encode())


def receive(connection: Connection) -> dict[str, Any]:
    return dict(json.loads(connection.recv_bytes(_MAX_MESSAGE_BYTES)))


def write_sequences(path: Path, sequences: Mapping[int, Tokens]) -> None:
    _write(path, {number: _token_arrays(tokens) for number, tokens in sequences.items()})


def read_sequences(path: Path) -> dict[int, Tokens]:
    return {number: _tokens(arrays) for number, arrays in _read(path).items()}


def write_update(path: Path, update: Update) -> None:
    rows = {}
    for number, row in update.rows.items():
        arrays = {name: array for name, array in vars(row).items() if isinstance(array, np.ndarray)}
        rows[number] = arrays | _token_arrays(row.tokens)
    _write(path, rows)


def read_update(path: Path, denominators: Denominators) -> Update:
    rows = {
        number: Row(_tokens(row), row["advantages"], row["generation"], row.get("previous"), row.get("reference"))
        for number, row in _read(path).items()
    }
    return Update(rows, denominators)


def write_logprobs(path: Path, logprobs: Logprobs) -> None:
    _write(path, {number: {"logprobs": values} for number, values in logprobs.items()})


def read_logprobs(path: Path) -> Logprobs:
    return {number: arrays["logprobs"] for number, arrays in _read(path).items()}


def _token_arrays(tokens: Tokens) -> dict[str, Any]:
    return {"ids": tokens.ids, "positions": tokens.positions, "group": np.frombuffer(tokens.group.encode(), np.uint8)}


def _tokens(arrays: Mapping[str, Any]) -> Tokens:
    return Tokens(arrays["ids"], arrays["positions"], arrays["group"].tobytes().decode())


def _write(path: Path, rows: Mapping[int, Mapping[str, Any]]) -> None:
    flat = {f"{number}/{name}": np.ascontiguousarray(a) for number, row in rows.items() for name, a in row.items()}
    with atomic(path, durable=False) as partial:
        save_file(flat, partial)


def _read(path: Path) -> dict[int, dict[str, Any]]:
    rows: dict[int, dict[str, Any]] = {}
    for key, array in load_file(path).items():
        number, name = key.split("/")
        rows.setdefault(int(number), {})[name] = array
    return dict(sorted(rows.items()))
