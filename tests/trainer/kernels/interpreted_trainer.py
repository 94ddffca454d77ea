"""The whole trainer on the fused path against transformers. `test_interpreter.py` runs this file."""

import numpy as np
import pytest
import torch

from rl_core.algorithm.updates import Tokens
from tests.builders import local_trainer, random_samples, sample
from tests.random_models import DENSE
from tests.trainer.gradients import assert_same, by_transformers, config_for, distance, on_one_rank, through

FUSED = "policy.kernels=fused"
KERNELS = {"merge_attention"} | {
    f"{name}_{direction}" for name in ("logprobs", "rope") for direction in ("forward", "backward")
}


@pytest.mark.parametrize("architecture", DENSE)
def test_logprobs_and_gradient_equal_transformers(architecture, monkeypatch):
    from rl_core.trainer.kernels import launcher

    config = config_for(FUSED, "policy.generation.temperature=0.7", architecture=architecture)
    launched = set()

    def launch(kernel, *arguments, real=launcher.launch, **constants):
        launched.add(kernel.fn.__name__)
        real(kernel, *arguments, **constants)

    with local_trainer(config) as trainer:
        monkeypatch.setattr(launcher, "launch", launch)
        ours = through(trainer, random_samples(), config)
        assert set(trainer.info().kernels.values()) == {"fused"}
    theirs = by_transformers(random_samples(), config)
    assert launched == KERNELS
    torch.testing.assert_close(ours.logprobs, theirs.logprobs, rtol=0, atol=1e-4)
    assert_same(ours, theirs)


@pytest.mark.parametrize(
    "setting",
    [
        "policy.sequence_packing={share_prompts: false}",
        "policy.sequence_packing={train_mb_tokens: 40}",
        "policy.megatron_cfg.activation_checkpointing=true",
        "loss_fn.reference_policy_kl_penalty=0.1",
    ],
)
def test_layout_cannot_change_the_gradient(setting):
    samples = random_samples(seed=1, groups=2)
    config = config_for(FUSED, setting, architecture="qwen3", size=8)
    assert_same(on_one_rank(samples, config), by_transformers(samples, config))


def test_the_bfloat16_gradient_stays_close():
    exact = by_transformers(random_samples(), config_for(architecture="qwen3")).gradient
    ours = on_one_rank(random_samples(), config_for(FUSED, "policy.precision=bfloat16", architecture="qwen3"))
    assert distance(ours.gradient, exact) < 0.1


def test_packing_does_not_leak_even_nan():
    neighbours = [sample(reply=(8, 9, 10)), sample(reply=(11, 12, 13)), sample(group="b", prompt=(1, 2))]
    with local_trainer(config_for(FUSED, architecture="qwen2")) as trainer:
        before = trainer.score(dict(enumerate(map(Tokens.of, neighbours))))
        trainer.network.embedding.word_embeddings.weight.data[99] = torch.nan
        neighbours[0] = sample(reply=(99, 9, 10))
        after = trainer.score(dict(enumerate(map(Tokens.of, neighbours))))
    assert np.isnan(after[0][1:]).all()
    np.testing.assert_array_equal(np.r_[after[1], after[2]], np.r_[before[1], before[2]])


def test_both_paths_have_the_same_parameters_and_read_each_others_checkpoints(tmp_path):
    config = config_for("policy.megatron_cfg.optimizer.lr=1e-2", architecture="qwen3")
    with local_trainer(config) as trainer:
        through(trainer, random_samples(), config)
        trainer.step()
        trainer.save(tmp_path)
        expected = {name: tensor.clone() for name, tensor in trainer.network.named_parameters()}
    with local_trainer(config_for(FUSED, architecture="qwen3")) as trainer:
        trainer.load(tmp_path)
        actual = dict(trainer.network.named_parameters())
        assert list(actual) == list(expected)
        torch.testing.assert_close(actual, expected, rtol=0, atol=0)
