"""The embedded generator against transformers' own processor and forward pass, on prompts with images."""

import asyncio
from dataclasses import replace
from functools import cached_property

import pytest

from rl_core.chat.template import Chat
from rl_core.generator.embedded import cached, images
from rl_core.generator.embedded.cached import CachedBatch
from rl_core.generator.embedded.engine import EmbeddedGenerator
from rl_core.generator.protocol import Stops
from rl_core.model.files import TensorFolder
from rl_core.model.source import describe_model
from tests.builders import recipe
from tests.generator.pictured import Reference, request_for, texts
from tests.generator.vllm.real_vllm import write_newer_weights
from tests.vision_models import VISION_FAMILIES, vision_model

FAMILIES = [pytest.param(name, marks=() if name == "idefics3" else pytest.mark.slow) for name in VISION_FAMILIES]


class Sighted:
    def __init__(self, family, *overrides):
        self.folder = vision_model(family)
        policy = recipe(*overrides, model=self.folder).policy
        self.spec = describe_model(policy)
        self.chat = Chat(policy, self.spec)
        self.generator = EmbeddedGenerator(self.spec, Stops(frozenset()), str, processor=self.chat.images.processor)

    @cached_property
    def asked(self):
        """A group of two for each text, whose replies end at different times."""
        return [(text, request_for(self.chat, text, seed, 3 + seed % 3)) for seed, text in enumerate(texts() * 2)]

    def generate(self, requests=None):
        async def work():
            return await asyncio.gather(*map(self.generator.generate, requests or [each for _, each in self.asked]))

        return asyncio.run(work())

    def assert_generates_as(self, reference):
        for (text, request), completion in zip(self.asked, self.generate(), strict=True):
            reference.assert_scores_as(text, request, completion)

    def sync(self, folder):
        asyncio.run(self.generator.update(1, lambda _: self.generator.load_tensors(TensorFolder(folder).items())))


@pytest.mark.parametrize("family", [*FAMILIES, pytest.param("qwen3_5_moe", marks=pytest.mark.verify)])
def test_prompts_with_the_same_tokens_and_other_images_each_get_transformers_logprobs(family, monkeypatch):
    monkeypatch.setattr(cached, "PREFILL_TOKENS", 50)  # Some passes would end inside an image.
    sighted = Sighted(family)
    first, second, third = (request for _, request in sighted.asked[:3])
    assert first.prompt == second.prompt == third.prompt
    sighted.assert_generates_as(Reference(sighted.folder))


@pytest.mark.parametrize("family", ["qwen3_vl"])
@pytest.mark.slow
def test_the_plain_cache_takes_positions_in_three_axes_too(family, monkeypatch):
    monkeypatch.setattr("rl_core.generator.embedded.engine.switch_to_lanes", lambda *_: False)
    monkeypatch.setattr(cached, "PREFILL_TOKENS", 50)
    sighted = Sighted(family)
    assert sighted.generator.batch_type is CachedBatch
    sighted.assert_generates_as(Reference(sighted.folder))


def test_a_prefix_is_shared_up_to_the_first_image_that_differs_and_no_further():
    sighted = Sighted("idefics3")
    read = []
    embedding = sighted.generator.decoder.model.model.get_input_embeddings()
    embedding.register_forward_hook(lambda _, inputs, __: read.append(inputs[0].numel()))
    requests = [replace(request, max_tokens=1) for _, request in sighted.asked[:3]]
    sighted.generate(requests * 2)
    first, second = requests[0].images
    length = len(requests[0].prompt)
    assert sum(read) == length + (length - first.start) + (length - second.start)


def test_an_image_is_encoded_once_until_a_sync_changes_the_tower(tmp_path, monkeypatch):
    encoded = []
    image_features = images.image_features
    monkeypatch.setattr(images, "image_features", lambda *given: encoded.append(1) or image_features(*given))
    sighted = Sighted("idefics3")
    sighted.generate()
    sighted.sync(sighted.folder)
    sighted.generate()
    assert len(encoded) == 4

    newer = write_newer_weights(sighted.spec, tmp_path / "newer", for_vllm=False)
    sighted.sync(newer)
    sighted.assert_generates_as(Reference(sighted.folder, newer))
    assert len(encoded) == 8


@pytest.mark.slow
def test_the_recipes_settings_reach_the_processor_and_no_image_need_fit_the_cache(monkeypatch):
    monkeypatch.setattr(images, "_MAX_KEPT_BYTES", 1)
    settings = {"do_image_splitting": False, "max_image_size": {"longest_edge": 16}, "image_seq_len": 1}
    sighted = Sighted("idefics3", f"policy.processor_kwargs={settings}")
    assert {image.end - image.start for _, request in sighted.asked for image in request.images} == {1}
    sighted.assert_generates_as(Reference(sighted.folder, **settings))
