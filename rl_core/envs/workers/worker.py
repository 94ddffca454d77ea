"""Hosts reward or tool code: `python -m rl_core.envs.workers.worker TARGET SOCKET`.

The code is imported once, and each connection gets a fork of its own. So a worker starts in milliseconds, runs
the code on its main thread, and can be killed alone. Requests and replies are lines of JSON. A reply has
its request's number, and only the worker itself sends one, even if the user's code forks.
"""

import asyncio
import importlib
import importlib.util
import inspect
import json
import os
import signal
import socketserver
import sys
import sysconfig
import traceback
from collections.abc import Awaitable, Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import asdict
from functools import cache, partial
from pathlib import Path
from types import ModuleType
from typing import Any

from rl_core.envs.workers.failures import blame, doubt_about
from rl_core.envs.workers.images import Content, as_content, with_opened_images
from rl_core.envs.workers.invocations import Row, describe_function, invocation
from rl_core.envs.workers.pickled import PICKLED, unpickle_function
from rl_core.envs.workers.process_tree import become_root
from rl_core.envs.workers.results import read_reward
from rl_core.envs.workers.schemas import argument_problems, tool_schemas
from rl_core.envs.workers.seeding import seed_generators
from rl_core.errors import BadInput, describe, nearest

BEAT_SECONDS = 0.1
"""A worker that runs calls side by side sends an empty line this often, unless one of them blocks its event loop."""
_MAX_REQUEST_BYTES = 2**30


class Worker(socketserver.StreamRequestHandler):
    """Serves one connection in a forked process. It sends its process id first, and then a reply to each request."""

    target: Any
    """The reward function or the tool class."""
    others: list[Any]
    """The functions that run in the same process as the target."""
    files: list[str]
    """The files that define it."""
    helpers: list[str]
    """The user's other files that were imported with it."""
    pid: int
    instance: Any
    """This rollout's instance of the tool class."""
    loop: asyncio.AbstractEventLoop | None = None
    """Runs all of this worker's coroutines, because a client's connections belong to the loop that opened them."""

    def handle(self) -> None:
        become_root()
        self.pid = os.getpid()
        os.register_at_fork(after_in_child=self._let_go_of_connection)
        self._send({"result": os.getpid()})
        while request := self._receive():
            if request["do"] == "share":
                self._send({"result": None, "number": request["number"]})
                asyncio.run(self._serve_side_by_side())
                return
            try:
                with self._ending_forks():
                    reply = {"result": self._dispatch(with_opened_images(request))}
            except BaseException as error:
                reply = _failure(error, request)
            signal.alarm(0)  # One that the user's code has left would go off in another sample's call.
            self._send(reply | {"number": request["number"]})

    def _let_go_of_connection(self) -> None:
        """Runs in each fork of the user's. A fork that kept the connection would hide the worker's death."""
        with Path(os.devnull).open("rb") as nothing:
            os.dup2(nothing.fileno(), self.connection.fileno(), inheritable=False)

    @contextmanager
    def _ending_forks(self) -> Iterator[None]:
        """Ends a fork that comes back from the user's code, with the status that a script would have had."""
        status = 0
        try:
            yield
        except BaseException as error:
            code = error.code if isinstance(error, SystemExit) else 1
            status = code if isinstance(code, int) else int(code is not None)
            raise
        finally:
            if os.getpid() != self.pid:
                os._exit(status)

    async def _serve_side_by_side(self) -> None:
        """Runs many calls of an asynchronous function at once. Each reply has the `number` of its request."""
        reader, writer = await asyncio.open_unix_connection(sock=self.connection, limit=_MAX_REQUEST_BYTES)
        calls: set[asyncio.Task[None]] = set()
        serving = asyncio.current_task()
        assert serving

        async def answer(request: dict[str, Any]) -> None:
            try:
                invoked = invocation(type(self).target, with_opened_images(request))
                with self._ending_forks():
                    reply = {"result": invoked.read(await invoked.call())}
            except BaseException as error:
                if serving.done() or serving.cancelling():  # The worker is ending, and this call may not be at fault.
                    raise
                reply = _failure(error, request)
            writer.write(_line(reply | {"number": request["number"]}))

        async def beat() -> None:
            while True:
                await asyncio.sleep(BEAT_SECONDS)
                if calls:
                    writer.write(b"\n")

        beating = asyncio.create_task(beat())
        while line := await reader.readline():
            call = asyncio.create_task(answer(json.loads(line)))
            calls.add(call)
            call.add_done_callback(calls.discard)
        beating.cancel()

    def _dispatch(self, request: dict[str, Any]) -> Any:
        target = type(self).target  # `self.target` would bind a function as a method
        match request:
            case {"do": "describe"}:
                return {
                    "files": self.files,
                    "helpers": self.helpers,
                    "tools": tool_schemas(target) if inspect.isclass(target) else None,
                    "signature": describe_function(target),
                }
            case {"do": "begin", "row": row, "seed": seed}:
                seed_generators(seed, target)
                self.instance = target(Row(row))
                return None
            case {"do": "tool", "name": name, "arguments": arguments}:
                return self._use_tool(name, arguments)
            case {"do": "finish", "completion": completion}:
                return read_reward(self._call(self.instance.reward, completion))
        invoked = invocation(target, request)
        return invoked.read(self._call(invoked.call))

    def _use_tool(self, name: str, arguments: dict[str, Any]) -> Content:
        """Calls a tool, and returns its result as a message's content.

        Wrong arguments are the model's mistake, so the result tells it what is wrong, and the rollout goes on.
        """
        tool = getattr(self.instance, name)
        try:
            inspect.signature(tool).bind(**arguments)
        except TypeError as error:
            problems = [str(error)]
        else:
            problems = argument_problems(getattr(self.target, name), arguments)
        result = f"Error: {'; '.join(problems)}" if problems else self._call(tool, **arguments)
        return as_content(result)

    def _call(self, function: Callable[..., Any], /, *arguments: Any, **named: Any) -> Any:
        """Calls the user's function, which may be asynchronous."""
        result = function(*arguments, **named)
        if not inspect.iscoroutine(result):
            return result
        self.loop = self.loop or asyncio.new_event_loop()
        return self.loop.run_until_complete(self._await(result))

    async def _await(self, coroutine: Awaitable[Any]) -> Any:
        with self._ending_forks():  # A fork must not go back into the event loop, which it shares with the worker.
            return await coroutine

    def _receive(self) -> Any:
        """Waits for the next request. Returns None when the connection is closed."""
        if self.loop:  # It runs meanwhile, so that clients notice when a server closes an idle connection.
            readable = asyncio.Event()
            self.loop.add_reader(self.connection, readable.set)
            self.loop.run_until_complete(readable.wait())
            self.loop.remove_reader(self.connection)
        line = self.rfile.readline()
        return json.loads(line) if line else None

    def _send(self, reply: dict[str, Any]) -> None:
        self.wfile.write(_line(reply))


class Server(socketserver.ForkingMixIn, socketserver.UnixStreamServer):
    """Forks a worker for each connection."""

    max_children = 4096
    request_queue_size = 4096


def load(target: str) -> tuple[Any, str]:
    """Imports the function or class that `file.py:name` or `module:name` names. Returns it with the named file."""
    location, _, name = target.rpartition(":")
    if location.endswith(PICKLED):
        return unpickle_function(Path(location)), location
    module = _import(location)
    if not callable(getattr(module, name, None)):
        defined = [key for key, value in vars(module).items() if callable(value) and not key.startswith("_")]
        raise BadInput(f"{location} defines no function or class {name}.{nearest(name, defined)}")
    return getattr(module, name), getattr(module, "__file__", None) or ""


@cache
def _import(location: str) -> ModuleType:
    """Imports a file, or a module by its name. The file's folder, or else the working folder, joins the import path."""
    if not location.endswith(".py"):
        sys.path.insert(0, str(Path.cwd()))
        return importlib.import_module(location)
    sys.path.insert(0, str(Path(location).parent))
    spec = importlib.util.spec_from_file_location(Path(location).stem, location)
    assert spec and spec.loader
    module = importlib.util.module_from_spec(spec)
    sys.modules.setdefault(spec.name, module)
    spec.loader.exec_module(module)
    return module


def _failure(error: BaseException, request: dict[str, Any]) -> dict[str, Any]:
    traceback.print_exception(error)
    completion = request.get("completion") or json.dumps(request.get("arguments"))
    return {
        "error": describe(error),
        "blame": blame(error, completion),
        "doubt": asdict(doubt_about(error, completion)),
    }


def _line(reply: dict[str, Any]) -> bytes:
    return json.dumps(reply).encode() + b"\n"


def _source_files(target: Any) -> list[str]:
    """Returns the file that defines a function or a class, and that of each function that it wraps."""
    files = []
    while target is not None:
        if not isinstance(target, partial):
            files.append(getattr(inspect.getmodule(target), "__file__", None))
        target = target.func if isinstance(target, partial) else getattr(target, "__wrapped__", None)
    return [file for file in files if file]


def _users_files(module_names: set[str]) -> list[str]:
    """Returns the modules' files that belong neither to Python, nor to an installed library, nor to Winnow."""
    files = [getattr(sys.modules[name], "__file__", None) for name in module_names if not name.startswith("rl_core")]
    paths = [Path(file) for file in files if isinstance(file, str) and "-packages/" not in file]
    return [str(path) for path in paths if path.is_file() and not path.is_relative_to(sysconfig.get_path("stdlib"))]


def serve(handler: type[Worker], target: str, socket: str, others: Sequence[str] = ()) -> None:
    own_modules = set(sys.modules)
    Worker.target, named_file = load(target)
    Worker.others = [load(other)[0] for other in others]
    Worker.helpers = [] if named_file.endswith(PICKLED) else _users_files(set(sys.modules) - own_modules)
    Worker.files = [named_file] if named_file.endswith(PICKLED) else [named_file, *_source_files(Worker.target)]
    if inspect.isclass(Worker.target):
        with suppress(Exception):  # `describe` reports it
            tool_schemas(Worker.target)  # Every fork inherits the validators that this builds.
    with Server(socket, handler) as server:
        server.serve_forever()


if __name__ == "__main__":
    serve(Worker, sys.argv[1], sys.argv[2])
