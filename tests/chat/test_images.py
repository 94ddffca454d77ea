"""Published chat templates show images where transformers' processor has them, and the expansion can be undone."""

import pytest

from rl_core import BadInput
from rl_core.chat.marks import MARK
from rl_core.chat.template import Chat
from rl_core.model.source import describe_model
from tests.builders import recipe
from tests.generator.pictured import mark, request_for, texts
from tests.vision_models import MARKERS, VISION_FAMILIES, vision_model

# As SmolVLM's first template, it reads a string as a list of parts, and so shows nothing of it.
PARTS_ONLY = (
    "{% for message in messages %}<|user|>{% for part in message.content %}"
    "{% if part.type == 'text' %}{{ part.text }}{% elif part.type == 'image' %}<image>{% endif %}"
    "{% endfor %}<|end|>{% endfor %}"
)


def chat_for(family, *overrides):
    policy = recipe(*overrides, model=vision_model(family)).policy
    return Chat(policy, describe_model(policy))


def with_template(folder, template):
    (folder / "chat.jinja").write_text(template)
    return chat_for("idefics3", f"policy.tokenizer.chat_template={folder}/chat.jinja")


@pytest.mark.parametrize("family", [pytest.param(name, marks=pytest.mark.slow) for name in VISION_FAMILIES])
def test_collapsing_gives_the_tokens_of_the_text_with_its_markers(family):
    chat = chat_for(family, *["policy.processor_kwargs.do_pan_and_scan=true"] * (family == "gemma3"))
    for text in [*texts(), f"{mark(5, 1200, 300)}!"]:
        request = request_for(chat, text)
        (expected,) = chat.encode([chat.render([{"role": "user", "content": MARK.sub(MARKERS[family], text)}])])
        assert chat.images.collapse(request.prompt, request.images) == expected


def test_a_template_that_takes_only_parts_still_shows_plain_text(tmp_path):
    chat = with_template(tmp_path, PARTS_ONLY)
    messages = [{"role": "user", "content": "One"}, {"role": "user", "content": f"Two{mark(0)}"}]
    assert chat.render(messages) == f"<|user|>One<|end|><|user|>Two{mark(0)}<|end|>"


def test_a_template_that_leaves_an_image_out_is_refused(tmp_path):
    chat = with_template(tmp_path, PARTS_ONLY.replace("<image>", ""))
    with pytest.raises(BadInput, match="leaves an image out"):
        chat.render([{"role": "user", "content": mark(0)}])


@pytest.mark.parametrize(
    ("settings", "cause"),
    [
        ("{do_image_spliting: false}", "no setting do_image_spliting.*do_image_splitting"),
        ("{size: {a: 1}}", "processor"),
    ],
)
def test_a_setting_that_the_processor_cannot_use_is_refused(settings, cause):
    with pytest.raises(BadInput, match=cause):
        chat_for("idefics3", f"policy.processor_kwargs={settings}")


@pytest.mark.slow
def test_qwens_limit_on_pixels_is_a_setting():
    counts = []
    for settings in ("{}", "{max_pixels: 1024}"):
        (image,) = request_for(chat_for("qwen3_vl", f"policy.processor_kwargs={settings}"), mark(0, 64, 64)).images
        counts.append(image.end - image.start)
    assert counts == [64, 16]
