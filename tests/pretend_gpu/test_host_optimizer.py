"""`optimizer_cpu_offload` on the pretend GPU, against the optimizer on the device."""

from contextlib import closing

import pytest
import torch

from rl_core.model.files import TensorFolder
from rl_core.trainer.megatron import MegatronTrainer
from rl_core.trainer.trial import full_packs
from tests.builders import recipe, trainer_spec
from tests.pretend_gpu.device import on_gpu, pretend_gpu
from tests.trainer.gradients import distance
from tests.trainer.rank_pool import run_on_ranks

pytestmark = pytest.mark.pretend_gpu

MEGATRON = "policy.megatron_cfg"
SETTINGS = (
    "policy.kernels=plain",
    "policy.max_total_sequence_length=16",
    "policy.max_grad_norm=0.01",
    "loss_fn.reference_policy_kl_penalty=0.0",
    f"{MEGATRON}.optimizer={{lr: 0.01, adam_eps: 1.0e-4, adam_beta2: 0.9, weight_decay: 0.1}}",
    f"{MEGATRON}.scheduler={{lr_warmup_iters: 3, lr_warmup_init: 0.002}}",
)
BFLOAT16 = "policy.precision=bfloat16"
SHARDED = f"{MEGATRON}.optimizer.use_distributed_optimizer=true"


def train(job, name, *, on_host, load=None, torchrun=False):
    """Takes two steps and saves, or loads, and takes a third. Returns whether Adam's moments were on the GPU."""
    folder, model, overrides = job
    config = recipe(*SETTINGS, *overrides, f"{MEGATRON}.optimizer.optimizer_cpu_offload={on_host}", model=model)
    with pretend_gpu(), closing(MegatronTrainer(trainer_spec(config), torchrun=torchrun)) as trainer:

        def step(packs):
            trainer.forward_backward(full_packs(trainer.model, 24, packs))
            assert trainer.step().grad_norm > config.policy.max_grad_norm

        if load:
            trainer.load(folder / f"{load}-checkpoint")
        else:
            trainer.publish(folder / "start")
            step(1)
            trainer.offload()
            trainer.restore()
            step(2)
            trainer.save(folder / f"{name}-checkpoint")
        step(3)
        trainer.publish(folder / name)
        return {on_gpu(state["exp_avg"]) for adam in trainer.optimizer.adams for state in adam.state.values()}


RUNS = {
    "device": {"on_host": False},
    "host": {"on_host": True},
    "resumed": {"on_host": True, "load": "host"},
    "moved-to-host": {"on_host": True, "load": "device"},
    "moved-to-device": {"on_host": False, "load": "host"},
}


def train_one(named_job, *, torchrun):
    name, job = named_job
    return train(job, name, torchrun=torchrun, **RUNS[name])


def check(folder, places):
    assert places == {name: {not options["on_host"]} for name, options in RUNS.items()}
    weights = {name: dict(TensorFolder(folder / name)) for name in [*RUNS, "start"]}
    torch.testing.assert_close(weights["resumed"], weights["host"], rtol=0, atol=0)
    changes = {
        name: {key: tensor.float() - weights["start"][key].float() for key, tensor in weights[name].items()}
        for name in RUNS
    }
    assert max(distance(changes[name], changes["device"]) for name in RUNS) < 1e-5


@pytest.mark.parametrize(
    ("model", "overrides"),
    [
        ("builtin:tiny", (BFLOAT16,)),
        pytest.param("builtin:tiny", (), marks=pytest.mark.verify),
        pytest.param("builtin:tiny", (SHARDED,), marks=pytest.mark.verify),
        pytest.param("builtin:tiny-hybrid", (BFLOAT16, SHARDED), marks=pytest.mark.verify),
        pytest.param("builtin:tiny-moe", (BFLOAT16, f"{MEGATRON}.peft.enabled=true"), marks=pytest.mark.verify),
    ],
)
def test_it_gives_the_same_weights_and_resumes_exactly_or_from_the_other_place(tmp_path, model, overrides):
    job = (tmp_path, model, overrides)
    check(tmp_path, {name: train(job, name, **options) for name, options in RUNS.items()})


@pytest.mark.verify
def test_it_does_on_two_ranks_that_divide_the_experts(tmp_path):
    job = (tmp_path, "builtin:tiny-moe", (f"{MEGATRON}.expert_model_parallel_size=2",))
    (tmp_path / "ranks").mkdir()
    outcomes = run_on_ranks(2, {name: (train_one, (name, job)) for name in RUNS}, tmp_path / "ranks")
    check(tmp_path, {name: set().union(*outcomes(name)) for name in RUNS})
