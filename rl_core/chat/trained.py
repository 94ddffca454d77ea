"""Turns a stored conversation into the tokens that a model would have seen and sampled in it.

Each trained turn follows the prompt that the chat template makes of the messages before it. If that prompt does not
continue the tokens so far, as when the template drops earlier reasoning, the turn begins a new context.
"""

import json
import re
from collections.abc import Collection, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from itertools import pairwise
from typing import TYPE_CHECKING

import numpy as np

from rl_core.chat.marks import MARK
from rl_core.chat.messages import Message, Tool
from rl_core.chat.thoughts import Thoughts, after_header
from rl_core.errors import BadInput
from rl_core.samples.images import PlacedImage
from rl_core.samples.prefix_tree import common_length
from rl_core.samples.sample import Turn

if TYPE_CHECKING:
    from rl_core.chat.template import Chat

_MARKER = "winnow-5d1c9e-marker"
_SEAM = 64
"""How many characters before a text are tokenised with it. Some tokenizers treat the start of a text apart."""


class Unusable(Exception):
    """A row is well formed, but cannot be trained on, so it is counted and left out. The message names the reason."""


@dataclass
class Transcript:
    """Holds a conversation's contexts, one after another, and the turns to train on."""

    token_ids: list[int] = field(default_factory=list)
    turns: list[Turn] = field(default_factory=list)
    images: tuple[PlacedImage, ...] = ()
    remarks: set[str] = field(default_factory=set)

    @property
    def length(self) -> int:
        """The tokens that it takes in a pack, where a context does not repeat how the one before it began."""
        starts = sorted({turn.context_start for turn in self.turns})
        contexts = [self.token_ids[start:end] for start, end in pairwise([*starts, None])]
        shared = sum(common_length(np.array(first), np.array(second)) for first, second in pairwise(contexts))
        return len(self.token_ids) - shared


class Transcriber:
    """Writes conversations in one chat format."""

    def __init__(self, chat: "Chat") -> None:
        self.chat = chat
        self._thoughts = Thoughts(chat)
        self._stops = [chat.tokenizer.decode([token]) for token in sorted(chat.stop_ids)]
        self._stop = re.compile("|".join(map(re.escape, self._stops)) or r"(?!)")

    def conversation(self, messages: Sequence[Message], tools: Sequence[Tool], trained: Collection[int]) -> Transcript:
        """`trained` has the places of the assistant's messages to train on."""
        messages = [self._without_end(message) for message in messages[: max(trained) + 1]]
        if any(message["role"] == "tool" for message in messages) and self._result_problem:
            raise BadInput(self._result_problem)
        fitted = [self._thoughts.fitted(message) for message in messages]
        transcript = Transcript()
        ended = ""
        seen = ""
        context_start = 0
        for place in sorted(trained):
            prompt = self.chat.render(fitted[:place], tools)
            reply = self._reply(prompt, fitted[: place + 1], tools, messages[place], transcript.remarks)
            if not prompt.startswith(seen):
                ended += seen
                seen = ""
                context_start = len(transcript.token_ids)
            transcript.token_ids += self._tokens_after(seen, prompt.removeprefix(seen))
            start = len(transcript.token_ids)
            transcript.token_ids += self._tokens_after(prompt, reply)
            transcript.turns.append(Turn(start, len(transcript.token_ids), context_start=context_start))
            seen = prompt + reply
        transcript.images = self.chat.place_images(ended + seen, transcript.token_ids)
        return transcript

    def plain(self, prompt: str, completion: str) -> Transcript:
        """Writes texts without the chat template. Without a prompt, every token but the first is trained on."""
        tokenizer = self.chat.tokenizer
        if tokenizer.eos_token and not completion.endswith((tokenizer.eos_token, *self._stops)):
            completion += tokenizer.eos_token
        head = self._with_bos(prompt, self.chat.encode([prompt])[0]) if prompt else self._with_bos(completion, [])
        ids = head + self._tokens_after(prompt, completion)
        start = max(len(head), 1)
        if start >= len(ids):
            raise Unusable("blank_reply")
        return Transcript(ids, [Turn(start, len(ids))], self.chat.place_images(prompt, ids))

    def _reply(
        self, prompt: str, fitted: Sequence[Message], tools: Sequence[Tool], message: Message, remarks: set[str]
    ) -> str:
        """Returns the text that the model must write after `prompt` to give the message, with its stop token."""
        reasoning, answer = self._thoughts.split(message)
        if MARK.search(message["content"]):
            raise BadInput("a reply holds an image, which the model cannot write.")
        calls = [call["function"] for call in message.get("tool_calls", [])]
        if self._stop.search(reasoning + answer + json.dumps(calls, ensure_ascii=False, default=str)):
            raise Unusable("stop_token_in_reply")
        if message["content"].lstrip().startswith("<think>") and "</think>" not in message["content"]:
            raise Unusable("unfinished_thought")
        reply = self._thoughts.restored(prompt, self._last_turn(prompt, fitted, tools), reasoning)
        reply = self._ended(reply, has_calls=bool(calls))

        names = [call["name"] for call in calls]
        if any(reply.count(name) < names.count(name) for name in names):
            raise BadInput(
                f"the chat template does not write every tool call of a reply ({', '.join(names)}). "
                "Set a policy.tokenizer.chat_template that does, or give each call a turn of its own."
            )
        if answer.strip() not in reply and not calls:
            raise BadInput(f"the chat template changes the reply {answer!r:.80} into {reply!r:.120}.")
        if answer.strip() not in reply or reasoning not in reply:
            remarks.add("the chat template leaves out a reply's reasoning, or its text beside a tool call.")
        return reply

    def _last_turn(self, prompt: str, messages: Sequence[Message], tools: Sequence[Tool]) -> str:
        """Returns all that the template writes for the last message, after the header that the prompt has."""
        whole = self.chat.transcript(messages, tools)
        if whole.startswith(prompt):
            return whole.removeprefix(prompt)
        # The two differ in the history or in the header, so a marker shows where the history ends in each.
        *earlier, previous, message = messages
        marked = [*earlier, previous | {"content": previous["content"] + _MARKER}]
        _, found, header = self.chat.render(marked, tools).rpartition(_MARKER)
        _, _, turn = self.chat.transcript([*marked, message], tools).rpartition(_MARKER)
        reply = after_header(header, turn) if found else None
        if reply is None:
            raise BadInput(
                f"the chat template ends a prompt with {header[-80:]!r}, and writes the reply as {turn!r:.160}, "
                "which no model could continue it to. Set another policy.tokenizer.chat_template."
            )
        return reply

    def _ended(self, reply: str, *, has_calls: bool) -> str:
        """Cuts a reply after its stop token. If the template writes none, the model must still stop."""
        if stop := self._stop.search(reply):
            return reply[: stop.end()]
        if role_tokens := self.chat.format.role_tokens:
            next_role = role_tokens[0] if has_calls else role_tokens[-1]
            if next_role in self._stops:
                return reply + next_role
        eos = self.chat.tokenizer.eos_token
        if not self._stops:
            raise BadInput("no token ends a reply. Name one in policy.generation.stop_token_ids.")
        return reply.rstrip() + str(eos if eos in self._stops else self._stops[0])

    def _without_end(self, message: Message) -> Message:
        """Removes a stop token from the end of a reply's text, because the template writes its own."""
        if message["role"] == "assistant":
            text = message["content"].rstrip()
            for stop in self._stops:
                if text.endswith(stop):
                    return message | {"content": text.removesuffix(stop)}
        return message

    def _tokens_after(self, before: str, text: str) -> list[int]:
        """Tokenises a text that follows another, whose tokens are given and so cannot merge with it."""
        tail = before[-_SEAM:]
        given, joined = self.chat.encode([tail, tail + text])
        if joined[: len(given)] == given:
            return joined[len(given) :]
        return self.chat.encode([text])[0]

    def _with_bos(self, text: str, ids: list[int]) -> list[int]:
        bos = self.chat.tokenizer.bos_token
        return ids if bos and text.startswith(bos) else [*self._leading_ids, *ids]

    @cached_property
    def _leading_ids(self) -> list[int]:
        """The special tokens that the tokenizer puts before a plain text."""
        (bare,) = self.chat.encode(["a"])
        ids: list[int] = self.chat.tokenizer("a")["input_ids"]
        return ids[: ids.index(bare[0])]

    @cached_property
    def _result_problem(self) -> str | None:
        return None if self.chat.call_problem else self.chat.result_problem()
