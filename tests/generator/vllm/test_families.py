"""Real vLLM servers of mixtures and hybrids: their logprobs, their routes, and their weight sync."""

import asyncio
from contextlib import closing, contextmanager
from dataclasses import replace
from functools import partial

import httpx
import numpy as np
import pytest
import torch

from rl_core import RunFailed
from rl_core.algorithm.truncation import Truncation
from rl_core.cluster.event_loop import EventLoop
from rl_core.cluster.jobs import Jobs
from rl_core.data.prompts import Prompt
from rl_core.envs.conversation import Conversation, Outcome, SamplingContext
from rl_core.envs.endpoint.server import TICKET, Endpoint
from rl_core.generator.protocol import Request
from rl_core.model.files import TensorFolder
from rl_core.run.generator import launch_servers, open_generator
from rl_core.run.plan import plan_run
from rl_core.samples.arrays import KEPT_TOKENS, ROUTED_EXPERTS
from tests.builders import hf_logprobs, smoke
from tests.generator.embedded.test_families import plain_routes
from tests.generator.vllm.real_vllm import ON_CPU, attached, checksums_of, vllm_server, write_newer_weights
from tests.generator.vllm.syncing import GENERATE, LARGE_UPDATES, proxy
from tests.random_models import hf_model, random_model
from tests.running import logged, reward

pytestmark = pytest.mark.vllm

REPLAY = "policy.router_replay.enabled=true"
NO_STOPS = "policy.generation.stop_token_ids=[]"
NO_WAITING = "policy.generation.vllm_cfg.outage_timeout_s=0"
# The long prompt comes twice, so that the prefix cache supplies its routes and its recurrent state.
PROMPTS = [tuple(range(3, 253)) + tuple(range(50)), (7, 8, 9), (5,)]
REQUESTS = [Request(prompt, 6, 0.8, seed) for seed, prompt in enumerate(PROMPTS)]


def settings_of(architecture):
    changes = {"swiglu_limit": 7.0} if architecture == "gpt_oss" else {}  # vLLM does not read that from the config.
    if architecture == "glm4_moe_lite":  # vLLM applies it to the latents' norms too, and transformers does not.
        changes = {"rms_norm_eps": 1e-6}
    return f"policy.model_name={random_model(architecture, **changes)}", "policy.precision=float32"


@pytest.fixture(scope="module")
def settings():
    """The model is both a mixture and a hybrid, and is nested beside a vision tower."""
    return *settings_of("qwen3_5_moe"), REPLAY


@pytest.fixture(scope="module")
def url(settings, tmp_path_factory):
    with vllm_server(smoke(*ON_CPU, *settings), tmp_path_factory.mktemp("vllm")) as url:
        yield url


class Attached:
    """A generator on a running server, with no trainer."""

    def __init__(self, config, loop, folder):
        self.plan = plan_run(config)
        self.loop = loop
        jobs = Jobs(folder, folder, config.cluster, loop.monitor)
        self.generator = open_generator(config.policy, self.plan, launch_servers(config.policy, self.plan, jobs), loop)

    def sync(self, folder, claimed=None):
        async def transfer(version):
            await self.generator.load_folder(folder)
            shardings = self.generator.wanted_checksums.shardings
            return checksums_of(TensorFolder(claimed or folder), self.plan.model, *shardings)

        self.loop.run(partial(self.generator.update, 1, transfer))

    async def generate_twice(self):
        first = await asyncio.gather(*map(self.generator.generate, REQUESTS))
        return [*first, *await asyncio.gather(*map(self.generator.generate, REQUESTS))]

    @torch.inference_mode()
    def assert_generates_as(self, model):
        for request, completion in zip(REQUESTS * 2, self.loop.run(self.generate_twice), strict=True):
            ids = [*request.prompt, *completion.token_ids]
            expected = hf_logprobs(model, ids, range(len(request.prompt), len(ids)), request.temperature)
            np.testing.assert_allclose(completion.logprobs, expected, rtol=0, atol=1e-4)
            if self.plan.replays_routes:
                routes = plain_routes(model, ids[:-1])
                np.testing.assert_array_equal(completion.arrays[ROUTED_EXPERTS], routes, strict=True)


@contextmanager
def attach(url, folder, *overrides):
    with closing(EventLoop()) as loop:
        yield Attached(smoke(*attached(url), NO_STOPS, NO_WAITING, *overrides), loop, folder)


def assert_serves_and_takes_new_weights(url, folder, *overrides):
    with attach(url, folder, *overrides) as server:
        source = server.plan.model.folder
        if server.plan.model.family.serving.reloads_stacked_experts:
            server.sync(source)
        server.assert_generates_as(hf_model(source))
        server.loop.run(partial(server.generator.prove_fast_route, 2))
        assert server.generator.choices["route"] == GENERATE
        server.assert_generates_as(hf_model(source))
        newer = write_newer_weights(server.plan.model, folder / "newer")
        server.sync(newer)
        server.assert_generates_as(hf_model(write_newer_weights(server.plan.model, folder / "plain", for_vllm=False)))
        with pytest.raises(RunFailed, match="other checksums"):
            server.sync(newer, claimed=source)


def test_logprobs_and_routes_equal_transformers_before_and_after_a_sync(url, settings, tmp_path):
    assert_serves_and_takes_new_weights(url, tmp_path, *settings)


def test_both_routes_give_the_same_tokens_logprobs_routes_and_kept_sets(url, settings, tmp_path):
    requests = [
        replace(request, truncation=truncation, reports_kept_tokens=True, known_inputs=known_inputs)
        for request, known_inputs in zip(REQUESTS, (200, 0, 0), strict=True)
        for truncation in (Truncation(top_k=3), Truncation(top_p=0.05), Truncation(top_k=30))
    ]
    with attach(url, tmp_path, *settings) as server:
        as_text = [server.loop.run(partial(server.generator.generate, request)) for request in requests]
        server.loop.run(partial(server.generator.prove_fast_route, 8))
        assert server.generator.choices["route"] == GENERATE
        as_tokens = [server.loop.run(partial(server.generator.generate, request)) for request in requests]
    for request, text, tokens in zip(requests, as_text, as_tokens, strict=True):
        assert (text.token_ids, text.finish_reason) == (tokens.token_ids, tokens.finish_reason)
        np.testing.assert_allclose(tokens.logprobs, text.logprobs, rtol=0, atol=1e-4)
        np.testing.assert_array_equal(tokens.arrays[ROUTED_EXPERTS], text.arrays[ROUTED_EXPERTS], strict=True)
        np.testing.assert_array_equal(np.sort(tokens.arrays[KEPT_TOKENS]), np.sort(text.arrays[KEPT_TOKENS]))
        assert len(tokens.arrays[ROUTED_EXPERTS]) == len(request.prompt) + 5 - request.known_inputs


def test_a_group_that_the_token_route_refuses_stays_on_the_text_route(url, settings, tmp_path):
    with attach(url, tmp_path, *settings) as server:
        server.loop.run(partial(server.generator.prove_fast_route, 65))
        assert server.generator.choices["route"] == "/v1/completions"
        assert "max_num_seqs (64)" in server.generator.fallbacks["route"]


def test_an_attached_server_that_refuses_five_stop_strings_is_told_its_variable(url, settings, tmp_path):
    with (
        attach(url, tmp_path, *settings, "policy.generation.stop_strings=[a, b, c, d, e]") as server,
        pytest.raises(RunFailed, match="VLLM_MAX_STOP_STRINGS"),
    ):
        server.loop.run(partial(server.generator.generate, REQUESTS[1]))


def test_the_flow_trains_on_the_servers_routes(train, url, settings):
    run = train(
        *attached(url),
        *settings,
        "policy.generation.weight_transport=ipc",
        LARGE_UPDATES,
        reward("by_length"),
        "grpo.num_prompts_per_step=2",
    )
    errors = [error for _, error in logged(run, "train/token_mult_prob_error")]
    assert len(errors) == 2 and max(errors) < 1.001 and not run.manifest.fallbacks
    assert [share for _, share in logged(run, "train/moe/rerouted_share")] == [0, 0]


def test_the_routes_of_each_turn_reach_the_sample_through_the_gym_endpoint(url, settings, tmp_path):
    async def converse():
        endpoint = Endpoint()
        client = httpx.AsyncClient(timeout=120, verify=False)
        async with endpoint.serving(), client as agent, endpoint.expecting(conversation) as rollout:
            messages = []
            for text in ("Hi", "More", "Again"):
                messages.append({"role": "user", "content": text})
                body = {"messages": messages, "metadata": {TICKET: rollout.key}}
                reply = await agent.post(f"{endpoint.url}/chat/completions", json=body)
                messages.append(reply.json()["choices"][0]["message"])

    with attach(url, tmp_path, *settings) as server:
        server.sync(server.plan.model.folder)
        sampler = SamplingContext(server.generator, server.plan.chat, 512, max_new_tokens=4, temperature=1.0)
        conversation = Conversation(sampler, Prompt("a", "task", "nemo_gym", [], [], [], {}), seed=0)
        server.loop.run(converse)
    sample = conversation.to_sample("a", "a", Outcome())
    expected = plain_routes(hf_model(server.plan.model.folder), sample.token_ids[:-1].tolist())
    assert len(sample.turns) == 3
    np.testing.assert_array_equal(sample.arrays[ROUTED_EXPERTS], expected, strict=True)


def test_a_server_that_returns_no_routes_is_told_which_flag_it_lacks(url, settings, tmp_path):
    def without_routes(path, body, forward):
        status, reply = forward()
        if path == "/v1/completions":
            reply["choices"][0]["routed_experts"] = None
        return status, reply

    with (
        proxy(url, without_routes) as (address, _),
        attach(address, tmp_path, *settings) as server,
        pytest.raises(RunFailed, match="Start the server with --enable-return-routed-experts"),
    ):
        server.loop.run(partial(server.generator.generate, REQUESTS[1]))


@pytest.mark.verify
@pytest.mark.parametrize(
    ("architecture", "replays"),
    [
        ("qwen3_moe", True),
        ("qwen3_5", False),
        ("qwen3_5_moe_text", True),
        ("nemotron_h", False),  # vLLM's Mamba scan for the CPU cannot fill the prefix cache, which routes need.
        ("granitemoe", True),
        ("mistral", False),
        ("ministral", False),
        ("gemma3", False),
        ("glm4_moe", True),
        ("gpt_oss", True),
        ("deepseek_v3", False),  # On a CPU, latent attention turns that cache off too.
        ("glm4_moe_lite", False),
        ("nemotron_h:latent", False),
        ("gemma4", False),
        ("gemma4:experts", True),
    ],
)
def test_the_other_families(architecture, replays, tmp_path):
    settings = *settings_of(architecture), f"policy.router_replay.enabled={replays}"
    caching = f"policy.generation.vllm_kwargs.enable_prefix_caching={replays}"
    with vllm_server(smoke(*ON_CPU, *settings, caching), tmp_path) as url:
        assert_serves_and_takes_new_weights(url, tmp_path, *settings)


@pytest.mark.verify
def test_a_server_on_two_nodes_divides_the_experts(settings, tmp_path):
    two_nodes = "cluster={num_nodes: 2, launcher: [env]}", "policy.generation.vllm_cfg.tensor_parallel_size=2"
    whole_experts = "policy.generation.vllm_cfg.expert_parallel_size=2"
    with vllm_server(smoke(*ON_CPU, *settings, *two_nodes, whole_experts), tmp_path) as url:
        assert "headless" in (tmp_path / "vllm-0-node-1.log").read_text()
        assert_serves_and_takes_new_weights(url, tmp_path, *settings, whole_experts)
        with attach(url, tmp_path, *settings) as server, pytest.raises(RunFailed, match="Only experts differ"):
            server.sync(server.plan.model.folder)
