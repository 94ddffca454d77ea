"""A stand-in for `vllm serve` that scripts replies and injects faults. It has no model.

    python -m tests.generator.vllm.scripted_server PORT DELAY

Every token of a reply is the number of the weights that the server holds, so that a stale sample shows.
"""

import asyncio
import json
import sys
from contextlib import asynccontextmanager
from functools import lru_cache
from pathlib import Path

import numpy as np
from aiohttp import web

from rl_core.system.open_files import connected_rollouts

FIRST_WEIGHTS = 40


def choice(index, ids, logprobs):
    """Returns a choice with all that vLLM puts in one."""
    names = [f"token_id:{token}" for token in ids]
    details = {"text_offset": list(range(len(ids))), "token_logprobs": logprobs, "tokens": names}
    details["top_logprobs"] = [dict([pair]) for pair in zip(names, logprobs, strict=True)]
    return {"index": index, "text": "x" * len(ids), "token_ids": ids, "logprobs": details, "finish_reason": "stop"}


def on_token_route(reply):
    """Rewrites an answer of `/v1/completions` as `/inference/v1/generate` gives it."""
    choices = []
    for each in reply["choices"]:
        pairs = zip(each["token_ids"], each["logprobs"]["token_logprobs"], strict=True)
        entries = [{"token_id": token, "logprob": logprob, "rank": 1} for token, logprob in pairs]
        content = [entry | {"top_logprobs": [entry]} for entry in entries]
        choices.append(each | {"logprobs": {"content": content}})
    return {"choices": choices}


@lru_cache(8)
def varied_reply(count, length, *, as_tokens=True):
    random = np.random.default_rng(0)
    ids = random.integers(64, 90, (count, length)).tolist()
    logprobs = (-random.exponential(0.5, (count, length))).astype(np.float32).tolist()
    reply = {"choices": [choice(index, ids[index], logprobs[index]) for index in range(count)]}
    return json.dumps(on_token_route(reply) if as_tokens else reply).encode()


class ScriptedServer:
    def __init__(self, port=0):
        self.port = port
        self.requests = []
        self.interfere = None
        """Takes a request for completions and its reply. It may wait, change the reply, or return another response."""
        self.forget_weights()

    @property
    def url(self):
        return f"http://127.0.0.1:{self.port}"

    def forget_weights(self):
        self.weights = FIRST_WEIGHTS
        self.label = "default"

    async def start(self):
        app = web.Application()
        app.router.add_route("*", "/{route:.*}", self._answer)
        self.runner = web.AppRunner(app, access_log=None, shutdown_timeout=0.01, handler_cancellation=True)
        await self.runner.setup()
        await web.TCPSite(self.runner, "127.0.0.1", self.port, backlog=4096).start()
        self.port = self.runner.addresses[0][1]

    async def stop(self):
        await self.runner.cleanup()

    async def complete(self, body, *, as_tokens):
        self.requests.append(body)
        ids = [self.weights] * body["max_tokens"]
        seeds = range(body["seed"], body["seed"] + body.get("n", 1))
        reply = {"choices": [choice(index, ids, [-1 - seed / 1000] * len(ids)) for index, seed in enumerate(seeds)]}
        other = await self.interfere(body, reply) if self.interfere else None
        return web.json_response(on_token_route(reply) if as_tokens else reply) if other is None else other

    async def _answer(self, request):
        body = await request.json() if request.can_read_body else None
        match request.path:
            case "/v1/completions":
                return await self.complete(body, as_tokens=False)
            case "/inference/v1/generate":
                return await self.complete(body["sampling_params"] | {"prompt": body["token_ids"]}, as_tokens=True)
            case "/collective_rpc":
                self.weights = int(Path(body["kwargs"]["weights_path"]).name)
            case "/update_weight_version":
                self.label = body["new_version"]
        return web.json_response({"success": True, "weight_version": self.label, "checksums": {}})


class VariedServer(ScriptedServer):
    """Answers with replies that differ within a group. `delay` takes a request, and gives its seconds."""

    def __init__(self, port=0, delay=lambda body: 0):
        super().__init__(port)
        self.delay = delay

    async def complete(self, body, *, as_tokens):
        await asyncio.sleep(self.delay(body))
        reply = varied_reply(body.get("n", 1), body["max_tokens"], as_tokens=as_tokens)
        return web.Response(body=reply, content_type="application/json")


@asynccontextmanager
async def running(server):
    await server.start()
    try:
        yield server
    finally:
        await server.stop()


async def _serve(port, seconds):
    connected_rollouts()
    async with running(VariedServer(port, lambda body: seconds)):
        await asyncio.Event().wait()


if __name__ == "__main__":
    asyncio.run(_serve(int(sys.argv[1]), float(sys.argv[2])))
