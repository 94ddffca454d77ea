"""Serves the episodes of a verifiers environment: `python verifiers_host.py FOLDER`. It runs in verifiers' interpreter.

It reads `settings.json` in the folder, and writes `tasks.jsonl`, `files.json` and at last `ready`. Each connection to
`socket` then sends one request as a line of JSON, and gets one episode's result.
"""

import asyncio
import importlib.util
import json
import os
import secrets
import sys
from collections.abc import Iterator
from contextlib import closing
from pathlib import Path
from typing import Any

import aiohttp
import verifiers.v1 as vf
from aiohttp import web
from pydantic import BaseModel
from verifiers.v1.clients import BaseClientConfig, ModelContext
from verifiers.v1.configs.agent import agent_config_fields
from verifiers.v1.configs.client import PRIME_INFERENCE_HOST, EvalClientConfig
from verifiers.v1.runtimes import runtime_is_local
from verifiers.v1.utils import loaders

_HARNESS = "winnow_chat"
_KEY_VARIABLE = "WINNOW_RELAY_API_KEY"  # verifiers keeps a variable with this ending from the programs that it runs.
_MAX_BODY_BYTES = 2**28


class Relay:
    """Passes each call of a trace on to its rollout's address.

    verifiers keeps a client for each distinct address until it ends, so all episodes are given this one.
    """

    def __init__(self, session: aiohttp.ClientSession) -> None:
        self.session = session
        self.key = secrets.token_hex(16)
        self.targets: dict[str, tuple[str, dict[str, str]]] = {}
        """The address and the headers for each running trace, by its id."""

    async def forward(self, request: web.Request) -> web.Response:
        key = request.headers.get("x-api-key") or request.headers.get("authorization", "").removeprefix("Bearer ")
        target = self.targets.get(request.headers.get("x-session-id", ""))
        if target is None or not secrets.compare_digest(key.encode(errors="replace"), self.key.encode()):
            return web.json_response({"error": {"message": "This call belongs to no running trace."}}, status=401)
        address, headers = target
        async with self.session.post(address + request.path, data=await request.read(), headers=headers) as reply:
            return web.Response(body=await reply.read(), status=reply.status, content_type=reply.content_type)


class Host:
    def __init__(self, env: Any, tasks: list[Any], relay: Relay, url: str) -> None:
        self.env = env
        self.tasks = tasks
        self.relay = relay
        client = EvalClientConfig(base_url=url, api_key_var=_KEY_VARIABLE)
        self.context = ModelContext(model="policy", client=client, sampling=vf.SamplingConfig())

    async def serve(self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        with closing(writer):
            episode = asyncio.create_task(self._run(json.loads(await reader.readline())))
            hung_up = asyncio.create_task(reader.read())
            await asyncio.wait([episode, hung_up], return_when=asyncio.FIRST_COMPLETED)
            if episode.done():
                writer.write(json.dumps(episode.result()).encode() + b"\n")
            episode.cancel()
            hung_up.cancel()

    async def _run(self, request: dict[str, Any]) -> dict[str, Any]:
        if request["task"] >= len(self.tasks):
            return {"failure": f"the row names task {request['task']}, and there are {len(self.tasks)}"}
        trace_ids = []

        def admit(trace: Any) -> None:
            headers = {"Authorization": f"Bearer {request['key']}", "Winnow-Train": json.dumps(trace.agent.trainable)}
            self.relay.targets[trace.id] = request["address"], headers
            trace_ids.append(trace.id)

        try:
            episode = await self.env.run_episode(self.tasks[request["task"]], self.context, on_trace=admit)
        finally:
            for trace_id in trace_ids:
                del self.relay.targets[trace_id]
        if not self.env.complete(episode):
            errors = [*episode.errors, *(error for trace in episode.traces for error in trace.errors)]
            return {"failure": f"{errors[0].type}: {errors[0].message}" if errors else "it gave no cause"}
        traces = [trace for trace in episode.traces if trace.agent.trainable and trace.ok]
        return {"failure": None, "traces": list(map(_summary, traces))}


def _summary(trace: Any) -> dict[str, Any]:
    rewards = {name: reward for name, reward in trace.rewards.items() if reward is not None}
    return {
        "rewards": {name: reward.value for name, reward in rewards.items()},
        "scores": {name: reward.score for name, reward in rewards.items()},
        "metrics": {name: value for name, value in trace.metrics.items() if value is not None},
        "is_truncated": trace.is_truncated,
    }


def load(settings: dict[str, Any]) -> Any:
    """Loads the environment. A role that would get Prime's cloud or a shell by default gets a local chat."""
    given = settings["config"]
    config = given | {"taskset": given.get("taskset", {}) | {"id": settings["taskset"]}}
    has_harness = loaders.default_harness_id(settings["taskset"]) != "bash"
    for name, role in agent_config_fields(loaders.resolve_env_config(config)).items():
        defaults = {}
        if not runtime_is_local(role.runtime):
            defaults["runtime"] = {"type": "subprocess"}
        if role.harness.id == "null" if role.harness else not has_harness:
            defaults["harness"] = {"id": _HARNESS}
        config[name] = defaults | given.get(name, {})
    resolved = loaders.resolve_env_config(config)
    if hosted := list(_hosted_services(resolved, "config")):
        raise ValueError(f"{hosted[0]} is a hosted service, which Winnow never uses. Give it a local one.")
    for name, harness in resolved.agent_harnesses().items():
        is_unprotected = getattr(resolved, name).runtime.type == "subprocess"
        if is_unprotected and loaders.harness_class(harness.id).EXECUTES_CODE and "runtime" not in given.get(name, {}):
            raise ValueError(
                f"the harness {harness.id} runs the model's code. Set config.{name}.runtime.type to docker, "
                "or to subprocess if it may run here unprotected."
            )
    return loaders.load_environment(resolved)


def _hosted_services(value: Any, key: str) -> Iterator[str]:
    """Yields the key of each runtime that is not local, and of each client that would call Prime's models."""
    if isinstance(value, BaseClientConfig):
        if PRIME_INFERENCE_HOST in value.base_url or value.base_url == os.environ["PRIME_INFERENCE_URL"]:
            yield f"{key}.base_url"
    elif isinstance(value, BaseModel):
        for name, field in value:
            if name == "runtime" and isinstance(field, BaseModel) and not runtime_is_local(field):
                yield f"{key}.runtime"
            yield from _hosted_services(field, f"{key}.{name}")
    elif isinstance(value, list | dict):
        for place, item in value.items() if isinstance(value, dict) else enumerate(value):
            yield from _hosted_services(item, f"{key}.{place}")


def write_tasks(env: Any, limit: int | None, file: Path) -> list[Any]:
    if not (limit or env.taskset.bounded):
        raise ValueError("the taskset is infinite, so it needs max_tasks.")
    tasks = list(env.taskset.take(limit) if limit else env.taskset)
    with file.open("w") as rows:
        for index, task in enumerate(tasks):
            row = {"task_index": index, "prompt": task.data.prompt_text or f"Task {index}", "task_key": task.key}
            print(json.dumps(row), file=rows)
    return tasks


def register_harness() -> None:
    spec = importlib.util.spec_from_file_location(_HARNESS, Path(__file__).with_name("verifiers_harness.py"))
    assert spec and spec.loader
    sys.modules[_HARNESS] = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(sys.modules[_HARNESS])


async def main(folder: Path) -> None:
    settings = json.loads((folder / "settings.json").read_text())
    sys.path.insert(0, str(Path.cwd()))
    os.environ["PYTHONPATH"] = os.pathsep.join(filter(None, [sys.path[0], os.environ.get("PYTHONPATH")]))
    register_harness()
    env = load(settings)
    tasks = write_tasks(env, settings["max_tasks"], folder / "tasks.jsonl")
    source = Path(str(loaders.import_taskset(settings["taskset"]).__file__))
    files = sorted(source.parent.rglob("*.py")) if source.name == "__init__.py" else [source]
    (folder / "files.json").write_text(json.dumps(list(map(str, files))))

    connector = aiohttp.TCPConnector(limit=0)
    async with aiohttp.ClientSession(connector=connector, timeout=aiohttp.ClientTimeout()) as session, env.serving():
        relay = Relay(session)
        os.environ[_KEY_VARIABLE] = relay.key
        app = web.Application(client_max_size=_MAX_BODY_BYTES)
        app.router.add_post("/{route:.*}", relay.forward)
        runner = web.AppRunner(app, access_log=None, handler_cancellation=True)
        await runner.setup()
        await web.TCPSite(runner, "127.0.0.1", 0, backlog=4096).start()
        ((_, port),) = runner.addresses
        host = Host(env, tasks, relay, f"http://127.0.0.1:{port}/v1")
        async with await asyncio.start_unix_server(host.serve, folder / "socket", backlog=4096) as server:
            (folder / "ready").touch()
            await server.serve_forever()


if __name__ == "__main__":
    asyncio.run(main(Path(sys.argv[1])))
