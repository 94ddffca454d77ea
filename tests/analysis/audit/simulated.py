"""Runs whose replies come from a function and not from a model. The gates, advantages and ledger are the real ones."""

from dataclasses import dataclass

import numpy as np

from rl_core.algorithm.masking import mask_batch
from rl_core.algorithm.rewards import select_groups, weighted_sum
from rl_core.samples.sample import Sample, Turn
from rl_core.store.folder import RunFolder
from rl_core.store.manifest import Manifest
from tests.builders import smoke

OWN = "env.own.function=rewards.py:reward"
TWO_PARTS = "env.own.rewards={answer: {function: math}, style: {function: 'rewards.py:style', weight: 0.5}}"
HELD_OUT = 10_000


@dataclass(frozen=True)
class Draw:
    """What a simulated policy knows when it replies."""

    random: np.random.Generator
    prompt: int
    step: int
    progress: float

    @property
    def reference(self):
        return str(self.prompt % 89 + 10)

    def chance(self, start, end):
        return bool(self.random.random() < start + (end - start) * self.progress)

    def reply(self, right, words="", answer=None, **facts):
        answer = answer or (self.reference if right else self.random.integers(100, 130))
        return {"completion": f"{words}The answer is {answer}.", "reward": float(right)} | facts


def learning(draw):
    return draw.reply(draw.chance(0.3, 0.8))


def simulate(folder, policy, *overrides, steps=12, groups=8, prompts=500, validations=(), seed=0):
    recipe = smoke(*overrides)
    run = RunFolder(folder / "run")
    run.path.mkdir(parents=True)
    run.write_recipe(recipe)
    unused = {"host": "", "hardware": "", "precision": "", "backend": "", "versions": {}, "reward_hashes": {}}
    run.write_manifest(Manifest(run_id="run", name="simulated", status="finished", datasets=[], **unused))
    random = np.random.default_rng(seed)
    order = np.concatenate([random.permutation(prompts) for _ in range(steps * groups // prompts + 1)])

    def samples(step, chosen, size):
        draws = [Draw(random, int(prompt), step, step / steps) for prompt in chosen for _ in range(size)]
        return [_sample(draw, policy(draw), *divmod(row, size), recipe) for row, draw in enumerate(draws)]

    for step in range(1, steps + 1):
        drawn = samples(step, order[(step - 1) * groups : step * groups], 8)
        run.ledger.write(step, mask_batch(select_groups(drawn, recipe.grpo), recipe))
    for step in validations:
        run.validation.write_samples(step, samples(step, HELD_OUT + np.arange(100), 1))
    return run


def _sample(draw, facts, group, member, recipe):
    (environment,) = recipe.environments
    length = facts.pop("length", 4)
    logprobs = np.full(length, -facts.pop("entropy", 1.0), dtype=np.float32)
    if parts := facts.get("reward_parts"):
        facts |= {
            "stated_correct": facts["reward"] == 1,
            "reward": weighted_sum(parts, recipe.env.weights(environment)),
        }
    defaults = {
        "id": f"{draw.step}-{group}-{member}",
        "group_id": f"{draw.step}-{group}",
        "token_ids": np.zeros(length + 1, dtype=np.int32),
        "turns": (Turn(1, length + 1),),
        "generation_logprobs": logprobs,
        "policy_logprobs": logprobs,
        "task": "sums",
        "prompt_id": f"sums:{draw.prompt}",
        "environment": environment,
        "prompt": f"Question {draw.prompt}",
        "reference": draw.reference,
    }
    return Sample(**defaults | facts)
