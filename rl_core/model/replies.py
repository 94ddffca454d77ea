"""Reads sampled tokens back as a reply: its text, its tool calls, and whether its markup is well formed."""

import json
import re
from collections.abc import Sequence
from typing import Any

from rl_core.model.messages import Reply, ToolCall

# The special tokens that are part of a reply even at its end: <think>, <tool_call>, </answer>, [/THINK], <|/code|>.
_MARKUP = re.compile(r"<think>|<tool_call>|(?!</s>)[<\[]\|?/.+")
_TAGGED_CALL = re.compile(r"<tool_call>(.*?)</tool_call>", re.DOTALL)
_BARE_CALL = re.compile(r'\{\s*"(name|type)"')
_THINK_TAG = re.compile(r"</?think>")
_PROMPT_TAIL = 12
"""How many of the prompt's last tokens are searched for a thought that the chat template opened."""


class ReplyParser:
    def __init__(self, tokenizer: Any) -> None:
        self.tokenizer = tokenizer
        added = tokenizer.added_tokens_decoder
        special = {number: token.content for number, token in added.items() if token.special}
        self._special_texts = set(special.values())
        self._ending_ids = {number for number, text in special.items() if not _MARKUP.fullmatch(text)}
        self._ending_ids.add(tokenizer.eos_token_id)
        # Llama 3 writes a call as a bare JSON object. Most other models wrap it in <tool_call> tags.
        self._calls_are_bare = "<tool_call>" not in str(tokenizer.chat_template)

    def decode(self, ids: Sequence[int]) -> str:
        """Returns a reply's text, with its special tokens but without the one that ends its turn."""
        if len(ids) and ids[-1] in self._ending_ids:
            ids = ids[:-1]
        return self._text(ids)

    def opens_thought(self, prompt: Sequence[int]) -> bool:
        """Tells whether the prompt ends with `<think>`, so that the reply begins inside a thought."""
        return self._text(prompt[-_PROMPT_TAIL:]).rstrip().endswith("<think>")

    def parse(self, prompt: Sequence[int], generated: Sequence[int], *, has_tools: bool) -> Reply:
        text = self.decode(generated)
        malformed = self._has_malformed_thinking(prompt, text)
        thinking, closing_tag, answer = text.rpartition("</think>")
        bare_call = self._bare_call(answer) if has_tools and self._calls_are_bare else None
        if bare_call:
            call_texts = [bare_call]
            rest = ""
        else:
            call_texts = _TAGGED_CALL.findall(answer)
            rest = _TAGGED_CALL.sub("", answer)
        calls = tuple(filter(None, map(_parse_call, call_texts)))
        if len(calls) < len(call_texts) or "tool_call>" in rest:
            return Reply(text, text, (), invalid_tool_call=True, malformed_thinking=malformed)
        return Reply(text, thinking + closing_tag + rest, calls, invalid_tool_call=False, malformed_thinking=malformed)

    def _text(self, ids: Sequence[int]) -> str:
        return str(self.tokenizer.decode(list(ids), clean_up_tokenization_spaces=False))

    def _bare_call(self, answer: str) -> str | None:
        """Returns the call that makes up the answer, if any. A special token such as <|python_tag|> may precede it."""
        start = _BARE_CALL.search(answer)
        if start is None:
            return None
        before = answer[: start.start()].strip()
        is_announcement = before in self._special_texts and not _MARKUP.fullmatch(before)
        return answer[start.start() :] if not before or is_announcement else None

    def _has_malformed_thinking(self, prompt: Sequence[int], text: str) -> bool:
        tags = _THINK_TAG.findall(text)
        if self.opens_thought(prompt):
            tags.insert(0, "<think>")
        return tags not in ([], ["<think>", "</think>"])


def _parse_call(text: str) -> ToolCall | None:
    try:
        parsed = json.loads(text)
    except (ValueError, RecursionError):
        return None
    if not isinstance(parsed, dict) or not isinstance(parsed.get("name"), str):
        return None
    arguments = parsed.get("arguments", parsed.get("parameters", {}))
    return ToolCall(parsed["name"], arguments) if isinstance(arguments, dict) else None
