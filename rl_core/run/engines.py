"""A run's trainer and generator together: their start, their weight sync, and their turns on shared GPUs."""

import shutil
from collections.abc import Iterator
from contextlib import ExitStack, closing, contextmanager
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, cast

from rl_core.cluster.event_loop import EventLoop
from rl_core.cluster.jobs import Jobs
from rl_core.cluster.layout import Layout
from rl_core.config.recipe import Recipe
from rl_core.errors import RunFailed
from rl_core.generator.protocol import Generator
from rl_core.generator.vllm.client import VllmGenerator
from rl_core.model.checkpoint import fetch_weights
from rl_core.run.generator import Warn, launch_servers, open_generator
from rl_core.run.plan import Plan
from rl_core.step.schedule import Schedule, choose_schedule
from rl_core.store.checkpoints import Checkpoint
from rl_core.system.threads import release_openmp_threads
from rl_core.trainer.megatron import MegatronTrainer
from rl_core.trainer.protocol import Trainer, TrainerSpec
from rl_core.trainer.ranks.remote import RemoteTrainer
from rl_core.weight_sync.nccl import NcclTransport
from rl_core.weight_sync.transports import DirectTransport, FolderTransport, WeightTransport, shared_memory_folder

if TYPE_CHECKING:
    from rl_core.generator.embedded.engine import EmbeddedGenerator


class Engines:
    """A trainer and a generator that are running. If they share GPUs, only one of them is on the GPUs at a time."""

    def __init__(
        self,
        plan: Plan,
        schedule: Schedule,
        loop: EventLoop,
        trainer: Trainer,
        generator: Generator,
        transport: WeightTransport,
    ) -> None:
        self.plan = plan
        self.schedule = schedule
        self.loop = loop
        self.generator = generator
        self._trainer = trainer
        self._transport = transport
        self._trainer_is_offloaded = False

    def for_training(self) -> Trainer:
        """Returns the trainer, after giving it the GPUs."""
        if self._trainer_is_offloaded:
            self.loop.run(self.generator.sleep)
            self._trainer.restore()
            self._trainer_is_offloaded = False
        return self._trainer

    def for_generation(self, version: int) -> None:
        """Gives the generator the GPUs, and checks that it has this version of the weights."""
        release_openmp_threads()
        if self._trainer_holds_shared_gpus:
            self._offload_trainer()
            self.loop.run(self.generator.wake)
        if self.generator.version != version:
            raise RunFailed(
                f"A weight sync was missed: the generator has version {self.generator.version}, not {version}."
            )

    def sync(self, version: int, *, in_flight: bool = False) -> None:
        """Gives the generator the trainer's weights. With `in_flight`, running requests do not finish first."""
        self.for_training()
        self._transport.prepare(version)
        if self._trainer_holds_shared_gpus:
            self._offload_trainer()
        self.loop.run(partial(self.generator.update, version, self._transport.transfer, in_flight=in_flight))

    @property
    def _trainer_holds_shared_gpus(self) -> bool:
        return self.plan.layout.takes_turns and not self._trainer_is_offloaded

    def _offload_trainer(self) -> None:
        self._trainer.offload()
        self._trainer_is_offloaded = True


@contextmanager
def open_engines(
    recipe: Recipe,
    plan: Plan,
    loop: EventLoop,
    jobs: Jobs,
    total_updates: int,
    checkpoint: Checkpoint | None = None,
    warn: Warn | None = None,
) -> Iterator[Engines]:
    """Starts both engines, with the checkpoint's weights if there is one. When the block ends, it closes the loop."""
    commit = plan.model.repository.commit  # The trainer gets it, because the branch may move meanwhile.
    with ExitStack() as resources, closing(loop):  # The loop closes first, because its processes use the resources.
        resources.callback(shutil.rmtree, jobs.folder, ignore_errors=True)
        # The weights are downloaded once, before several processes ask for them.
        plan = replace(plan, model=fetch_weights(plan.model))

        def open_trainer(precision: str) -> Trainer:
            policy = recipe.policy.model_copy(update={"precision": precision, "revision": commit})
            trainer = start_trainer(recipe.model_copy(update={"policy": policy}), plan.layout, jobs, total_updates)
            return resources.enter_context(closing(trainer))

        if plan.layout.takes_turns:  # vLLM measures the free memory as it starts, so it must start alone.
            generator = open_generator(recipe.policy, plan, launch_servers(recipe.policy, plan, jobs), loop, warn)
            loop.run(generator.sleep)
            trainer = open_trainer(plan.model.precision)
        elif recipe.cluster.trainer_pool and recipe.policy.precision == "auto":
            # This host is not the trainer's, so the generator must wait to hear which precision that one has.
            trainer = open_trainer("auto")
            plan = replace(plan, model=replace(plan.model, precision=trainer.info().precision))
            generator = open_generator(recipe.policy, plan, launch_servers(recipe.policy, plan, jobs), loop, warn)
        else:  # The servers load while the trainer does.
            servers = launch_servers(recipe.policy, plan, jobs)
            trainer = open_trainer(plan.model.precision)
            generator = open_generator(recipe.policy, plan, servers, loop, warn)
        if checkpoint:
            trainer.load(checkpoint.trainer_folder)
        transport = resources.enter_context(closing(_choose_transport(recipe, plan, trainer, generator, jobs)))
        schedule = choose_schedule(recipe, side_by_side=plan.layout.works_side_by_side)
        engines = Engines(plan, schedule, loop, trainer, generator, transport)
        engines.sync(checkpoint.progress.step if checkpoint else 0)
        yield engines


def start_trainer(recipe: Recipe, layout: Layout, jobs: Jobs, total_updates: int) -> Trainer:
    """Builds a single rank in this process if it can, and starts any other trainer through torchrun."""
    spec = TrainerSpec(policy=recipe.policy, loss=recipe.loss_fn, total_updates=total_updates)
    # A rank that is stuck in native code, as in NCCL, can be ended only if it has a process of its own.
    must_be_stoppable = jobs.cluster.changed("hang_timeout_s") or recipe.policy.generation.weight_transport == "nccl"
    if layout.ranks == 1 and not (jobs.cluster.trainer_pool or must_be_stoppable):
        return MegatronTrainer(spec, check=jobs.monitor.check)
    return RemoteTrainer(spec, layout.trainer, jobs)


def _choose_transport(
    recipe: Recipe, plan: Plan, trainer: Trainer, generator: Generator, jobs: Jobs
) -> WeightTransport:
    generation = recipe.policy.generation
    if generation.weight_transport == "nccl":
        assert isinstance(trainer, RemoteTrainer)
        assert isinstance(generator, VllmGenerator)
        return NcclTransport(trainer, generator)
    if generation.weights_dir:
        return FolderTransport(trainer, generator, plan.model, Path(generation.weights_dir))
    if isinstance(trainer, MegatronTrainer) and plan.layout.backend == "transformers":
        return DirectTransport(trainer, cast("EmbeddedGenerator", generator))
    folder = None
    if recipe.cluster.on_one_host and not generation.vllm_cfg.urls:
        two_versions = 2 * plan.estimate.parameters * plan.model.dtype.itemsize
        folder = shared_memory_folder(two_versions)
    return FolderTransport(trainer, generator, plan.model, folder or jobs.folder)
