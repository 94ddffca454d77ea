"""What a run keeps from the preflight that it has passed, and the rollouts that it makes from that."""

from collections.abc import Callable, Sequence
from functools import partial

from rl_core.algorithm.truncation import Truncation
from rl_core.cluster.event_loop import EventLoop
from rl_core.config.recipe import Recipe
from rl_core.envs.conversation import SamplingContext, TrainerState
from rl_core.generator.protocol import Generator
from rl_core.rollout.carrying import CarryingQueue
from rl_core.rollout.collector import Collector
from rl_core.rollout.fixed import FixedQueue
from rl_core.rollout.queue import RolloutQueue
from rl_core.rollout.settled import SettledPrompts
from rl_core.run.preflight import Preflight
from rl_core.samples.sample import Sample, Samples
from rl_core.store.checkpoints import Checkpoint, Progress


class PreparedData:
    """A run's plan, prompts and environments. The environments are running on `loop`."""

    def __init__(self, recipe: Recipe, checked: Preflight, loop: EventLoop) -> None:
        assert checked.plan
        self.recipe = recipe
        self.plan = checked.plan
        self.environments = checked.environments
        self.datasets = checked.datasets
        self.prompts = checked.prompts
        self.warnings = checked.warnings
        self.loop = loop

    @property
    def trainer_state(self) -> TrainerState:
        """The state before the first step."""
        steps_per_epoch = self.prompts.epoch / self.prompts.per_draw
        return TrainerState(0, self.prompts.total_steps, steps_per_epoch)

    def rollouts(
        self,
        generator: Generator,
        checkpoint: Checkpoint | None = None,
        check: Callable[[], None] = lambda: None,
        first_state: TrainerState | None = None,
    ) -> RolloutQueue:
        """Returns the source of the steps after the checkpoint's. `check` may raise to end any wait for samples."""
        grpo = self.recipe.grpo
        progress = checkpoint.progress if checkpoint else Progress()
        streaks = checkpoint.settled_prompts() if checkpoint and grpo.skip_settled_prompts else {}
        collector = Collector(
            self.recipe,
            self._sampling_context(generator, first_state or self.trainer_state),
            self.environments.by_name,
            self.prompts,
            step=progress.step,
            position=progress.position,
            unfinished=progress.unfinished,
            settled=SettledPrompts(grpo.seed, streaks),
        )
        queue_type = CarryingQueue if grpo.carry_over_groups else FixedQueue
        return queue_type(collector, self.datasets, self.loop, check)

    def measure_own_gates(self, samples: Sequence[Sample]) -> Samples:
        """Adds the results of the user's own gates to the samples."""
        return Samples(self.loop.run(partial(self.environments.gates.measure, samples, self.plan.chat.replies)))

    def _sampling_context(self, generator: Generator, first_state: TrainerState) -> SamplingContext:
        generation = self.recipe.policy.generation
        context = self.plan.model.context
        return SamplingContext(
            generator,
            self.plan.chat,
            context,
            generation.max_new_tokens or context,
            generation.temperature,
            Truncation.for_training(generation),
            first_state=first_state,
        )
