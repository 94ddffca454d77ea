"""The embedded generator on the pretend GPU, with one case for each kind of layer."""

import asyncio

import numpy as np
import pytest
import torch
from transformers import AutoModelForCausalLM

from rl_core.generator.embedded.engine import EmbeddedGenerator
from rl_core.generator.protocol import Request, Stops
from rl_core.model.files import TensorFolder
from rl_core.model.source import describe_model
from rl_core.trainer.megatron import MegatronTrainer
from tests.builders import hf_logprobs, recipe, trainer_spec
from tests.pretend_gpu.device import pretend_gpu
from tests.random_models import random_model
from tests.trainer.gradients import config_for

pytestmark = pytest.mark.pretend_gpu

REQUESTS = [Request(prompt, 2 + seed, 0.7, seed) for seed, prompt in enumerate([(5, 6, 7), (9,) * 20, (5, 6, 7)])]


async def generate(config, tensors):
    model = describe_model(config.policy)
    generator = EmbeddedGenerator(model, Stops(frozenset()), str, returns_routes=bool(model.experts))
    for parameter in generator.decoder.model.parameters():
        assert parameter.is_cuda
        parameter.zero_()
    await generator.update(1, lambda version: generator.load_tensors(tensors))
    completions = await asyncio.gather(*map(generator.generate, REQUESTS))
    await generator.aclose()
    return completions


def assert_logprobs_equal_transformers(config, completions, tolerance):
    model = AutoModelForCausalLM.from_pretrained(config.policy.model_name, dtype=torch.float32).requires_grad_(False)
    for request, completion in zip(REQUESTS, completions, strict=True):
        ids = [*request.prompt, *completion.token_ids]
        expected = hf_logprobs(model, ids, range(len(request.prompt), len(ids)), request.temperature)
        assert len(completion.token_ids) == request.max_tokens
        np.testing.assert_allclose(completion.logprobs, expected, rtol=0, atol=tolerance)


@pytest.mark.parametrize(("precision", "tolerance"), [("float32", 1e-4), ("bfloat16", 0.1)])
def test_logprobs_equal_transformers_after_a_weight_sync(precision, tolerance):
    config = config_for(f"policy.precision={precision}", "policy.kernels=plain", architecture="qwen3")
    with pretend_gpu():
        trainer = MegatronTrainer(trainer_spec(config))
        try:
            completions = asyncio.run(generate(config, trainer.named_weights()))
        finally:
            trainer.close()
    assert_logprobs_equal_transformers(config, completions, tolerance)


@pytest.mark.parametrize("architecture", ["qwen3_5_text", "nemotron_h:dense", "deepseek_v3"])
def test_delta_mamba_and_latent_layers_and_experts_decode(architecture):
    config = recipe(model=random_model(architecture))
    with pretend_gpu():
        completions = asyncio.run(generate(config, TensorFolder(random_model(architecture)).items()))
    assert_logprobs_equal_transformers(config, completions, 1e-4)
