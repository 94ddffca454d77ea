"""Reads a row into chat messages, tools and a reference, whatever its columns are called."""

import re
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from rl_core.chat.messages import PREFILL, Message, Tool, chat_messages, chat_tools, without_details
from rl_core.config.data import Dataset
from rl_core.config.environments import EnvSection
from rl_core.data.answers import ANSWER_COLUMNS, accepted_answers, final_answer, grader_reference, is_finished_reply
from rl_core.data.cells import as_text, unpack
from rl_core.data.names import first_column, lookup, normalise_name
from rl_core.data.row_tools import restore_schema, tool_list, without_nulls
from rl_core.data.template import apply_template, placeholders
from rl_core.errors import BadInput
from rl_core.system.text import read_text

GYM_COLUMN = "responses_create_params"
VERL_REFERENCE = "reward_model.ground_truth"
# Where a row has several, the first wins.
PROMPT_COLUMNS = (GYM_COLUMN, "messages", "prompt", "question", "problem", "input", "query", "instruction")
_SYSTEM_COLUMNS = ("system", "system_prompt", "system_message")
_COMPANION_COLUMNS = ("instruction", "input", "context", "passage", "choices", "options", "history")
_CHAT_AS_TEXT = re.compile(r"""\s*[\[{](?=.*["'](?:role|from)["']\s*:)(?=.*["'](?:content|value)["']\s*:)""", re.DOTALL)
_SUMMARY_LABEL = re.compile(r"\s*((grand |sub-?)?totals?|sum|average)[:\s]*", re.IGNORECASE)


@dataclass
class Reading:
    """Holds what was read from one row."""

    row: dict[str, Any]
    messages: list[Message] = field(default_factory=list)
    """A blank prompt has none."""
    tools: list[Tool] = field(default_factory=list)
    answers: list[str] = field(default_factory=list)
    """The accepted answers. A row without a reference has none, and a blank reference is ""."""
    question: list[Message] = field(default_factory=list)
    """The messages without a prefill, a system column or details. Rows that ask the same are held out together."""
    listed_tools: list[Tool] = field(default_factory=list)
    """The tools exactly as the row lists them. They belong to the question."""
    remarks: list[str] = field(default_factory=list)
    """Warnings about what may not reach the model as the row's author meant."""


class Columns:
    """Reads a dataset's rows for one environment. Rows for an agent get no template, system prompt or prefill."""

    def __init__(self, dataset: Dataset, environment: EnvSection, *, from_arrow: bool) -> None:
        self.dataset = dataset
        self.for_agent = not environment.renders_prompts
        self.for_grader = bool(environment.graders)
        """A built-in grader needs a reference in every row."""
        self.from_arrow = from_arrow
        self.template: str | None = None
        if dataset.prompt_file and not self.for_agent:
            self.template = read_text(Path(dataset.prompt_file)).removesuffix("\n")
        self.system_prompt: str | None = None
        if dataset.system_prompt_file and not self.for_agent:
            self.system_prompt = read_text(Path(dataset.system_prompt_file)).strip()

        in_template = placeholders("{}" if self.template is None else self.template)
        if not in_template:
            raise BadInput(f"{dataset.prompt_file} has neither {{}} nor {{column}}, so every prompt would be the same.")
        self.needs_prompt = "" in in_template
        """Whether a row needs a prompt column. It does not if the template names all of its columns."""
        self.named = {normalise_name(name) for name in (*in_template, dataset.input_key, dataset.output_key) if name}
        """The columns to which the recipe gives a use."""

        if not self.needs_prompt:
            names = in_template
        elif dataset.input_key:
            names = [dataset.input_key]
        else:
            names = list(PROMPT_COLUMNS)
        self.wanted = [normalise_name(name.split(".")[0]) for name in names]
        """The columns that a prompt may come from. Readers recognise a header or a row by them."""

    def read(self, row: dict[str, Any]) -> Reading:
        column = self.dataset.input_key or _prompt_column(row)
        if column is None and self.needs_prompt:
            raise BadInput(
                f"no prompt among the columns {', '.join(row) or '(none)'}. Name yours with input_key: rows without "
                "one are not supported."
            )
        is_gym_request = normalise_name(column or "") == GYM_COLUMN
        reading = Reading(row)
        self._read_prompt(reading, column)
        self._read_reference(reading)
        prefill = None if is_gym_request else self._take_last_reply(reading)

        messages = reading.messages
        if self.needs_prompt and not any(message["content"].strip() for message in messages):
            return Reading(row, answers=reading.answers)
        if self.template is not None:
            apply_template(self.template, messages, row)
        has_system_turn = messages[0]["role"] == "system"
        if self.system_prompt and not has_system_turn:
            messages.insert(0, {"role": "system", "content": self.system_prompt})
        reading.question = [without_details(message) for message in messages]
        if self.for_agent:
            reading.messages = reading.question
            reading.row = self._row_for_gym(row)
        elif not is_gym_request:
            self._read_system_column(reading, has_system_turn)
        if prefill:
            messages.append(prefill | {PREFILL: True})
        return reading

    def _read_prompt(self, reading: Reading, column: str | None) -> None:
        """Reads the messages in the prompt column, and the tools that go with them."""
        row = reading.row
        cell = lookup(row, column) if column else ""
        prompt = _unpack_prompt(cell, column or "")
        items = without_nulls(prompt) if self.from_arrow and prompt is cell else prompt
        tools = lookup(row, "tools") if first_column(row, ["tools"]) else None
        if isinstance(prompt, Mapping) and "input" in prompt:  # a request in OpenAI's Responses format
            tools = prompt.get("tools")
            items = _as_list(items.get("input"))
            if instructions := prompt.get("instructions"):
                items = [{"role": "system", "content": instructions}, *items]
        elif column and not isinstance(prompt, list | Mapping):
            items = self._read_plain_prompt(reading, column, as_text(prompt))
        reading.messages = chat_messages(_as_list(items))
        self._read_tools(reading, tools)

    def _read_plain_prompt(self, reading: Reading, column: str, text: str) -> str:
        """Returns a prompt that is plain text, after Alpaca's instruction if the row has one."""
        row = reading.row
        if _CHAT_AS_TEXT.match(text):
            reading.remarks.append(
                "the prompt looks like a chat, but is not a whole list of messages with `role` and `content`. "
                "The model sees it as text, brackets included."
            )
        if _SUMMARY_LABEL.fullmatch(text):
            reading.remarks.append(
                "the row looks like a spreadsheet's total. It is used as a prompt until you remove it."
            )
        if self.dataset.input_key or self.for_agent or not self.needs_prompt:
            return text
        if column == "input" and "instruction" not in self.named and first_column(row, ["instruction"]):
            parts = [as_text(lookup(row, "instruction")), text]
            text = "\n\n".join(part for part in parts if part.strip())
        for name, value in row.items():
            unused = normalise_name(name) in _COMPANION_COLUMNS and normalise_name(name) not in self.named
            if unused and not _is_shown(value, text + (self.template or "")):
                reading.remarks.append(
                    f"the column {name} does not reach the model. If it should, write {{{name}}} in a prompt_file. "
                    f"If not, set input_key: {column}."
                )
        return text

    def _read_tools(self, reading: Reading, cell: Any) -> None:
        tools = tool_list(cell)
        if tools is None and as_text(cell).strip() and "tools" not in self.named:
            reading.remarks.append("`tools` is not a list of tool definitions, so the model does not see it.")
        reading.tools = chat_tools([restore_schema(tool, from_arrow=self.from_arrow) for tool in tools or []])
        reading.listed_tools = chat_tools(tools if isinstance(cell, list) else None)

    def _read_reference(self, reading: Reading) -> None:
        column = self.dataset.output_key or _reference_column(reading.row)
        if column is None:
            return
        value = lookup(reading.row, column)
        if self.for_grader:
            value = grader_reference(value, column)
        reading.answers = accepted_answers(value)
        if self.for_grader and value == []:
            reading.remarks.append("the list of accepted answers is empty. Fill it in, or remove the row.")
        if self.for_grader and len(reading.answers) > 1 and not any(isinstance(item, str) for item in value):
            reading.remarks.append(
                "the reference is a list of numbers, and any one of them is accepted. If it is one answer, such as "
                'an interval, save it as text: "[1, 2]".'
            )

    def _take_last_reply(self, reading: Reading) -> Message | None:
        """Removes an assistant turn from the end of the messages. Returns it if the model is to continue it."""
        if len(reading.messages) < 2 or reading.messages[-1]["role"] != "assistant":
            return None
        reply = reading.messages.pop()
        text = reply["content"]
        can_continue = bool(text.strip()) and "tool_calls" not in reply and not self.for_agent
        if self.dataset.prefill and can_continue:
            return reply
        if not reading.answers and not self.dataset.prefill:
            reading.answers = [final_answer(text)]
            return None
        if self.dataset.prefill is False or reply == {"role": "assistant", "content": ""}:
            return None
        if not can_continue:
            reading.remarks.append(
                "the last assistant turn is left out. Only a turn of plain text can be continued, and not in Gym."
            )
            return None
        if is_finished_reply(text, reading.answers):
            reading.remarks.append(
                "the last assistant turn gives an answer, so it is left out. Set prefill: false to confirm that, or "
                "prefill: true to have the model continue it."
            )
            return None
        reading.remarks.append(
            "the model continues the last assistant turn. Set prefill: true to confirm that, or prefill: false if "
            "the turn is a finished reply, which would give the answer away."
        )
        return reply

    def _read_system_column(self, reading: Reading, has_system_turn: bool) -> None:
        """Makes the row's system column the system turn, unless its chat has one. It replaces `system_prompt_file`."""
        for name, value in reading.row.items():
            if normalise_name(name) not in _SYSTEM_COLUMNS or normalise_name(name) in self.named:
                continue
            text = as_text(value).strip()
            if text and isinstance(value, str) and not has_system_turn:
                replaced = 1 if self.system_prompt else 0
                reading.messages[:replaced] = [{"role": "system", "content": value}]
                has_system_turn = True
            elif text and text != reading.messages[0]["content"].strip():
                cause = "the row has another system turn" if has_system_turn else "it is not text"
                reading.remarks.append(f"the column {name} does not reach the model, because {cause}.")

    def _row_for_gym(self, row: dict[str, Any]) -> dict[str, Any]:
        """Returns the row for a Gym agent, which shows the model the tools in the row's request."""
        request = unpack(row.get(GYM_COLUMN))
        if not isinstance(request, dict):
            return row
        if tools := tool_list(request.get("tools")):
            request = request | {"tools": [restore_schema(tool, from_arrow=self.from_arrow) for tool in tools]}
        return row | {GYM_COLUMN: request}


def _prompt_column(row: Mapping[str, Any]) -> str | None:
    """Beside a `prompt` that is a chat, as verl and TRL have it, `messages` is left over from supervised data."""
    column = first_column(row, PROMPT_COLUMNS)
    return "prompt" if column == "messages" and row.get("prompt") and isinstance(row["prompt"], list) else column


def _reference_column(row: Mapping[str, Any]) -> str | None:
    """verl's own field comes first, unless it is blank and another column has an answer."""
    other = first_column(row, ANSWER_COLUMNS)
    if has_verl_reference(row) and (other is None or as_text(lookup(row, VERL_REFERENCE)).strip()):
        return VERL_REFERENCE
    return other


def has_verl_reference(row: Mapping[str, Any]) -> bool:
    """Tells whether a row has its reference where verl keeps it, in a struct or in a flattened column."""
    reward_model = unpack(row.get("reward_model"))
    return VERL_REFERENCE in row or (isinstance(reward_model, Mapping) and "ground_truth" in reward_model)


def _unpack_prompt(cell: Any, column: str) -> Any:
    """Returns the chat or the Gym request that a cell holds as text. Any other cell stays as it is."""
    value = unpack(cell)
    if isinstance(value, Mapping) and normalise_name(column) == GYM_COLUMN:
        return value
    if isinstance(value, list) and all(isinstance(item, Mapping) for item in value):
        has_message = any("role" in item and "content" in item for item in value)
        return value if has_message else cell
    return cell


def _as_list(prompt: Any) -> list[Any]:
    """Returns a prompt as a list of messages. Plain text becomes one user message."""
    if isinstance(prompt, Mapping):
        raise BadInput(f"the prompt is neither text nor a list of messages, nor has it an `input`: {prompt!r:.80}")
    if isinstance(prompt, list):
        return prompt
    return [{"role": "user", "content": as_text(prompt)}]


def _is_shown(cell: Any, text: str) -> bool:
    """Tells whether a text holds all that is in a cell."""
    if as_text(cell).strip() in text:
        return True
    value = unpack(cell)
    if isinstance(value, Mapping):
        value = list(value.values())
    return isinstance(value, list) and all(_is_shown(item, text) for item in value)
