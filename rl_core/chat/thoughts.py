"""Gives a stored reply's reasoning to a chat template in the form that the template reads."""

import re
from functools import cached_property
from typing import TYPE_CHECKING

from rl_core.chat.calls import GEMMA, HARMONY
from rl_core.chat.messages import Message
from rl_core.chat.reasoning import split_reasoning, with_reasoning
from rl_core.errors import BadInput

if TYPE_CHECKING:
    from rl_core.chat.template import Chat

_KEYS = ("reasoning_content", "thinking", "reasoning")
_OPENING = r"(?:<think>|<\|channel>thought)"  # The second spelling is Gemma 4's.
_CLOSING = r"(?:</think>|<channel\|>)"
_OPEN_AT_END = re.compile(rf"{_OPENING}\s*\Z")
_CLOSED_AT_END = re.compile(rf"(?:{_OPENING}\s*)?{_CLOSING}\s*\Z")
_OPEN_AT_START = re.compile(rf"\s*(?:{_OPENING}\s*|(?={_CLOSING}))")
_EMPTY_AT_START = re.compile(rf"\s*(?:{_OPENING}\s*)?{_CLOSING}\s*")
_OPENED_AGAIN = re.compile(r"(?:</think>)?<think>\s*")
_TAIL = 100
"""How many of a prompt's last characters are searched for a thought."""

_QUESTION: Message = {"role": "user", "content": "winnow-5d1c9e-question"}
_THOUGHT = "winnow-5d1c9e-thought"


class Thoughts:
    """Knows where one chat template takes reasoning: under a key, in the content, or nowhere."""

    def __init__(self, chat: "Chat") -> None:
        self._chat = chat

    def split(self, message: Message) -> tuple[str, str]:
        """Returns a reply's reasoning, wherever the row has it, and its answer."""
        content = message["content"]
        lacks_opening = "</think>" in content and "<think>" not in content
        if lacks_opening and (self._place != "content" or self._prompt_opens):
            content = f"<think>{content}"
        inline, answer = split_reasoning(content)
        listed = next((str(message[key]) for key in _KEYS if message.get(key)), "")
        return (inline.strip() or listed.strip()), answer

    def fitted(self, message: Message) -> Message:
        """Returns a message with its reasoning where the template reads it. If it reads none, there is none."""
        if message["role"] != "assistant":
            return message
        reasoning, answer = self.split(message)
        bare = {key: value for key, value in message.items() if key not in _KEYS}
        if self._chat.format is HARMONY:
            return bare | {"content": with_reasoning(reasoning, answer)}
        if self._place == "content":
            is_in_place = not reasoning or message["content"].lstrip().startswith("<think>")
            return bare if is_in_place else bare | {"content": f"<think>\n{reasoning}\n</think>\n\n{answer}"}
        if self._place and reasoning:
            return bare | {"content": answer, self._place: reasoning}
        return bare | {"content": answer}

    def restored(self, prompt: str, reply: str, reasoning: str) -> str:
        """Returns a reply whose thought continues the prompt's. Some templates leave it out even of the last turn."""
        is_open = bool(_OPEN_AT_END.search(prompt[-_TAIL:]))
        is_gemma = self._chat.format is GEMMA
        if is_open and (repeated := _OPENED_AGAIN.match(reply)):
            reply = reply[repeated.end() :]
        is_closed = bool(re.search(_CLOSING, reply))
        if not reasoning:
            closing = "<channel|>" if is_gemma else "</think>"
            return closing + reply if is_open and not is_closed else reply
        if _CLOSED_AT_END.search(prompt[-_TAIL:]):
            raise BadInput(
                "a reply has reasoning, but the chat template's prompt closes the thought before the model can write. "
                "Turn thinking on in policy.tokenizer.chat_template_kwargs, or remove the reasoning."
            )
        if is_gemma and not is_closed:  # Its first templates write a thought only beside a call.
            opening = "" if is_open else "<|channel>thought\n"
            return f"{opening}{reasoning}\n<channel|>{reply}"
        if self._place:
            return reply
        opening = "" if is_open else "<think>\n"
        return f"{opening}{reasoning}\n</think>\n\n{reply.removeprefix('</think>')}"

    @cached_property
    def _place(self) -> str | None:
        if self._chat.format is GEMMA:
            return "reasoning_content"
        forms = {key: {"content": "Yes.", key: _THOUGHT} for key in _KEYS}
        forms["content"] = {"content": with_reasoning(_THOUGHT, "Yes.")}
        for place, fields in forms.items():
            if _THOUGHT in self._chat.transcript([_QUESTION, {"role": "assistant", **fields}]):
                return place
        return None

    @cached_property
    def _prompt_opens(self) -> bool:
        return bool(_OPEN_AT_END.search(self._chat.render([_QUESTION])))


def after_header(header: str, turn: str) -> str | None:
    """Returns what a model must write after a prompt's `header` to give the finished `turn`, or None if nothing can.

    The header may open a thought, or write an empty one, which the finished turn spells in another way or lacks.
    `Thoughts.restored` then closes an open one.
    """
    if turn.startswith(header):
        return turn.removeprefix(header)
    thought = _CLOSED_AT_END.search(header) or _OPEN_AT_END.search(header)
    shared = (header[: thought.start()] if thought else header).rstrip()
    if not turn.startswith(shared):
        return None
    rest = turn.removeprefix(shared).lstrip()
    if thought is None:
        return rest
    if thought.re is _CLOSED_AT_END:
        empty = _EMPTY_AT_START.match(rest)
        return rest[empty.end() :] if empty else rest
    opening = _OPEN_AT_START.match(rest)
    return rest[opening.end() :] if opening else rest
