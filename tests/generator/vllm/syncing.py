"""Engines on an attached server, and a proxy that can interfere with it."""

from contextlib import contextmanager
from dataclasses import replace
from functools import partial

import httpx
import numpy as np

from rl_core.algorithm.updates import Tokens
from rl_core.cluster.event_loop import EventLoop
from rl_core.cluster.jobs import Jobs
from rl_core.run.agreement import check_agreement
from rl_core.run.plan import plan_run
from rl_core.run.starting import open_engines
from tests.builders import random_samples, smoke
from tests.generator.vllm.real_vllm import AUTHORIZED, attached
from tests.serving import serving
from tests.trainer.gradients import through

LARGE_UPDATES = "policy={megatron_cfg: {optimizer: {lr: 0.02}}, generation: {stop_token_ids: []}}"
GENERATE = "/inference/v1/generate"


def asked(path, body):
    """Returns the sampling settings of a request for replies, unless it only probes the server. Else it is empty."""
    settings = body["sampling_params"] if path == GENERATE else body if path == "/v1/completions" else {}
    return settings if settings and settings["max_tokens"] > 1 else {}


@contextmanager
def proxy(url, interfere=lambda path, body, forward: forward()):
    """Stands between Winnow and the real server. Yields its address, and the calls that it has seen."""
    calls = []

    def answer(method, path, body):
        def forward():
            response = httpx.request(method, url + path, json=body, headers=AUTHORIZED, timeout=120, verify=False)
            return response.status_code, response.json() if response.content else {}

        calls.append((path, body))
        return interfere(path, body, forward)

    with serving(answer) as address:
        yield address, calls


@contextmanager
def engines_on(url, folder, *overrides, **layout):
    config = smoke(*attached(url), *overrides)
    plan = plan_run(config)
    plan = replace(plan, layout=replace(plan.layout, **layout))
    loop = EventLoop()
    jobs = Jobs(folder / "exchange", folder / "logs", config.cluster, loop.monitor)
    with open_engines(config, plan, loop, jobs, total_updates=10) as engines:
        check_agreement(engines, config.policy.generation)
        yield engines


def update(engines):
    through(engines.for_training(), random_samples(), smoke())
    engines.for_training().step()


def error_on(engines, request, version):
    engines.for_generation(version)
    completion = engines.loop.run(partial(engines.generator.generate, request))
    ids = np.array([*request.prompt, *completion.token_ids])
    scores = engines.for_training().score({0: Tokens(ids, np.arange(len(request.prompt), len(ids)), "a")})
    return np.exp(np.abs(scores[0] - completion.logprobs)).mean()
