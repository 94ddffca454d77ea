"""A batch's loss and gradient, from Winnow's trainer and from plain transformers."""

import tempfile
from dataclasses import dataclass, replace
from pathlib import Path

import torch
from transformers import AutoModelForCausalLM

from rl_core.algorithm.loss import PolicyLoss
from rl_core.algorithm.masking import mask_batch
from rl_core.algorithm.updates import plan_updates
from rl_core.model.files import TensorFolder
from rl_core.step.schedule import choose_schedule
from rl_core.step.updates import compute_gradient
from tests.builders import NO_KL, hf_logprobs, local_trainer, recipe
from tests.random_models import random_model
from tests.step.scripted import ScriptedSource, up_to_the_update


@dataclass
class Result:
    loss: float
    logprobs: list
    gradient: dict


def config_for(*overrides, architecture="llama", size=12):
    shape = ["grpo.num_prompts_per_step=1", f"grpo.num_generations_per_prompt={size}"]
    return recipe(*shape, NO_KL, *overrides, model=random_model(architecture))


def published(trainer, gradient=False):
    with tempfile.TemporaryDirectory() as folder:
        trainer.publish(Path(folder), gradient=gradient)
        return {name: tensor.clone() for name, tensor in TensorFolder(Path(folder)).items()}


def score(trainer, samples, config):
    """The stages before the update, as in the loop. Returns the masked batch and the held gradient."""
    schedule = choose_schedule(config, side_by_side=False)
    return up_to_the_update(trainer, ScriptedSource(samples), schedule, config)


def through(trainer, samples, config):
    batch, gradient = score(trainer, samples, config)
    (update,) = plan_updates(batch, len(samples))
    loss = compute_gradient(trainer, update, config, held=gradient).metrics["loss"]
    return Result(loss, [sample.policy_logprobs for sample in batch.samples], published(trainer, gradient=True))


def on_one_rank(samples, config):
    with local_trainer(config) as trainer:
        return through(trainer, samples, config)


def plain_backward(model, samples, config, reference=None):
    """No packing, no sharing, no skipping: every trained row goes forward and backward on its own."""
    temperature = config.policy.generation.temperature
    current = [hf_logprobs(model, s.token_ids, s.positions, temperature) for s in samples]
    fixed = [hf_logprobs(reference or model, s.token_ids, s.positions, temperature).detach().numpy() for s in samples]
    scored = [
        replace(sample, policy_logprobs=now.detach().numpy(), reference_logprobs=then)
        for sample, now, then in zip(samples, current, fixed, strict=True)
    ]
    (update,) = plan_updates(mask_batch(scored, config), len(samples))
    joined = torch.cat([current[row] for row in update.rows])
    loss = PolicyLoss(joined, list(update.rows.values()), update.denominators, config.loss_fn).value
    loss.backward()
    gradient = {name: parameter.grad for name, parameter in model.named_parameters()}
    return Result(loss.item(), [sample.policy_logprobs for sample in scored], gradient)


def by_transformers(samples, config):
    model = AutoModelForCausalLM.from_pretrained(config.policy.model_name, dtype=torch.float32)
    return plain_backward(model, samples, config)


def assert_same(actual, expected, tolerance=1e-5):
    close = {"rtol": 0, "atol": tolerance}
    assert max(tensor.abs().max() for tensor in expected.gradient.values()) > 100 * tolerance
    torch.testing.assert_close(actual.loss, expected.loss, **close)
    torch.testing.assert_close(actual.gradient, expected.gradient, **close)


def distance(actual, expected):
    """The relative L2 distance between two gradients."""
    squares = sum((actual[name].double() - tensor).square().sum() for name, tensor in expected.items())
    return float((squares / sum(tensor.double().square().sum() for tensor in expected.values())).sqrt())
