"""Whole steps of the real trainer under a card's budget, with their syncs, on the pretend GPU."""

from contextlib import closing, contextmanager
from dataclasses import replace

import pytest
import torch

from benchmarks.gpu_plan.memory import FIRST_LAYERS, first_of, gpu_recipes, one_stage
from rl_core.cluster.event_loop import EventLoop
from rl_core.cluster.jobs import Jobs
from rl_core.cluster.layout import Layout, Shares, Slot
from rl_core.errors import RunFailed
from rl_core.generator.vllm.checksums import for_sharding, predict_checksums
from rl_core.model.files import TensorFolder
from rl_core.run.agreement import check_agreement
from rl_core.run.memory import budget as budgets
from rl_core.run.memory.estimate import GIB
from rl_core.run.memory.footprint import trainer_outside_tensors, trainer_parts
from rl_core.run.plan import plan_run
from rl_core.run.starting import open_engines
from rl_core.trainer.megatron import MegatronTrainer
from rl_core.trainer.trial import full_packs
from tests.builders import smoke, trainer_spec
from tests.pretend_gpu.device import pretend_gpu
from tests.pretend_gpu.served import Worker, engines_of, watch_downloads

pytestmark = pytest.mark.pretend_gpu

TINY = ("policy.kernels=plain", "policy.precision=bfloat16", "policy.max_total_sequence_length=32")
ONE_GPU = [Slot(0, (0,))]


def train(engines, update, version):
    trainer = engines.for_training()
    trainer.forward_backward(update)
    trainer.step()
    engines.sync(version)
    engines.for_generation(version)


def test_qwen3_06b_on_an_h100_has_large_packs_and_copies_no_weight_to_the_host():
    with (
        one_stage("qwen3-0.6b", (), None) as (recipe, budget, ranks),
        first_of(ranks),
        pretend_gpu("meta") as gpu,
        closing(MegatronTrainer(trainer_spec(recipe))) as trainer,
        engines_of(trainer, budget.layout) as engines,
    ):
        trainer.try_packs(budget.pack_tokens, budget.layout.shares.trainer_bytes)
        trial_peak = gpu.peak
        downloads = watch_downloads(gpu)
        train(engines, full_packs(trainer.model, budget.pack_tokens, packs=1), version=1)
        assert budget.pack_tokens >= 16384 and budget.layout.weight_transport == "ipc"
        assert engines.generator.calls == {"bucket": 5}
        logprob_bytes = 4 * budget.pack_tokens
        assert logprob_bytes / 2 < sum(downloads) < logprob_bytes + 4096  # The rest is the checksums.
        assert len(engines.generator.checksums) == 226
        assert gpu.peak == pytest.approx(trial_peak, rel=0.01)
        assert gpu.peak < budget.layout.shares.trainer_bytes


@pytest.mark.verify
@pytest.mark.parametrize("name", gpu_recipes())
def test_a_bundled_recipes_peak_stays_within_its_budget(name):
    """A model that is cut to its first layers is held to what the same rules allow those layers."""
    with (
        one_stage(name, (), FIRST_LAYERS.get(name)) as (recipe, budget, ranks),
        first_of(ranks),
        pretend_gpu("meta") as gpu,
        closing(MegatronTrainer(trainer_spec(recipe))) as trainer,
    ):
        layout = replace(budget.layout, trainer=[Slot(0, tuple(range(ranks)))])
        parts = trainer_parts(recipe, trainer.model, layout)
        allowed_gib = sum(parts.values()) - parts.get("sleeping_vllm", 0) - trainer_outside_tensors(layout)
        trainer.try_packs(budget.pack_tokens)
        trainer.step()
        if layout.weight_transport == "ipc":
            with engines_of(trainer, layout) as engines:
                train(engines, full_packs(trainer.model, budget.pack_tokens, packs=1), version=1)
        else:
            trainer.checksums(Worker.wanted_checksums)
    print(f"{name}: a peak of {gpu.peak / GIB:.2f} GiB, and {allowed_gib:.2f} allowed")
    assert 0.8 * allowed_gib < gpu.peak / GIB <= allowed_gib


@pytest.mark.parametrize(("stays", "bytes_moved"), [("state", 0), ("weights", 12), ("nothing", 14)])
def test_only_what_must_move_does_and_the_worker_gets_every_weight(tmp_path, monkeypatch, stays, bytes_moved):
    monkeypatch.setattr("rl_core.weight_sync.ipc.BUCKET_BYTES", 100_000)
    layout = Layout("vllm", ONE_GPU, ONE_GPU, takes_turns=True, shares_gpus=True, shares=Shares(stays=stays))
    served = {}
    with (
        pretend_gpu() as gpu,
        closing(MegatronTrainer(trainer_spec(smoke(*TINY)))) as trainer,
        engines_of(trainer, layout, served.update) as engines,
    ):
        parameters = sum(weight.numel() for weight in trainer.network.parameters())
        update = full_packs(trainer.model, 32, packs=1)
        train(engines, update, version=1)
        downloads = watch_downloads(gpu)
        train(engines, update, version=2)
        assert sum(downloads) / parameters == pytest.approx(bytes_moved, abs=0.05)
        served = {name: tensor.cpu() for name, tensor in served.items()}
        engines.for_training().publish(tmp_path)
    torch.testing.assert_close(served, dict(TensorFolder(tmp_path)), rtol=0, atol=0)
    on_host = predict_checksums(served.items(), trainer.model, Worker.wanted_checksums)
    assert engines.generator.checksums == for_sharding(on_host, *Worker.wanted_checksums.shardings)
    assert engines.generator.calls["bucket"] > 2


@contextmanager
def started(folder, change=lambda plan: plan):
    config = smoke(*TINY, "policy.generation.backend=transformers")
    plan = change(plan_run(config))
    loop = EventLoop()
    jobs = Jobs(folder / "exchange", folder / "logs", config.cluster, loop.monitor)
    with open_engines(config, plan, loop, jobs, total_updates=1) as engines:
        assert check_agreement(engines, config.policy.generation) < 1.1
        yield engines


def test_a_run_takes_the_pack_that_passed_its_trial_and_is_otherwise_unchanged(tmp_path, monkeypatch):
    monkeypatch.setattr(budgets, "LARGEST_PACK_TOKENS", 1024)
    with pretend_gpu(), started(tmp_path) as engines:
        trainer = engines.for_training()
        assert (engines.plan.pack_tokens, trainer.packing.tokens, engines.plan.fallbacks) == (1024, 1024, {})
        assert trainer.optimizer.updates == 0
        assert trainer.step().grad_norm == 0


def test_a_pack_that_does_not_fit_falls_back_and_says_why(tmp_path, monkeypatch):
    monkeypatch.setattr(budgets, "LARGEST_PACK_TOKENS", 2048)

    def with_little_room(plan):
        return replace(plan, layout=replace(plan.layout, shares=Shares(trainer_bytes=2**20)))

    with pretend_gpu(), started(tmp_path, with_little_room) as engines:
        assert engines.plan.pack_tokens == engines.for_training().packing.tokens == 4096
        assert "packs of 2,048 tokens: OutOfMemoryError: CUDA out of memory" in engines.plan.fallbacks["budget"]


def test_if_the_fallback_fails_too_the_error_has_both_causes(tmp_path, monkeypatch):
    monkeypatch.setattr(budgets, "LARGEST_PACK_TOKENS", 2048)
    causes = iter(["no room", "too little"])

    def fail(*_):
        raise RunFailed(next(causes))

    monkeypatch.setattr("rl_core.run.starting.start_trainer", fail)
    expected = pytest.raises(RunFailed, match=r"^too little\nThe first budget had failed too: packs of .*: no room$")
    with pretend_gpu(), expected, started(tmp_path):
        pass


def test_packs_are_sized_for_the_memory_that_other_programs_leave(tmp_path, monkeypatch):
    with pretend_gpu(), monkeypatch.context() as patch:
        patch.setattr(torch.cuda, "mem_get_info", lambda device: (GIB, 79 * GIB))
        assert plan_run(smoke(*TINY, "policy.generation.backend=transformers")).pack_tokens == 4096
        with started(tmp_path) as engines:
            assert (engines.plan.pack_tokens, engines.plan.fallbacks) == (1024, {})
