"""Rewards get a row's images, and tools, steps and agents add their own to the conversation."""

import asyncio
import json
from pathlib import Path

import numpy as np
import openai
import pytest

from rl_core.chat.marks import MARK, store_image
from rl_core.chat.messages import content_text
from rl_core.envs.endpoint.rollout import Refused
from rl_core.envs.stepped.actions import observation_text, tool_output
from rl_core.envs.workers.images import as_content
from rl_core.samples.images import image_slots
from rl_core.system.images import image_cache
from tests.builders import recipe
from tests.data.test_images import data_url, encoded, seeing_chat
from tests.envs.endpoint.policy import anthropic_client, conversation_with, openai_client, sample_of, served
from tests.envs.sighted import plain
from tests.envs.stepped.playing import has_failed, in_turn
from tests.generator.pictured import file_of
from tests.rollout.scripted import call, stage
from tests.running import write_rows
from tests.vision_models import vision_model

CODE = Path(__file__).with_name("sighted.py")
slow = pytest.mark.slow


def staged(folder, env, *overrides, family="idefics3", has_image=True):
    row = {"prompt": "Look", "answer": "1"} | ({"image": data_url(file_of(plain(40)))} if has_image else {})
    size = "grpo={num_prompts_per_step: 1, num_generations_per_prompt: 2, max_rollout_turns: 4}"
    data = f"data.train={write_rows(folder / 'rows.jsonl', [row])}"
    return stage(recipe(data, f"env.own={env}", size, *overrides, model=vision_model(family)))


def widths(images):
    return [image_cache().size(image.hash)[0] for image in images]


def assert_images_are_at_the_placeholders(sample, requests, chat):
    is_image = image_slots(sample.token_ids, sample.images)[:, 0] != 0
    np.testing.assert_array_equal(is_image, sample.token_ids == chat.images.processor.placeholder_id)
    assert widths(requests[-1].images) == widths(sample.images)[-len(requests[-1].images) :]


@pytest.mark.parametrize(
    "name", ["width", pytest.param("width_later", marks=slow), pytest.param("widths_for_trl", marks=slow)]
)
def test_a_reward_gets_the_rows_image(tmp_path, name):
    with staged(tmp_path, f"{{function: '{CODE}:{name}'}}") as scene:
        samples = scene.play(in_turn("Red"))
    assert [(sample.reward, widths(sample.images)) for sample in samples] == [(40, [40])] * 2


@slow
def test_a_tools_screenshot_is_shown_in_any_form_and_a_bad_one_fails_only_its_sample(tmp_path):
    with staged(tmp_path, f"{{tools: '{CODE}:Screen'}}", "policy.max_total_sequence_length=2048") as scene:
        for form in ("alone", "bytes", "listed", "trl", "mcp", "record"):
            sample, _ = scene.play(in_turn(call("shot", form=form), call("shot", form=form), "Done"))
            assert (sample.reward, len(sample.turns), widths(sample.images)) == (1, 3, [40, 41, 41])
            assert ("Here" in scene.chat.tokenizer.decode(sample.token_ids)) == (form in ("listed", "trl", "record"))
            assert_images_are_at_the_placeholders(sample, scene.generator.requests, scene.chat)
            scene.assert_tokens_are_as_sampled(sample)
        for form, cause in {"file": "should be a data URL", "broken": "image"}.items():
            assert all(has_failed(sample, cause) for sample in scene.play(in_turn(call("shot", form=form), "Done")))


@slow
def test_an_episodes_observations_may_be_images(tmp_path):
    with staged(tmp_path, f"{{stepped: '{CODE}:Maze'}}") as scene:
        sample, _ = scene.play(in_turn("left", "stop"))
        assert (sample.reward, widths(sample.images)) == (2, [40, 41, 50])
        assert_images_are_at_the_placeholders(sample, scene.generator.requests, scene.chat)


@slow
def test_an_agent_gets_its_rows_image_as_a_data_url(tmp_path):
    with staged(tmp_path, f"{{agent: {{function: '{CODE}:agent'}}, function: '{CODE}:width'}}") as scene:
        assert [(sample.reward, widths(sample.images)) for sample in scene.play(in_turn("Red"))] == [(40, [40])] * 2


@slow
@pytest.mark.parametrize(
    ("has_image", "setting", "is_loaded"), [(True, "null", True), (False, "null", False), (False, "false", True)]
)
def test_an_optional_tower_is_loaded_only_if_something_asks_for_it(tmp_path, has_image, setting, is_loaded):
    env = f"{{function: '{CODE.parents[1] / 'user_code.py'}:digit'}}"
    only = f"policy.language_model_only={setting}"
    with staged(tmp_path, env, only, family="gemma3", has_image=has_image) as scene:
        assert (scene.checked.plan.model.sees_images, bool(scene.chat.images)) == (is_loaded, is_loaded)


async def by_completions(variables, history):
    async with openai_client(variables) as client:
        reply = await client.chat.completions.create(model="m", messages=history)
    return reply.choices[0].message.content


async def by_responses(variables, history):
    async with openai_client(variables) as client:
        return (await client.responses.create(model="m", input=history)).output_text


async def by_messages(variables, history):
    async with anthropic_client(variables) as client:
        return (await client.messages.create(model="m", messages=history, max_tokens=9)).content[0].text


PARTS = {
    by_completions: lambda data: {"type": "image_url", "image_url": {"url": data_url(data)}},
    by_responses: lambda data: {"type": "input_image", "image_url": data_url(data), "detail": "auto"},
    by_messages: lambda data: {
        "type": "image",
        "source": {"type": "base64", "media_type": "image/png", "data": encoded(data)},
    },
}


@pytest.mark.parametrize("ask", PARTS)
def test_a_conversation_continues_only_while_its_images_are_the_same(ask):
    conversation = conversation_with(seeing_chat(), "Red")

    def shown(width):
        return {"role": "user", "content": [PARTS[ask](file_of(plain(width)))]}

    async def agent():
        async with served(conversation) as variables:
            said = {"role": "assistant", "content": await ask(variables, [shown(40)])}
            await ask(variables, [shown(40), said, shown(42)])
            await ask(variables, [shown(40), said, shown(43)])  # a branch
            await ask(variables, [shown(41), said, shown(44)])  # The tokens are the same, and the history is not.

    asyncio.run(agent())
    sample = sample_of(conversation)
    requests = conversation.sampler.generator.requests
    assert [widths(request.images) for request in requests] == [[40], [40, 42], [40, 43], [41, 44]]
    assert (widths(sample.images), len(sample.context_starts)) == ([40, 42, 40, 43, 41, 44], 3)
    assert_images_are_at_the_placeholders(sample, requests, seeing_chat())


@pytest.mark.parametrize(
    ("part", "cause"),
    [
        ({"type": "image_url", "image_url": {"url": "https://example.invalid/a.png"}}, "fetches nothing"),
        ({"type": "image_url", "image_url": {"url": f"file://{CODE}"}}, "should be a data URL"),
        ({"type": "image"}, "holds no image"),
        ({"type": "video_url", "video_url": {"url": "data:video/mp4;base64,AAAA"}}, "not on video or audio"),
    ],
)
def test_the_endpoint_reads_no_file_and_fetches_nothing(part, cause):
    async def agent():
        async with served(conversation_with(seeing_chat(), "Red")) as variables:
            with pytest.raises(openai.BadRequestError, match=cause):
                await by_completions(variables, [{"role": "user", "content": [part]}])

    with pytest.raises(Refused, match=cause):
        asyncio.run(agent())


def test_an_openenv_server_may_send_an_image_as_a_field_or_as_a_tools_result():
    file = file_of(plain(40))
    shown = store_image(file)
    assert observation_text({"screen": data_url(file), "turn": 1}) == f'{{"screen": "{shown}", "turn": 1}}'
    parts = [{"type": "text", "text": "Here"}, {"type": "image", "data": encoded(file), "mimeType": "image/png"}]
    assert tool_output({"result": {"content": parts}}) == f"Here\n{shown}"


def test_a_text_cannot_name_a_stored_image():
    named = store_image(file_of(plain(40)))
    part = {"type": "text", "text": named}
    shown = [
        *(content_text(as_content(result)) for result in (named, [part], {"found": named})),
        *(observation_text({"seen": seen}) for seen in (named, [{"found": named}])),
        tool_output({"result": {"content": [part]}}),
        tool_output({"error": {"message": named}}),
    ]
    assert all(named.replace(":", ": ") in text and not MARK.search(text) for text in shown)


@pytest.mark.parametrize(
    "result",
    [
        [{"type": "text", "text": "One", "page": 1}, {"type": "text", "text": "Two", "page": 7}],
        [{"type": "image", "title": "A cat", "image_url": "https://example.invalid/a.png"}],
        {"type": "image", "source": "Wikipedia", "width": 640},
    ],
)
def test_a_tools_records_keep_every_field_even_if_they_have_the_type_of_a_part(result):
    assert json.loads(content_text(as_content(result))) == result


def test_an_observation_in_svg_stays_text():
    drawing = "data:image/svg+xml,<svg/>"
    assert observation_text({"board": drawing}) == drawing
