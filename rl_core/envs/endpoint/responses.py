"""Reads requests and writes replies in the format of OpenAI's Responses API."""

import json
import time
from collections.abc import Iterator

from rl_core.chat.messages import content_text
from rl_core.envs.endpoint.completions import OpenAiErrors, function_tools, template_messages
from rl_core.envs.endpoint.options import Options, objects, refusal, token_limit
from rl_core.envs.endpoint.protocol import MODEL_NAME, ChatRequest, Json, Response, event
from rl_core.errors import BadInput

_ID_PREFIX = "resp_"
_OPTIONS = Options(
    any_value={
        "input",
        "instructions",
        "max_output_tokens",
        "parallel_tool_calls",
        "previous_response_id",
        "reasoning",
        "text",
        "tools",
    },
    only_values={
        "background": [False],
        "include": [["reasoning.encrypted_content"]],
        "tool_choice": ["auto", "none"],
        "top_logprobs": [0],
        "truncation": ["disabled"],
    },
)


class Responses(OpenAiErrors):
    route = "/v1/responses"

    def read(self, body: Json) -> ChatRequest:
        _OPTIONS.check(body)
        if (body.get("text") or {}).get("format") not in (None, {"type": "text"}):
            raise refusal(body, "text")
        given = body.get("input")
        items = [{"role": "user", "content": given}] if isinstance(given, str) else objects(given, "input")
        if body.get("instructions"):
            items = [{"role": "system", "content": body["instructions"]}, *items]
        follows = body.get("previous_response_id")
        return ChatRequest(
            template_messages(_as_messages(items)),
            function_tools(body),
            token_limit(body, "max_output_tokens"),
            parallel_calls=body.get("parallel_tool_calls") is not False,
            follows=str(follows).removeprefix(_ID_PREFIX) if follows else None,
            instructions=1 if body.get("instructions") else 0,
            is_stored=body.get("store") is not False,
        )

    def write(self, response: Response, body: Json) -> Json:
        turn = response.turn
        is_cut = response.ending == "length"
        return {
            "id": _ID_PREFIX + response.id,
            "object": "response",
            "created_at": int(time.time()),
            "model": MODEL_NAME,
            "status": "incomplete" if is_cut else "completed",
            "incomplete_details": {"reason": "max_output_tokens"} if is_cut else None,
            "error": None,
            "output": list(_output_items(response)),
            "parallel_tool_calls": body.get("parallel_tool_calls") is not False,
            "tool_choice": "auto",
            "tools": body.get("tools") or [],
            "usage": {
                "input_tokens": turn.start,
                "input_tokens_details": {"cached_tokens": 0, "cache_write_tokens": 0},
                "output_tokens": turn.end - turn.start,
                "output_tokens_details": {"reasoning_tokens": 0},
                "total_tokens": turn.end,
            },
        }

    def events(self, written: Json, body: Json) -> Iterator[bytes]:
        begun: Json = written | {"status": "in_progress", "incomplete_details": None, "output": [], "usage": None}
        events: list[tuple[str, Json]] = [("created", {"response": begun}), ("in_progress", {"response": begun})]
        for index, item in enumerate(written["output"]):
            events += [(name, fields | {"output_index": index}) for name, fields in _item_events(item)]
        events.append((written["status"], {"response": written}))
        for number, (name, fields) in enumerate(events):
            yield event({"type": f"response.{name}", "sequence_number": number, **fields})


def _as_messages(items: list[Json]) -> list[Json]:
    """Converts input items into chat messages. The items of one reply become one message."""
    messages: list[Json] = []

    def open_reply() -> Json:
        if not messages or messages[-1].get("role") != "assistant":
            messages.append({"role": "assistant", "content": "", "reasoning_content": "", "tool_calls": []})
        return messages[-1]

    for item in items:
        match item.get("type") or "message":
            case "message" if item.get("role") == "assistant":
                open_reply()["content"] += content_text(item.get("content"))
            case "message":
                messages.append(item)
            case "reasoning":
                open_reply()["reasoning_content"] += content_text(item.get("content") or item.get("summary"))
            case "function_call":
                open_reply()["tool_calls"].append({"id": item.get("call_id"), "function": item})
            case "function_call_output":
                messages.append({"role": "tool", "tool_call_id": item.get("call_id"), "content": item.get("output")})
            case other:
                raise BadInput(f"input items of the type {other} are not supported.")
    return messages


def _output_items(response: Response) -> Iterator[Json]:
    if response.reasoning:
        content = [{"type": "reasoning_text", "text": response.reasoning}]
        yield {"type": "reasoning", "id": f"rs_{response.id}", "summary": [], "content": content}
    if response.answer.strip() or not response.calls:
        part = {"type": "output_text", "text": response.answer, "annotations": [], "logprobs": []}
        status = "incomplete" if response.ending == "length" else "completed"
        yield {"type": "message", "id": f"msg_{response.id}", "role": "assistant", "status": status, "content": [part]}
    for call in response.calls:
        function = {"call_id": call.id, "name": call.name, "arguments": json.dumps(call.arguments)}
        yield {"type": "function_call", "id": f"fc_{call.id}", "status": "completed", **function}


def _item_events(item: Json) -> Iterator[tuple[str, Json]]:
    """Yields the name and the fields of each event that streams one output item."""
    place = {"item_id": item["id"]}
    if item["type"] == "function_call":
        yield "output_item.added", {"item": item | {"arguments": "", "status": "in_progress"}}
        yield "function_call_arguments.delta", place | {"delta": item["arguments"]}
        yield "function_call_arguments.done", place | {"arguments": item["arguments"], "name": item["name"]}
    else:
        (part,) = item["content"]
        place["content_index"] = 0
        yield "output_item.added", {"item": item | {"content": [], "status": "in_progress"}}
        yield "content_part.added", place | {"part": part | {"text": ""}}
        yield f"{part['type']}.delta", place | {"delta": part["text"], "logprobs": []}
        yield f"{part['type']}.done", place | {"text": part["text"], "logprobs": []}
        yield "content_part.done", place | {"part": part}
    yield "output_item.done", {"item": item}
