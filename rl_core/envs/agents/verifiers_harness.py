"""A chat loop with a task's tools, as a harness for verifiers. It runs in verifiers' interpreter.

verifiers' own `null` harness does the same, but starts a process for each rollout and needs a package index.
"""

import json
from contextlib import AsyncExitStack
from typing import Any

import aiohttp
import verifiers.v1 as vf
from verifiers.v1.dialects.chat import message_to_wire
from verifiers.v1.harnesses.utils.mcp import call_mcp, connect_mcp
from verifiers.v1.runtimes import ProgramResult

__all__ = ["ChatHarness"]


class ChatHarness(vf.Harness):  # type: ignore[misc]
    APPENDS_SYSTEM_PROMPT = True
    SUPPORTS_MCP = True
    SUPPORTS_RESUME = True
    EXECUTES_CODE = False
    NEEDS_CONTAINER = False

    async def launch(
        self, ctx: Any, trace: Any, runtime: Any, endpoint: str, secret: str, mcp_urls: dict[str, str], data: Any
    ) -> Any:
        """Alternates replies and tool results, until a reply calls no tool or the context is full."""
        messages = self._opening(data)
        async with AsyncExitStack() as stack:
            specs = {name: {"url": url, "timeout": self.config.tool_timeout} for name, url in mcp_urls.items()}
            tools, dispatch, servers = await connect_mcp({"mcpServers": specs}, stack)
            session = aiohttp.ClientSession(
                headers={"Authorization": f"Bearer {secret}"}, timeout=aiohttp.ClientTimeout()
            )
            await stack.enter_async_context(session)
            while True:
                body = {"model": ctx.model, "messages": messages, **({"tools": tools} if tools else {})}
                async with session.post(f"{endpoint}/chat/completions", json=body) as reply:
                    text = await reply.text()
                if not reply.ok:
                    return ProgramResult(int("context_length_exceeded" not in text), "", text)
                message = json.loads(text)["choices"][0]["message"]
                if not message.get("tool_calls"):
                    return ProgramResult(0, "", "")
                messages.append(message)
                for call in message["tool_calls"]:
                    name = call["function"]["name"]
                    content = f"Error: there is no such tool. The tools are {', '.join(dispatch) or 'none'}."
                    if name in dispatch:
                        content = await call_mcp(servers, dispatch, name, json.loads(call["function"]["arguments"]))
                    messages.append({"role": "tool", "tool_call_id": call["id"], "name": name, "content": content})

    def _opening(self, data: Any) -> list[dict[str, Any]]:
        system, prompt = self.resolve_prompt(data)
        messages = [{"role": "system", "content": system}] if system else []
        if isinstance(prompt, str):
            return [*messages, {"role": "user", "content": prompt}]
        return [*messages, *map(message_to_wire, prompt or [])]
