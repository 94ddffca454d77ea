"""Reads a row into chat messages, tools and a reference, whatever its columns are called."""

import re
from collections.abc import Mapping
from dataclasses import dataclass, field
from functools import lru_cache
from pathlib import Path
from typing import Any

from rl_core.chat.marks import MARK, is_mark
from rl_core.chat.messages import PREFILL, Message, Tool, chat_messages, chat_tools, without_details
from rl_core.config.data import Dataset
from rl_core.config.environments import EnvSection
from rl_core.data.answers import (
    ANSWER_COLUMNS,
    TEST_COLUMNS,
    accepted_answers,
    final_answer,
    grader_reference,
    is_finished_reply,
    tests_reference,
)
from rl_core.data.cells import as_text, unpack
from rl_core.data.doubts import CHOICE_COLUMNS, COMPANION_COLUMNS, is_plainly_unfinished, media_columns, unshown_columns
from rl_core.data.images import attach_images, column_images
from rl_core.data.images.placing import IMAGE_TAG
from rl_core.data.images.rows import IMAGE_COLUMNS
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
_BOOKKEEPING = ("id", "idx", "index", "uid", "uuid", "split")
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
    prompt_column: str | None = None
    is_chat: bool = False
    """The row holds its prompt as messages, and not as plain text."""
    is_templated: bool = True
    is_summary: bool = False
    """The row is a spreadsheet's total."""
    question: Any = None
    """What the row asks, whatever the prompt files say. It decides whether the row is held out."""
    identity: Any = None
    """The question, and all else in the row that reaches the model. It is equal for rows that ask the same."""
    hidden_cells: list[Any] = field(default_factory=list)
    """The cells that a tool or an agent may show the model later."""
    listed_tools: list[Tool] = field(default_factory=list)
    """The tools exactly as the row lists them."""
    doubts: list[str] = field(default_factory=list)
    """Why the row cannot be read without a guess."""
    remarks: list[str] = field(default_factory=list)
    """Warnings about a row that can be used."""


class Columns:
    """Reads a dataset's rows for one environment. Rows for an agent get no template, system prompt or prefill."""

    def __init__(
        self, dataset: Dataset, environment: EnvSection, *, from_arrow: bool, for_trl: bool, rules_version: int
    ) -> None:
        """`for_trl` says that a reward is in TRL's form, so that rows are read as TRL reads them."""
        self.dataset = dataset
        self.rules_version = rules_version
        self.for_trl = for_trl and rules_version > 1
        self.calls_tools = environment.calls_tools
        self.for_agent = not environment.renders_prompts
        self.for_grader = bool(environment.graders)
        """A built-in grader needs a reference in every row."""
        self.for_tests = "code" in environment.graders
        self.from_arrow = from_arrow
        self.template: str | None = None
        if dataset.prompt_file and not self.for_agent:
            self.template = read_text(Path(dataset.prompt_file)).removesuffix("\n")
        self.system_prompt: str | None = None
        if dataset.system_prompt_file and not self.for_agent:
            self.system_prompt = read_text(Path(dataset.system_prompt_file)).strip()

        in_template = placeholders("{}" if self.template is None else self.template)
        if not in_template and IMAGE_TAG not in str(self.template):
            raise BadInput(f"{dataset.prompt_file} has neither {{}} nor {{column}}, so every prompt would be the same.")
        self.templated_columns = sorted(filter(None, set(in_template)))
        self.needs_prompt = "" in in_template
        """Whether a row needs a prompt column. It does not if the template names all of its columns."""
        self.named = {normalise_name(name) for name in (*in_template, dataset.input_key, dataset.output_key) if name}
        """The columns to which the recipe gives a use."""

        if not self.needs_prompt:
            names = in_template or list(IMAGE_COLUMNS)
        elif dataset.input_key:
            names = [dataset.input_key]
        else:
            names = list(PROMPT_COLUMNS)
        self.wanted = [normalise_name(name.split(".")[0]) for name in names]
        """The columns that a prompt may come from. Readers recognise a header or a row by them."""
        has_files = self.template is not None or self.system_prompt
        self._adds_nothing = rules_version > 1 and not (
            has_files or dataset.input_key or self.for_agent or self.calls_tools
        )

    def read(self, row: dict[str, Any]) -> Reading:
        """Reads a row. Its images must have been stored by `RowImages`."""
        return self._read_question(row) or self.read_in_full(row)

    def _read_question(self, row: dict[str, Any]) -> Reading | None:
        """Reads a row whose only part in the prompt is one plain text, with less work. Others give None."""
        column = _question_column(tuple(row)) if self._adds_nothing else None
        text = lookup(row, column) if column else None
        if type(text) is not str or text.lstrip()[:1] in ("", "[", "{") or "<image" in text:
            return None
        reading = Reading(row, [{"role": "user", "content": text}], prompt_column=column)
        reading.is_summary = bool(_SUMMARY_LABEL.fullmatch(text))
        reading.question = [[{"role": "user", "content": text}], []]
        reading.identity = [reading.question, []]
        reading.is_templated = self._takes_chat_template(reading)
        self._read_reference(reading)
        return reading

    def read_in_full(self, row: dict[str, Any]) -> Reading:
        column = self.dataset.input_key or _prompt_column(row, for_trl=self.for_trl)
        if column is None and self.needs_prompt:
            raise BadInput(
                f"no prompt among the columns {', '.join(row) or '(none)'}. Name yours with input_key: rows without "
                "one are not supported."
            )
        is_gym_request = normalise_name(column or "") == GYM_COLUMN
        reading = Reading(row, prompt_column=column)
        self._read_prompt(reading, column)
        self._read_reference(reading)
        prefill = None if is_gym_request else self._take_last_reply(reading)

        messages = reading.messages
        has_images = bool(messages and column_images(row))
        if self.needs_prompt and not has_images and not any(message["content"].strip() for message in messages):
            return Reading(row, answers=reading.answers, question=row, identity=row, hidden_cells=[row])
        self._doubt_unshown_columns(reading)
        self._identify(reading)
        if self.template is not None:
            apply_template(self.template, messages, row)
        if self.rules_version > 1 and (has_images or not self.for_agent):
            attach_images(messages, row)
        has_system_turn = messages[0]["role"] == "system"
        if self.system_prompt and not has_system_turn:
            messages.insert(0, {"role": "system", "content": self.system_prompt})
        if self.rules_version == 1:
            self._read_by_first_rules(reading)
        if self.for_agent:
            reading.messages = [without_details(message) for message in messages]
            reading.row = self._row_for_gym(row)
        elif not is_gym_request:
            self._read_system_column(reading, has_system_turn)
        if prefill:
            messages.append(prefill | {PREFILL: True})
        reading.is_templated = self._takes_chat_template(reading)
        return reading

    def _identify(self, reading: Reading) -> None:
        """Call it before the prompt files are applied, because an edit to them must not change what a row asks."""
        row = reading.row
        reading.question = [list(map(without_details, reading.messages)), reading.listed_tools]
        reading.question += column_images(row)
        if self.calls_tools:  # Tools and agents may show the model any column.
            names = list(row)
        else:
            names = [*self.templated_columns, *(name for name in row if normalise_name(name) in _SYSTEM_COLUMNS)]
        cells = _cells(row, names, reading.prompt_column, with_bookkeeping=not self.calls_tools)
        reading.identity = [reading.question, cells]
        reading.hidden_cells = cells if self.calls_tools else []
        if reading.prompt_column is None:  # A prompt file builds the question, from whichever columns it names.
            reading.question = _cells(row, list(row), None, with_bookkeeping=False)

    def _read_by_first_rules(self, reading: Reading) -> None:
        """Such a run knows a row by its templated messages, and tells chat from text by the columns' names."""
        reading.identity = [list(map(without_details, reading.messages)), reading.listed_tools]
        reading.prompt_column = "prompt" if "prompt" in reading.row else None
        reading.is_chat = isinstance(unpack(reading.row.get("prompt")), list) or "messages" in reading.row

    def _takes_chat_template(self, reading: Reading) -> bool:
        is_plain_text = not (reading.is_chat or reading.tools or self.calls_tools) and len(reading.messages) == 1
        if self.dataset.apply_chat_template is None:
            is_trls_text = self.for_trl and is_plain_text and normalise_name(reading.prompt_column or "") == "prompt"
            return not is_trls_text or bool(MARK.search(reading.messages[0]["content"]))
        if not (self.dataset.apply_chat_template or is_plain_text):
            raise BadInput("apply_chat_template is false, but a chat, a system turn and tools need the template.")
        return self.dataset.apply_chat_template

    def _doubt_unshown_columns(self, reading: Reading) -> None:
        if self.for_agent:
            return
        shown = "\n".join([*(message["content"] for message in reading.messages), self.template or ""])
        has_images = bool(column_images(reading.row))
        for name in media_columns(reading.row, shown, self.named):
            if "image" not in name.casefold():
                reading.doubts.append(f"the column {name} cannot reach the model: Winnow trains on no video or audio.")
            elif not has_images:
                reading.doubts.append(f"the column {name} cannot reach the model: it was not read as an image.")
        if self.dataset.input_key or not self.needs_prompt:
            return
        companions = set(CHOICE_COLUMNS if reading.is_chat else COMPANION_COLUMNS) - self.named
        for name in unshown_columns(reading.row, companions, shown):
            reading.doubts.append(
                f"the column {name} does not reach the model. If it should, write {{{name}}} in a prompt_file. "
                f"If not, set input_key: {reading.prompt_column}."
            )

    def _read_prompt(self, reading: Reading, column: str | None) -> None:
        """Reads the messages in the prompt column, and the tools that go with them."""
        row = reading.row
        cell = lookup(row, column) if column else ""
        prompt = _unpack_prompt(cell, column or "")
        items = without_nulls(prompt) if self.from_arrow and prompt is cell else prompt
        reading.is_chat = isinstance(prompt, list | Mapping)
        tools = lookup(row, "tools") if first_column(row, ["tools"]) else None
        if isinstance(prompt, Mapping) and "input" in prompt:  # a request in OpenAI's Responses format
            tools = prompt.get("tools")
            items = _as_list(items.get("input"))
            if instructions := prompt.get("instructions"):
                items = [{"role": "system", "content": instructions}, *items]
        elif column and not isinstance(prompt, list | Mapping):
            is_image = is_mark(prompt) and prompt in column_images(row)  # `attach_images` shows it.
            items = self._read_plain_prompt(reading, column, "" if is_image else as_text(prompt))
        reading.messages = chat_messages(_as_list(items))
        self._read_tools(reading, tools)

    def _read_plain_prompt(self, reading: Reading, column: str, text: str) -> str:
        """Returns a prompt that is plain text, after Alpaca's instruction if the row has one."""
        row = reading.row
        if _CHAT_AS_TEXT.match(text) and not self.dataset.input_key:
            reading.doubts.append(
                "the prompt looks like a chat, but is not a whole list of messages with `role` and `content`. "
                f"Mend it, or set input_key: {column} to have the model see it as text, brackets included."
            )
        reading.is_summary = bool(_SUMMARY_LABEL.fullmatch(text))
        if self.dataset.input_key or self.for_agent or not self.needs_prompt:
            return text
        if column == "input" and "instruction" not in self.named and first_column(row, ["instruction"]):
            parts = [as_text(lookup(row, "instruction")), text]
            text = "\n\n".join(part for part in parts if part.strip())
        return text

    def _read_tools(self, reading: Reading, cell: Any) -> None:
        tools = tool_list(cell)
        if tools is None and as_text(cell).strip() and "tools" not in self.named:
            is_meant_as_tools = re.search(r"""["']name["']\s*:""", as_text(cell))
            notes = reading.doubts if is_meant_as_tools else reading.remarks
            notes.append("`tools` is not a list of tool definitions, so the model does not see it.")
        reading.tools = chat_tools([restore_schema(tool, from_arrow=self.from_arrow) for tool in tools or []])
        reading.listed_tools = chat_tools(tools if isinstance(cell, list) else None)

    def reference_column(self, row: Mapping[str, Any]) -> str | None:
        tests_column = first_column(row, TEST_COLUMNS) if self.for_tests else None
        return self.dataset.output_key or tests_column or _reference_column(row)

    def _read_reference(self, reading: Reading) -> None:
        column = self.reference_column(reading.row)
        if column is None:
            return
        if self.for_tests:
            reading.answers = [tests_reference(reading.row, column)]
            return
        value = lookup(reading.row, column)
        if self.for_grader:
            value = grader_reference(value, column)
        reading.answers = accepted_answers(value)
        if self.for_grader and value == []:
            reading.doubts.append("the list of accepted answers is empty. Fill it in, or remove the row.")
        if self.for_grader and len(reading.answers) > 1 and not any(isinstance(item, str) for item in value):
            reading.doubts.append(
                "the reference is a list of numbers. If it is one answer, such as an interval, save it as text: "
                '"[1, 2]". If any one of them is right, save each as text: ["1", "2"].'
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
        if not is_plainly_unfinished(text, reading.answers):
            reading.doubts.append(
                "the last assistant turn may be a finished reply, which would give the answer away. Set prefill: "
                "false to leave it out, or prefill: true to have the model continue it."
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
                advice = "Remove it, or set input_key to go on without it."
                notes = reading.remarks if self.dataset.input_key else reading.doubts
                notes.append(f"the column {name} does not reach the model, because {cause}. {advice}")

    def _row_for_gym(self, row: dict[str, Any]) -> dict[str, Any]:
        """Returns the row for a Gym agent, which shows the model the tools in the row's request."""
        request = unpack(row.get(GYM_COLUMN))
        if not isinstance(request, dict):
            return row
        if tools := tool_list(request.get("tools")):
            request = request | {"tools": [restore_schema(tool, from_arrow=self.from_arrow) for tool in tools]}
        return row | {GYM_COLUMN: request}


@lru_cache(maxsize=256)
def _question_column(columns: tuple[str, ...]) -> str | None:
    """Returns the column of a plain question, unless the name of another says that it may belong to the prompt."""
    names = set(map(normalise_name, columns))
    has_media = any(kind in name for name in names for kind in ("image", "audio", "video"))
    if has_media or names & {GYM_COLUMN, "messages", "tools", *_SYSTEM_COLUMNS, *COMPANION_COLUMNS}:
        return None
    return next((name for name in PROMPT_COLUMNS if name in names), None)


def _prompt_column(row: Mapping[str, Any], *, for_trl: bool) -> str | None:
    """Beside verl's chat or TRL's text in `prompt`, `messages` is left over from supervised data."""
    column = first_column(row, PROMPT_COLUMNS)
    has_own_prompt = row.get("prompt") and (for_trl or isinstance(row["prompt"], list))
    return "prompt" if column == "messages" and has_own_prompt else column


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


def _cells(row: dict[str, Any], names: list[str], prompt_column: str | None, with_bookkeeping: bool) -> list[Any]:
    """Returns the named cells that are not blank, as text and in a fixed order, without the prompt's."""
    cells = {normalise_name(name): lookup(row, name) for name in names}
    cells.pop(normalise_name(prompt_column or ""), None)
    kept = cells if with_bookkeeping else _without_bookkeeping(cells)
    return sorted((name, text) for name, cell in kept.items() if (text := as_text(cell).strip()))


def _without_bookkeeping(cell: Any) -> Any:
    if not isinstance(cell, Mapping):
        return cell
    return {name: _without_bookkeeping(value) for name, value in cell.items() if name not in _BOOKKEEPING}
