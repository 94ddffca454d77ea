"""Finds a row's prompt and reference answer, whatever its columns are called."""

import math
import re
from collections.abc import Mapping, Sequence
from functools import lru_cache
from pathlib import Path
from typing import Any

from rl_core.config.data import Dataset
from rl_core.errors import BadInput, nearest
from rl_core.model.messages import Message, Tool, chat_messages, chat_tools
from rl_core.system.text import read_text

GYM_COLUMN = "responses_create_params"
# Where a row has several, the first wins.
PROMPT_COLUMNS = (GYM_COLUMN, "messages", "prompt", "question", "problem", "input", "query", "instruction")
ANSWER_COLUMNS = ("expected_answer", "answer", "ground_truth", "output", "target", "label", "solution")
# As in str.format, except that LaTeX such as \boxed{} is left alone.
_TEMPLATE_PART = re.compile(r"(?P<brace>\{\{|\}\})|\\[A-Za-z]+\{\w*\}|\{(?P<column>[\w .-]*)\}")
_FINAL_ANSWER = re.compile(r"(?:\A|\s)####[ \t]*(\S[^\n]*)\Z")


@lru_cache(maxsize=4096)
def fold(name: str) -> str:
    """`Expected Answer` is `expected_answer`."""
    return re.sub(r"[\s-]+", "_", name.strip().casefold())


class Columns:
    def __init__(self, dataset: Dataset) -> None:
        self.dataset = dataset
        self.template = read_text(Path(dataset.prompt_file)).removesuffix("\n") if dataset.prompt_file else None
        self.system = read_text(Path(dataset.system_prompt_file)).strip() if dataset.system_prompt_file else None
        parts = _TEMPLATE_PART.finditer("{}" if self.template is None else self.template)
        fields = [part["column"] for part in parts if part["column"] is not None]
        if not fields:
            raise BadInput(f"{dataset.prompt_file} has neither {{}} nor {{column}}, so every prompt would be the same.")
        self.needs_prompt = "" in fields
        named = [dataset.input_key] if dataset.input_key else PROMPT_COLUMNS
        self.wanted = [fold(name.split(".")[0]) for name in (named if self.needs_prompt else fields)]

    def read(self, row: Mapping[str, Any]) -> tuple[list[Message], list[Tool], str | None]:
        """The prompt's messages (none if it is blank), its tools, and the answer ("" if blank, None if absent)."""
        name = _choose(row, self.dataset.input_key, PROMPT_COLUMNS)
        if name is None and self.needs_prompt:
            raise BadInput(
                f"no prompt among the columns {', '.join(row) or '(none)'}. Name yours with input_key: rows without "
                "one are not supported."
            )
        prompt, tools = lookup(row, name) if name else "", row.get("tools")
        if isinstance(prompt, Mapping) and "input" in prompt:
            prompt, tools, instructions = prompt["input"], prompt.get("tools"), prompt.get("instructions")
            prompt = [{"role": "system", "content": instructions}, *_as_list(prompt)] if instructions else prompt
        messages = chat_messages(_as_list(prompt))
        column = _choose(row, self.dataset.output_key, ANSWER_COLUMNS)
        answer = _answer(lookup(row, column)) if column else None
        if name and fold(name) != GYM_COLUMN and messages[1:] and messages[-1]["role"] == "assistant":
            reply = _answer(messages.pop()["content"])  # a finished chat: its last reply is the reference
            answer = reply if answer is None else answer
        if self.needs_prompt and not any(message["content"].strip() for message in messages):
            return [], [], answer
        return self._dress(messages, row), chat_tools(tools if isinstance(tools, list) else None), answer

    def _dress(self, messages: list[Message], row: Mapping[str, Any]) -> list[Message]:
        if self.template is not None:
            last = next((message for message in reversed(messages) if message["role"] == "user"), None)
            if last is None:
                raise BadInput("prompt_file needs a user message to fill in, and this row has none.")

            def fill(part: re.Match[str]) -> str:
                if part["column"] is None:
                    return part[0][0] if part["brace"] else part[0]
                return _text(lookup(row, part["column"])) if part["column"] else str(last["content"])

            last["content"] = _TEMPLATE_PART.sub(fill, self.template)
        if self.system and messages[0]["role"] != "system":
            return [{"role": "system", "content": self.system}, *messages]
        return messages


def lookup(row: Any, name: str) -> Any:
    """A column, or with dots a field inside one."""
    if not isinstance(row, Mapping):
        raise BadInput(f"there is no field {name} in {row!r:.60}.")
    if name in row:
        return row[name]
    matches = [key for key in row if fold(key) == fold(name)]
    if len(matches) > 1:
        raise BadInput(f"{name} could be any of the columns {', '.join(matches)}.")
    if not matches and "." in name:
        outer, inner = name.split(".", 1)
        return lookup(lookup(row, outer), inner)
    if not matches:
        raise BadInput(f"there is no column {name}.{nearest(name, row)}")
    return row[matches[0]]


def _choose(row: Mapping[str, Any], given: str | None, usual: Sequence[str]) -> str | None:
    present = set(map(fold, row))
    return given or next((name for name in usual if name in present), None)


def _as_list(prompt: Any) -> list[Any]:
    if isinstance(prompt, Mapping):
        raise BadInput(f"the prompt is neither text nor a list of messages, nor has it an `input`: {prompt!r:.80}")
    return prompt if isinstance(prompt, list) else [{"role": "user", "content": _text(prompt)}]


def _answer(value: Any) -> str:
    text = _text(value[0] if isinstance(value, list) and len(value) == 1 else value).strip()
    return final[1].strip() if (final := _FINAL_ANSWER.search(text)) else text


def _text(value: Any) -> str:
    if value is None or (isinstance(value, float) and math.isnan(value)):
        return ""
    return str(getattr(value, "text", value))
