"""Reads sampled tokens back as a reply: its text, its tool calls, and whether its markup is well formed."""

import re
from collections.abc import Sequence
from contextlib import suppress
from typing import Any

from rl_core.chat.calls import BARE_JSON, GEMMA, HARMONY, TAGGED_JSON, Cursor, MalformedCall, call_format
from rl_core.chat.harmony import read_channels
from rl_core.chat.messages import Reply, Tool, ToolCall
from rl_core.chat.reasoning import GEMMA_THINK_TAGS, without_gemma_tags

# The special tokens that are part of a reply even at its end: <think>, <tool_call>, </answer>, [/THINK], <|/code|>.
_MARKUP = re.compile(r"<think>|<tool_call>|(?!</s>)[<\[]\|?/.+")
_THINK_TAGS = {"<think>": "<think>", "</think>": "</think>"}
_MISTRAL_THINK_TAGS = {"[THINK]": "<think>", "[/THINK]": "</think>"}
_PROMPT_TAIL = 32
"""How many of the prompt's last tokens are searched for a thought or a channel that the chat template opened."""


class ReplyParser:
    """Parses replies in the format of a tokenizer's chat template."""

    def __init__(self, tokenizer: Any) -> None:
        self.tokenizer = tokenizer
        self.format = call_format(tokenizer)
        template = str(tokenizer.chat_template)
        self._think_tags = (_THINK_TAGS | _MISTRAL_THINK_TAGS) if "[THINK]" in template else _THINK_TAGS
        if self.format is GEMMA:
            self._think_tags = _THINK_TAGS | GEMMA_THINK_TAGS
        self._think_tag = re.compile("|".join(map(re.escape, self._think_tags)))
        self._openings = tuple(tag for tag, usual in self._think_tags.items() if usual == "<think>")

        # Any model may write JSON in <tool_call> tags, and so may one whose template has no such tags write it bare.
        self._tagged_formats = [known for known in dict.fromkeys([self.format, TAGGED_JSON]) if known is not BARE_JSON]
        self._calls_may_be_bare = "<tool_call>" not in template and self.format is not GEMMA

        added = tokenizer.added_tokens_decoder
        special = {number: token.content for number, token in added.items() if token.special}
        plain = {number: text for number, text in special.items() if not _MARKUP.fullmatch(text)}
        self._announcements = set(plain.values())
        kept = {*self.format.tags, *self._think_tags}
        self._ending_ids = {number for number, text in plain.items() if text not in kept}
        self._ending_ids.add(tokenizer.eos_token_id)

    def decode(self, ids: Sequence[int]) -> str:
        """Returns a reply's text, with its special tokens but without the one that ends its turn."""
        if len(ids) and ids[-1] in self._ending_ids:
            ids = ids[:-1]
        return self._text(ids)

    def parse(self, prompt: Sequence[int], generated: Sequence[int], tools: Sequence[Tool]) -> Reply:
        """Parses a reply. The tools' schemas give arguments their types where the format writes them as text."""
        text = self.decode(generated)
        prompt_tail = self._text(prompt[-_PROMPT_TAIL:])
        if self.format is HARMONY:
            return read_channels(prompt_tail, text)

        opening = "<think>" if prompt_tail.rstrip().endswith(self._openings) else ""
        in_thought = bool(opening) or text.lstrip().startswith(self._openings)
        try:
            content, calls = self._split_reply(text, tools, in_thought=in_thought)
            invalid = False
        except MalformedCall:
            content = text
            calls = []
            invalid = True
        content = self._think_tag.sub(lambda tag: self._think_tags[tag[0]], content)
        malformed = self._think_tag.findall(opening + content) not in ([], ["<think>", "</think>"])
        graded = opening + (without_gemma_tags(text) if self.format is GEMMA else text)
        return Reply(text, content, graded, tuple(calls), invalid_tool_call=invalid, malformed_thinking=malformed)

    def _text(self, ids: Sequence[int]) -> str:
        return str(self.tokenizer.decode(list(ids), clean_up_tokenization_spaces=False))

    def _thought_ends(self, text: str) -> list[int]:
        return [tag.end() for tag in self._think_tag.finditer(text) if tag[0] not in self._openings]

    def _split_reply(self, text: str, tools: Sequence[Tool], *, in_thought: bool) -> tuple[str, list[ToolCall]]:
        """Returns a reply without its calls, and the calls. Only those after the last thought count."""
        ends = self._thought_ends(text)
        start = ends[-1] if ends else 0
        # The last closing tag may be inside an argument. Then the answer begins at the first, or there is no thought.
        for earlier in ends[:1] if in_thought else [0, *ends[:1]]:
            if earlier < start:
                with suppress(MalformedCall):
                    rest, calls = self._split_answer(text[earlier:], tools)
                    if not self._thought_ends(rest):
                        return text[:earlier] + rest, calls
        rest, calls = self._split_answer(text[start:], tools)
        return text[:start] + rest, calls

    def _split_answer(self, answer: str, tools: Sequence[Tool]) -> tuple[str, list[ToolCall]]:
        if tools and self._calls_may_be_bare:
            bare_calls = self._bare_calls(answer)
            if bare_calls:
                return "", bare_calls
        malformed = False
        for known in self._tagged_formats:
            try:
                rest, calls = known.split(answer, tools)
            except MalformedCall:
                malformed = True
                continue
            if calls:
                return rest, calls
        if malformed:
            raise MalformedCall
        return answer, []

    def _bare_calls(self, answer: str) -> list[ToolCall]:
        """Returns the call that makes up the answer, if any. A special token such as <|python_tag|> may precede it."""
        start = re.search(BARE_JSON.opening, answer)
        if start is None:
            return []
        before = answer[: start.start()].strip()
        if before and before not in self._announcements:
            return []
        cursor = Cursor(answer, start.start())
        calls = BARE_JSON.read(cursor, ())
        cursor.expect(r"\Z")
        return calls
