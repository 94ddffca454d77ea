"""Prompts with images, and what transformers' own processor and model make of them."""

import io

import numpy as np
import torch
from transformers import AutoModelForImageTextToText, AutoProcessor

from rl_core.chat.marks import MARK, as_parts, store_image
from rl_core.generator.protocol import Request
from rl_core.system.images import image_cache
from tests.vision_models import picture

PREAMBLE = "Look closely, and say what you can see in each of these pictures. " * 3


def file_of(image, kind="PNG", **options):
    file = io.BytesIO()
    image.save(file, kind, **options)
    return file.getvalue()


def mark(seed, width=40, height=24):
    return store_image(file_of(picture(seed, width, height)))


def texts():
    """The first three have the same tokens. They part at their first image, or at their second."""
    tall = mark(3, 24, 56)
    pairs = [(mark(0), tall), (mark(1), tall), (mark(0), mark(4, 24, 56))]
    alike = [f"{PREAMBLE}{first} and\n{second}\nWhich is it? {PREAMBLE}" for first, second in pairs]
    return [*alike, f"{mark(0)}{mark(0)}Twice", "No picture"]


def request_for(chat, text, seed=0, max_tokens=4):
    rendered = chat.render([{"role": "user", "content": text}])
    (ids,) = chat.encode([rendered])
    return Request(tuple(ids), max_tokens, 0.8, seed, images=chat.place_images(rendered, ids))


class Reference:
    def __init__(self, folder, weights=None, **processor_kwargs):
        self.processor = AutoProcessor.from_pretrained(folder, **processor_kwargs)
        self.model = AutoModelForImageTextToText.from_pretrained(weights or folder, dtype=torch.float32)

    def inputs(self, text):
        parts = as_parts(text, lambda name: {"type": "image", "image": image_cache().open(name)})
        messages = [{"role": "user", "content": parts if MARK.search(text) else [{"type": "text", "text": text}]}]
        options = {"add_generation_prompt": True, "tokenize": True, "return_dict": True, "return_tensors": "pt"}
        return dict(self.processor.apply_chat_template(messages, **options))

    @torch.inference_mode()
    def assert_scores_as(self, text, request, completion):
        inputs = self.inputs(text)
        assert tuple(inputs["input_ids"][0].tolist()) == request.prompt
        reply = completion.token_ids
        if self.model.config.image_token_id in reply:  # transformers would take that token for an image's.
            reply = reply[: reply.index(self.model.config.image_token_id) + 1]
        added = torch.tensor([reply[:-1]], dtype=torch.long)
        tails = {"input_ids": added, "attention_mask": torch.ones_like(added)}
        tails |= dict.fromkeys(["token_type_ids", "mm_token_type_ids"], torch.zeros_like(added))
        inputs |= {name: torch.cat([inputs[name], tail], 1) for name, tail in tails.items() if name in inputs}
        logits = self.model(**inputs).logits[0, -len(reply) :] / request.temperature
        expected = logits.log_softmax(-1)[range(len(reply)), reply]
        np.testing.assert_allclose(completion.logprobs[: len(reply)], expected, rtol=0, atol=1e-4)
