"""The real vLLM under a GPU's budget. The plan is told of a card, and the engines then use main memory instead."""

from contextlib import contextmanager
from dataclasses import replace

import pytest
import torch

from rl_core.cluster.event_loop import EventLoop
from rl_core.cluster.jobs import Jobs
from rl_core.generator.vllm.client import VllmGenerator
from rl_core.run.agreement import check_agreement
from rl_core.run.memory import budget
from rl_core.run.plan import plan_run
from rl_core.run.starting import open_engines
from rl_core.trainer.megatron import MegatronTrainer
from tests.builders import random_samples, smoke
from tests.generator.vllm.real_vllm import ON_CPU
from tests.trainer.gradients import through

pytestmark = [pytest.mark.vllm, pytest.mark.verify]

AUTOMATIC = (
    "~policy.generation.vllm_kwargs.kv_cache_memory_bytes",
    "policy.generation.vllm_cfg.gpu_memory_utilization=auto",
)


@pytest.fixture
def moves(monkeypatch):
    """Lists the sleeps and the offloads."""
    calls = []

    def note(owner, name):
        real = getattr(owner, name)
        monkeypatch.setattr(owner, name, lambda *args, **kwargs: calls.append(name) or real(*args, **kwargs))

    note(VllmGenerator, "sleep")
    note(MegatronTrainer, "offload")
    monkeypatch.setattr(budget, "_LEAST_CACHE_GIB", 0.125)
    monkeypatch.setattr(budget, "LARGEST_PACK_TOKENS", 2048)
    return calls


@contextmanager
def after_a_step(folder, *settings):
    config = smoke(*ON_CPU, *settings)
    plan = replace(plan_run(config), gpu_gib=79).budgeted(config)
    loop = EventLoop()
    jobs = Jobs(folder / "exchange", folder / "logs", config.cluster, loop.monitor)
    with open_engines(config, plan, loop, jobs, total_updates=10) as engines:
        through(engines.for_training(), random_samples(), smoke())
        engines.for_training().step()
        engines.sync(1)
        engines.for_generation(1)
        assert check_agreement(engines, config.policy.generation) < 1.001
        yield engines


def test_engines_that_both_fit_never_move_and_vllm_takes_the_budgets_cache(tmp_path, moves):
    with after_a_step(tmp_path, *AUTOMATIC, "cluster.hang_timeout_s=1000") as engines:
        plan = engines.plan
    assert (plan.layout.takes_turns, plan.pack_tokens, plan.fallbacks, moves) == (False, 2048, {}, [])
    assert f"'kv_cache_memory_bytes': {plan.layout.shares.cache_bytes}" in (tmp_path / "logs/vllm-0.log").read_text()


def test_a_failed_trial_starts_both_engines_again_to_take_turns(tmp_path, moves, monkeypatch):
    def run_out(*_):
        raise torch.OutOfMemoryError("planted")

    monkeypatch.setattr(MegatronTrainer, "try_packs", run_out)
    with after_a_step(tmp_path) as engines:
        plan = engines.plan
    assert (plan.layout.takes_turns, plan.pack_tokens, plan.layout.weight_transport) == (True, 4096, "ipc")
    assert plan.fallbacks["budget"].endswith("both engines on the GPU at once: OutOfMemoryError: planted")
    assert {"sleep", "offload"} == set(moves)
