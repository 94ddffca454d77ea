"""The embedded generator against transformers' plain forward pass, for every family."""

import asyncio
import shutil
from dataclasses import replace

import numpy as np
import pytest
import torch
from safetensors.torch import load_file, save_file
from transformers import AutoConfig, AutoModelForCausalLM

from rl_core.chat.template import Chat
from rl_core.data.prompts import Prompt
from rl_core.envs.conversation import Conversation, Outcome, SamplingContext
from rl_core.errors import BadInput, RunFailed
from rl_core.generator.embedded import cached, engine
from rl_core.generator.embedded.cached import CachedBatch
from rl_core.generator.embedded.engine import EmbeddedGenerator
from rl_core.generator.embedded.lanes import LaneBatch
from rl_core.generator.protocol import Request, Stops
from rl_core.model.files import TensorFolder
from rl_core.model.source import describe_model
from rl_core.samples.arrays import ROUTED_EXPERTS
from tests.builders import hf_logprobs, recipe
from tests.random_models import ARCHITECTURES, hf_model, random_model

# Prompts of unequal lengths, one of them shorter than a convolution, whose replies finish at different times.
LONG = tuple(range(70))
REPLIES = [(LONG, 6), ((9,), 5), (LONG, 1), ((5, 6, 7), 2), (LONG, 4), ((5, 6, 7), 7)]
REPLIES += [(LONG[:40], 2), ((*LONG[:40], 99), 3), ((*LONG, 3, 4), 3)]  # These branch off the long one.
REQUESTS = [Request(prompt, length, 0.7, seed) for seed, (prompt, length) in enumerate(REPLIES)]


@pytest.fixture(autouse=True)
def prefill_in_several_passes(monkeypatch):
    monkeypatch.setattr(cached, "PREFILL_TOKENS", 100)


def spec_of(folder, *overrides):
    return describe_model(recipe(*overrides, model=folder).policy)


def generator_for(spec):
    return EmbeddedGenerator(spec, Stops(frozenset()), str, returns_routes=bool(spec.experts))


def generate(generator):
    async def work():
        return await asyncio.gather(*map(generator.generate, REQUESTS))

    return asyncio.run(work())


def sync(generator, tensors):
    asyncio.run(generator.update(1, lambda version: generator.load_tensors(tensors.items())))


@pytest.mark.parametrize("architecture", ["qwen3", "qwen3_5_text"])
def test_a_prefix_that_prompts_share_is_read_once(architecture):
    generator = generator_for(spec_of(random_model(architecture)))
    read = []
    embedding = generator.decoder.model.get_input_embeddings()
    embedding.register_forward_hook(lambda _, inputs, __: read.append(inputs[0].numel()))
    generate(generator)
    decoded = sum(length - 1 for _, length in REPLIES)
    # A hybrid does not spend a pass on the 30 tokens that only two of its prompts share.
    assert sum(read) - decoded == 70 + 1 + 3 + 1 + 2 + (30 if architecture == "qwen3_5_text" else 0)


def plain_routes(model, token_ids):
    """The experts that the routers themselves return, for one whole sequence."""
    chosen = []
    routers = [module for module in model.modules() if type(module).__name__.endswith("Router")]
    hooks = [router.register_forward_hook(lambda _, __, output: chosen.append(output[2])) for router in routers]
    model(torch.tensor([token_ids]))
    for hook in hooks:
        hook.remove()
    return torch.stack(chosen, 1).sort().values.numpy().astype(np.int16)


@torch.inference_mode()
def assert_generates_as(generator, model):
    for request, completion in zip(REQUESTS, generate(generator), strict=True):
        ids = [*request.prompt, *completion.token_ids]
        expected = hf_logprobs(model, ids, range(len(request.prompt), len(ids)), request.temperature)
        assert len(completion.token_ids) == request.max_tokens
        np.testing.assert_allclose(completion.logprobs, expected, rtol=0, atol=1e-4)
        if generator.decoder.spec.experts:
            np.testing.assert_array_equal(completion.arrays[ROUTED_EXPERTS], plain_routes(model, ids[:-1]), strict=True)
        else:
            assert not completion.arrays


def copy_with(folder, tensors, tmp_path):
    copy = shutil.copytree(folder, tmp_path / "copy")
    save_file(tensors, copy / "model.safetensors", {"format": "pt"})
    return copy


def disturbed(folder):
    torch.manual_seed(1)
    return {name: tensor + 0.03 * torch.randn_like(tensor) for name, tensor in TensorFolder(folder).items()}


@pytest.mark.parametrize("architecture", ARCHITECTURES)
def test_logprobs_and_routes_equal_transformers_before_and_after_a_weight_sync(architecture, tmp_path):
    folder = random_model(architecture)
    generator = generator_for(spec_of(folder))
    has_plain_attention = not architecture.startswith(
        ("deepseek_v3", "mistral", "ministral", "gemma", "gpt_oss", "glm4_moe_lite")
    )
    assert generator.batch_type is (LaneBatch if has_plain_attention else CachedBatch)
    assert_generates_as(generator, hf_model(folder))
    tensors = disturbed(folder)
    sync(generator, tensors)
    assert_generates_as(generator, hf_model(copy_with(folder, tensors, tmp_path)))


@pytest.mark.parametrize("architecture", ["qwen3_5_moe_text", "nemotron_h"])
def test_transformers_own_cache_is_right_for_recurrent_layers_too(architecture, monkeypatch):
    monkeypatch.setattr(engine, "switch_to_lanes", lambda spec, model: False)
    folder = random_model(architecture)
    assert_generates_as(generator_for(spec_of(folder)), hf_model(folder))


@pytest.mark.parametrize(
    ("model_type", "options"),
    [
        ("mistral", {}),
        ("gemma3_text", {"layer_types": ["full_attention", "sliding_attention"]}),
        ("gpt_oss", {"layer_types": ["full_attention"] * 2, "num_local_experts": 4, "num_experts_per_tok": 2}),
    ],
)
def test_windows_and_sinks_leave_the_fast_path_though_the_layers_are_declared_as_attention(
    model_type, options, tmp_path
):
    shape = {"num_hidden_layers": 2, "hidden_size": 32, "intermediate_size": 32, "vocab_size": 128, "head_dim": 16}
    shape |= {"num_attention_heads": 2, "num_key_value_heads": 1, "sliding_window": 4, "initializer_range": 0.3}
    torch.manual_seed(0)
    model = AutoModelForCausalLM.from_config(AutoConfig.for_model(model_type, **shape, **options)).eval()
    model.save_pretrained(tmp_path)
    llama = spec_of(random_model())

    class DeclaredAsLlama(type(llama)):
        family = llama.family

    repository = replace(llama.repository, folder=tmp_path)
    generator = generator_for(DeclaredAsLlama(**vars(llama) | {"repository": repository, "whole_config": model.config}))
    assert generator.batch_type is CachedBatch
    assert_generates_as(generator, model)


def test_a_sync_takes_stacked_experts_too(tmp_path):
    folder = random_model("qwen3_moe")
    newer = hf_model(copy_with(folder, disturbed(folder), tmp_path))
    generator = generator_for(spec_of(folder))
    sync(generator, newer.state_dict())
    assert_generates_as(generator, newer)


@pytest.mark.parametrize(
    ("left_out", "named"),
    [
        ("model.layers.2.mlp.experts.5.up_proj.weight", "model.layers.2.mlp.experts.gate_up_proj"),
        ("model.layers.1.mlp.gate.e_score_correction_bias",) * 2,
    ],
)
def test_a_sync_that_misses_one_experts_matrix_or_a_buffer_fails(left_out, named):
    folder = random_model("deepseek_v3")
    tensors = dict(TensorFolder(folder))
    del tensors[left_out]
    with pytest.raises(RunFailed, match=f"did not reach all of {named}"):
        sync(generator_for(spec_of(folder)), tensors)


def test_a_tensor_that_would_only_fit_by_broadcasting_is_refused():
    with pytest.raises(RunFailed, match=r"model.norm.weight as \[1\], and not as \[64\]"):
        sync(generator_for(spec_of(random_model())), {"model.norm.weight": torch.ones(1)})


def test_a_checkpoint_that_lacks_a_tensor_is_refused(tmp_path):
    tensors = load_file(random_model() / "model.safetensors")
    del tensors["model.norm.weight"]
    with pytest.raises(BadInput, match=r"lack the tensor model\.norm\.weight"):
        generator_for(spec_of(copy_with(random_model(), tensors, tmp_path)))


@pytest.mark.parametrize(
    ("architecture", "name"), [("qwen3_5_text", "layers.0.linear_attn.A_log"), ("nemotron_h", "layers.0.mixer.A_log")]
)
def test_in_bfloat16_the_decay_rates_are_not_rounded(architecture, name):
    folder = random_model(architecture)
    generator = generator_for(spec_of(folder, "policy.precision=bfloat16"))
    assert torch.equal(generator.decoder.model.model.get_parameter(name), hf_model(folder).model.get_parameter(name))
    assert all(np.isfinite(completion.logprobs).all() for completion in generate(generator))


@pytest.mark.parametrize("architecture", ["qwen3_5_moe_text", "deepseek_v3"])
def test_the_routes_of_several_turns_reach_the_sample(architecture):
    folder = random_model(architecture)
    policy = recipe(model=folder).policy
    spec = describe_model(policy)
    sampler = SamplingContext(generator_for(spec), Chat(policy, spec), 512, max_new_tokens=4, temperature=1.0)
    conversation = Conversation(sampler, Prompt("a", "task", "own", [], [], [], {}), seed=0)

    async def talk():
        conversation.restart([{"role": "user", "content": "Say 1"}], [])
        for _ in range(3):
            await conversation.reply()
            conversation.observe([{"role": "user", "content": "Again"}])

    asyncio.run(talk())
    sample = conversation.to_sample("a", "a", Outcome(1.0))
    input_tokens = sample.token_ids[: sample.turns[2].end - 1].tolist()
    np.testing.assert_array_equal(sample.arrays[ROUTED_EXPERTS], plain_routes(hf_model(folder), input_tokens))
