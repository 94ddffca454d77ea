"""Decides what an agent is given: its row without the reference answer, and a minimal environment."""

import os
import sys
from collections.abc import Collection, Mapping
from pathlib import Path
from typing import Any

from rl_core.config.user_code import AgentProcess
from rl_core.data.answers import ANSWER_COLUMNS, TEST_COLUMNS
from rl_core.data.cells import unpack
from rl_core.data.columns import has_verl_reference
from rl_core.data.names import first_column, normalise_name
from rl_core.data.prompts import Prompt
from rl_core.errors import BadInput
from rl_core.system.machine import NO_TELEMETRY

_ALWAYS_WITHHELD = {"answer", "expected_answer", "ground_truth", "solution", "reward_model"}
"""Rows often hold the answer twice, as verl's do in `extra_info`. So these names are withheld at any depth."""
_ALWAYS_INHERITED = ("HOME", "LANG", "LC_ALL", "LD_LIBRARY_PATH", "PYTHONPATH", "TMPDIR", "TZ", "USER")
_FIXED = {
    **NO_TELEMETRY,
    "OPENAI_AGENTS_DISABLE_TRACING": "1",  # OpenAI's Agents SDK would upload each conversation.
    "PYTHONUNBUFFERED": "1",  # A program that is killed has then written all that it printed.
}


def row_for_agent(prompt: Prompt, shown: Collection[str]) -> dict[str, Any]:
    """Returns a prompt's row without its reference answer, except for the columns in `shown`."""
    reference = prompt.output_key
    if reference is None and not has_verl_reference(prompt.row):
        reference = first_column(prompt.row, ANSWER_COLUMNS)
    withheld = {normalise_name(reference or ""), *TEST_COLUMNS}
    shown = set(map(normalise_name, shown))
    row = {}
    for name, value in prompt.row.items():
        column = normalise_name(name)
        if column in shown:
            row[name] = value
        elif column == normalise_name(prompt.prompt_column or ""):
            row[name] = _without_last_reply(value)
        elif not _is_withheld(column, withheld):
            row[name] = _without(value, column, withheld)
    return row


def _is_withheld(path: str, withheld: Collection[str]) -> bool:
    _, _, last_name = path.rpartition(".")
    return path in withheld or last_name in _ALWAYS_WITHHELD


def _without(cell: Any, path: str, withheld: Collection[str]) -> Any:
    """Removes the withheld fields from a cell. One that was saved as text stays text if it has none."""
    value = unpack(cell)
    if not isinstance(value, Mapping):
        return cell
    paths = {name: f"{path}.{normalise_name(name)}" for name in value}
    kept = [name for name in value if not _is_withheld(paths[name], withheld)]
    cleaned = {name: _without(value[name], paths[name], withheld) for name in kept}
    return cell if cleaned == value else cleaned


def _without_last_reply(cell: Any) -> Any:
    """Removes the assistant's message that ends a chat, because that is the reference of supervised data."""
    messages = unpack(cell)
    if not (isinstance(messages, list) and len(messages) > 1 and isinstance(messages[-1], Mapping)):
        return cell
    return messages[:-1] if str(messages[-1].get("role")).lower() == "assistant" else cell


def agent_environment(key: str, settings: AgentProcess, python: str = sys.executable) -> dict[str, str]:
    """Returns all the variables of an agent's process. The folder of `python` comes first on its PATH."""
    if settings.folder and not Path(settings.folder).is_dir():
        raise BadInput(f"{key}.folder: there is no folder {settings.folder}.")
    names = [name for name in (*_ALWAYS_INHERITED, *settings.inherit_env) if name in os.environ]
    inherited = {name: os.environ[name] for name in names}
    path = os.pathsep.join([str(Path(python).parent), os.environ.get("PATH", os.defpath)])
    unproxied = ",".join(filter(None, ["127.0.0.1", inherited.get("no_proxy") or inherited.get("NO_PROXY")]))
    return _FIXED | inherited | {"PATH": path, "NO_PROXY": unproxied, "no_proxy": unproxied}
