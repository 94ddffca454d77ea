"""Decides what an agent is given: its row without the reference answer, and a minimal environment."""

import os
import sys
from collections.abc import Collection, Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from rl_core.chat.marks import with_data_urls
from rl_core.config.user_code import AgentProcess
from rl_core.data.answers import ANSWER_COLUMNS, TEST_COLUMNS
from rl_core.data.cells import unpack
from rl_core.data.columns import has_verl_reference
from rl_core.data.names import first_column, normalise_name
from rl_core.data.prompts import Prompt
from rl_core.errors import BadInput
from rl_core.system.machine import NO_TELEMETRY

_ANSWERS = {"answer", "expected_answer", "ground_truth", "reward_model", "solution", "solutions", "canonical_solution"}
_TESTS = {*TEST_COLUMNS, "challenge_test_list", "private_tests", "private_test_cases", "generated_tests"}
_SAID = ("content", "tool_calls", "function_call")
"""The fields of a message that hold what was said."""
_ALWAYS_INHERITED = ("HOME", "LANG", "LC_ALL", "LD_LIBRARY_PATH", "PYTHONPATH", "TMPDIR", "TZ", "USER")
_FIXED = {
    **NO_TELEMETRY,
    "OPENAI_AGENTS_DISABLE_TRACING": "1",  # OpenAI's Agents SDK would upload each conversation.
    "PYTHONUNBUFFERED": "1",  # A program that is killed has then written all that it printed.
}


def row_for_agent(prompt: Prompt, shown: Collection[str]) -> dict[str, Any]:
    """Returns a prompt's row without its reference answer, except for the columns in `shown`. Images are data URLs."""
    reference = prompt.output_key
    if reference is None and not has_verl_reference(prompt.row):
        reference = first_column(prompt.row, ANSWER_COLUMNS)
    names = _ANSWERS | _TESTS
    if not _TESTS.isdisjoint(_field_names(prompt.row)):
        names.add("code")  # It is the solution, as in MBPP.
    withholding = _Withholding(
        names,
        normalise_name(reference or ""),
        normalise_name(prompt.prompt_column or ""),
        set(map(normalise_name, shown)),
    )
    return dict(with_data_urls(withholding.from_fields(prompt.row, "")))


@dataclass(frozen=True)
class _Withholding:
    """Removes references from a row. A path, such as `meta.gold`, names a column or a field inside one."""

    names: Collection[str]
    """Rows often hold the answer twice, as verl's do in `extra_info`. So these names are withheld at any depth."""
    reference: str
    prompt: str
    shown: Collection[str]

    def from_fields(self, fields: Mapping[str, Any], prefix: str) -> dict[str, Any]:
        kept = {}
        for name, cell in fields.items():
            path = prefix + normalise_name(str(name))
            if path in self.shown or (prefix and "role" in fields and name in _SAID):
                kept[name] = cell
            elif path == self.prompt or not (path == self.reference or path.rpartition(".")[2] in self.names):
                kept[name] = self._from_cell(cell, path)
        return kept

    def _from_cell(self, cell: Any, path: str) -> Any:
        """A cell that was saved as text stays text if nothing is removed from it."""
        value = unpack(cell)
        is_prompt = path == self.prompt
        if is_prompt and isinstance(cell, str) and not (isinstance(value, list) and any(map(_role, value))):
            return cell  # The prompt's text only looks like data.
        cleaned: Any = value
        if isinstance(value, list):
            cleaned = [self._from_cell(item, path) for item in _without_last_reply(value, keeps_one=is_prompt)]
        elif isinstance(value, Mapping) and not _is_about_a_tool(value):
            cleaned = self.from_fields(value, f"{path}.")
        return cell if cleaned == value else cleaned


def _field_names(cell: Any) -> Iterator[str]:
    """Yields the names of a cell's fields, at any depth."""
    value = unpack(cell)
    if isinstance(value, Mapping) and not _is_about_a_tool(value):
        yield from (normalise_name(str(name)).rpartition(".")[2] for name in value)
        value = list(value.values())
    if isinstance(value, list):
        for item in value:
            yield from _field_names(item)


def _is_about_a_tool(value: Mapping[str, Any]) -> bool:
    """Recognises a JSON schema, and a call in a history. In these, `answer` is the name of a parameter."""
    return (value.get("type") == "object" and "properties" in value) or value.get("type") == "function_call"


def _without_last_reply(items: list[Any], *, keeps_one: bool) -> list[Any]:
    """Removes the assistant's messages that end a chat, because they are the reference of supervised data."""
    end = len(items)
    while end > keeps_one and _role(items[end - 1]) in ("assistant", "gpt", "model"):
        end -= 1
    return items[:end]


def _role(item: Any) -> str:
    """Returns a message's role, which ShareGPT calls `from`. Anything else has none."""
    return str(item.get("role") or item.get("from") or "").lower() if isinstance(item, Mapping) else ""


def agent_environment(key: str, settings: AgentProcess, python: str = sys.executable) -> dict[str, str]:
    """Returns all the variables of an agent's process. The folder of `python` comes first on its PATH."""
    if settings.folder and not Path(settings.folder).is_dir():
        raise BadInput(f"{key}.folder: there is no folder {settings.folder}.")
    names = [name for name in (*_ALWAYS_INHERITED, *settings.inherit_env) if name in os.environ]
    inherited = {name: os.environ[name] for name in names}
    path = os.pathsep.join([str(Path(python).parent), os.environ.get("PATH", os.defpath)])
    unproxied = ",".join(filter(None, ["127.0.0.1", inherited.get("no_proxy") or inherited.get("NO_PROXY")]))
    return _FIXED | inherited | {"PATH": path, "NO_PROXY": unproxied, "no_proxy": unproxied}
