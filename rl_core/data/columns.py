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
# A template's placeholders and doubled braces are as in str.format, except that LaTeX such as \boxed{} is left alone.
_TEMPLATE_PART = re.compile(r"(?P<brace>\{\{|\}\})|\\[A-Za-z]+\{\w*\}|\{(?P<column>[\w .-]*)\}")
# A worked solution may end in "#### 42", as in GSM8K.
_FINAL_ANSWER = re.compile(r"(?:\A|\s)####[ \t]*(\S[^\n]*)\Z")


@lru_cache(maxsize=4096)
def normalise_name(name: str) -> str:
    """Returns the form in which column names are compared: `Expected Answer` becomes `expected_answer`."""
    return re.sub(r"[\s-]+", "_", name.strip().casefold())


class Columns:
    """Reads a dataset's rows into chat messages, tools and a reference answer."""

    def __init__(self, dataset: Dataset) -> None:
        self.dataset = dataset
        self.template: str | None = None
        if dataset.prompt_file:
            self.template = read_text(Path(dataset.prompt_file)).removesuffix("\n")
        self.system_prompt: str | None = None
        if dataset.system_prompt_file:
            self.system_prompt = read_text(Path(dataset.system_prompt_file)).strip()

        parts = _TEMPLATE_PART.finditer("{}" if self.template is None else self.template)
        placeholders = [part["column"] for part in parts if part["column"] is not None]
        if not placeholders:
            raise BadInput(f"{dataset.prompt_file} has neither {{}} nor {{column}}, so every prompt would be the same.")
        self.needs_prompt = "" in placeholders
        """Whether a row needs a prompt column. It does not if the template names all of its columns."""

        if not self.needs_prompt:
            names = placeholders
        elif dataset.input_key:
            names = [dataset.input_key]
        else:
            names = list(PROMPT_COLUMNS)
        self.wanted = [normalise_name(name.split(".")[0]) for name in names]
        """The columns that a prompt may come from. Readers recognise a header or a row by them."""

    def read(self, row: Mapping[str, Any]) -> tuple[list[Message], list[Tool], str | None]:
        """Returns a row's messages, tools and reference answer.

        A blank prompt has no messages. The answer is "" if it is blank, and None if it is absent.
        """
        prompt_column = _choose_column(row, self.dataset.input_key, PROMPT_COLUMNS)
        if prompt_column is None and self.needs_prompt:
            raise BadInput(
                f"no prompt among the columns {', '.join(row) or '(none)'}. Name yours with input_key: rows without "
                "one are not supported."
            )
        messages, tools = _read_prompt(row, prompt_column)
        answer_column = _choose_column(row, self.dataset.output_key, ANSWER_COLUMNS)
        answer = _final_answer(lookup(row, answer_column)) if answer_column else None

        ends_with_reply = len(messages) > 1 and messages[-1]["role"] == "assistant"
        if ends_with_reply and prompt_column and normalise_name(prompt_column) != GYM_COLUMN:
            # The last reply of a finished chat is no part of the prompt, and can serve as the reference.
            last_reply = messages.pop()
            if answer is None:
                answer = _final_answer(last_reply["content"])

        if self.needs_prompt and not any(message["content"].strip() for message in messages):
            return [], [], answer
        if self.template is not None:
            _apply_template(self.template, messages, row)
        if self.system_prompt and messages[0]["role"] != "system":
            messages.insert(0, {"role": "system", "content": self.system_prompt})
        return messages, chat_tools(tools if isinstance(tools, list) else None), answer


def lookup(row: Any, name: str) -> Any:
    """Returns the value of a column. A name with dots, such as `extra.answer`, reaches a field inside a column."""
    if not isinstance(row, Mapping):
        raise BadInput(f"there is no field {name} in {row!r:.60}.")
    if name in row:
        return row[name]
    matches = [key for key in row if normalise_name(key) == normalise_name(name)]
    if len(matches) > 1:
        raise BadInput(f"{name} could be any of the columns {', '.join(matches)}.")
    if matches:
        return row[matches[0]]
    if "." in name:
        outer, inner = name.split(".", 1)
        return lookup(lookup(row, outer), inner)
    raise BadInput(f"there is no column {name}.{nearest(name, row)}")


def _choose_column(row: Mapping[str, Any], configured: str | None, defaults: Sequence[str]) -> str | None:
    """Returns the configured column, or else the first of the defaults that the row has."""
    present = set(map(normalise_name, row))
    if configured:
        return configured
    for name in defaults:
        if name in present:
            return name
    return None


def _read_prompt(row: Mapping[str, Any], column: str | None) -> tuple[list[Message], Any]:
    """Returns the messages in a row's prompt column, and the row's tools as they were written."""
    prompt = lookup(row, column) if column else ""
    if isinstance(prompt, Mapping) and "input" in prompt:  # a request in OpenAI's Responses format
        items = _as_list(prompt["input"])
        if instructions := prompt.get("instructions"):
            items = [{"role": "system", "content": instructions}, *items]
        return chat_messages(items), prompt.get("tools")
    return chat_messages(_as_list(prompt)), row.get("tools")


def _apply_template(template: str, messages: list[Message], row: Mapping[str, Any]) -> None:
    """Rewrites the last user message with the template. `{}` is that message, and `{column}` is the row's column."""
    user_messages = [message for message in messages if message["role"] == "user"]
    if not user_messages:
        raise BadInput("prompt_file needs a user message to fill in, and this row has none.")
    last = user_messages[-1]

    def fill(part: re.Match[str]) -> str:
        if part["brace"]:  # a doubled brace stands for one
            return part["brace"][0]
        if part["column"] is None:  # LaTeX
            return part[0]
        if part["column"] == "":
            return str(last["content"])
        return _as_text(lookup(row, part["column"]))

    last["content"] = _TEMPLATE_PART.sub(fill, template)


def _as_list(prompt: Any) -> list[Any]:
    """Returns a prompt as a list of messages. Plain text becomes one user message."""
    if isinstance(prompt, Mapping):
        raise BadInput(f"the prompt is neither text nor a list of messages, nor has it an `input`: {prompt!r:.80}")
    if isinstance(prompt, list):
        return prompt
    return [{"role": "user", "content": _as_text(prompt)}]


def _final_answer(value: Any) -> str:
    """Returns an answer as text. Of a worked solution, it keeps only what follows `####`."""
    if isinstance(value, list) and len(value) == 1:
        value = value[0]
    text = _as_text(value).strip()
    if marked := _FINAL_ANSWER.search(text):
        return marked[1].strip()
    return text


def _as_text(value: Any) -> str:
    """Returns a cell as text. A missing value is blank, and a float from JSON keeps its spelling."""
    if value is None or (isinstance(value, float) and math.isnan(value)):
        return ""
    return str(getattr(value, "text", value))
