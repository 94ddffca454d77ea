"""Reads requests and writes replies in the format of OpenAI's chat completions."""

import json
import secrets
import time
from typing import Any

from fastapi.responses import JSONResponse

from rl_core.chat.messages import Reply
from rl_core.envs.conversation import Conversation

MODEL_NAME = "policy"
_MIN_LOGPROB = -1e4


def max_tokens(body: dict[str, Any]) -> int | None:
    """Returns the lower of a request's two token limits, or None if it sets neither."""
    limits = [body.get("max_tokens"), body.get("max_completion_tokens")]
    return min(filter(None, limits), default=None)


def chat_completion(conversation: Conversation, reply: Reply, *, parallel_calls: bool = True) -> dict[str, Any]:
    """Formats the last turn as OpenAI's chat completion, with the token ids and logprobs that Gym expects."""
    turn = conversation.turns[-1]
    reply_length = turn.end - turn.start
    # JSON has no NaN, so the comparison replaces it too. The sample keeps the true values, and its gate sees them.
    logprobs = [value if value > _MIN_LOGPROB else _MIN_LOGPROB for value in conversation.logprobs[-reply_length:]]
    message: dict[str, Any] = {
        "role": "assistant",
        "content": reply.content,
        "prompt_token_ids": conversation.token_ids[: turn.start],
        "generation_token_ids": conversation.token_ids[turn.start :],
        "generation_log_probs": logprobs,
    }
    finish_reason: str = turn.finish_reason
    if reply.tool_calls:
        calls = _tool_calls(reply, conversation.turn_count)
        message["tool_calls"] = calls if parallel_calls else calls[:1]  # vLLM also keeps only the first.
        if finish_reason == "stop":
            finish_reason = "tool_calls"
    return {
        "id": f"chatcmpl-{secrets.token_hex(8)}",
        "object": "chat.completion",
        "created": int(time.time()),
        "model": MODEL_NAME,
        "choices": [{"index": 0, "finish_reason": finish_reason, "message": message}],
        "usage": {"prompt_tokens": turn.start, "completion_tokens": reply_length, "total_tokens": turn.end},
    }


def _tool_calls(reply: Reply, turn_number: int) -> list[dict[str, Any]]:
    calls = []
    for index, call in enumerate(reply.tool_calls):
        function = {"name": call.name, "arguments": json.dumps(call.arguments)}
        call_id = call.id or f"call_{turn_number}_{index}"
        calls.append({"id": call_id, "type": "function", "function": function})
    return calls


def error_response(message: str, status: int = 400) -> JSONResponse:
    return JSONResponse({"error": {"message": message, "type": "invalid_request_error", "code": status}}, status)
