"""Reads requests and writes replies in the format of Anthropic's Messages API."""

import json
from collections.abc import Iterator

from rl_core.chat.messages import Tool, chat_tools, content_text
from rl_core.envs.context import ContextOverflow
from rl_core.envs.endpoint.completions import template_messages
from rl_core.envs.endpoint.options import Options, objects, stop_strings, token_limit
from rl_core.envs.endpoint.protocol import MODEL_NAME, ChatRequest, Json, Response, event
from rl_core.errors import BadInput

_ONE_CALL = {"type": "auto", "disable_parallel_tool_use": True}
_OPTIONS = Options(
    any_value={"max_tokens", "messages", "stop_sequences", "system", "thinking", "tools"},
    only_values={
        "output_config": [{"effort": effort} for effort in ("low", "medium", "high", "xhigh", "max")],
        "tool_choice": [{"type": "auto"}, _ONE_CALL, _ONE_CALL | {"disable_parallel_tool_use": False}],
    },
)
_STOP_REASONS = {"stop": "end_turn", "length": "max_tokens", "tool_calls": "tool_use"}
_ERROR_TYPES = {401: "authentication_error"}


class Messages:
    route = "/v1/messages"

    def read(self, body: Json) -> ChatRequest:
        _OPTIONS.check(body)
        items = [{"role": "system", "content": body["system"]}] if body.get("system") else []
        for message in objects(body.get("messages"), "messages"):
            items += _as_messages(message)
        if items and items[-1]["role"] == "assistant":
            raise BadInput("the agent asked to continue an assistant's message, which Winnow's endpoint does not serve")
        return ChatRequest(
            template_messages(items),
            _tools(body),
            token_limit(body, "max_tokens"),
            stop_strings(body, "stop_sequences"),
            parallel_calls=body.get("tool_choice") != _ONE_CALL,
        )

    def write(self, response: Response, body: Json) -> Json:
        """Only a request that turns `thinking` on gets the reasoning. Other programs expect the text to come first."""
        turn = response.turn
        thinking = body.get("thinking")
        blocks: list[Json] = []
        if response.reasoning and isinstance(thinking, dict) and thinking.get("type") != "disabled":
            blocks.append({"type": "thinking", "thinking": response.reasoning, "signature": response.id})
        if response.answer.strip() or not response.calls:
            blocks.append({"type": "text", "text": response.answer})
        for call in response.calls:
            blocks.append({"type": "tool_use", "id": call.id, "name": call.name, "input": call.arguments})
        return {
            "id": f"msg_{response.id}",
            "type": "message",
            "role": "assistant",
            "model": MODEL_NAME,
            "content": blocks,
            "stop_reason": "stop_sequence" if response.stop else _STOP_REASONS[response.ending],
            "stop_sequence": response.stop,
            "usage": {"input_tokens": turn.start, "output_tokens": turn.end - turn.start},
        }

    def events(self, written: Json, body: Json) -> Iterator[bytes]:
        ending = {name: written[name] for name in ("stop_reason", "stop_sequence")}
        begun: Json = {**written, **dict.fromkeys(ending), "content": []}
        begun["usage"] = written["usage"] | {"output_tokens": 0}
        yield event({"type": "message_start", "message": begun})
        for index, block in enumerate(written["content"]):
            empty, deltas = _in_pieces(block)
            yield event({"type": "content_block_start", "index": index, "content_block": block | empty})
            for delta in deltas:
                yield event({"type": "content_block_delta", "index": index, "delta": delta})
            yield event({"type": "content_block_stop", "index": index})
        yield event({"type": "message_delta", "delta": ending, "usage": written["usage"]})
        yield event({"type": "message_stop"})

    def error(self, message: str, status: int) -> Json:
        kind = _ERROR_TYPES.get(status, "invalid_request_error")
        return {"type": "error", "error": {"type": kind, "message": message}}

    def overflow(self, error: ContextOverflow) -> Json:
        return self.error(f"prompt is too long: {error.tokens} tokens > {error.limit - 1} maximum", 400)


def _as_messages(message: Json) -> list[Json]:
    """Converts a message into OpenAI's form, in which each result of a tool is a message of its own."""
    content = message.get("content")
    blocks = [{"type": "text", "text": content}] if isinstance(content, str) else objects(content, "content")
    results = []
    own: Json = {"role": message.get("role"), "content": [], "tool_calls": []}
    for block in blocks:
        match block.get("type"):
            case "tool_result":
                result = {"tool_call_id": block.get("tool_use_id"), "content": block.get("content")}
                results.append({"role": "tool", **result})
            case "tool_use":
                function = {"name": block.get("name"), "arguments": block.get("input")}
                own["tool_calls"].append({"id": block.get("id"), "function": function})
            case "thinking":
                own["reasoning_content"] = own.get("reasoning_content", "") + content_text(block.get("thinking"))
            case _:
                own["content"].append(block)
    return [*results, own] if own["content"] or not results else results


def _tools(body: Json) -> list[Tool]:
    tools = objects(body.get("tools"), "tools")
    for tool in tools:
        if "input_schema" not in tool:
            raise BadInput(f"only tools with an input_schema are supported, not {tool!r:.80}.")
    return chat_tools([tool | {"parameters": tool["input_schema"]} for tool in tools])


def _in_pieces(block: Json) -> tuple[Json, list[Json]]:
    """Returns the fields with which a block's stream begins, and the deltas that fill them."""
    if block["type"] == "text":
        return {"text": ""}, [{"type": "text_delta", "text": block["text"]}]
    if block["type"] == "tool_use":
        return {"input": {}}, [{"type": "input_json_delta", "partial_json": json.dumps(block["input"])}]
    fields = ("thinking", "signature")
    return dict.fromkeys(fields, ""), [{"type": f"{name}_delta", name: block[name]} for name in fields]
