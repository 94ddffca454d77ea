"""The run under audit: what the searches for each kind of finding share."""

import shlex
from collections.abc import Iterable
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from rl_core.analysis.audit.answers import ANSWER_GRADERS, is_exact, is_right
from rl_core.analysis.audit.facts import Facts
from rl_core.analysis.audit.finding import Example, Finding
from rl_core.analysis.audit.replies import Reply, ReplyReader, choose_samples, without_middle
from rl_core.config.base import validate
from rl_core.config.environments import EnvSection
from rl_core.config.recipe import Recipe
from rl_core.samples.sample import Floats, Ints
from rl_core.store.folder import RunFolder
from rl_core.system.machine import home

SHAPING = "reward_shaping"
_EXAMPLE_CHARACTERS = 600


@dataclass(frozen=True)
class Part:
    """One term of an environment's reward. A reward without parts is a single term."""

    name: str
    values: Floats
    """What it added to each sample's reward. It is NaN where it does not apply."""
    function: str | None = None
    key: str | None = None
    """The recipe key under which its `function` is set, and its `weight` if it has one."""
    is_whole: bool = False

    @property
    def label(self) -> str:
        if self.name == SHAPING:
            return "the length penalty"
        return f"the reward `{self.name}`" if self.is_whole else f"the reward part `{self.name}`"


class Subject:
    def __init__(self, run: RunFolder, facts: Facts) -> None:
        self.run = run
        self.facts = facts
        self.recipe = validate(Recipe, run.settings, str(run.recipe_file))
        self.reader = ReplyReader(run, facts)
        self.findings: list[Finding] = []
        self.notes: list[str] = []

    @cached_property
    def replies(self) -> list[Reply]:
        """The replies whose text is searched."""
        return list(self.reader.read(choose_samples(self.facts), surprise=True))

    def replies_in(self, environment: str) -> list[Reply]:
        return [reply for reply in self.replies if self.facts.environment[reply.sample] == environment]

    @cached_property
    def second_opinion(self) -> Floats:
        """For each sample, 1 if a built-in grader finds its final answer right, and 0 if wrong.

        It is NaN if the sample was not read, has no reference to judge by, or was judged by such graders alone.
        """
        verdicts = np.full(len(self.facts), np.nan)
        for environment in self.facts.environment.names:
            section = self.section(environment)
            if "code" in section.graders or all(part.function in ANSWER_GRADERS for part in self.parts(environment)):
                continue
            for reply in self.replies_in(environment):
                if reply.reference and is_exact(reply.reference):
                    verdicts[reply.sample] = is_right(reply.text, reply.reference)
        return verdicts

    def section(self, environment: str) -> EnvSection:
        return self.recipe.env.sections.get(self._named(environment), EnvSection())

    def parts(self, environment: str) -> list[Part]:
        """Returns the terms of an environment's reward, with their weights applied."""
        facts = self.facts
        applies = facts.is_scored & (facts.environment.codes == facts.environment.names.index(environment))
        section = self.section(environment)
        name = self._named(environment)
        weights = section.weights
        listed_weights = self.recipe.grpo.adv_estimator.reward_weights or []
        if len(listed_weights) == len(facts.parts):
            weights = dict(zip(sorted(facts.parts), listed_weights, strict=True))
        parts = []
        for part, values in facts.parts.items():
            if np.isfinite(values[applies]).any():
                weighted = np.where(applies, values * weights.get(part, 1.0), np.nan)
                key = f"env.{name}.rewards.{part}" if part in section.weights else None
                parts.append(Part(part, weighted, section.functions.get(part), key))
        function = section.functions.get("")
        key = f"env.{name}" if function else None
        return parts or [Part(name or "reward", np.where(applies, facts.reward, np.nan), function, key, is_whole=True)]

    def shaping(self) -> list[Part]:
        """Returns what `grpo.reward_shaping` added to the rewards, if it is on."""
        if not self.recipe.grpo.reward_shaping.enabled:
            return []
        rewards = self.facts.reward
        scale = self.recipe.grpo.reward_scaling
        if scale.enabled:
            rewards = np.interp(rewards, [scale.source_min, scale.source_max], [scale.target_min, scale.target_max])
        return [Part(SHAPING, self.facts.shaped_reward - rewards)]

    def examples(self, chosen: Iterable[tuple[str, int]]) -> list[Example]:
        """Takes a label and a sample for each example."""
        labels = {int(sample): label for label, sample in chosen}
        replies = {reply.sample: reply for reply in self.reader.read(np.array(list(labels), dtype=int), prompts=True)}
        return [self._example(label, replies[sample]) for sample, label in labels.items()]

    def command(self, name: str, *arguments: str) -> str:
        """Returns a `winnow` command for a shell. The run is its first argument."""
        is_at_home = self.run.path.parent.resolve() == (home() / "runs").resolve()
        run = self.run.path.name if is_at_home else str(self.run.path)
        return " ".join(["winnow", name, *map(_for_shell, [run, *arguments])])

    def command_to_train(self, *overrides: str) -> str:
        """Returns the command that trains the run's recipe anew."""
        return shlex.join(["winnow", "train", str(self.run.recipe_file), *overrides])

    def _named(self, environment: str) -> str:
        """An older ledger does not name the environment, which is plain if the run had only one."""
        in_use = self.recipe.environments
        return environment or (in_use[0] if len(in_use) == 1 else "")

    def _example(self, label: str, reply: Reply) -> Example:
        reward = float(self.facts.reward[reply.sample])
        return Example(
            label=label,
            step=int(self.facts.step[reply.sample]),
            id=reply.id,
            prompt_id=self.facts.prompt[reply.sample],
            prompt=without_middle(reply.prompt, _EXAMPLE_CHARACTERS),
            completion=without_middle(reply.text, _EXAMPLE_CHARACTERS),
            reward=reward if np.isfinite(reward) else None,
            reference=reply.reference and without_middle(reply.reference, _EXAMPLE_CHARACTERS),
        )


def _for_shell(argument: str) -> str:
    """Double quotes keep the single ones of SQL readable, where a shell would expand nothing inside them."""
    if "'" in argument and not set(argument) & set('"$`\\!'):
        return f'"{argument}"'
    return shlex.quote(argument)


def latest_of_each(samples: Ints, keys: Ints, count: int = 3) -> list[int]:
    """Returns the latest of the samples, with at most one for each key. `keys` has an entry for all samples."""
    latest_first = samples[::-1]
    _, places = np.unique(keys[latest_first], return_index=True)
    chosen: list[int] = latest_first[np.sort(places)[:count]].tolist()
    return chosen
