"""Reads requests and writes replies in the format of OpenAI's chat completions."""

import json
import time
from collections.abc import Iterator
from dataclasses import replace

from rl_core.chat.messages import Message, Tool, chat_messages, chat_tools
from rl_core.chat.reasoning import with_reasoning
from rl_core.envs.context import ContextOverflow
from rl_core.envs.endpoint.options import Options, objects, refusal, stop_strings, token_limit
from rl_core.envs.endpoint.protocol import MODEL_NAME, ChatRequest, Json, Response, event
from rl_core.errors import BadInput

_MIN_LOGPROB = -1e4
_REASONING_FIELDS = ("reasoning_content", "reasoning")
_TOKEN_LIMITS = ("max_tokens", "max_completion_tokens")
_OPTIONS = Options(
    any_value={"messages", "tools", "parallel_tool_calls", "stop", "reasoning_effort", "verbosity", *_TOKEN_LIMITS},
    only_values={
        "add_generation_prompt": [True],
        "continue_final_message": [False],
        "logprobs": [False],
        "modalities": [["text"]],
        "n": [1],
        "response_format": [{"type": "text"}],
        "tool_choice": ["auto", "none"],
        "top_logprobs": [0],
    },
)


class OpenAiErrors:
    """Writes errors as both of OpenAI's APIs do."""

    def error(self, message: str, status: int) -> Json:
        return {"error": {"message": message, "type": "invalid_request_error", "param": None, "code": status}}

    def overflow(self, error: ContextOverflow) -> Json:
        message = (
            f"This model's maximum context length is {error.limit} tokens. "
            f"However, your messages resulted in {error.tokens} tokens."
        )
        return {"error": self.error(message, 400)["error"] | {"param": "messages", "code": "context_length_exceeded"}}


class ChatCompletions(OpenAiErrors):
    route = "/v1/chat/completions"
    options = _OPTIONS

    def read(self, body: Json) -> ChatRequest:
        self.options.check(body)
        return ChatRequest(
            template_messages(objects(body.get("messages"), "messages")),
            function_tools(body),
            token_limit(body, *_TOKEN_LIMITS),
            stop_strings(body, "stop"),
            parallel_calls=body.get("parallel_tool_calls") is not False,
        )

    def write(self, response: Response, body: Json) -> Json:
        turn = response.turn
        message = {"role": "assistant", **self._texts(response)}
        if response.calls:
            functions = [{"name": call.name, "arguments": json.dumps(call.arguments)} for call in response.calls]
            pairs = zip(response.calls, functions, strict=True)
            message["tool_calls"] = [{"id": call.id, "type": "function", "function": each} for call, each in pairs]
        usage = {"prompt_tokens": turn.start, "completion_tokens": turn.end - turn.start, "total_tokens": turn.end}
        return {
            "id": f"chatcmpl-{response.id}",
            "object": "chat.completion",
            "created": int(time.time()),
            "model": MODEL_NAME,
            "choices": [{"index": 0, "finish_reason": response.ending, "message": message}],
            "usage": usage,
        }

    def events(self, written: Json, body: Json) -> Iterator[bytes]:
        (choice,) = written["choices"]
        chunk = written | {"object": "chat.completion.chunk", "usage": None}
        delta = dict(choice["message"])
        if "tool_calls" in delta:
            delta["tool_calls"] = [call | {"index": index} for index, call in enumerate(delta["tool_calls"])]
        for content, ending in ((delta, None), ({}, choice["finish_reason"])):
            yield event(chunk | {"choices": [{"index": 0, "delta": content, "finish_reason": ending}]}, named=False)
        stream_options = body.get("stream_options")
        if isinstance(stream_options, dict) and stream_options.get("include_usage"):
            yield event(chunk | {"choices": [], "usage": written["usage"]}, named=False)
        yield b"data: [DONE]\n\n"

    def _texts(self, response: Response) -> Json:
        content = None if response.calls and not response.answer.strip() else response.answer
        reasoning = dict.fromkeys(_REASONING_FIELDS, response.reasoning) if response.reasoning else {}
        return {"content": content, **reasoning}


class GymCompletions(ChatCompletions):
    """Gym wants reasoning inside the content, and each reply's token ids, which it sends back."""

    options = replace(
        _OPTIONS, any_value={*_OPTIONS.any_value, "logprobs", "return_token_ids", "return_tokens_as_token_ids"}
    )

    def read(self, body: Json) -> ChatRequest:
        request = super().read(body)
        replies = [message for message in body["messages"] if message.get("role") == "assistant"]
        if not replies or "generation_token_ids" not in replies[-1]:
            return request
        ids = [*(replies[-1].get("prompt_token_ids") or []), *(replies[-1]["generation_token_ids"] or [])]
        return replace(request, echoed_ids=ids)

    def _texts(self, response: Response) -> Json:
        context = response.context
        turn = response.turn
        earlier = sum(each.end - each.start for each in context.turns[: response.number])
        logprobs = context.logprobs[earlier : earlier + turn.end - turn.start]
        return {
            "content": response.content,
            "prompt_token_ids": context.token_ids[: turn.start],
            "generation_token_ids": context.token_ids[turn.start : turn.end],
            # JSON has no NaN, so the comparison replaces it too. The sample keeps the true values for its gate.
            "generation_log_probs": [value if value > _MIN_LOGPROB else _MIN_LOGPROB for value in logprobs],
        }


def template_messages(items: list[Json]) -> list[Message]:
    """Converts messages into those that chat templates take, with each one's reasoning inside its content."""
    if not items:
        raise BadInput("the agent's request has no list of messages")
    messages = chat_messages(items)
    for message in messages:
        reasonings = [message.pop(name) for name in _REASONING_FIELDS if name in message]
        if reasonings and isinstance(reasonings[0], str):
            message["content"] = with_reasoning(reasonings[0], message["content"])
    return messages


def function_tools(body: Json) -> list[Tool]:
    """Reads the tools of a request to either of OpenAI's APIs."""
    tools = objects(body.get("tools"), "tools")
    if tools and body.get("tool_choice") == "none":
        raise refusal(body, "tool_choice")
    for tool in tools:
        if tool.get("type", "function") != "function":
            raise BadInput(f"only function tools are supported, not {tool!r:.80}.")
    return chat_tools(tools)
