"""`policy.float32_logits` in both engines, against a float32 output layer on the same hidden states."""

import asyncio
from contextlib import nullcontext

import numpy as np
import pytest
import torch

from rl_core.algorithm.updates import Tokens
from rl_core.generator.embedded.engine import EmbeddedGenerator
from rl_core.generator.protocol import Request, Stops
from rl_core.generator.vllm.command import engine_arguments
from rl_core.model.source import describe_model
from rl_core.run.memory.footprint import layout_on_gpus
from tests.builders import local_trainer, sample
from tests.pretend_gpu.device import pretend_gpu
from tests.trainer.gradients import config_for

DEVICES = [pytest.param(nullcontext, id="cpu"), pytest.param(pretend_gpu, id="gpu", marks=pytest.mark.pretend_gpu)]
PROMPT = (5, 6, 7)


def config_with(setting, architecture="qwen3"):
    return config_for("policy.precision=bfloat16", f"policy.float32_logits={setting}", architecture=architecture)


def keep_outputs(norm):
    outputs = []
    norm.register_forward_hook(lambda _module, _inputs, output: outputs.append(output.flatten(0, -2).cpu()))
    return outputs


def error_of(logprobs, hidden, weight, tokens):
    exact = (hidden.float() @ weight.detach().cpu().float().T).log_softmax(-1)[range(len(tokens)), tokens]
    return np.abs(exact.numpy() - logprobs).max()


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("setting", [True, False])
def test_the_trainers_logits_are_not_rounded(setting, device):
    reply = list(range(8, 20))
    config = config_with(setting)
    with device(), local_trainer(config) as trainer:
        outputs = keep_outputs(trainer.network.decoder.final_norm)
        logprobs = trainer.score({0: Tokens.of(sample(prompt=PROMPT, reply=reply))})[0]
        tensors = dict(trainer.named_weights())
        weight = tensors.get("lm_head.weight", tensors["model.embed_tokens.weight"])
        error = error_of(logprobs, outputs[0][len(PROMPT) - 1 :], weight, reply)
        assert not trainer.info().kernel_fallbacks
    assert error < 1e-5 if setting else error > 1e-4


@pytest.mark.parametrize("architecture", ["qwen3", "deepseek_v3"], ids=["lanes", "cached"])
@pytest.mark.parametrize("setting", [True, False])
def test_nor_are_the_embedded_generators(setting, architecture):
    generator = EmbeddedGenerator(describe_model(config_with(setting, architecture).policy), Stops(frozenset()), str)
    model = generator.decoder.model
    outputs = keep_outputs(model.model.norm)
    completion = asyncio.run(generator.generate(Request(PROMPT, 12, 1.0, 0)))
    hidden = torch.stack([output[-1] for output in outputs])
    error = error_of(completion.logprobs, hidden, model.lm_head.weight, list(completion.token_ids))
    asyncio.run(generator.aclose())
    assert error < 1e-5 if setting else error > 1e-4


def test_vllm_is_asked_for_them_beside_the_familys_own_overrides():
    overrides = {}
    for setting in (True, False):
        config = config_with(setting, "deepseek_v3")
        model = describe_model(config.policy)
        overrides[setting] = engine_arguments(config.policy, model, layout_on_gpus(config, model))["hf_overrides"]
    assert "head_dtype" not in overrides[False]
    assert overrides[True] == overrides[False] | {"head_dtype": "float32"}
