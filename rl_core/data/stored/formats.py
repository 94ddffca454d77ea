"""Reads a row into the conversations that it stands for, whichever of the usual formats it has."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from os.path import commonprefix
from typing import Any

from rl_core.chat.marks import MARK
from rl_core.chat.messages import Message, Tool, chat_messages
from rl_core.chat.trained import Unusable
from rl_core.config.data import Dataset
from rl_core.config.environments import EnvSection
from rl_core.data.cells import as_text, unpack
from rl_core.data.columns import GYM_COLUMN, PROMPT_COLUMNS, Columns, Reading
from rl_core.data.images import column_images
from rl_core.data.names import first_column, lookup, normalise_name
from rl_core.data.row_tools import without_nulls
from rl_core.data.stored.sharegpt import as_messages, history_messages
from rl_core.errors import BadInput

# Where a row has several, the first wins.
_CHAT_COLUMNS = ("messages", "conversations", "conversation")
_REPLY_COLUMNS = ("completion", "response", "output", "reply", "solution", "answer", "expected_answer", "target")
_REASONING_COLUMNS = ("reasoning_content", "reasoning", "thinking")
_PAIR_COLUMNS = ("chosen", "rejected")
_NO_TEMPLATE = (
    "the row is plain text, so as in TRL it gets no chat template. Set the dataset's apply_chat_template to true if "
    "it is a chat, or to false to confirm."
)


@dataclass(frozen=True)
class Dialogue:
    messages: list[Message]
    trained: list[int]
    """The places of the assistant's messages that are trained on."""


@dataclass
class StoredRow:
    dialogues: list[Dialogue]
    """One for SFT. For DPO, the chosen one and then the rejected one."""
    tools: list[Tool] = field(default_factory=list)
    is_templated: bool = True
    """Otherwise each dialogue is two texts, of which the second continues the first."""
    template_options: dict[str, Any] = field(default_factory=dict)
    question: Any = None
    """All that the row asks, without the replies and whatever the prompt files say."""
    remarks: list[str] = field(default_factory=list)


class _Prompts(Columns):
    """Reads a prompt as GRPO does, but keeps every assistant turn and looks for no reference."""

    def _read_reference(self, reading: Reading) -> None:
        pass

    def _take_last_reply(self, reading: Reading) -> None:
        pass


class RowFormats:
    """Reads one dataset's rows, as pairs or as single conversations. `RowImages` must have stored their images."""

    def __init__(self, dataset: Dataset, *, pairs: bool, from_arrow: bool) -> None:
        self._dataset = dataset
        self._pairs = pairs
        self._from_arrow = from_arrow
        self.prompts = _Prompts(dataset, EnvSection(), from_arrow=from_arrow, for_trl=False, rules_version=2)
        self.wanted = [*self.prompts.wanted, *_CHAT_COLUMNS, "chosen", "text"]
        """The columns by which readers recognise a header or a row."""

    def read(self, row: dict[str, Any]) -> StoredRow:
        stored = self._read_pair(row) if self._pairs else self._read_single(row)
        options = unpack(_cell(row, ["chat_template_kwargs"])) or {}
        if not isinstance(options, dict):
            raise BadInput(f"chat_template_kwargs should be an object, not {options!r:.60}.")
        stored.template_options = without_nulls(options)
        return stored

    def _read_single(self, row: dict[str, Any]) -> StoredRow:
        dataset = self._dataset
        is_trl = _cell(row, ["prompt"]) is not None and _cell(row, ["completion"]) is not None
        chat = None if is_trl and not dataset.input_key else self._chat(row)
        column = dataset.output_key or first_column(row, _REPLY_COLUMNS)
        if chat is not None and not dataset.output_key and (column is None or any(map(_is_reply, chat))):
            return self._whole(row, chat)
        if column:
            return self._continued(
                row, chat, [_with_reasoning_column(self._reply(row, column), row)], in_trl_form=is_trl
            )
        if first_column(row, ["chosen"]):
            raise BadInput("the row is a preference pair. Train on it with `dpo`, or set output_key: chosen.")
        if first_column(row, ["text"]) and not dataset.input_key and not first_column(row, PROMPT_COLUMNS):
            return self._plain(row, "", [as_text(lookup(row, "text"))])
        raise BadInput(
            f"no conversation among the columns {', '.join(row) or '(none)'}. A row needs `messages`, "
            "`conversations`, or a prompt and a `completion`. Name other columns with input_key and output_key."
        )

    def _read_pair(self, row: dict[str, Any]) -> StoredRow:
        if not all(first_column(row, [name]) for name in _PAIR_COLUMNS):
            raise BadInput(f"DPO needs the columns chosen and rejected, and the row has {', '.join(row) or 'none'}.")
        replies = [self._reply(row, name) for name in _PAIR_COLUMNS]
        has_prompt = self._dataset.input_key or first_column(row, (*PROMPT_COLUMNS, *_CHAT_COLUMNS))
        if has_prompt or not self.prompts.needs_prompt or not all(isinstance(reply, str) for reply in replies):
            is_trl = _cell(row, ["prompt"]) is not None
            chat = None if is_trl and not self._dataset.input_key else self._chat(row)
            return self._continued(row, chat, replies, in_trl_form=is_trl)
        texts = list(map(str, replies))
        prompt = _shared_words(texts)
        if not prompt.strip():
            raise BadInput(
                f"none of the columns {', '.join(row)} is a prompt, and chosen and rejected do not begin with one. "
                "Name its column with input_key."
            )
        return self._plain(row, prompt, [text.removeprefix(prompt) for text in texts])

    def _whole(self, row: dict[str, Any], chat: list[Any]) -> StoredRow:
        """Reads a conversation in which every assistant turn counts."""
        reading = self._read_prompt(row, chat)
        roles = [message["role"] for message in reading.messages]
        first = roles.index("user") if "user" in roles else 1  # A greeting before that answers nothing.
        dialogue = Dialogue(reading.messages, _trained(reading.messages, chat, first))
        before_reply = reading.messages[: dialogue.trained[0]] if dialogue.trained else reading.messages
        if not any(message["content"].strip() for message in before_reply):
            raise Unusable("blank_prompt")
        (said, *tools_and_images), cells = reading.identity
        question = [[message for message in said if message["role"] != "assistant"], tools_and_images, cells]
        return StoredRow([dialogue], reading.tools, question=question, remarks=reading.remarks)

    def _continued(
        self, row: dict[str, Any], chat: list[Any] | None, replies: Sequence[str | list[Any]], *, in_trl_form: bool
    ) -> StoredRow:
        """Reads a prompt, and the replies that follow it. Assistant turns in the prompt do not count."""
        lists = [reply for reply in replies if isinstance(reply, list)]
        if chat is None:
            chat = self._prompt_messages(row)
        begins_as_prompt = bool(lists) and not _is_reply(lists[0][0]) and (not chat or chat[0] == lists[0][0])
        if begins_as_prompt and len(lists) == len(replies):  # Each is a whole conversation.
            length = _shared_turns(lists)
            chat = lists[0][:length]
            replies = [reply[length:] for reply in lists]
        history = history_messages(_cell(row, ["history"])) if chat is None else []
        reading = self._read_prompt(_without(row, ["history"]) if chat is None else row, chat)
        prompt = reading.messages

        is_text = not (lists or history or reading.is_chat or reading.tools) and len(prompt) == 1
        has_images = bool(MARK.search(prompt[0]["content"]))
        asked = self._dataset.apply_chat_template
        if asked is False and not is_text:
            raise BadInput("apply_chat_template is false, but a chat, a system turn and tools need the template.")
        is_templated = (has_images or not (is_text and in_trl_form)) if asked is None else asked
        remarks = reading.remarks + ([_NO_TEMPLATE] if asked is None and not is_templated else [])

        before = [*prompt[:-1], *history, prompt[-1]]
        first = len(prompt) - 1 if history and not self._pairs else len(before)
        dialogues = []
        for reply in replies:
            items = [{"role": "assistant", "content": reply}] if isinstance(reply, str) else reply
            messages = before + chat_messages(items)
            dialogues.append(Dialogue(messages, _trained(messages, history + items, first)))
        (said, *tools_and_images), cells = reading.identity
        question = [history + said, tools_and_images, cells]
        return StoredRow(dialogues, reading.tools, is_templated, question=question, remarks=remarks)

    def _plain(self, row: dict[str, Any], prompt: str, replies: Sequence[str]) -> StoredRow:
        """Reads texts that have no prompt of their own, and so are no chat."""
        if column_images(row):
            raise BadInput("images need a prompt, and the row has only whole texts.")
        for key in ("apply_chat_template", "prompt_file", "system_prompt_file"):
            if getattr(self._dataset, key):
                raise BadInput(f"{key} needs a prompt, and the row has only whole texts.")
        dialogues = [
            Dialogue([{"role": "user", "content": prompt}, {"role": "assistant", "content": reply}], [1])
            for reply in replies
        ]
        return StoredRow(dialogues, is_templated=False, question=prompt or list(replies))

    def _read_prompt(self, row: dict[str, Any], chat: list[Any] | None) -> Reading:
        """Reads `chat`, or else the row's own prompt, with the row's tools and system prompt and the prompt files."""
        if chat is not None:
            row = _without(row, (GYM_COLUMN, "prompt", "messages")) | {self._dataset.input_key or "messages": chat}
        elif not self._dataset.input_key:
            row = _without(row, ["messages"])
        reading = self.prompts.read(row)
        if reading.doubts:
            raise BadInput(reading.doubts[0])
        if not reading.messages:
            raise Unusable("blank_prompt")
        if reading.is_summary:
            raise Unusable("spreadsheet_total")
        return reading

    def _prompt_messages(self, row: dict[str, Any]) -> list[Any] | None:
        column = self._dataset.input_key or first_column(row, [name for name in PROMPT_COLUMNS if name != "messages"])
        return self._messages(lookup(row, column)) if column else None

    def _chat(self, row: dict[str, Any]) -> list[Any] | None:
        """Returns the messages of the column that may hold a whole conversation, if the row has one."""
        if self._dataset.input_key:
            return self._messages(lookup(row, self._dataset.input_key))
        cell = _cell(row, _CHAT_COLUMNS)
        if cell is None:
            return None
        messages = self._messages(cell)
        if messages is None and as_text(cell).strip() not in ("", "[]"):
            raise BadInput(f"a conversation should be a list of messages with `role` and `content`, not {cell!r:.80}.")
        return messages or []

    def _reply(self, row: dict[str, Any], column: str) -> str | list[Any]:
        cell = lookup(row, column)
        if messages := self._messages(cell):
            return messages
        if isinstance(cell, list | dict) and cell:
            raise BadInput(f"the column {column} should hold a text or messages, not {cell!r:.80}.")
        return as_text(cell) if cell not in ([], {}) else ""

    def _messages(self, cell: Any) -> list[Any] | None:
        messages = as_messages(cell)
        is_struct = self._from_arrow and not isinstance(cell, str)
        return without_nulls(messages) if is_struct else messages


def _with_reasoning_column(reply: str | list[Any], row: dict[str, Any]) -> str | list[Any]:
    reasoning = _cell(row, _REASONING_COLUMNS)
    if isinstance(reply, str) and isinstance(reasoning, str) and reasoning.strip() not in reply:
        return [{"role": "assistant", "content": reply, "reasoning_content": reasoning}]
    return reply


def _cell(row: dict[str, Any], names: Sequence[str]) -> Any:
    """Returns the first of the named cells that is not null. A table gives each row the columns of all the others."""
    cells = {normalise_name(name): cell for name, cell in row.items()}
    return next((cells[name] for name in names if cells.get(name) is not None), None)


def _without(row: dict[str, Any], names: Sequence[str]) -> dict[str, Any]:
    return {name: cell for name, cell in row.items() if normalise_name(name) not in names}


def _is_reply(item: Any) -> bool:
    return isinstance(item, dict) and str(item.get("role")).lower() == "assistant"


def _trained(messages: Sequence[Message], items: Sequence[Any], first: int) -> list[int]:
    """Returns the places of the assistant's messages from `first` on, but for those to which `items` give weight 0."""
    places = [place for place, message in enumerate(messages) if message["role"] == "assistant"]
    weights = [item.get("weight") for item in items if _is_reply(item)]
    if any(weight not in (None, 0, 1) for weight in weights):
        raise BadInput("a message's weight should be 1, or 0 if it is not to be trained on.")
    skipped = {place for place, weight in zip(reversed(places), reversed(weights), strict=False) if weight == 0}
    return [place for place in places if place >= first and place not in skipped]


def _shared_turns(conversations: Sequence[list[Any]]) -> int:
    """Returns the length of the prompt: the messages that the conversations share, before a reply in each."""
    length = 0
    for place, turns in enumerate(zip(*conversations, strict=False)):
        if all(map(_is_reply, turns)):
            length = place
        if any(turn != turns[0] for turn in turns):
            if not all(map(_is_reply, turns)):
                raise BadInput("chosen and rejected should have the same prompt, and first differ in a reply.")
            break
    if not length:
        raise BadInput("the conversation has no reply of the assistant.")
    return length


def _shared_words(texts: Sequence[str]) -> str:
    """Returns the prompt of texts that begin with it. It ends with a whole word, so that no token is cut in two."""
    shared = commonprefix(list(texts))  # noqa: RUF071 (these are not paths)
    last_space = max(shared.rfind(" "), shared.rfind("\n"))
    return shared[:last_space].rstrip(" ") if last_space > 0 else ""
