"""One case of the family test: what every rank does, and what transformers says should come of it."""

import copy
from contextlib import closing
from dataclasses import dataclass, replace
from functools import cache
from pathlib import Path

import numpy as np
import pytest
import torch

from rl_core.algorithm.masking import mask_batch
from rl_core.algorithm.updates import Update, plan_updates
from rl_core.model.files import TensorFolder
from rl_core.trainer.megatron import MegatronTrainer
from rl_core.trainer.protocol import TrainerSpec
from tests.builders import sample, trainer_spec
from tests.random_models import hf_model
from tests.trainer.gradients import Result, config_for, plain_backward

TOLERANCE = 1e-4
BUFFERS = ("e_score_correction_bias", "layer_scalar")


def _samples():
    """Prompts are longer than a chunk of the scan, shorter than a filter, and with one reply. Packs are unequal."""
    random = np.random.default_rng(0)
    samples = []
    for group, (length, replies) in enumerate([(70, (9, 67, 2, 1)), (2, (5, 12)), (11, (20,)), (17, (3, 8, 30))]):
        prompt = random.integers(256, size=length)
        for member, reply in enumerate(replies):
            tokens = random.integers(256, size=reply)
            samples.append(sample(random.random(), f"g{group}", prompt, tokens, id=f"{group}-{member}"))
    return samples


SAMPLES = _samples()
SETTINGS = ("policy.generation.temperature=0.7", "policy.sequence_packing.train_mb_tokens=150")


@dataclass(frozen=True)
class Case:
    spec: TrainerSpec
    update: Update
    folder: Path


def family_config(architecture, *overrides):
    return config_for(*SETTINGS, *overrides, architecture=architecture, size=len(SAMPLES))


def case_for(architecture, folder, *overrides):
    update, _ = expected_for(architecture)
    return Case(trainer_spec(family_config(architecture, *overrides)), update, folder)


def run_case(case, *, torchrun=False):
    """Returns this rank's logprobs and the optimizer's step. It publishes the first weights and the gradient."""
    with closing(MegatronTrainer(case.spec, torchrun=torchrun)) as trainer:
        trainer.publish(case.folder / "weights")
        trainer.publish_untrained(case.folder / "weights")
        first = {number: case.update.rows[number].tokens for number in [0]}  # One row leaves other ranks no pack.
        scored = trainer.score(first)
        logprobs = trainer.forward_backward(case.update)
        trainer.publish(case.folder / "gradient", gradient=True)
        return scored, logprobs, trainer.step()


def with_stored_names(model, tensors):
    """Renames and splits tensors that are named like the model's own, as `save_pretrained` would its weights."""
    from transformers.core_model_loading import revert_weight_conversion

    return revert_weight_conversion(copy.copy(model), dict(tensors))


def backward_in_transformers(model, samples, config):
    """Returns the update, and transformers' result with the gradient under the checkpoint's names."""
    result = plain_backward(model, samples, config)
    scored = [replace(one, policy_logprobs=values) for one, values in zip(samples, result.logprobs, strict=True)]
    (update,) = plan_updates(mask_batch(scored, config), len(samples))
    gradient = {name: tensor for name, tensor in result.gradient.items() if tensor is not None}
    return update, Result(result.loss, result.logprobs, with_stored_names(model, gradient))


@cache
def expected_for(architecture):
    config = family_config(architecture)
    return backward_in_transformers(hf_model(config.policy.model_name), SAMPLES, config)


def check_case(case, expected, outcomes):
    """Each tensor's gradient must be right relative to its own largest entry, so that a small one cannot hide."""
    for kind, rows in enumerate([[0], range(len(SAMPLES))]):
        logprobs = {row: values for outcome in outcomes for row, values in outcome[kind].items()}
        for row in rows:
            np.testing.assert_allclose(logprobs[row], expected.logprobs[row], rtol=0, atol=TOLERANCE)

    gradient = dict(TensorFolder(case.folder / "gradient"))
    for name, wanted in expected.gradient.items():
        error = (gradient.pop(name) - wanted).abs().max()
        assert error <= TOLERANCE * min(1, wanted.abs().max()), name
    assert all(name.endswith(BUFFERS) and not tensor.any() for name, tensor in gradient.items())
    norm = torch.stack([tensor.norm() for tensor in expected.gradient.values()]).norm().item()
    assert [step.grad_norm for *_, step in outcomes] == pytest.approx([norm] * len(outcomes), rel=TOLERANCE)

    source = dict(TensorFolder(Path(case.spec.policy.model_name)))
    torch.testing.assert_close(dict(TensorFolder(case.folder / "weights")), source, rtol=0, atol=0)
