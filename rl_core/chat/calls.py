"""Declares the formats in which chat templates write tool calls, and reads each of them.

The readers are strict, because training must tell a malformed call from a good one. The parsers of transformers and
vLLM are made for serving: they skip markup that they cannot match, and cast values to fit.
"""

import json
import math
import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

from rl_core.chat.arguments import parameter_types, typed_value
from rl_core.chat.messages import Tool, ToolCall

_JSON = json.JSONDecoder()
_SPACE = re.compile(r"\s*")
_NAME = r"[^\s<>\[\]{}\"]+"
_GEMMA_STRING = r'<\|"\|>(.*?)<\|"\|>'


class MalformedCall(Exception):
    """The text opens a tool call, and does not go on as its format requires."""


class Cursor:
    """A place in a text, which moves forward as the text is read. Space before each part is skipped."""

    def __init__(self, text: str, place: int) -> None:
        self.text = text
        self.place = place

    def accept(self, pattern: str) -> re.Match[str] | None:
        """Reads the pattern if it comes next."""
        match = re.compile(pattern, re.DOTALL).match(self.text, self._after_space())
        if match:
            self.place = match.end()
        return match

    def expect(self, pattern: str) -> re.Match[str]:
        match = self.accept(pattern)
        if match is None:
            raise MalformedCall
        return match

    def json(self) -> Any:
        try:
            value, self.place = _JSON.raw_decode(self.text, self._after_space())
        except (ValueError, RecursionError):
            raise MalformedCall from None
        return value

    def _after_space(self) -> int:
        space = _SPACE.match(self.text, self.place)
        assert space
        return space.end()


@dataclass(frozen=True)
class CallFormat:
    """One way to write tool calls."""

    name: str
    signs: tuple[str, ...]
    """A chat template has this format if its source holds all of these."""
    opening: str
    """The pattern that begins a call, or a list of calls."""
    read: Callable[[Cursor, Sequence[Tool]], list[ToolCall]]
    """Reads from the start of `opening` to the end of what it opened."""
    tags: tuple[str, ...] = ()
    """Outside a call, each of these makes a reply malformed. Decoding keeps them, even as the last token."""
    stop_tokens: tuple[str, ...] = ()
    """The tokens that end a turn, besides the one that the template puts after a plain reply."""
    role_tokens: tuple[str, ...] = ()
    """The stop tokens that also begin the next message, and say whose it is."""
    one_call: bool = False
    """The templates write only one call in a turn."""
    short_ids: bool = False
    """The templates may demand an id of nine letters and digits on each call and result."""

    def split(self, text: str, tools: Sequence[Tool]) -> tuple[str, list[ToolCall]]:
        """Returns a text without its calls, and the calls. Raises MalformedCall if any markup does not parse."""
        opening = re.compile(self.opening)
        cursor = Cursor(text, 0)
        rest = ""
        calls = []
        while found := opening.search(text, cursor.place):
            rest += text[cursor.place : found.start()]
            cursor.place = found.start()
            calls += self.read(cursor, tools)
        rest += text[cursor.place :]
        if "tool_call>" in rest or any(tag in rest for tag in self.tags):
            raise MalformedCall
        return rest, calls

    def end_of_call(self, text: str, inside: int) -> int:
        """Returns where the call, or the list of calls, that holds the place `inside` ends."""
        openings = list(re.finditer(self.opening, text[:inside]))
        if not openings:
            raise MalformedCall
        cursor = Cursor(text, openings[-1].start())
        self.read(cursor, ())
        if cursor.place < inside:
            raise MalformedCall
        return cursor.place


def _call(name: Any, arguments: Any, call_id: Any = None) -> ToolCall:
    if not isinstance(name, str) or not isinstance(arguments, dict):
        raise MalformedCall
    return ToolCall(name, arguments, call_id if isinstance(call_id, str) else None)


def _object_call(value: Any, *, with_id: bool = False) -> ToolCall:
    """Converts a JSON object that has a name and arguments."""
    if not isinstance(value, dict):
        raise MalformedCall
    arguments = value.get("arguments", value.get("parameters", {}))
    return _call(value.get("name"), arguments, value.get("id") if with_id else None)


def _listed_calls(value: Any, *, with_id: bool = False) -> list[ToolCall]:
    if not isinstance(value, list) or not value:
        raise MalformedCall
    return [_object_call(item, with_id=with_id) for item in value]


def _text_call(cursor: Cursor, tools: Sequence[Tool], name: str, argument: str, key_tag: str) -> ToolCall:
    """Reads arguments whose values are plain text. `argument` captures a key and a value, and `key_tag` shows a key."""
    types = parameter_types(tools, name)
    arguments = {}
    while found := cursor.accept(argument):
        key, value = found.groups()
        if any(key_tag.format(other) in value for other in types):  # It was left open, and ran into the next one.
            raise MalformedCall
        arguments[key] = typed_value(value, types.get(key, set()))
    return ToolCall(name, arguments)


def _read_tagged_json(cursor: Cursor, tools: Sequence[Tool]) -> list[ToolCall]:
    """Reads `<tool_call>{"name": "add", "arguments": {"x": 1}}</tool_call>`."""
    cursor.expect("<tool_call>")
    call = _object_call(cursor.json())
    cursor.expect("</tool_call>")
    return [call]


def _read_bare_json(cursor: Cursor, tools: Sequence[Tool]) -> list[ToolCall]:
    """Reads `{"name": "add", "parameters": {"x": 1}}`."""
    return [_object_call(cursor.json())]


def _read_xml(cursor: Cursor, tools: Sequence[Tool]) -> list[ToolCall]:
    """Reads `<tool_call><function=add><parameter=x>1</parameter></function></tool_call>`, with its line breaks."""
    name = cursor.expect(rf"<tool_call>\s*<function=({_NAME})>")[1]
    closing = r"</function>\s*</tool_call>"
    # Nothing in a value is escaped, so it ends only at a closing tag that the rest of a call follows.
    argument = rf"<parameter=([^<>\n]+)>\n?(.*?)\n?</parameter>(?=\s*(?:<parameter=|{closing}))"
    call = _text_call(cursor, tools, name, argument, key_tag="<parameter={}>")
    cursor.expect(closing)
    return [call]


def _read_glm(cursor: Cursor, tools: Sequence[Tool]) -> list[ToolCall]:
    """Reads `<tool_call>add<arg_key>x</arg_key><arg_value>1</arg_value></tool_call>`."""
    name = cursor.expect(rf"<tool_call>\s*({_NAME})")[1]
    argument = r"<arg_key>([^<>\n]+)</arg_key>\s*<arg_value>(.*?)</arg_value>(?=\s*(?:<arg_key>|</tool_call>))"
    call = _text_call(cursor, tools, name, argument, key_tag="<arg_key>{}</arg_key>")
    cursor.expect("</tool_call>")
    return [call]


def _read_nemotron(cursor: Cursor, tools: Sequence[Tool]) -> list[ToolCall]:
    """Reads `<TOOLCALL>[{"name": "add", "arguments": {"x": 1}}]</TOOLCALL>`."""
    cursor.expect("<TOOLCALL>")
    calls = _listed_calls(cursor.json())
    cursor.expect("</TOOLCALL>")
    return calls


def _read_granite(cursor: Cursor, tools: Sequence[Tool]) -> list[ToolCall]:
    """Reads `<|tool_call|>[{"name": "add", "arguments": {"x": 1}}]`. Granite 3.1 also writes the tag without bars."""
    cursor.expect(GRANITE.opening)
    return _listed_calls(cursor.json())


def _read_mistral(cursor: Cursor, tools: Sequence[Tool]) -> list[ToolCall]:
    """Reads `[TOOL_CALLS]add[ARGS]{"x": 1}`, or the JSON list that older models put after `[TOOL_CALLS]`."""
    cursor.expect(MISTRAL.opening)
    if named := cursor.accept(rf"({_NAME})(?:\[CALL_ID\](\w+))?\[ARGS\]"):
        return [_call(named[1], cursor.json(), named[2])]
    return _listed_calls(cursor.json(), with_id=True)


def _read_deepseek(cursor: Cursor, tools: Sequence[Tool]) -> list[ToolCall]:
    """Reads DeepSeek's calls. Its own templates leave out either of the outer tags in some turns."""
    cursor.accept("<｜tool▁calls▁begin｜>")
    calls = []
    while cursor.accept("<｜tool▁call▁begin｜>"):
        if fenced := cursor.accept(rf"function<｜tool▁sep｜>({_NAME})\s*```json"):  # V3 and R1
            calls.append(_call(fenced[1], cursor.json()))
            cursor.expect("```")
        else:  # V3.1
            name = cursor.expect(rf"({_NAME})<｜tool▁sep｜>")[1]
            calls.append(_call(name, cursor.json()))
        cursor.expect("<｜tool▁call▁end｜>")
    if not calls:
        raise MalformedCall
    cursor.accept("<｜tool▁calls▁end｜>")
    return calls


def _read_harmony(cursor: Cursor, tools: Sequence[Tool]) -> list[ToolCall]:
    """Reads `to=functions.add<|channel|>commentary json<|message|>{"x": 1}`. The channel may also come first."""
    name = cursor.expect(rf"to=(?:functions\.)?({_NAME}).*?<\|message\|>")[1]
    return [_call(name, cursor.json())]


def _read_gemma(cursor: Cursor, tools: Sequence[Tool]) -> list[ToolCall]:
    """Reads `<|tool_call>call:add{note:<|"|>a<|"|>,x:1}<tool_call|>`."""
    name = cursor.expect(rf"<\|tool_call>\s*call:({_NAME})")[1]
    try:
        arguments = _gemma_value(cursor)
    except RecursionError:
        raise MalformedCall from None
    cursor.expect(r"<tool_call\|>")
    return [_call(name, arguments)]


def _gemma_value(cursor: Cursor) -> Any:
    """Reads JSON in which keys are bare, and strings are between special tokens, without escapes."""
    if string := cursor.accept(_GEMMA_STRING):
        return string[1]
    if cursor.accept(r"\{"):
        return dict(_separated(cursor, _gemma_entry, closing=r"\}"))
    if cursor.accept(r"\["):
        return _separated(cursor, _gemma_value, closing=r"\]")
    if cursor.accept("None|null"):  # The first templates write Python's word.
        return None
    value = cursor.json()
    if isinstance(value, str) or (isinstance(value, float) and not math.isfinite(value)):
        raise MalformedCall
    return value


def _gemma_entry(cursor: Cursor) -> tuple[str, Any]:
    key = cursor.accept(_GEMMA_STRING) or cursor.expect(r'([^:,<>\[\]{}"]+)')
    cursor.expect(":")
    return key[1], _gemma_value(cursor)


def _separated[T](cursor: Cursor, read: Callable[[Cursor], T], closing: str) -> list[T]:
    """Reads items with commas between them, and then `closing`."""
    items: list[T] = []
    while not cursor.accept(closing):
        if items:
            cursor.expect(",")
        items.append(read(cursor))
    return items


GEMMA = CallFormat(
    name="Gemma 4",
    signs=("<|tool_call>",),
    opening=r"<\|tool_call>",
    read=_read_gemma,
    tags=("<|tool_call>", "<tool_call|>", '<|"|>'),
    stop_tokens=("<|tool_response>",),
    role_tokens=("<|tool_response>",),
)
HARMONY = CallFormat(
    name="harmony",
    signs=("<|channel|>", "<|message|>"),
    opening=r"\bto=",
    read=_read_harmony,
    tags=("<|start|>", "<|channel|>", "<|message|>"),
    stop_tokens=("<|call|>", "<|return|>"),
    one_call=True,
)
DEEPSEEK = CallFormat(
    name="DeepSeek",
    signs=("<｜tool▁call▁begin｜>",),
    opening="<｜tool▁calls?▁begin｜>",
    read=_read_deepseek,
    tags=(
        "<｜tool▁calls▁begin｜>",
        "<｜tool▁call▁begin｜>",
        "<｜tool▁sep｜>",
        "<｜tool▁call▁end｜>",
        "<｜tool▁calls▁end｜>",
    ),
)
GLM = CallFormat(
    name="GLM",
    signs=("<tool_call>", "<arg_key>"),
    opening="<tool_call>",
    read=_read_glm,
    tags=("<arg_key>", "</arg_key>", "<arg_value>", "</arg_value>"),
    stop_tokens=("<|observation|>",),
    role_tokens=("<|observation|>", "<|user|>"),
)
XML = CallFormat(
    name="XML parameters",
    signs=("<tool_call>", "<function=", "<parameter="),
    opening="<tool_call>",
    read=_read_xml,
    tags=("<function=", "<parameter="),
)
NEMOTRON = CallFormat(
    name="Nemotron list",
    signs=("<TOOLCALL>",),
    opening="<TOOLCALL>",
    read=_read_nemotron,
    tags=("<TOOLCALL>", "</TOOLCALL>"),
)
MISTRAL = CallFormat(
    name="Mistral",
    signs=("[TOOL_CALLS]",),
    opening=r"\[TOOL_CALLS\]",
    read=_read_mistral,
    tags=("[TOOL_CALLS]", "[ARGS]"),
    short_ids=True,
)
GRANITE = CallFormat(
    name="Granite list",
    signs=("<|tool_call|>",),
    opening=r"<\|tool_call\|>|<tool_call>",
    read=_read_granite,
    tags=("<|tool_call|>",),
)
TAGGED_JSON = CallFormat(name="tagged JSON", signs=("<tool_call>",), opening="<tool_call>", read=_read_tagged_json)
BARE_JSON = CallFormat(
    name="bare JSON",
    signs=(),
    opening=r'\{\s*"(?:name|type)"',
    read=_read_bare_json,
    stop_tokens=("<|eom_id|>",),
    one_call=True,
)

CALL_FORMATS = (HARMONY, GEMMA, DEEPSEEK, GLM, XML, NEMOTRON, MISTRAL, GRANITE, TAGGED_JSON, BARE_JSON)
"""A template has the first of these whose signs it shows."""


def call_format(tokenizer: Any) -> CallFormat:
    """Returns the format of a tokenizer's chat template."""
    template = str(tokenizer.chat_template)
    return next(known for known in CALL_FORMATS if all(sign in template for sign in known.signs))
