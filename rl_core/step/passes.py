"""Runs the trainer's passes that come before a step's update, in the order that the schedule gives.

A streamed group's masks and advantages depend on that group alone. Only the loss's denominator needs the whole step,
and it is a constant factor, so the gradient is summed without it and scaled at the end.
"""

from collections.abc import Callable, Sequence

from rl_core.algorithm.advantages import groups_with_advantage
from rl_core.algorithm.masking import mask_batch
from rl_core.algorithm.objectives import objective_of
from rl_core.algorithm.open_pairs import settle_update
from rl_core.algorithm.rewards import group_rows
from rl_core.algorithm.updates import Denominators, Update, plan_updates
from rl_core.config.recipe import Recipe
from rl_core.samples.sample import Floats, Sample, Samples
from rl_core.step.open_packs import OpenPacks
from rl_core.step.schedule import Backward, Schedule
from rl_core.step.scoring import score_policy, score_reference, score_teacher
from rl_core.step.updates import HeldGradient, rows_with_gradient
from rl_core.trainer.protocol import Logprobs, Trainer

type _Differentiate = Callable[[Update], Logprobs]

_UNSCALED = Denominators(tokens=1, samples=1)


class Passes:
    """The passes of one step. It knows samples by id, because a group may finish before it has rows in the step."""

    def __init__(self, trainer: Callable[[], Trainer], schedule: Schedule, recipe: Recipe) -> None:
        """`trainer` is called only when a pass is due, because the trainer may have to take the GPUs first."""
        self._trainer = trainer
        self._schedule = schedule
        self._recipe = recipe
        self._has_teacher = "teacher" in objective_of(recipe).reads
        self._arrived: dict[str, Sample] = {}
        shares_prefixes = recipe.policy.sequence_packing.share_prompts
        self._open_packs = [OpenPacks(schedule.streamed_tokens, shares_prefixes=shares_prefixes) for _ in range(2)]
        """The first holds groups that have a backward pass, and the second those that are only scored."""
        self._streamed: dict[str, Sample] = {}
        self._advantages: dict[str, Floats] = {}
        self._denominators = Denominators(tokens=0, samples=0)
        self._holds_gradient = False

    @property
    def while_waiting(self) -> Callable[[Samples], None] | None:
        """Takes whole groups as they finish. It is None if the schedule does not stream."""
        return self._stream if self._schedule.streamed_backward else None

    def finish(self, samples: Sequence[Sample]) -> tuple[Samples, HeldGradient | None]:
        """Runs the passes that are left. Returns the step's samples with their logprobs, and any gradient."""
        if self._streamed:
            scored = self._finish_stream(samples)
        else:
            scored = self._run(samples, self._schedule.backward, self._replace_gradient)
        if not self._holds_gradient:
            return scored, None
        trained = {number: sample.id for number, sample in enumerate(samples) if sample.id in self._advantages}
        advantages = {number: self._advantages[sample_id] for number, sample_id in trained.items()}
        return scored, HeldGradient(advantages, self._denominators)

    def _stream(self, groups: Sequence[Sample]) -> None:
        """Runs the passes of the groups that fill packs. Before the step's last group, it runs all that wait."""
        grpo = self._recipe.grpo
        self._arrived |= {sample.id: sample for sample in groups}
        missing = grpo.samples_per_step - len(self._arrived)
        if missing == grpo.num_generations_per_prompt:
            self._run_streamed(list(self._arrived.values()))
        elif missing:  # Otherwise the step is whole, and `finish` takes it.
            self._run_streamed(self._fill_packs(groups))

    def _fill_packs(self, groups: Sequence[Sample]) -> list[Sample]:
        """Adds the groups to the open packs, and returns the samples of the packs that are now full."""
        full: list[Sample] = []
        for rows in group_rows(groups):
            group = [groups[row] for row in rows]
            full += self._open_packs[self._is_only_scored(group)].add(group)
        return full

    def _is_only_scored(self, group: Sequence[Sample]) -> bool:
        """Such groups have no backward pass, so they would leave holes in the packs of those that do."""
        if self._schedule.streamed_backward is Backward.IN_UPDATE:
            return True
        if self._has_teacher or self._recipe.loss.kl_loss_coefficient:
            return False
        return not any(groups_with_advantage(group, self._recipe))

    def _run_streamed(self, samples: Sequence[Sample]) -> None:
        assert self._schedule.streamed_backward
        if due := [sample for sample in samples if sample.id not in self._streamed]:
            scored = self._run(due, self._schedule.streamed_backward, self._add_gradient)
            self._streamed |= {sample.id: sample for sample in scored}

    def _finish_stream(self, samples: Sequence[Sample]) -> Samples:
        self._run_streamed(samples)
        if self._holds_gradient:
            by_token = self._recipe.loss.token_level_loss
            denominator = self._denominators.tokens if by_token else self._denominators.samples
            self._trainer().finish_gradient(1 / denominator)
        return Samples(self._streamed[sample.id] for sample in samples)

    def _run(self, samples: Sequence[Sample], backward: Backward, differentiate: _Differentiate) -> Samples:
        """Scores the samples, and puts them through the backward pass if that is due."""
        trainer = self._trainer()
        if self._recipe.has_reference:
            samples = score_reference(trainer, samples)
        if self._has_teacher:
            samples = score_teacher(trainer, samples)
        known = self._backward(samples, differentiate) if backward is Backward.BEFORE_SCORING else {}
        scored = score_policy(trainer, samples, known)
        if backward is Backward.AFTER_SCORING:
            self._backward(scored, differentiate)
        return scored

    def _backward(self, samples: Sequence[Sample], differentiate: _Differentiate) -> Logprobs:
        """Masks the samples as far as their facts are known, and records what the gradient is made from."""
        batch = mask_batch(samples, self._recipe)
        if batch.dropped.all():
            return {}
        (update,) = plan_updates(batch, len(samples))
        backward = rows_with_gradient(update, self._recipe)
        logprobs = differentiate(backward)
        rows = update.rows
        if backward.is_open:
            if not logprobs:  # No pack could hold one of the pairs, so the trainer has done nothing.
                self._holds_gradient = False
                return {}
            assert self._recipe.dpo
            rows = rows | settle_update(backward, logprobs, self._recipe.dpo).rows
        self._advantages |= {samples[number].id: row.advantages for number, row in rows.items()}
        self._denominators += update.denominators
        return logprobs

    def _replace_gradient(self, update: Update) -> Logprobs:
        self._holds_gradient = True
        return self._trainer().forward_backward(update)

    def _add_gradient(self, update: Update) -> Logprobs:
        if not update.rows:
            return {}
        is_first = not self._holds_gradient
        self._holds_gradient = True
        return self._trainer().add_gradient(Update(update.rows, _UNSCALED), is_first=is_first)
