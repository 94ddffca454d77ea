"""Measures the controller, streaming and carried groups, on servers that have no model and script their replies."""

import json
import sys
import time
from collections.abc import Iterator, Sequence
from contextlib import closing, contextmanager
from functools import partial
from pathlib import Path
from random import Random
from statistics import fmean, median
from typing import Any

from benchmarks import workloads
from benchmarks.measure import seconds_of
from rl_core.algorithm.masking import mask_batch
from rl_core.cluster.children import Child, ProcessMonitor, answers, free_port
from rl_core.cluster.event_loop import EventLoop
from rl_core.config.loading import load_recipe
from rl_core.config.recipe import Recipe
from rl_core.generator.protocol import Generator
from rl_core.generator.vllm.servers import AttachedServer
from rl_core.rollout.queue import RolloutQueue
from rl_core.run.generator import open_generator
from rl_core.run.preflight import preflight
from rl_core.run.prepared import PreparedData
from rl_core.samples.sample import Samples
from rl_core.step.passes import Passes
from rl_core.step.schedule import choose_schedule
from rl_core.step.updates import train_batch
from rl_core.trainer.protocol import Trainer, TrainerSpec
from tests.generator.vllm.scripted_server import VariedServer, running, varied_reply

_ARBITRARY_REWARD = f"env.bench.function={workloads.__file__}:arbitrary"
_REPLY_TOKENS = 256
_GROUP_SIZE = 16
_ROUNDS = 3
_TAIL_GROUPS = 16
_TAIL_STEPS = 16
_MEDIAN_DELAY_SECONDS = 0.5


def controller_cpu(scratch: Path) -> dict[str, Any]:
    """Times this process's CPU while it collects a step, beside that of parsing the servers' JSON alone."""
    with server_processes(scratch, delay=0) as urls:
        small, large = (_collection_seconds(urls, prompts, scratch) for prompts in (51, 512))
    reply = varied_reply(_GROUP_SIZE, _REPLY_TOKENS)
    parsing = min(seconds_of(lambda: [bool(json.loads(reply)) for _ in range(512)]) for _ in range(_ROUNDS))
    return {"ratio": large / parsing, "seconds": large, "parsing_seconds": parsing, "over_a_tenth": large / small}


def straggler(scratch: Path) -> dict[str, Any]:
    """Times the demo's step with and without streaming, while one of its eight groups takes as long as training."""
    from rl_core.trainer.megatron import MegatronTrainer

    recipe = load_recipe("demo", [_ARBITRARY_REWARD])
    delays: list[float] = []
    with closing(EventLoop()) as loop:
        server = loop.enter(running(VariedServer(delay=lambda body: delays.pop() if delays else 0)))
        queue = open_queue(recipe, [server.url], loop, scratch)
        spec = TrainerSpec(policy=recipe.policy, loss=recipe.loss_fn, total_updates=100)
        with closing(MegatronTrainer(spec)) as trainer:
            steps = iter(range(1, 100))

            def time_step(delay: float, *, streams: bool) -> float:
                delays[:] = [delay]
                return seconds_of(partial(_step, trainer, queue, next(steps), recipe, streams))

            training = min(time_step(0, streams=False) for _ in range(2))
            pairs = [[time_step(training, streams=streams) for streams in (True, False)] for _ in range(_ROUNDS)]
    streamed, waiting = map(median, zip(*pairs, strict=True))
    return {"ratio": streamed / waiting, "seconds": {"training": training, "streamed": streamed, "waiting": waiting}}


def long_tail(scratch: Path) -> dict[str, Any]:
    """Times a whole run's mean step with and without carried groups, when each group's delay is log-normal."""
    seconds = {}
    seeds = {}
    ages = {}
    for name, carried in {"waiting": 0, "carrying": _TAIL_GROUPS}.items():
        seconds[name], seeds[name], ages[name] = _run_with_long_tail(carried, scratch)
    if seeds["waiting"] != seeds["carrying"]:
        sys.exit("The two runs trained on different samples, so their times cannot be compared.")
    return {
        "ratio": seconds["carrying"] / seconds["waiting"],
        "seconds": seconds,
        "mean_age": fmean(ages["carrying"]),
        "max_age": max(ages["carrying"]),
    }


def _run_with_long_tail(carried: int, logs: Path) -> tuple[float, list[int], list[int]]:
    """Returns the mean seconds of a step, and the seeds and ages of the trained samples. A delay follows its seed."""
    from rl_core.trainer.megatron import MegatronTrainer

    def delay(body: dict[str, Any]) -> float:
        return _MEDIAN_DELAY_SECONDS * Random(body["seed"]).lognormvariate(0, 1)

    shape = f"num_prompts_per_step: {_TAIL_GROUPS}, max_num_steps: {_TAIL_STEPS}, carry_over_groups: {carried}"
    correction = "loss_fn.use_importance_sampling_correction=true"
    recipe = load_recipe("smoke", [f"grpo={{{shape}}}", correction, _ARBITRARY_REWARD])
    spec = TrainerSpec(policy=recipe.policy, loss=recipe.loss_fn, total_updates=_TAIL_STEPS)
    seeds = []
    ages = []
    with closing(EventLoop()) as loop, closing(MegatronTrainer(spec)) as trainer:
        urls = [loop.enter(running(VariedServer(delay=delay))).url for _ in range(2)]
        data = PreparedData(recipe, preflight(recipe, loop, logs), loop)
        generator = _synced_generator(data, urls)
        queue = data.rollouts(generator)
        began = time.perf_counter()
        for step in range(1, _TAIL_STEPS + 1):
            samples = _step(trainer, queue, step, recipe, streams=False)
            loop.run(partial(generator.update, step, _no_transfer, in_flight=recipe.grpo.syncs_in_flight))
            seeds += [sample.seed for sample in samples if sample.has_reward]
            ages += [step - 1 - sample.turns[0].weight_version for sample in samples]
        seconds = time.perf_counter() - began
    return seconds / _TAIL_STEPS, sorted(seeds), ages


@contextmanager
def server_processes(logs: Path, delay: float) -> Iterator[list[str]]:
    """Runs two scripted servers in processes of their own, and yields their addresses."""
    ports = [free_port(), free_port()]
    urls = [f"http://127.0.0.1:{port}" for port in ports]
    with closing(ProcessMonitor()) as monitor:
        for port in ports:
            command = [sys.executable, "-m", VariedServer.__module__, str(port), str(delay)]
            monitor.add(Child("A scripted server", command, logs / f"{port}.log", cwd=Path(__file__).parents[1]))
        monitor.wait_for(lambda: all(answers(f"{url}/health") for url in urls), 120, "the scripted servers")
        yield urls


def open_queue(recipe: Recipe, urls: Sequence[str], loop: EventLoop, logs: Path) -> RolloutQueue:
    """Returns the queue of a run whose servers have had a weight sync, so that each reply is vouched for."""
    data = PreparedData(recipe, preflight(recipe, loop, logs), loop)
    return data.rollouts(_synced_generator(data, urls))


def _synced_generator(data: PreparedData, urls: Sequence[str]) -> Generator:
    generator = open_generator(data.recipe.policy, data.plan, list(map(AttachedServer, urls)), data.loop)
    data.loop.run(partial(generator.update, 0, _no_transfer))
    data.loop.run(partial(generator.prove_fast_route, _GROUP_SIZE))
    return generator


async def _no_transfer(version: int) -> Any:
    return lambda sharding: {}


def _collection_seconds(urls: Sequence[str], prompts: int, logs: Path) -> float:
    shape = f"grpo={{num_prompts_per_step: {prompts}, num_generations_per_prompt: {_GROUP_SIZE}}}"
    recipe = load_recipe("demo", [shape, f"policy.generation.max_new_tokens={_REPLY_TOKENS}", _ARBITRARY_REWARD])
    seconds = []
    with closing(EventLoop()) as loop:
        queue = open_queue(recipe, urls, loop, logs)
        for step in range(1, _ROUNDS + 1):
            start = time.process_time()
            samples = queue.draw(step, on_groups=None).samples
            seconds.append(time.process_time() - start)
            if not all(sample.has_reward and sample.length == _REPLY_TOKENS for sample in samples):
                sys.exit("Rollouts failed, so the controller's figures would mean nothing.")
    return median(seconds)


def _step(trainer: Trainer, queue: RolloutQueue, step: int, recipe: Recipe, streams: bool) -> Samples:
    """Runs the stages of the loop from the rollouts to the update, and returns the step's samples."""
    pack_tokens = recipe.policy.sequence_packing.train_mb_tokens
    passes = Passes(lambda: trainer, choose_schedule(recipe, side_by_side=streams, pack_tokens=pack_tokens), recipe)
    samples, gradient = passes.finish(queue.draw(step, passes.while_waiting).samples)
    train_batch(trainer, mask_batch(samples, recipe), gradient, recipe)
    return samples
