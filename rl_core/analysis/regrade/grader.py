"""Grades stored replies again, through the environments that training uses, and with no model."""

import asyncio
from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import AsyncExitStack
from dataclasses import replace
from functools import cached_property
from itertools import batched

from rl_core.algorithm.reward_errors import settle_reward_errors
from rl_core.algorithm.rewards import group_rows
from rl_core.analysis.stored_rows import StoredRows, reply_of
from rl_core.chat.replies import ReplyParser
from rl_core.chat.texts import stored_parser
from rl_core.config.recipe import Recipe
from rl_core.data.prompts import Prompt
from rl_core.envs.agents.environment import KEPT_ANSWER_CHARACTERS
from rl_core.envs.conversation import Outcome, TrainerState
from rl_core.envs.forms import Answer
from rl_core.envs.function import FunctionEnvironment
from rl_core.envs.protocol import RolloutFailed, clean_outcomes
from rl_core.envs.registry import is_grader_version, start_rewards
from rl_core.errors import BadInput
from rl_core.samples.sample import Sample
from rl_core.store.folder import RunFolder
from rl_core.store.migrations import is_same_code
from rl_core.system.concurrency import gather
from rl_core.system.machine import home

_AGENT_ANSWER = "agent_answer"


class Regrader:
    """Keeps the workers of a recipe's reward functions. It must be closed."""

    def __init__(self, run: RunFolder, original: Recipe, recipe: Recipe) -> None:
        _check_can_regrade(original, recipe)
        self._run = run
        self._original = original
        self._recipe = recipe
        self._kept = Counter[str]()
        """How many samples keep their stored reward, for each cause."""
        self._failures = Counter[str]()
        self._runner = asyncio.Runner()
        self._stack = AsyncExitStack()
        try:
            self._environments = self._runner.run(
                self._stack.enter_async_context(start_rewards(recipe, home() / "logs"))
            )
            self._rows = {"train": self._read("train")}
        except BaseException:
            self.close()
            raise
        try:
            self._rows["validation"] = self._read("validation")
            self.validation_problem = None
        except BadInput as error:
            self.validation_problem = f"The validations are not graded again. {error}"

    def close(self) -> None:
        self._runner.run(self._stack.aclose())
        self._runner.close()

    def grade(self, samples: Sequence[Sample], split: str = "train") -> list[Sample]:
        """Returns a step's samples with what the recipe's rewards say of them. Errors are settled as in training."""
        graded = list(samples)

        async def grade_together(rows: Sequence[int]) -> None:
            for row, sample in zip(rows, await self._grade_group([samples[row] for row in rows], split), strict=True):
                graded[row] = sample

        size = self._recipe.grpo.max_concurrent_rollouts
        self._runner.run(gather(grade_together(rows) for group in group_rows(samples) for rows in batched(group, size)))
        return settle_reward_errors(graded, self._recipe.env)

    def changed_code(self) -> list[str]:
        """Returns the rewards whose code is not that with which the run graded."""
        recorded = self._run.manifest.reward_hashes
        before = _function_names(self._original)
        after = _function_names(self._recipe)
        changed = []
        for name, code in self._environments.code_versions.items():
            is_same = recorded.get(name) == code if is_grader_version(code) else is_same_code(recorded.get(name), code)
            if not is_same or before.get(name) != after[name]:
                changed.append(f"env.{name}")
        return changed

    def warnings(self) -> Iterator[str]:
        for cause, count in self._kept.items():
            yield f"{count:,} samples keep their stored reward, because {cause}."
        for cause, _ in self._failures.most_common(1):
            yield f"The reward failed on {self._failures.total():,} replies, most often with: {cause}"
        if self.validation_problem:
            yield self.validation_problem

    def _read(self, split: str) -> StoredRows:
        return StoredRows(self._run, self._recipe, split, for_trl=self._environments.for_trl)

    @cached_property
    def _parser(self) -> ReplyParser:
        return stored_parser(self._run.tokenizer)

    @cached_property
    def _first_state(self) -> TrainerState:
        manifest = self._run.manifest
        epoch = sum(report.rows for report in manifest.datasets if report.split == "train")
        total_steps = manifest.total_steps or self._run.last_step
        return TrainerState(0, total_steps, epoch / self._original.grpo.prompts_per_draw)

    async def _grade_group(self, samples: list[Sample], split: str) -> list[Sample]:
        first = samples[0]
        prompt = self._rows[split].prompt_of(first.prompt_id, first.environment)
        environment = self._environments.by_name.get(prompt.environment)
        if not isinstance(environment, FunctionEnvironment):
            self._kept[f"env.{prompt.environment} gives its reward during the rollout"] += len(samples)
            return samples
        columns = set().union(*(rows.columns[prompt.environment] for rows in self._rows.values()))
        prompt = replace(prompt, columns=sorted(columns))
        answers = {row: answer for row, sample in enumerate(samples) if (answer := self._answer(sample, prompt))}
        results = await environment.score(list(answers.values()), prompt) if answers else []
        outcomes = clean_outcomes([each.outcome() if isinstance(each, RolloutFailed) else each for each in results])
        self._failures.update(outcome.failure for outcome in outcomes if outcome.failure)
        graded = list(samples)
        for row, outcome in zip(answers, outcomes, strict=True):
            graded[row] = _with_outcome(samples[row], outcome, prompt)
        return graded

    def _answer(self, sample: Sample, prompt: Prompt) -> Answer | None:
        """Returns what the reward functions were given, or None if the rollout failed before that or it is lost."""
        ids = sample.token_ids[sample.positions].tolist()
        state = replace(self._first_state, step=sample.weight_version or 0)
        if self._recipe.env.sections[prompt.environment].renders_prompts:
            if not sample.turns:
                return None
            reply = reply_of(sample, prompt, self._parser)
            plain = str(self._parser.tokenizer.decode(ids, skip_special_tokens=True))
            return Answer(reply.text, reply.graded, plain, ids, state)
        text = sample.reward_info.get(_AGENT_ANSWER)
        if not isinstance(text, str):
            return None
        if len(text) >= KEPT_ANSWER_CHARACTERS:
            self._kept[f"the ledger has only the last {KEPT_ANSWER_CHARACTERS:,} characters of an agent's answer"] += 1
            return None
        return Answer(text, text, text, ids, state)


def _function_names(recipe: Recipe) -> dict[str, str]:
    """Returns each reward function's name in its file, under the key that the manifest has for its hash."""
    return {
        f"{name}.rewards.{part}" if part else name: target.rpartition(":")[2]
        for name, section in recipe.env.sections.items()
        for part, target in section.functions.items()
    }


def _with_outcome(sample: Sample, outcome: Outcome, prompt: Prompt) -> Sample:
    from_agent = {key: value for key, value in sample.reward_info.items() if key == _AGENT_ANSWER}
    return replace(
        sample,
        environment=prompt.environment,
        reward=outcome.reward,
        flagged=outcome.flagged,
        failure=outcome.failure,
        stated_correct=outcome.correct,
        reward_parts=outcome.parts,
        reward_info={**from_agent, **outcome.info},
        reward_error=outcome.failure if outcome.is_reward_error else None,
        had_outage=outcome.had_outage,
    )


def _check_can_regrade(original: Recipe, recipe: Recipe) -> None:
    """Only a function of the reply can grade again. The state of a tool class or a server is gone."""
    if not original.generates:
        raise BadInput("The run trained on stored conversations, so it has no rewards to work out again.")
    if recipe.grpo.random_rewards:
        raise BadInput("The run drew its rewards at random. Add grpo.random_rewards=false to grade its replies.")
    if len(recipe.data.train) != len(original.data.train):
        raise BadInput("A regrade needs the run's own training sets.")
    can_regrade = False
    for old_set, new_set in zip(original.data.train, recipe.data.train, strict=True):
        name = original.env.name_for(old_set)
        before = original.env.sections[name]
        after = recipe.env.sections[recipe.env.name_for(new_set)]
        if before.functions and after.functions and before.renders_prompts == after.renders_prompts:
            can_regrade = True
        elif before != after:
            raise BadInput(f"A regrade can replace only reward functions, and env.{name} is changed in another way.")
    if not can_regrade:
        raise BadInput(
            "The run's rewards came from tools, steps or a server during each rollout, so stored replies cannot be "
            "graded again. Only `function`, `rewards` and the built-in graders can."
        )
