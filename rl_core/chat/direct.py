"""Runs a chat template directly on messages that hold only text.

`apply_chat_template` is the plain twin. Most of its time goes to checking and copying what such messages cannot hold.
"""

from collections.abc import Mapping, Sequence
from typing import Any

from transformers.utils.chat_template_utils import _compile_jinja_template

from rl_core.chat.messages import Message

_PLAIN_KEYS = {"role", "content"}


def is_plain(message: Message) -> bool:
    return message.keys() == _PLAIN_KEYS and type(message["content"]) is str


class DirectTemplate:
    def __init__(self, tokenizer: Any) -> None:
        self._tokenizer = tokenizer
        self._template: Any = None
        self._variables: dict[str, Any] = {}

    def render(self, messages: Sequence[Message], add_generation_prompt: bool, options: Mapping[str, Any]) -> str:
        template = _compile_jinja_template(self._tokenizer.get_chat_template())  # It has a cache.
        if template is not self._template:
            self._variables = {
                **template.globals,
                **self._tokenizer.special_tokens_map,
                "tools": None,
                "documents": None,
            }
            self._template = template
        variables = {**self._variables, **options, "messages": list(messages)}
        variables["add_generation_prompt"] = add_generation_prompt
        return "".join(template.root_render_func(template.new_context(variables, shared=True)))
