"""Scores finished groups, and puts them through the backward pass, while the step's other groups still generate.

A group's masks and advantages depend on that group alone. Only the loss's denominator needs the whole step, and it is
a constant factor, so the gradient is summed without it and scaled at the end.
"""

from collections.abc import Mapping

from rl_core.algorithm.loss import has_gradient
from rl_core.algorithm.masking import mask_batch
from rl_core.algorithm.updates import Denominators, Update, plan_updates
from rl_core.config.recipe import Recipe
from rl_core.samples.sample import Floats, Sample, Samples
from rl_core.step import stages
from rl_core.step.stages import HeldGradient
from rl_core.trainer.protocol import Logprobs, Trainer

_UNSCALED = Denominators(tokens=1, samples=1)


def groups_train_alone(recipe: Recipe) -> bool:
    """Tells whether a group's part of the gradient is known, up to a factor, before the rest of its step is."""
    return (
        recipe.updates_per_step == 1
        and recipe.grpo.adv_estimator.name == "grpo"  # The other estimators standardise over the step.
        and not recipe.grpo.masks_by_own_gates  # They measure the step's samples once all are scored.
        and not recipe.policy.megatron_cfg.aux_loss_coefficient  # That loss has a denominator of its own.
    )


class StreamedStep:
    def __init__(self, trainer: Trainer, recipe: Recipe) -> None:
        self.trainer = trainer
        self.recipe = recipe
        self._scored: dict[int, Sample] = {}
        self._advantages: dict[int, Floats] = {}
        self._tokens = 0
        self._samples = 0
        self._has_begun_gradient = False

    def add(self, finished: Mapping[int, Sample]) -> None:
        """Takes the samples of some whole groups, by their row numbers in the step."""
        numbers = list(finished)
        samples = stages.score_reference(self.trainer, list(finished.values()), self.recipe)
        if not groups_train_alone(self.recipe):
            samples = stages.score_logprobs(self.trainer, samples, None)
        elif stages.can_train_before_scoring(self.recipe):
            logprobs = self._backward(samples, numbers)
            samples = stages.score_logprobs(self.trainer, samples, HeldGradient({}, _UNSCALED, logprobs))
        else:
            samples = stages.score_logprobs(self.trainer, samples, None)
            self._backward(samples, numbers)
        self._scored |= dict(zip(numbers, samples, strict=True))

    def finish(self) -> tuple[Samples, HeldGradient | None]:
        """Returns the step's scored samples. The trainer then holds the gradient, if it could be computed."""
        samples = Samples(self._scored[number] for number in sorted(self._scored))
        if not self._has_begun_gradient:
            return samples, None
        self.trainer.finish_gradient(1 / (self._tokens if self.recipe.loss_fn.token_level_loss else self._samples))
        return samples, HeldGradient(self._advantages, Denominators(self._tokens, self._samples), logprobs={})

    def _backward(self, samples: Samples, numbers: list[int]) -> Logprobs:
        (update,) = plan_updates(mask_batch(samples, self.recipe), len(samples))
        self._advantages |= {numbers[index]: row.advantages for index, row in update.rows.items()}
        self._tokens += update.denominators.tokens
        self._samples += update.denominators.samples
        rows = {index: row for index, row in update.rows.items() if has_gradient(row, self.recipe.loss_fn)}
        if not rows:
            return {}
        logprobs = self.trainer.add_gradient(Update(rows, _UNSCALED), is_first=not self._has_begun_gradient)
        self._has_begun_gradient = True
        return logprobs
