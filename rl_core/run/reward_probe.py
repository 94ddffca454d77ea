"""Tries each environment on a reference answer, so that a broken reward is found before the run starts."""

import math
from dataclasses import dataclass
from functools import partial
from typing import TYPE_CHECKING

from rl_core.data.prepare import Datasets
from rl_core.data.prompts import Prompt
from rl_core.envs.protocol import RolloutFailed
from rl_core.envs.registry import Environments
from rl_core.run.event_loop import EventLoop

if TYPE_CHECKING:
    from rl_core.model.chat import Chat


@dataclass(frozen=True)
class RewardProbe:
    """The first prompt of a dataset, and the reward that its environment gives the reference answer."""

    name: str
    split: str
    prompt: str
    reward: float | None
    problem: str | None


def probe_rewards(
    datasets: Datasets, environments: Environments, chat: "Chat | None", loop: EventLoop
) -> list[RewardProbe]:
    """Returns a probe for each dataset. It also checks that every Gym agent that a row names can be reached."""
    if environments.gym:
        for agent in datasets.agents:
            loop.run(partial(environments.gym.reach, agent))
    probes = []
    for split, prompt_sets in (("train", datasets.train), ("validation", datasets.validation)):
        for prompts in prompt_sets:
            prompt = prompts[0]
            reward, problem = _score_reference(prompt, environments, loop)
            probes.append(RewardProbe(prompt.task, split, _prompt_text(prompt, chat), reward, problem))
    return probes


def _score_reference(prompt: Prompt, environments: Environments, loop: EventLoop) -> tuple[float | None, str | None]:
    """Returns the reward of the prompt's reference answer, and what is wrong with it. Either may be None."""
    environment = environments.by_name.get(prompt.environment)
    if environment is None:
        return None, None
    try:
        reward = loop.run(partial(environment.score_reference_answer, prompt))
    except RolloutFailed as error:
        return None, f"env.{prompt.environment} failed on the reference answer of {prompt.id}: {error}"
    if reward is None or (reward > 0 and math.isfinite(reward)):
        return reward, None
    return reward, f"env.{prompt.environment} gives the reference answer of {prompt.id} a reward of {reward:g}"


def _prompt_text(prompt: Prompt, chat: "Chat | None") -> str:
    if chat and prompt.messages:
        return chat.render(prompt.messages, prompt.tools)
    return "\n".join(f"{message['role']}: {message['content']}" for message in prompt.messages)
