"""A run's trainer and generator together: their weight sync, and their turns on shared GPUs."""

import asyncio
from functools import partial

from rl_core.cluster.event_loop import EventLoop
from rl_core.errors import RunFailed
from rl_core.generator.protocol import Checksums, Generator
from rl_core.run.plan import Plan
from rl_core.step.schedule import Schedule
from rl_core.system.threads import release_openmp_threads
from rl_core.trainer.protocol import Trainer
from rl_core.weight_sync.transports import WeightTransport


class Engines:
    """A trainer and a generator that are running. If they take turns, each makes room on the GPUs for the other.

    A run on stored samples has the trainer alone, and nothing to sync.
    """

    def __init__(
        self,
        plan: Plan,
        schedule: Schedule,
        loop: EventLoop,
        trainer: Trainer,
        generator: Generator | None,
        transport: WeightTransport | None,
    ) -> None:
        self.plan = plan
        self.schedule = schedule
        self.loop = loop
        self._generator = generator
        self._trainer = trainer
        self._transport = transport
        self._trainer_is_offloaded = False

    @property
    def generator(self) -> Generator:
        assert self._generator, "A run on stored samples has no generator."
        return self._generator

    def for_training(self) -> Trainer:
        """Returns the trainer, after giving it the GPUs."""
        if self._trainer_is_offloaded:
            self.loop.run(self.generator.sleep)
            self._trainer.restore()
            self._trainer_is_offloaded = False
        return self._trainer

    def for_generation(self, version: int) -> None:
        """Gives the generator the GPUs, and checks that it has this version of the weights."""
        if self._generator is None:
            return
        release_openmp_threads()
        if self.plan.layout.takes_turns and not self._trainer_is_offloaded:
            self._offload_trainer()
            self.loop.run(self.generator.wake)
        if self.generator.version != version:
            raise RunFailed(
                f"A weight sync was missed: the generator has version {self.generator.version}, not {version}."
            )

    def sync(self, version: int, *, in_flight: bool = False) -> None:
        """Gives the generator the trainer's weights. With `in_flight`, running requests do not finish first."""
        if self._transport is None:
            return
        self.for_training()
        self._transport.prepare(version)
        if self.plan.layout.takes_turns:
            self._offload_trainer(keep_weights=self._transport.reads_trainer_gpus)
        self.loop.run(partial(self.generator.update, version, self._transfer, in_flight=in_flight))

    def catch_up(self) -> None:
        """Repeats the last sync if a server waits for one. Call it while waiting for rollouts."""
        if self._generator and self._generator.awaits_sync:
            self.sync(self.generator.version, in_flight=True)

    async def _transfer(self, version: int) -> Checksums | None:
        assert self._transport
        checksums = await self._transport.transfer(version)
        if self.plan.layout.takes_turns and self._transport.reads_trainer_gpus:
            await asyncio.to_thread(self._offload_trainer)  # vLLM is about to wake its cache.
        return checksums

    def _offload_trainer(self, *, keep_weights: bool = False) -> None:
        stays = self.plan.layout.shares.stays
        self._trainer.offload(keep_weights=keep_weights or stays != "nothing", keep_state=stays == "state")
        self._trainer_is_offloaded = True
