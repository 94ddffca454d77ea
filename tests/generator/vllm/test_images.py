"""Real vLLM servers against transformers, on prompts with images."""

import asyncio
from contextlib import closing, contextmanager
from dataclasses import replace

import pytest

from rl_core import BadInput
from rl_core.cluster.event_loop import EventLoop
from tests.builders import smoke
from tests.generator.pictured import Reference, request_for, texts
from tests.generator.vllm.real_vllm import ON_CPU, attached, vllm_server, write_newer_weights
from tests.generator.vllm.test_families import NO_STOPS, Attached
from tests.vision_models import vision_model

pytestmark = [pytest.mark.vllm, pytest.mark.verify]

LONGER = "policy.max_total_sequence_length=1024"


@contextmanager
def served(family, folder, *overrides):
    """Yields a function that attaches a generator to one server."""
    settings = (f"policy.model_name={vision_model(family)}", NO_STOPS, LONGER)
    with vllm_server(smoke(*ON_CPU, *settings, *overrides), folder) as url, closing(EventLoop()) as loop:
        yield lambda *changes: Attached(smoke(*attached(url), *settings, *overrides, *changes), loop, folder)


def assert_generates_as(server, reference):
    """Each group runs after the others, so the server's caches hold prompts with the same tokens by then."""
    for text in texts() * 2:
        requests = [request_for(server.plan.chat, text, seed) for seed in range(2)]

        async def generate_group(requests=requests):
            return await asyncio.gather(*map(server.generator.generate, requests))

        for request, completion in zip(requests, server.loop.run(generate_group), strict=True):
            reference.assert_scores_as(text, request, completion)


@pytest.mark.parametrize("family", ["idefics3", "qwen3_vl", "qwen3_5", "gemma3"])
def test_prompts_with_the_same_tokens_and_other_images_share_no_cache_entry_before_or_after_a_sync(family, tmp_path):
    with served(family, tmp_path, "policy.generation.vllm_kwargs.enable_prefix_caching=true") as attach:
        server = attach()
        assert_generates_as(server, Reference(vision_model(family)))
        newer = write_newer_weights(server.plan.model, tmp_path / "newer")
        server.sync(newer)
        assert_generates_as(server, Reference(vision_model(family), newer))


def test_processor_settings_reach_the_server_and_other_tokens_than_the_trainers_are_refused(tmp_path):
    settings = {"do_image_splitting": False, "max_image_size": {"longest_edge": 16}, "image_seq_len": 1}
    with served("idefics3", tmp_path, f"policy.processor_kwargs={settings}") as attach:
        server = attach()
        assert_generates_as(server, Reference(vision_model("idefics3"), **settings))

        request = request_for(server.plan.chat, texts()[0], max_tokens=12)
        said = server.loop.run(lambda: server.generator.generate(request)).token_ids
        stop = next(text for text in map(server.plan.chat.tokenizer.decode, said[:-1]) if text.isalnum())
        stopping = attach(f"policy.generation.stop_strings=['{stop}']")
        completion = stopping.loop.run(lambda: stopping.generator.generate(request))
        assert completion.finish_reason == "stop" and len(completion.token_ids) < len(said)

        other = attach(
            "policy.processor_kwargs.image_seq_len=4", "policy.processor_kwargs.max_image_size.longest_edge=32"
        )
        with pytest.raises(BadInput, match="vLLM made other tokens"):
            other.loop.run(lambda: other.generator.generate(request_for(other.plan.chat, texts()[0])))

        # The model may write a placeholder itself. The server would put the next image there.
        stray = (server.plan.chat.images.processor.placeholder_id, *request.prompt[1:])
        with pytest.raises(BadInput, match="the model wrote a token that stands for images"):
            server.loop.run(lambda: server.generator.generate(replace(request, prompt=stray)))
