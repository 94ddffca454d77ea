"""Real vLLM servers against transformers, on prompts with images."""

import asyncio
import json
import shutil
from contextlib import closing, contextmanager
from dataclasses import replace

import pytest

from rl_core import BadInput
from rl_core.cluster.event_loop import EventLoop
from rl_core.run.plan import plan_run
from tests.builders import smoke
from tests.generator.pictured import Reference, request_for, texts
from tests.generator.vllm.real_vllm import ON_CPU, attached, vllm_server, write_newer_weights
from tests.generator.vllm.test_families import NO_STOPS, NO_WAITING, Attached
from tests.vision_models import vision_model

LONGER = "policy.max_total_sequence_length=1024"


@contextmanager
def served(model, folder, *overrides):
    """Yields a function that attaches a generator to one server."""
    settings = (f"policy.model_name={model}", NO_STOPS, LONGER, NO_WAITING)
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


@pytest.mark.vllm
@pytest.mark.verify
@pytest.mark.parametrize("family", ["idefics3", "qwen3_vl", "qwen3_5"])
def test_prompts_with_the_same_tokens_and_other_images_share_no_cache_entry_before_or_after_a_sync(family, tmp_path):
    with served(vision_model(family), tmp_path, "policy.generation.vllm_kwargs.enable_prefix_caching=true") as attach:
        server = attach()
        assert_generates_as(server, Reference(vision_model(family)))
        newer = write_newer_weights(server.plan.model, tmp_path / "newer")
        server.sync(newer)
        assert_generates_as(server, Reference(vision_model(family), newer))


@pytest.mark.vllm
@pytest.mark.verify
def test_processor_settings_reach_the_server_and_other_tokens_than_the_trainers_are_refused(tmp_path):
    settings = {"do_image_splitting": False}
    with served(vision_model("idefics3"), tmp_path, f"policy.processor_kwargs={settings}") as attach:
        server = attach()
        assert_generates_as(server, Reference(vision_model("idefics3"), **settings))

        request = request_for(server.plan.chat, texts()[0], max_tokens=12)
        said = server.loop.run(lambda: server.generator.generate(request)).token_ids
        stop = next(text for text in map(server.plan.chat.tokenizer.decode, said[:-1]) if text.isalnum())
        stopping = attach(f"policy.generation.stop_strings=['{stop}']")
        completion = stopping.loop.run(lambda: stopping.generator.generate(request))
        assert completion.finish_reason == "stop" and len(completion.token_ids) < len(said)

        other = attach("policy.processor_kwargs.do_image_splitting=true")
        with pytest.raises(BadInput, match="vLLM made other tokens"):
            other.loop.run(lambda: other.generator.generate(request_for(other.plan.chat, texts()[0])))

        # The model may write a placeholder itself. The server would put the next image there.
        stray = (server.plan.chat.images.processor.placeholder_id, *request.prompt[1:])
        with pytest.raises(BadInput, match="the model wrote a token that stands for images"):
            server.loop.run(lambda: server.generator.generate(replace(request, prompt=stray)))


def test_tiles_that_would_end_the_engine_are_refused_before_it_starts():
    smaller = "policy.processor_kwargs={max_image_size: {longest_edge: 16}, image_seq_len: 1}"
    with pytest.raises(BadInput, match="vLLM takes only tiles of 32 pixels"):
        plan_run(smoke(*ON_CPU, f"policy.model_name={vision_model()}", smaller))


def with_newline_tokens(model, folder):
    """Gemma has a token for each run of newlines, which vLLM looks up. They replace four control characters.

    Its template ends a role with a newline, and trims each text. vLLM would not find an image that one newline follows.
    """
    file = shutil.copytree(model, folder) / "tokenizer.json"
    tokenizer = json.loads(file.read_text())
    vocabulary = tokenizer["model"]["vocab"]
    for length, unused in enumerate("āĂăĄ", start=1):
        token = "\n" * length
        vocabulary[token] = vocabulary.pop(unused)
        tokenizer["added_tokens"].append(
            tokenizer["added_tokens"][0] | {"id": vocabulary[token], "content": token, "special": False}
        )
    file.write_text(json.dumps(tokenizer))
    template = folder / "chat_template.jinja"
    trimming = template.read_text().replace("part.text", "part.text | trim")
    template.write_text(trimming.replace("{{ message.role }}|>", "{{ message.role }}|>{{ '\\n' }}"))
    return folder


class CausalReference(Reference):
    """vLLM's attention on a CPU is always causal, also among the tokens of one of Gemma's images."""

    def inputs(self, text):
        return {name: tensor for name, tensor in super().inputs(text).items() if name != "token_type_ids"}


@pytest.mark.vllm
@pytest.mark.verify
def test_gemmas_images_keep_their_newlines_and_share_no_cache_entry(tmp_path):
    model = with_newline_tokens(vision_model("gemma3"), tmp_path / "model")
    with served(model, tmp_path, "policy.generation.vllm_kwargs.enable_prefix_caching=true") as attach:
        assert_generates_as(attach(), CausalReference(model))
