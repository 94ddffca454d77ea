"""Turns messages into token ids, with the model's own chat template."""

from collections.abc import Sequence
from functools import cached_property

from jinja2 import TemplateError

from rl_core.config.policy import Policy
from rl_core.errors import BadInput
from rl_core.model.messages import PREFILL, Message, Tool
from rl_core.model.replies import ReplyParser
from rl_core.model.source import ModelSpec
from rl_core.model.tokenizer import load_tokenizer, stop_token_ids
from rl_core.system.files import hash_json

_PLACEHOLDER = "winnow-5d1c9e-reply"


class Chat:
    """A model's chat format: its tokenizer, its template, its stop tokens and the parser of its replies."""

    def __init__(self, policy: Policy, model: ModelSpec) -> None:
        self.tokenizer = load_tokenizer(policy.tokenizer, model)
        self.template_options = policy.tokenizer.chat_template_kwargs or {}
        self.stop_ids = stop_token_ids(policy, model, self.tokenizer)
        self.replies = ReplyParser(self.tokenizer)

    @cached_property
    def fingerprint(self) -> str:
        """A hash that changes whenever the same messages would give other tokens."""
        tokenizer = self.tokenizer
        vocabulary = tokenizer.backend_tokenizer.to_str()
        return hash_json([vocabulary, tokenizer.chat_template, tokenizer.special_tokens_map, self.template_options])

    def render(self, messages: Sequence[Message], tools: Sequence[Tool] = ()) -> str:
        """Returns the text of a prompt, which ends where the model begins to write: after a prefill, if it has one."""
        prefill = messages[-1]["content"] if messages and messages[-1].get(PREFILL) else ""
        if prefill.lstrip().startswith("<think>") and "</think>" not in prefill:
            # Qwen3's template would put an empty thought first. Some others open the thought themselves.
            opening = self.render(messages[:-1], tools)
            if opening.rstrip().endswith("<think>"):
                opening = opening.rstrip().removesuffix("<think>")
            return opening + prefill
        try:
            text: str = self.tokenizer.apply_chat_template(
                list(messages),
                tools=list(tools) or None,
                add_generation_prompt=not prefill,
                continue_final_message=bool(prefill),
                tokenize=False,
                **self.template_options,
            )
        except (TemplateError, TypeError, ValueError) as error:
            raise BadInput(f"the chat template refuses these messages: {error}") from None
        if tools and tools[0]["function"]["name"] not in text:
            raise BadInput("the chat template leaves tools out. Set a policy.tokenizer.chat_template that shows them.")
        return text

    def encode(self, texts: list[str]) -> list[list[int]]:
        """Tokenises rendered texts. It adds no special token, because the template has written them all, BOS too."""
        encoded = self.tokenizer(texts, add_special_tokens=False, return_attention_mask=False, verbose=False)
        return list(encoded["input_ids"])

    def prefill_tokens(self, prefill: str, prompt: Sequence[int]) -> list[int]:
        """Returns the tokens of the prefill that ends a prompt. A template may have trimmed its last spaces."""
        ends_in_space = self.tokenizer.decode(prompt[-2:])[-1:].isspace()
        (ids,) = self.encode([prefill if ends_in_space else prefill.rstrip()])
        return ids

    def tokens_between_replies(
        self, history: Sequence[Message], new: Sequence[Message], tools: Sequence[Tool], last_token: int
    ) -> list[int]:
        """Returns the tokens that go between a reply that ended in `last_token` and the next reply.

        Rendering the conversation afresh would tokenise sampled text again, and many templates drop earlier
        reasoning. So a placeholder stands for the reply, and only what the template puts after it is used.
        """
        text = self.render([*history, {"role": "assistant", "content": _PLACEHOLDER}, *new], tools)
        _, found, after = text.partition(_PLACEHOLDER)
        if not found:
            raise BadInput("the chat template leaves earlier replies out, so a conversation cannot be continued.")
        (ids,) = self.encode([after])
        if last_token in self.stop_ids:
            # The reply has its end-of-turn token already, so the template's is left out. It may follow a space.
            for place, token in enumerate(ids[:2]):
                if token in self.stop_ids:
                    return ids[place + 1 :]
        return ids
