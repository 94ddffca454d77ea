"""The embedded generator on the pretend GPU, with weights from a trainer there."""

import asyncio

import numpy as np
import pytest
import torch
from transformers import AutoModelForCausalLM

from rl_core.generator.embedded.engine import EmbeddedGenerator
from rl_core.generator.protocol import Request, Stops
from rl_core.model.families import families
from rl_core.model.source import describe_model
from rl_core.trainer.megatron import MegatronTrainer
from tests.builders import hf_logprobs, trainer_spec
from tests.pretend_gpu.device import pretend_gpu
from tests.trainer.gradients import config_for

pytestmark = pytest.mark.pretend_gpu

REQUESTS = [Request(prompt, 2 + seed, 0.7, seed) for seed, prompt in enumerate([(5, 6, 7), (9,) * 20, (5, 6, 7)])]


async def generate(model, trainer):
    generator = EmbeddedGenerator(model, Stops(frozenset()), str)
    for parameter in generator.model.parameters():
        assert parameter.is_cuda
        parameter.zero_()
    await generator.update(1, lambda version: generator.load_tensors(trainer.named_weights()))
    completions = await asyncio.gather(*map(generator.generate, REQUESTS))
    await generator.aclose()
    return completions


@pytest.mark.parametrize(("precision", "tolerance"), [("float32", 1e-4), ("bfloat16", 0.1)])
@pytest.mark.parametrize("family", families())
def test_logprobs_equal_transformers_after_a_weight_sync(family, precision, tolerance):
    config = config_for(f"policy.precision={precision}", "policy.kernels=plain", architecture=family)
    with pretend_gpu():
        trainer = MegatronTrainer(trainer_spec(config))
        try:
            completions = asyncio.run(generate(describe_model(config.policy), trainer))
        finally:
            trainer.close()
    model = AutoModelForCausalLM.from_pretrained(config.policy.model_name, dtype=torch.float32).requires_grad_(False)
    for request, completion in zip(REQUESTS, completions, strict=True):
        ids = [*request.prompt, *completion.token_ids]
        expected = hf_logprobs(model, ids, range(len(request.prompt), len(ids)), request.temperature)
        assert len(completion.token_ids) == request.max_tokens
        np.testing.assert_allclose(completion.logprobs, expected, rtol=0, atol=tolerance)
