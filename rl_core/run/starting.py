"""Starts a run's engines. If a fast path fails its proof, they start again on the plain one."""

import shutil
from collections.abc import Iterator
from contextlib import ExitStack, closing, contextmanager
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, cast

from rl_core.cluster.event_loop import EventLoop
from rl_core.cluster.jobs import Jobs
from rl_core.cluster.layout import Layout
from rl_core.config.recipe import Recipe
from rl_core.errors import Interrupted, RunFailed, describe
from rl_core.generator.protocol import Generator
from rl_core.generator.vllm.client import VllmGenerator
from rl_core.model.checkpoint import fetch_weights
from rl_core.model.frozen.spec import REVISION_KEYS
from rl_core.run.engines import Engines
from rl_core.run.generator import Warn, launch_servers, open_generator
from rl_core.run.memory.budget import divide_card
from rl_core.run.memory.footprint import CONTEXT_GIB, with_settings
from rl_core.run.plan import Plan
from rl_core.step.schedule import choose_schedule
from rl_core.store.checkpoints import Checkpoint
from rl_core.trainer.megatron import MegatronTrainer
from rl_core.trainer.protocol import Trainer, TrainerSpec
from rl_core.trainer.ranks.remote import RemoteTrainer
from rl_core.weight_sync.ipc import IpcTransport
from rl_core.weight_sync.nccl import NcclTransport
from rl_core.weight_sync.patches import PatchTransport
from rl_core.weight_sync.transports import DirectTransport, FolderTransport, WeightTransport, shared_memory_folder

if TYPE_CHECKING:
    from rl_core.generator.embedded.engine import EmbeddedGenerator


class ProofFailed(Exception):
    """An automatic choice did not work. `plainer` is the plan without it."""

    def __init__(self, choice: str, reason: str, plainer: Plan) -> None:
        super().__init__(reason)
        self.plainer = replace(plainer, fallbacks={**plainer.fallbacks, choice: reason})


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
    """Starts the engines, with the checkpoint's weights if there is one. When the block ends, it closes the loop."""
    commits = {"policy.revision": plan.model.repository.commit}  # The trainer gets them, because a branch may move.
    commits |= {REVISION_KEYS[frozen.role]: frozen.model.commit for frozen in plan.model.frozen}
    recipe = with_settings(recipe, commits)
    with ExitStack() as resources, closing(loop):  # The loop closes first, because its processes use the resources.
        resources.callback(shutil.rmtree, jobs.folder, ignore_errors=True)
        # The weights are downloaded once, before several processes ask for them.
        plan = replace(plan, model=fetch_weights(plan.model))
        for frozen in plan.model.frozen:
            frozen.fetched()
        engines = None
        while engines is None:
            attempt = _Attempt(recipe, loop, jobs, total_updates, resources.enter_context(ExitStack()), warn)
            other_processes = len(jobs.monitor.processes)
            try:
                engines = attempt.start(plan, checkpoint)
            except ProofFailed as failure:
                plan = failure.plainer
            except RunFailed as error:
                if not plan.fallbacks or isinstance(error, Interrupted):
                    raise
                earlier = [f"The first {choice} had failed too: {reason}" for choice, reason in plan.fallbacks.items()]
                raise RunFailed("\n".join([str(error), *earlier])) from error
            if engines is None:  # The error is gone by now, and with it the GPU's tensors that its traceback held.
                attempt.stop(other_processes)
        yield engines


@dataclass
class _Attempt:
    """One start of both engines. A failed proof may leave either of them broken, so nothing of it is used again."""

    recipe: Recipe
    loop: EventLoop
    jobs: Jobs
    total_updates: int
    resources: ExitStack
    warn: Warn | None
    generator: Generator | None = None

    def start(self, plan: Plan, checkpoint: Checkpoint | None) -> Engines:
        with self._proving_budget(plan):
            plan, trainer, generator = self._open_both(plan)
            plan = self._fit_packs(plan, trainer)
        if checkpoint:
            trainer.load(checkpoint.trainer_folder)
        transport = None
        if generator:
            transport = _choose_transport(self.recipe, plan, trainer, generator, self.jobs)
            self.resources.enter_context(closing(transport))
        layout = plan.layout
        schedule = choose_schedule(
            self.recipe, side_by_side=layout.works_side_by_side, pack_tokens=plan.pack_tokens, ranks=layout.ranks
        )
        engines = Engines(plan, schedule, self.loop, trainer, generator, transport)
        with self._proving_budget(plan):
            if not self._is_plain(plan):
                trainer.try_packs(plan.pack_tokens, layout.shares.trainer_bytes)
            self._prove_transport(engines, checkpoint.progress.step if checkpoint else 0)
        if generator:
            self.loop.run(partial(generator.prove_fast_route, self.recipe.grpo.largest_group))
        return engines

    def stop(self, other_processes: int) -> None:
        if self.generator:
            self.loop.run(self.generator.aclose)
        self.jobs.monitor.close(keep=other_processes)
        self.resources.close()

    @contextmanager
    def _proving_budget(self, plan: Plan) -> Iterator[None]:
        """Blames the budget for any failure, because neither vLLM nor NCCL says plainly that memory ran out."""
        try:
            yield
        except (RunFailed, RuntimeError) as error:
            if self._is_plain(plan) or isinstance(error, Interrupted):
                raise
            raise ProofFailed("budget", f"{plan.budget}: {describe(error)}", plan.plain(self.recipe)) from error

    def _is_plain(self, plan: Plan) -> bool:
        """Tells whether the budget has chosen nothing that the recipe would not give without it."""
        return plan.budget == plan.plain(self.recipe).budget

    def _fit_packs(self, plan: Plan, trainer: Trainer) -> Plan:
        """Sizes the packs for the rank with the least free memory. Its card may be another than this host's."""
        info = trainer.info()
        if info.free_gib is None or "budget" in plan.fallbacks:
            return plan
        pack_tokens = plan.pack_tokens
        if not plan.layout.shares_gpus:
            fitting = divide_card(self.recipe, plan.model, plan.layout, info.free_gib + CONTEXT_GIB).pack_tokens
            pack_tokens = fitting if self.recipe.cluster.trainer_pool else min(pack_tokens, fitting)
        if "fused" not in (info.kernels.get("attention"), info.kernels.get("flash4")):  # See `pack_sizes`.
            pack_tokens = min(pack_tokens, self.recipe.policy.sequence_packing.tokens)
        return plan.with_budget(self.recipe, replace(plan.budget, pack_tokens=pack_tokens))

    def _open_both(self, plan: Plan) -> tuple[Plan, Trainer, Generator | None]:
        policy = self.recipe.policy
        trainer = None
        if self.recipe.cluster.trainer_pool and policy.precision == "auto":
            # This host is not the trainer's, so the generator must wait to hear which precision that one has.
            trainer = self._open_trainer(plan, "auto")
            plan = replace(plan, model=replace(plan.model, precision=trainer.info().precision))
        if not self.recipe.generates:
            return plan, trainer or self._open_trainer(plan, plan.model.precision), None
        servers = launch_servers(policy, plan, self.jobs)
        if not plan.layout.takes_turns:  # The servers load while the trainer does.
            trainer = trainer or self._open_trainer(plan, plan.model.precision)
        self.generator = open_generator(policy, plan, servers, self.loop, self.warn)
        if trainer is None:  # vLLM measures the free memory as it starts, so it has started alone.
            self.loop.run(self.generator.sleep)
            trainer = self._open_trainer(plan, plan.model.precision)
        return plan, trainer, self.generator

    def _open_trainer(self, plan: Plan, precision: str) -> Trainer:
        policy = self.recipe.policy.model_copy(
            update={"precision": precision, "language_model_only": not plan.model.sees_images}
        )
        recipe = self.recipe.model_copy(update={"policy": policy})
        return self.resources.enter_context(closing(start_trainer(recipe, plan.layout, self.jobs, self.total_updates)))

    def _prove_transport(self, engines: Engines, version: int) -> None:
        """Makes the first sync, which vLLM's own checksums judge."""
        plan = engines.plan
        engines.for_training().info()  # A trainer that cannot start is not the transport's fault.
        try:
            engines.sync(version)
        except (RunFailed, RuntimeError, OSError) as error:
            if self.recipe.policy.generation.weight_transport != "auto" or plan.layout.weight_transport == "folder":
                raise
            plainer = replace(plan, layout=replace(plan.layout, weight_transport="folder"))
            raise ProofFailed("weight_transport", f"{plan.layout.weight_transport}: {error}", plainer) from error


def start_trainer(recipe: Recipe, layout: Layout, jobs: Jobs, total_updates: int) -> Trainer:
    """Builds a single rank in this process if it can, and starts any other trainer through torchrun."""
    spec = TrainerSpec.of(recipe, total_updates)
    # A rank that is stuck in native code, as in NCCL, can be ended only if it has a process of its own.
    must_be_stoppable = jobs.cluster.changed("hang_timeout_s") or layout.weight_transport == "nccl"
    if layout.ranks == 1 and not (jobs.cluster.trainer_pool or must_be_stoppable):
        return MegatronTrainer(spec, check=jobs.monitor.check)
    return RemoteTrainer(spec, layout.trainer, jobs)


def _choose_transport(
    recipe: Recipe, plan: Plan, trainer: Trainer, generator: Generator, jobs: Jobs
) -> WeightTransport:
    generation = recipe.policy.generation
    chosen_folder = Path(generation.weights_dir) if generation.weights_dir else None
    if isinstance(generator, VllmGenerator):
        match plan.layout.weight_transport:
            case "ipc":
                return IpcTransport(trainer, generator)
            case "nccl":
                assert isinstance(trainer, RemoteTrainer)
                return NcclTransport(trainer, generator)
            case "patches":
                return PatchTransport(trainer, generator, plan.model, chosen_folder or jobs.folder)
    if isinstance(trainer, MegatronTrainer) and plan.layout.backend == "transformers" and not chosen_folder:
        return DirectTransport(trainer, cast("EmbeddedGenerator", generator))
    if recipe.cluster.on_one_host and not (chosen_folder or generation.vllm_cfg.urls):
        two_versions = 2 * plan.estimate.parameters * plan.model.dtype.itemsize
        chosen_folder = shared_memory_folder(two_versions)
    return FolderTransport(trainer, generator, plan.model, chosen_folder or jobs.folder)
