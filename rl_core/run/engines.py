"""A run's trainer and generator: starts them, keeps their weights in step, and lets them take turns on the GPUs."""

import asyncio
import shutil
from contextlib import ExitStack, aclosing, closing
from functools import partial
from pathlib import Path

import numpy as np

from rl_core.algorithm.updates import Tokens
from rl_core.cluster.jobs import Jobs, Launcher
from rl_core.cluster.layout import Layout
from rl_core.config.recipe import Recipe
from rl_core.errors import RunFailed
from rl_core.generator.protocol import Completion, Generator, Request, Stops
from rl_core.generator.vllm.client import VllmGenerator
from rl_core.generator.vllm.servers import await_servers, start_servers
from rl_core.model.source import ModelSpec
from rl_core.run.event_loop import EventLoop
from rl_core.run.plan import Plan
from rl_core.samples.sample import Sample, Turn
from rl_core.store.checkpoints import Checkpoint
from rl_core.system.threads import release_openmp_threads
from rl_core.trainer.megatron import MegatronTrainer
from rl_core.trainer.protocol import Trainer, TrainerSpec
from rl_core.trainer.remote import RemoteTrainer
from rl_core.weight_sync.transports import DirectTransfer, FolderTransfer, WeightTransfer, shared_memory

# Rounding stays far below these, and a tensor in the wrong place goes far above.
_PROBE_LIMITS = {"float32": 1.02, "bfloat16": 1.5}
_PROBE_TOKENS = 16


class Engines:
    generator: Generator

    def __init__(
        self, recipe: Recipe, plan: Plan, loop: EventLoop, folder: Path, launcher: Launcher | None = None
    ) -> None:
        self.recipe, self.plan, self.loop = recipe, plan, loop
        self.jobs = Jobs(folder / "exchange", folder / "logs", recipe.cluster, loop.monitor, launcher)
        self._training = True
        self._stack = ExitStack()
        self._stack.callback(shutil.rmtree, self.jobs.folder, ignore_errors=True)

    def start(self, total_updates: int, checkpoint: Checkpoint | None) -> float:
        """Returns the probe's logprob error, once the generator has the trainer's weights."""
        generation, layout = self.recipe.policy.generation, self.plan.layout
        self.plan.model.weights_folder()  # downloads once, before several processes ask
        urls = generation.vllm_cfg.urls if layout.backend == "vllm" else []
        urls = start_servers(generation, self.plan.model, layout, self.jobs) if layout.servers else urls
        if layout.takes_turns:  # vLLM measures the free memory as it starts, so it must start alone
            self._start_generator(urls)
            self.loop.run(self.generator.sleep)
        trainer = start_trainer(self.recipe, self.plan.model, layout, self.jobs, total_updates)
        self._trainer = self._stack.enter_context(closing(trainer))
        if checkpoint:
            self._trainer.load(checkpoint.trainer)
        if not layout.takes_turns:
            self._start_generator(urls)
        self._transfer = self._stack.enter_context(closing(self._choose_transfer()))
        self.sync(checkpoint.progress.step if checkpoint else 0)
        return self._probe(max(1, len(urls)))

    def for_training(self) -> Trainer:
        if self.plan.layout.takes_turns and not self._training:
            self.loop.run(self.generator.sleep)
            self._trainer.restore()
        self._training = True
        return self._trainer

    def for_generation(self, version: int) -> None:
        release_openmp_threads()
        if self._leave_gpus():
            self.loop.run(self.generator.wake)
        if self.generator.version != version:
            raise RunFailed(
                f"A weight sync was missed: the generator has version {self.generator.version}, not {version}."
            )

    def sync(self, version: int) -> None:
        self.for_training()
        weights = self._transfer.publish(version)
        self._leave_gpus()
        in_flight = self.recipe.grpo.async_grpo.in_flight_weight_updates
        self.loop.run(partial(self.generator.load_weights, weights, in_flight=in_flight))

    def close(self) -> None:
        self._stack.close()

    def _leave_gpus(self) -> bool:
        leaves = self.plan.layout.takes_turns and self._training
        if leaves:
            self._trainer.offload()
        self._training = False
        return leaves

    def _start_generator(self, urls: list[str]) -> None:
        generation, model, chat = self.recipe.policy.generation, self.plan.model, self.plan.chat
        stops = Stops(chat.stop_ids, tuple(generation.stop_strings or ()))
        if urls:
            await_servers(urls, generation, self.jobs)
            self.generator = VllmGenerator(urls, model, stops, generation.vllm_cfg, self.loop.monitor.check)
        else:
            from rl_core.generator.embedded.engine import EmbeddedGenerator  # loads transformers' modelling code

            self.generator = EmbeddedGenerator(model, stops, chat.decode)
        self.loop.enter(aclosing(self.generator))

    def _choose_transfer(self) -> WeightTransfer:
        generation = self.recipe.policy.generation
        if folder := generation.weights_dir:
            return FolderTransfer(self._trainer, self.plan.model, Path(folder))
        if isinstance(self._trainer, MegatronTrainer) and self.plan.layout.backend == "transformers":
            return DirectTransfer(self._trainer)
        local = self.recipe.cluster.on_one_host and not generation.vllm_cfg.urls
        memory = shared_memory(self.plan.estimate.weight_transfer_gib * 2**30) if local else None
        return FolderTransfer(self._trainer, self.plan.model, memory or self.jobs.folder)

    def _probe(self, servers: int) -> float:
        """Both engines score the same tokens. That shows the weight mapping and the logprob settings to be right."""
        model, chat, temperature = self.plan.model, self.plan.chat, self.recipe.policy.generation.temperature
        (ids,) = chat.encode(["One, two, three, and after that come"])
        prompt = tuple(ids[: max(1, model.context // 2)])
        size = min(_PROBE_TOKENS, model.context - len(prompt))
        requests = [Request(prompt, size, temperature, seed, seed % servers) for seed in range(2 * servers)]

        async def generate() -> list[Completion]:
            return await asyncio.gather(*map(self.generator.generate, requests))

        samples = [_as_sample(prompt, completion) for completion in self.loop.run(generate)]
        scores = self.for_training().score({row: Tokens.of(sample) for row, sample in enumerate(samples)})
        error = float(
            np.max([np.exp(np.abs(s.generation_logprobs - scores[row])).mean() for row, s in enumerate(samples)])
        )
        if not error <= (limit := _PROBE_LIMITS[model.precision] ** max(1, 1 / temperature)):
            raise RunFailed(
                f"Generator and trainer disagree on the same weights: the logprob error is {error:.3g}, and "
                f"{limit:.3g} is allowed. A vLLM server needs --logprobs-mode processed_logprobs, the recipe's "
                "model and its precision."
            )
        return error


def start_trainer(recipe: Recipe, model: ModelSpec, layout: Layout, jobs: Jobs, total_updates: int) -> Trainer:
    policy = recipe.policy.model_copy(update={"precision": model.precision})  # on another host, `auto` could differ
    spec = TrainerSpec(policy=policy, loss=recipe.loss_fn, total_updates=total_updates)
    if layout.ranks == 1 and not jobs.cluster.trainer_pool:
        return MegatronTrainer(spec, check=jobs.monitor.check)
    return RemoteTrainer(spec, layout.trainer, jobs)


def _as_sample(prompt: tuple[int, ...], completion: Completion) -> Sample:
    ids = np.array([*prompt, *completion.token_ids])
    return Sample("probe", "probe", ids, (Turn(len(prompt), len(ids)),), np.array(completion.logprobs), reward=0)
