"""Checks that the chat template suits the environments that run tool calls."""

from typing import TYPE_CHECKING

from rl_core.config.recipe import Recipe
from rl_core.data.prepare import Datasets
from rl_core.envs.registry import Environments
from rl_core.errors import BadInput

if TYPE_CHECKING:
    from rl_core.chat.template import Chat


def check_tool_format(recipe: Recipe, environments: Environments, datasets: Datasets, chat: "Chat") -> None:
    """Refuses a template whose calls do not parse back, or that cannot show their results.

    A reward function reads the reply itself, so the tools in its rows need neither.
    """
    for name in environments.tools:
        problem = chat.call_problem
        if problem is None and recipe.grpo.max_rollout_turns > 1:
            problem = chat.result_problem()
        if problem:
            raise BadInput(f"env.{name} has tools, but {problem}")

    for prompts in [*datasets.train, *datasets.validation]:
        if chat.call_problem is None or not recipe.env.sections[prompts.environment].calls_tools:
            continue
        if any(prompts[index].tools for index in range(len(prompts))):
            raise BadInput(f"The rows of {prompts.task} have tools, but {chat.call_problem}")
