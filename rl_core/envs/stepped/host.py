"""Hosts a class that has `reset`: `python -m rl_core.envs.stepped.host [REWARD…] CLASS SOCKET`.

It is the worker of reward functions, with more requests. The rewards are TRL's functions that read the instance.
"""

import inspect
import sys
from collections.abc import Callable, Mapping
from typing import Any

from rl_core.envs.workers.images import Content, as_content, is_image
from rl_core.envs.workers.invocations import Row, describe_function, invocation
from rl_core.envs.workers.results import json_form, read_reward
from rl_core.envs.workers.schemas import tool_schema
from rl_core.envs.workers.seeding import seed_generators
from rl_core.envs.workers.worker import Worker, serve
from rl_core.errors import BadInput

_NOT_TOOLS = ("reset", "get_reward")


class EpisodeWorker(Worker):
    def _dispatch(self, request: dict[str, Any]) -> Any:
        target = type(self).target
        match request:
            case {"do": "describe"}:
                return {"files": self.files, "helpers": self.helpers, "methods": list(_public_methods(target))}
            case {"do": "list_tools"}:
                methods = _public_methods(target)
                return [tool_schema(name, method) for name, method in methods.items() if name not in _NOT_TOOLS]
            case {"do": "reset", "seed": seed, "arguments": arguments}:
                seed_generators(seed, target)
                self.instance = target()
                return _first_observation(self._call(self.instance.reset, **_taken(self.instance.reset, arguments)))
            case {"do": "step", "action": action}:
                return _read_step(self._call(self.instance.step, action))
            case {"do": "get_reward"}:
                return read_reward(self._call(self.instance.get_reward), "trl", may_be_none=True)
            case {"do": "reward", "index": index, "arguments": arguments}:
                with_instance = arguments | {"environments": [self.instance]}
                call = {"do": "score_as_trl", "read_as": "trl", "arguments": with_instance}
                invoked = invocation(self.others[index], call)
                return invoked.read(self._call(invoked.call))[0]
            case {"do": "close"}:
                self._call(self.instance.close)
                return None
        return super()._dispatch(request)


def _public_methods(target: Any) -> dict[str, Any]:
    if not inspect.isclass(target):
        raise BadInput("it should be a class, and is a function.")
    return {name: each for name, each in inspect.getmembers(target, inspect.isfunction) if not name.startswith("_")}


def _taken(reset: Callable[..., Any], arguments: dict[str, Any]) -> dict[str, Any]:
    """Returns those of the arguments that `reset` takes. One that it calls `row` gets them all."""
    signature = describe_function(reset)
    taken = {name: value for name, value in arguments.items() if signature["takes_any"] or name in signature["names"]}
    return {"row": Row(arguments)} | taken if "row" in signature["names"] else taken


def _first_observation(result: Any) -> Content:
    has_info = isinstance(result, tuple) and len(result) == 2 and isinstance(result[1], Mapping)  # as in Gymnasium
    return _observed(result[0] if has_info else result)


def _read_step(result: Any) -> dict[str, Any]:
    """Returns the observation, whether the episode is over, and the fields of a `Score`."""
    info: Mapping[str, Any] = {}
    match result:
        case (observation, reward, done):
            pass
        case (observation, reward, done, Mapping() as info):
            pass
        case (observation, reward, terminated, truncated, Mapping() as info):
            done = terminated or truncated
        case _:
            raise BadInput(
                "step should return (observation, reward, done), with or without an info, or Gymnasium's five "
                f"values, but got {result!r:.200}"
            )
    if done not in (True, False):
        raise BadInput(f"step should return `done` as true or false, but got {result!r:.200}")
    score = read_reward({**info, "reward": 0 if reward is None else reward})
    return {"observation": _observed(observation), "done": bool(done), "score": score}


def _observed(observation: Any) -> Content:
    """An object that JSON has no form for, and that is no image, is shown as its text."""
    is_data = isinstance(observation, Mapping | list | tuple | int | float) or is_image(observation)
    return "" if observation is None else as_content(observation if is_data else json_form(observation), json_form)


if __name__ == "__main__":
    *rewards, target, socket = sys.argv[1:]
    serve(EpisodeWorker, target, socket, rewards)
