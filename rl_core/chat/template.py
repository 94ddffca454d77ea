"""Turns messages into token ids, with the model's own chat template."""

import json
import re
from collections.abc import Sequence
from contextlib import suppress
from functools import cached_property, partial
from os.path import commonprefix
from typing import Any

from jinja2 import TemplateError

from rl_core.chat.calls import CALL_FORMATS, HARMONY, MalformedCall
from rl_core.chat.direct import DirectTemplate, is_plain
from rl_core.chat.harmony import MESSAGE_END
from rl_core.chat.history import ArgumentForm, calling_message, fit_messages
from rl_core.chat.image_tokens import ImageTokens, refusal_of_images, reserved_token
from rl_core.chat.images import ImageProcessor
from rl_core.chat.marks import EMPTY_MARK, MARK, as_parts, mark_of
from rl_core.chat.messages import PREFILL, Message, Tool, ToolCall
from rl_core.chat.replies import ReplyParser
from rl_core.chat.schemas import fit_tool
from rl_core.chat.tokenizer import load_tokenizer, stop_token_ids, surplus_tokens
from rl_core.config.policy import Policy
from rl_core.errors import BadInput
from rl_core.model.source import ModelSpec
from rl_core.samples.images import PlacedImage
from rl_core.system.files import hash_json

_PLACEHOLDER = "winnow-5d1c9e-reply"
_TOOL_NAME = re.compile(r"[\w.:/-]+")
_UNFINISHED_TAG = re.compile(r"<[^<>\s]*\Z")
_MAX_FITTED_TOOLS = 4096

# A short conversation, which shows how a template writes a call and its result.
_PROBE_QUESTION: Message = {"role": "user", "content": "winnow-5d1c9e-question"}
_PROBE_CALL = ToolCall(
    "winnow_probe", {"text": _PLACEHOLDER, "digits": "12", "count": 3, "words": ["a", "b"], "place": {"row": 1}}
)
_PROBE_RESULT: Message = {"role": "tool", "name": _PROBE_CALL.name, "content": "winnow-5d1c9e-result"}
_PROBE_TOOL: Tool = {
    "type": "function",
    "function": {
        "name": _PROBE_CALL.name,
        "description": "Does nothing.",
        "parameters": {
            "type": "object",
            "properties": {
                "text": {"type": "string", "description": "Any text."},
                "digits": {"type": "string", "description": "Any digits."},
                "count": {"type": "integer", "description": "Any number."},
                "words": {"type": "array", "items": {"type": "string"}, "description": "Any words."},
                "place": {"type": "object", "description": "Any object."},
            },
            "required": ["text", "digits", "count", "words", "place"],
        },
    },
}


class Chat:
    """A model's chat format: its tokenizer, its template, its stop tokens and the parser of its replies."""

    def __init__(self, policy: Policy, model: ModelSpec) -> None:
        self.tokenizer = load_tokenizer(policy.tokenizer, model)
        self._surplus = surplus_tokens(self.tokenizer, model)
        self.template_options = policy.tokenizer.chat_template_kwargs or {}
        self.stop_ids = stop_token_ids(policy, model, self.tokenizer)
        self.replies = ReplyParser(self.tokenizer)
        self.format = self.replies.format
        self._fitted_tools: dict[str, Tool] = {}
        self.images = ImageTokens(ImageProcessor(policy, model), self.tokenizer) if model.vision else None
        if self.images and policy.processor_kwargs:
            self.images.processor.check_settings()
        self._refusal_of_images = partial(refusal_of_images, policy, model)

    @cached_property
    def fingerprint(self) -> str:
        """A hash that changes whenever the same messages would give other tokens."""
        tokenizer = self.tokenizer
        vocabulary = tokenizer.backend_tokenizer.to_str()
        template = [tokenizer.chat_template, self.template_options, self.format.name, *sorted(self._surplus)]
        if self.images:
            template.append(self.images.processor.fingerprint)
        return hash_json([vocabulary, tokenizer.special_tokens_map, template])

    def render(self, messages: Sequence[Message], tools: Sequence[Tool] = ()) -> str:
        """Returns the text of a prompt, which ends where the model begins to write: after a prefill, if it has one."""
        prefill = messages[-1]["content"] if messages and messages[-1].get(PREFILL) else ""
        if self.format is HARMONY and prefill.lstrip().startswith("<think>"):
            raise BadInput("this chat template has no <think>. Begin the prefill with <|channel|>analysis<|message|>.")
        if self.format is HARMONY and prefill.startswith("<|channel|>"):  # The template refuses a channel in a message.
            return self.render(messages[:-1], tools) + prefill
        if prefill.lstrip().startswith("<think>") and "</think>" not in prefill:
            # Qwen3's template would put an empty thought first. Some others open the thought themselves.
            opening = self.render(messages[:-1], tools)
            if opening.rstrip().endswith("<think>"):
                opening = opening.rstrip().removesuffix("<think>")
            return opening + prefill
        ending = {"add_generation_prompt": not prefill, "continue_final_message": bool(prefill)}
        text = self._apply_template(messages, tools, form=None, **ending)
        if any(tool["function"]["name"] not in text for tool in tools):
            raise BadInput(
                "the chat template leaves tools out. Set a policy.tokenizer.chat_template that shows them, "
                "or describe them in the system prompt."
            )
        return text

    def transcript(self, messages: Sequence[Message], tools: Sequence[Tool] = ()) -> str:
        """Returns the text of a finished conversation."""
        return self._apply_template(messages, tools, add_generation_prompt=False)

    def encode(self, texts: list[str]) -> list[list[int]]:
        """Tokenises rendered texts. It adds no special token, because the template has written them all, BOS too."""
        texts = list(map(self.expand_images, texts))
        backend = self.tokenizer.backend_tokenizer  # It can skip the offsets, which take longer than the tokens.
        if backend.truncation or backend.padding:
            backend.no_truncation()
            backend.no_padding()
        encoded = [encoding.ids for encoding in backend.encode_batch_fast(texts, add_special_tokens=False)]
        for text, ids in zip(texts, encoded, strict=True):
            if self._surplus and (unknown := self._surplus.keys() & ids):
                token = self._surplus[min(unknown)]
                before = text.partition(token)[0][-60:]
                raise BadInput(f"The model has no embedding for the token {token}, which a text has after {before!r}.")
        return encoded

    def expand_images(self, text: str) -> str:
        """Returns a rendered text with the processor's tokens in the place of each image's mark."""
        return self._image_tokens().expand(text) if MARK.search(text) else text

    def place_images(self, text: str, token_ids: Sequence[int]) -> tuple[PlacedImage, ...]:
        """Returns where the images that a text has marks of lie among its tokens."""
        hashes = MARK.findall(text)
        return self._image_tokens().place(hashes, token_ids) if hashes else ()

    def _image_tokens(self) -> ImageTokens:
        if self.images is None:
            raise self._refusal_of_images()
        return self.images

    def prefill_tokens(self, prefill: str, prompt: Sequence[int]) -> list[int]:
        """Returns the tokens of the prefill that ends a prompt. A template may have trimmed its last spaces."""
        ends_in_space = self.tokenizer.decode(prompt[-2:])[-1:].isspace()
        (ids,) = self.encode([prefill if ends_in_space else prefill.rstrip()])
        return ids

    def stand_in(self, calls: Sequence[ToolCall], marker: str = "...") -> Message:
        """Returns a message that leaves the template in the state that a reply with these calls would.

        It holds none of the reply's text, and `marker` is the last thing in it.
        """
        if not calls or self._argument_form is None:
            return {"role": "assistant", "content": marker}
        # The model may have made up a name that the template's format cannot hold.
        names = [call.name if _TOOL_NAME.fullmatch(call.name) else "unknown" for call in calls]
        earlier = [] if self.format.one_call else [ToolCall(name, {}) for name in names[:-1]]
        return calling_message([*earlier, ToolCall(names[-1], {"text": marker})])

    def tokens_between_replies(
        self,
        history: Sequence[Message],
        calls: Sequence[ToolCall],
        new: Sequence[Message],
        tools: Sequence[Tool],
        last_token: int | None,
    ) -> list[int]:
        """Returns the tokens that go between a reply, which made `calls` and ended in `last_token`, and the next.

        Rendering the conversation afresh would tokenise sampled text again, and many templates drop earlier
        reasoning. So a placeholder stands for the reply, and only what the template puts after it is used.
        """
        reply = self.stand_in(calls, _PLACEHOLDER)
        text = self._apply_template([*history, reply, *new], tools, add_generation_prompt=True)
        (ids,) = self.encode([text[self._end_of_stand_in(text, reply) :]])
        if last_token not in self.stop_ids:
            return ids
        # The reply has its end-of-turn token already, so the template's is left out. It may follow a space.
        for place, token in enumerate(ids[:2]):
            name = self.tokenizer.convert_ids_to_tokens(token)
            if name in self.format.role_tokens and token != last_token:
                return ids[place:]
            if token in self.stop_ids or (self.format is HARMONY and name == MESSAGE_END):
                return ids[place + 1 :]
        return ids

    @cached_property
    def call_problem(self) -> str | None:
        """Why the template's tool calls cannot be parsed back, or None. A template that writes none has no problem."""
        if self._argument_form is not None:
            return None
        for form in ArgumentForm:
            with suppress(BadInput):
                _, reply = self._write_probe_call(form)
                if _PROBE_CALL.name in reply:
                    return (
                        f"the chat template writes a tool call as {reply!r:.300}, which Winnow cannot parse back. "
                        "Set a policy.tokenizer.chat_template in one of these formats: "
                        f"{', '.join(known.name for known in CALL_FORMATS)}."
                    )
        return None

    def result_problem(self) -> str | None:
        """Says why the template cannot show a tool's result to the model, or returns None."""
        advice = "Set a policy.tokenizer.chat_template that shows messages of the role `tool`."
        try:
            ids = self.tokens_between_replies([_PROBE_QUESTION], [_PROBE_CALL], [_PROBE_RESULT], [_PROBE_TOOL], None)
        except BadInput as error:
            return f"a tool's result cannot follow its call, because {str(error).rstrip('.')}. {advice}"
        if _PROBE_RESULT["content"] not in self.replies.decode(ids):
            return f"the chat template leaves a tool's result out. {advice}"
        return None

    @cached_property
    def _argument_form(self) -> ArgumentForm | None:
        """The form of arguments from which the template writes a call that parses back, if there is one."""
        for form in ArgumentForm:
            with suppress(BadInput):
                prompt, reply = self.encode(list(self._write_probe_call(form)))
                stops = [place for place, token in enumerate(reply) if token in self.stop_ids]
                turn = reply[: stops[0] + 1] if stops else reply
                if self.replies.parse(prompt, turn, [_PROBE_TOOL]).tool_calls == (_PROBE_CALL,):
                    return form
        return None

    def _write_probe_call(self, form: ArgumentForm) -> tuple[str, str]:
        """Has the template write a call, and returns the text before the reply, and the reply."""
        prompt = self._apply_template([_PROBE_QUESTION], [_PROBE_TOOL], form, add_generation_prompt=True)
        whole = self._apply_template([_PROBE_QUESTION, calling_message([_PROBE_CALL])], [_PROBE_TOOL], form)
        # A prompt may open a thought that the finished turn lacks, so the two can part in the middle of a tag.
        shared = _UNFINISHED_TAG.sub("", commonprefix([prompt, whole]))  # noqa: RUF071 (these are not paths)
        start = max(len(shared), whole.find(_PROBE_QUESTION["content"]))
        return whole[:start], whole[start:].rstrip()

    def _end_of_stand_in(self, text: str, reply: Message) -> int:
        """Returns where the reply that holds the placeholder ends, before its end-of-turn token."""
        place = text.find(_PLACEHOLDER)
        if place < 0:
            raise BadInput("the chat template leaves earlier replies out, so a conversation cannot be continued.")
        if "tool_calls" not in reply:
            return place + len(_PLACEHOLDER)
        try:
            return self.format.end_of_call(text, place)
        except MalformedCall:
            raise BadInput("the chat template writes earlier tool calls in a form that Winnow cannot parse.") from None

    def _fitted_tool(self, tool: Tool) -> Tool:
        """Returns a tool in a form of which the template shows every field and choice."""
        key = json.dumps(tool, default=str)
        fitted = self._fitted_tools.get(key) or fit_tool(tool, self._write_tool)
        if len(self._fitted_tools) >= _MAX_FITTED_TOOLS:
            self._fitted_tools.clear()
        self._fitted_tools[key] = fitted
        return fitted

    def _write_tool(self, tool: Tool) -> str | None:
        with suppress(BadInput):
            return self._run_template([_PROBE_QUESTION], [tool], add_generation_prompt=True)
        return None

    def _apply_template(
        self, messages: Sequence[Message], tools: Sequence[Tool], form: ArgumentForm | None = None, **ending: Any
    ) -> str:
        if form is None and any(message.get("tool_calls") for message in messages):
            form = self._argument_form
        fitted = fit_messages(messages, self.format, form)
        return self._run_template(fitted, [self._fitted_tool(tool) for tool in tools], **ending)

    @cached_property
    def _needs_parts(self) -> bool:
        """Some templates for images show a message's text only if it is given as a list of parts."""
        with suppress(BadInput):
            return _PROBE_QUESTION["content"] not in self._run_jinja([_PROBE_QUESTION], [])
        return True

    def _run_template(self, messages: Sequence[Message], tools: list[Tool], **ending: Any) -> str:
        """The template gets each image as a part, and the text has its mark where the template has put it."""
        contents = "".join(message["content"] for message in messages)
        if EMPTY_MARK in contents:
            raise BadInput("a part of the type image holds no image. Give it as a data URL.")
        hashes = MARK.findall(contents)
        needs_parts = bool(self.images) and self._needs_parts
        if not (hashes or needs_parts):
            return self._run_jinja(messages, tools, **ending)
        marker = self._image_tokens().processor.marker
        with_parts = [_with_parts(each) if needs_parts or MARK.search(each["content"]) else each for each in messages]
        text = self._run_jinja(with_parts, tools, **ending)
        if not hashes:
            return text
        first, *others = text.split(marker)
        if len(others) > len(hashes):
            raise reserved_token(marker)
        if len(others) < len(hashes):
            raise BadInput("the chat template leaves an image out. Set a policy.tokenizer.chat_template that shows it.")
        return first + "".join(mark_of(name) + after for name, after in zip(hashes, others, strict=True))

    @cached_property
    def _direct(self) -> DirectTemplate:
        return DirectTemplate(self.tokenizer)

    def _run_jinja(self, messages: Sequence[Message], tools: list[Tool], **ending: Any) -> str:
        try:
            if messages and not tools and not ending.get("continue_final_message") and all(map(is_plain, messages)):
                return self._direct.render(messages, ending.get("add_generation_prompt", False), self.template_options)
            text: str = self.tokenizer.apply_chat_template(
                messages, tools=tools or None, tokenize=False, **ending, **self.template_options
            )
        except (TemplateError, TypeError, ValueError) as error:
            raise BadInput(f"the chat template refuses these messages: {error}") from None
        return text


def _with_parts(message: Message) -> Message:
    parts = as_parts(message["content"], lambda _: {"type": "image"})
    return message | {"content": parts or [{"type": "text", "text": ""}]}
