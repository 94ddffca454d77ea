"""Streaming leaves the loss and the gradient as they are."""

from contextlib import closing
from dataclasses import replace

import numpy as np
import pytest
import torch

from rl_core.algorithm.masking import mask_batch
from rl_core.algorithm.updates import plan_updates
from rl_core.model.files import TensorFolder
from rl_core.step.passes import Passes
from rl_core.step.schedule import choose_schedule
from rl_core.step.updates import compute_gradient
from rl_core.trainer.megatron import MegatronTrainer
from tests.builders import local_trainer, random_samples, trainer_spec
from tests.trainer.gradients import Result, assert_same, config_for, published, through
from tests.trainer.rank_pool import run_on_ranks

PARTS = [range(8, 12), range(4), range(4, 8)]
SETTINGS = {
    "default": (),
    "by sample, with a KL": ("loss_fn={token_level_loss: false, reference_policy_kl_penalty: 0.1}",),
    "a gate on logprobs": ("grpo.seq_logprob_error_threshold=20.0", "grpo.exclude_from_baseline=[seq_logprob_error]"),
    "whitened over the step": ("grpo.adv_estimator.name=reinforce_plus_plus",),
}


def samples():
    """One is flagged, one disagrees with the trainer, and the second group has no advantage."""
    made = random_samples()
    made[1] = replace(made[1], flagged=True)
    made[9] = replace(made[9], generation_logprobs=made[9].generation_logprobs - 9)
    made[4:8] = [replace(one, reward=1.0) for one in made[4:8]]
    return made


def stream(trainer, config):
    passes = Passes(lambda: trainer, choose_schedule(config, side_by_side=True), config)
    for part in PARTS:
        passes.while_waiting([samples()[row] for row in part])
    return passes.finish(samples())


@pytest.mark.parametrize("name", SETTINGS)
@pytest.mark.parametrize("architecture", ["qwen3", "qwen3_5_moe_text"])
def test_on_one_rank(architecture, name, monkeypatch):
    config = config_for(*SETTINGS[name], architecture=architecture)
    with local_trainer(config) as trainer:
        expected = through(trainer, samples(), config)
        scored, gradient = stream(trainer, config)
        if name != "whitened over the step":
            monkeypatch.delattr(MegatronTrainer, "forward_backward")  # No pass may be left to do.
        (update,) = plan_updates(mask_batch(scored, config), len(scored))
        loss = compute_gradient(trainer, update, config, held=gradient).metrics["loss"]
        logprobs = [one.policy_logprobs for one in scored]
        assert_same(Result(loss, logprobs, published(trainer, gradient=True)), expected)
    np.testing.assert_allclose(np.concatenate(logprobs), np.concatenate(expected.logprobs), atol=1e-5)


def in_parts_and_whole(case, *, torchrun):
    """Megatron sums the first update after its backward pass and later ones during it, so both are streamed."""
    config, folder = case
    (update,) = plan_updates(mask_batch(samples(), config), 12)
    parts = [{row: update.rows[row] for row in part if row in update.rows} for part in PARTS]
    with closing(MegatronTrainer(trainer_spec(config), torchrun=torchrun)) as trainer:
        for name in ("first", "second"):
            for part in parts:
                trainer.add_gradient(replace(update, rows=part), is_first=part is parts[0])
            trainer.finish_gradient(0.5)
            trainer.publish(folder / name, gradient=True)
        trainer.forward_backward(update)
        trainer.publish(folder / "whole", gradient=True)


@pytest.mark.slow
def test_on_two_ranks(tmp_path_factory):
    layouts = ["optimizer.use_distributed_optimizer=true", "pipeline_model_parallel_size=2"]
    layouts += ["tensor_model_parallel_size=2", "expert_model_parallel_size=2"]
    cases = {
        layout: (
            config_for(f"policy.megatron_cfg.{layout}", architecture="granitemoe"),
            tmp_path_factory.mktemp("case"),
        )
        for layout in layouts
    }
    jobs = {layout: (in_parts_and_whole, case) for layout, case in cases.items()}
    results = run_on_ranks(2, jobs, tmp_path_factory.mktemp("ranks"))
    for layout, (_, folder) in cases.items():
        results(layout)
        halved = {name: tensor / 2 for name, tensor in TensorFolder(folder / "whole").items()}
        for name in ("first", "second"):
            torch.testing.assert_close(dict(TensorFolder(folder / name)), halved, rtol=1e-4, atol=1e-7)
