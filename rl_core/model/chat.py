"""Messages to token ids, by the model's own chat template; and sampled ids back to a reply."""

import json
import re
from collections.abc import Sequence
from functools import cached_property
from pathlib import Path
from typing import Any

from jinja2 import TemplateError
from transformers import AutoTokenizer

from rl_core.config.policy import Policy
from rl_core.errors import BadInput
from rl_core.model.messages import Message, Reply, Tool, ToolCall
from rl_core.model.source import ModelSpec, loading, locate
from rl_core.system.files import hash_json
from rl_core.system.text import read_text

_MARKUP = ("<think>", "</think>", "<tool_call>", "</tool_call>")
_TOOL_CALL = re.compile(r"<tool_call>(.*?)</tool_call>", re.DOTALL)
_PLACEHOLDER = "winnow-5d1c9e-reply"


class Chat:
    def __init__(self, policy: Policy, model: ModelSpec) -> None:
        settings = policy.tokenizer
        location = locate(settings.name) if settings.name else model.location
        with loading("policy.tokenizer.name" if settings.name else "policy.model_name", location):
            self.tokenizer: Any = AutoTokenizer.from_pretrained(location, trust_remote_code=False)
        if template := settings.chat_template:
            self.tokenizer.chat_template = read_text(Path(template)) if template.endswith(".jinja") else template
        if not self.tokenizer.chat_template:
            raise BadInput(f"{location} has no chat template. Give one as policy.tokenizer.chat_template.")
        if len(self.tokenizer) > model.config.vocab_size:
            raise BadInput(f"The tokenizer of {location} has more tokens than the model's {model.config.vocab_size}.")
        self.options = settings.chat_template_kwargs or {}
        stops = policy.generation.stop_token_ids
        self.stop_ids = frozenset(self._end_tokens(model) if stops is None else stops)
        added = self.tokenizer.added_tokens_decoder
        self._silent = {number for number, token in added.items() if token.special and token.content not in _MARKUP}
        # Llama 3 writes a call as a bare JSON object; Qwen and most others wrap it in <tool_call> tags.
        self._bare_calls = "<tool_call>" not in str(self.tokenizer.chat_template)

    @cached_property
    def fingerprint(self) -> str:
        """Changes whenever the same messages would give other tokens."""
        tokenizer = self.tokenizer
        return hash_json(
            [tokenizer.backend_tokenizer.to_str(), tokenizer.chat_template, tokenizer.special_tokens_map, self.options]
        )

    def render(self, messages: Sequence[Message], tools: Sequence[Tool] = ()) -> str:
        try:
            text: str = self.tokenizer.apply_chat_template(
                list(messages), tools=list(tools) or None, add_generation_prompt=True, tokenize=False, **self.options
            )
        except (TemplateError, TypeError, ValueError) as error:
            raise BadInput(f"the chat template refuses these messages: {error}") from None
        if tools and tools[0]["function"]["name"] not in text:
            raise BadInput("the chat template leaves tools out. Set a policy.tokenizer.chat_template that shows them.")
        return text

    def encode(self, texts: list[str]) -> list[list[int]]:
        """The template has already written every special token, BOS included."""
        encoded = self.tokenizer(texts, add_special_tokens=False, return_attention_mask=False, verbose=False)
        return list(encoded["input_ids"])

    def decode(self, ids: Sequence[int]) -> str:
        kept = [number for number in ids if number not in self._silent]
        return str(self.tokenizer.decode(kept, clean_up_tokenization_spaces=False))

    def bridge(self, history: Sequence[Message], new: Sequence[Message], tools: Sequence[Tool], last: int) -> list[int]:
        """The tokens between a reply whose final token is `last` and the next reply.

        Rendering the conversation afresh would tokenise sampled text again, and many templates drop earlier
        reasoning. So a placeholder stands for the reply, and only what the template puts after it is used.
        """
        text = self.render([*history, {"role": "assistant", "content": _PLACEHOLDER}, *new], tools)
        _, found, after = text.partition(_PLACEHOLDER)
        if not found:
            raise BadInput("the chat template leaves earlier replies out, so a conversation cannot be continued.")
        (ids,) = self.encode([after])
        ends = [place for place, token in enumerate(ids[:2]) if token in self.stop_ids]  # may follow a space
        return ids[ends[0] + 1 :] if ends and last in self.stop_ids else ids

    def parse(self, prompt: Sequence[int], generated: Sequence[int], *, has_tools: bool) -> Reply:
        text = self.decode(generated)
        opened = ["<think>"] if self.decode(prompt[-12:]).rstrip().endswith("<think>") else []
        malformed = opened + re.findall(r"</?think>", text) not in ([], ["<think>", "</think>"])
        thinking, end, answer = text.rpartition("</think>")
        if has_tools and self._bare_calls and re.match(r'\s*\{\s*"(name|type)"', answer):
            bodies, rest = [answer], ""
        else:
            bodies, rest = _TOOL_CALL.findall(answer), _TOOL_CALL.sub("", answer)
        calls = [call for body in bodies if (call := _tool_call(body))]
        if len(calls) < len(bodies) or "tool_call>" in rest:
            return Reply(text, text, (), invalid_tool_call=True, malformed_thinking=malformed)
        return Reply(text, thinking + end + rest, tuple(calls), invalid_tool_call=False, malformed_thinking=malformed)

    def _end_tokens(self, model: ModelSpec) -> set[int]:
        configured = model.generation_config().eos_token_id
        listed = configured if isinstance(configured, list) else [configured]
        return {token for token in [*listed, self.tokenizer.eos_token_id] if token is not None}


def _tool_call(body: str) -> ToolCall | None:
    try:
        parsed = json.loads(body)
    except (ValueError, RecursionError):
        return None
    if not isinstance(parsed, dict) or not isinstance(parsed.get("name"), str):
        return None
    arguments = parsed.get("arguments", parsed.get("parameters", {}))
    return ToolCall(parsed["name"], arguments) if isinstance(arguments, dict) else None
