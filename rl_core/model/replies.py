"""Reads sampled tokens back as a reply: its text, its tool calls, and whether its markup is well formed."""

import json
import re
from collections.abc import Sequence
from typing import Any

from rl_core.model.messages import Reply, ToolCall

_MARKUP = ("<think>", "</think>", "<tool_call>", "</tool_call>")
_TAGGED_CALL = re.compile(r"<tool_call>(.*?)</tool_call>", re.DOTALL)
_BARE_CALL = re.compile(r'\s*\{\s*"(name|type)"')
_THINK_TAG = re.compile(r"</?think>")
_PROMPT_TAIL = 12
"""How many of the prompt's last tokens are searched for a thought that the chat template opened."""


class ReplyParser:
    def __init__(self, tokenizer: Any) -> None:
        self.tokenizer = tokenizer
        added = tokenizer.added_tokens_decoder
        self._hidden_ids = {number for number, token in added.items() if token.special and token.content not in _MARKUP}
        # Llama 3 writes a call as a bare JSON object. Most other models wrap it in <tool_call> tags.
        self._calls_are_bare = "<tool_call>" not in str(tokenizer.chat_template)

    def decode(self, ids: Sequence[int]) -> str:
        """Returns the tokens' text without special tokens, except for those that mark thoughts and tool calls."""
        kept = [number for number in ids if number not in self._hidden_ids]
        return str(self.tokenizer.decode(kept, clean_up_tokenization_spaces=False))

    def parse(self, prompt: Sequence[int], generated: Sequence[int], *, has_tools: bool) -> Reply:
        text = self.decode(generated)
        malformed = self._has_malformed_thinking(prompt, text)
        thinking, closing_tag, answer = text.rpartition("</think>")
        if has_tools and self._calls_are_bare and _BARE_CALL.match(answer):
            call_texts = [answer]
            rest = ""
        else:
            call_texts = _TAGGED_CALL.findall(answer)
            rest = _TAGGED_CALL.sub("", answer)
        calls = tuple(filter(None, map(_parse_call, call_texts)))
        if len(calls) < len(call_texts) or "tool_call>" in rest:
            return Reply(text, text, (), invalid_tool_call=True, malformed_thinking=malformed)
        return Reply(text, thinking + closing_tag + rest, calls, invalid_tool_call=False, malformed_thinking=malformed)

    def _has_malformed_thinking(self, prompt: Sequence[int], text: str) -> bool:
        tags = _THINK_TAG.findall(text)
        if self.decode(prompt[-_PROMPT_TAIL:]).rstrip().endswith("<think>"):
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
