import asyncio
import math

import numpy as np
import pytest
import torch
from transformers import AutoModelForCausalLM

from rl_core.generator.embedded.cpu_linear import FewRowsLinear, tune_for_decoding
from rl_core.generator.embedded.engine import EmbeddedGenerator
from rl_core.generator.embedded.sampling import sample_tokens
from rl_core.generator.protocol import Request, Stops
from rl_core.model.source import describe_model
from rl_core.trainer.logprobs import token_logprobs
from tests.builders import hf_logprobs, recipe
from tests.random_models import DENSE, random_model

PROMPTS = [(5, 6, 7), (9,) * 20, (5, 6, 7), (1, 2)]


def generate(requests, architecture="llama", stops=(), strings=(), weights=None):
    async def work():
        model = describe_model(recipe(model=random_model(architecture)).policy)
        generator = EmbeddedGenerator(
            model, Stops(frozenset(stops), strings), lambda ids: "".join(f"<{n}>" for n in ids)
        )
        if weights:
            await generator.update(4, lambda version: generator.load_tensors(weights))
        completions = await asyncio.gather(*map(generator.generate, requests))
        await generator.aclose()
        return completions

    return asyncio.run(work())


def assert_logprobs_are_the_models(model, request, completion):
    ids = [*request.prompt, *completion.token_ids]
    expected = hf_logprobs(model, ids, range(len(request.prompt), len(ids)), request.temperature)
    np.testing.assert_allclose(completion.logprobs, expected.detach(), atol=1e-4)


@pytest.mark.parametrize("architecture", DENSE)
def test_logprobs_equal_transformers_while_rows_finish_at_different_times(architecture):
    requests = [Request(prompt, 4 + 3 * seed, 0.7, seed) for seed, prompt in enumerate(PROMPTS)]
    model = AutoModelForCausalLM.from_pretrained(random_model(architecture))
    for request, completion in zip(requests, generate(requests, architecture), strict=True):
        assert (len(completion.token_ids), completion.finish_reason) == (request.max_tokens, "length")
        assert_logprobs_are_the_models(model, request, completion)


def test_a_sample_depends_on_its_seed_and_not_on_its_batch():
    requests = [Request(prompt, 8, 1.0, seed) for seed, prompt in enumerate(PROMPTS)]
    together = [completion.token_ids for completion in generate(requests)]
    assert together[0] != together[2] and generate(requests[2:3])[0].token_ids == together[2]


def test_any_stop_token_or_string_ends_a_reply_even_at_the_cap_and_is_kept():
    request = Request((5, 6, 7), 3, 1.0, seed=0)
    ids = generate([request])[0].token_ids
    (by_token,), (by_string,) = generate([request], stops=[999, ids[2]]), generate([request], strings=(f"<{ids[1]}>",))
    assert (by_token.token_ids, by_token.finish_reason) == (ids, "stop")
    assert (by_string.token_ids, by_string.finish_reason) == (ids[:2], "stop")


def test_new_weights_and_their_version_reach_the_samples():
    model, request = AutoModelForCausalLM.from_pretrained(random_model()), Request((5, 6, 7), 6, 1.0, 0)
    model.model.norm.weight.data *= 3
    (completion,) = generate([request], weights=[(name, p.data) for name, p in model.named_parameters()])
    assert completion.weight_version == 4
    assert_logprobs_are_the_models(model, request, completion)


def test_both_engines_apply_the_temperature():
    class Alone:
        size, rank = staticmethod(lambda: 1), staticmethod(lambda: 0)

    logits = torch.tensor([[2.0, 0.0]])
    token, sampled = sample_tokens(logits, torch.tensor([0.5]), torch.zeros(1, 2))
    trained = token_logprobs(logits, torch.eye(2), token, 0.5, Alone)
    assert [token.item(), sampled.item(), trained.item()] == pytest.approx([0, -0.01815, -0.01815], abs=1e-5)


def test_tokens_are_drawn_with_their_probabilities():
    probabilities, draws = torch.tensor([0.5, 0.0, 0.3, 0.05, 0.15]), 40_000
    chances = torch.rand(draws, 2, generator=torch.Generator().manual_seed(0), dtype=torch.float64)
    tokens, _ = sample_tokens(probabilities.log().repeat(draws, 1), torch.ones(draws), chances)
    torch.testing.assert_close(tokens.bincount() / draws, probabilities, rtol=0, atol=2 / math.sqrt(draws))


@pytest.mark.parametrize("shape", [(1, 5), (7,), (2, 20), (300,)])
def test_products_by_blocks_equal_whole_ones(shape):
    torch.manual_seed(0)
    layers = torch.nn.Sequential(torch.nn.Linear(8, 192), torch.nn.Linear(192, 64, bias=False), torch.nn.Linear(64, 7))
    rows = torch.randn(*shape, 8)
    expected = layers(rows)
    tune_for_decoding(layers)
    assert [type(layer) is FewRowsLinear for layer in layers] == [True, True, False]
    torch.testing.assert_close(layers(rows), expected)
