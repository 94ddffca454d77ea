"""Samples with images, and what transformers' whole model makes of each on its own."""

from dataclasses import replace
from functools import cache

import numpy as np
import torch
from transformers import AutoModelForImageTextToText, AutoProcessor

from rl_core.algorithm.loss import PolicyLoss
from rl_core.algorithm.masking import mask_batch
from rl_core.algorithm.updates import plan_updates
from rl_core.chat.image_tokens import ImageTokens
from rl_core.chat.images import ImageProcessor
from rl_core.model.files import TensorFolder
from rl_core.model.source import describe_model
from rl_core.system.images import image_cache, png_bytes
from tests.builders import NO_KL, recipe, sample, trainer_spec
from tests.trainer.families import SAMPLES, Case, with_stored_names
from tests.trainer.gradients import Result
from tests.vision_models import MARKERS, picture, vision_model

TRAINED = "policy.megatron_cfg.freeze_vision_tower=false"
_SIZES = {"wide": (40, 24), "tall": (16, 48), "other": (16, 48)}
_GROUPS = [
    ("Compare {} with {}, briefly.", ("wide", "tall"), (9, 30, 1)),
    ("Compare {} with {}, briefly.", ("wide", "other"), (5, 12)),
    ("Only text.", (), (20, 3, 4)),
    ("{}{} Twice?", ("tall", "tall"), (3, 8)),
]
"""Each group's text, its images and the lengths of its replies. The first two differ only in the second's pixels."""


def vision_config(family, *overrides):
    shape = ["grpo.num_prompts_per_step=1", f"grpo.num_generations_per_prompt={len(SAMPLES)}"]
    settings = ["policy.generation.temperature=0.7", "policy.sequence_packing.train_mb_tokens=200"]
    return recipe(*shape, *settings, NO_KL, *overrides, model=vision_model(family))


def stored_picture(name):
    return image_cache().add(png_bytes(picture(list(_SIZES).index(name), *_SIZES[name])))


@cache
def samples_for(family):
    """Returns the samples, and for each what the processor made of its prompt."""
    policy = vision_config(family).policy
    processor = AutoProcessor.from_pretrained(vision_model(family))
    images = ImageTokens(ImageProcessor(policy, describe_model(policy)), processor.tokenizer)
    random = np.random.default_rng(0)
    samples = []
    inputs = []
    for group, (text, names, replies) in enumerate(_GROUPS):
        hashes = list(map(stored_picture, names))
        pictures = [list(map(image_cache().open, hashes))] if hashes else None
        processed = processor(images=pictures, text=[text.replace("{}", MARKERS[family])], return_tensors="pt")
        prompt = processed["input_ids"][0].tolist()
        placed = images.place(hashes, prompt) if hashes else ()
        for member, length in enumerate(replies):
            reply = random.integers(256, size=length)
            samples.append(sample(random.random(), f"g{group}", prompt, reply, id=f"{group}-{member}", images=placed))
            inputs.append(processed)
    return samples, inputs


def logprobs_in_transformers(model, one, processed, temperature=0.7):
    ids = torch.tensor(one.token_ids, dtype=torch.long)
    inputs = {name: value for name, value in processed.items() if name not in ("input_ids", "attention_mask")}
    for name in inputs.keys() & {"token_type_ids", "mm_token_type_ids"}:
        inputs[name] = torch.nn.functional.pad(inputs[name], (0, len(one.positions)))
    model.base_model.rope_deltas = None  # Qwen keeps those of the last prompt that had images.
    logits = model(input_ids=ids[None], use_cache=False, **inputs).logits[0] / temperature
    positions = torch.tensor(one.positions)
    return logits.log_softmax(-1)[positions - 1, ids[positions]]


@cache
def expected_for(family):
    """Returns the update, and transformers' result with the gradient under the checkpoint's names."""
    config = vision_config(family)
    model = AutoModelForImageTextToText.from_pretrained(vision_model(family))
    samples, inputs = samples_for(family)
    current = [logprobs_in_transformers(model, *pair) for pair in zip(samples, inputs, strict=True)]
    logprobs = [values.detach().numpy() for values in current]
    scored = [replace(one, policy_logprobs=values) for one, values in zip(samples, logprobs, strict=True)]
    (update,) = plan_updates(mask_batch(scored, config), len(samples))
    joined = torch.cat([current[row] for row in update.rows])
    loss = PolicyLoss(joined, list(update.rows.values()), update.denominators, config.loss_fn).value
    loss.backward()
    gradient = with_stored_names(model, {name: parameter.grad for name, parameter in model.named_parameters()})
    assert gradient.keys() == TensorFolder(vision_model(family)).keys()
    return update, Result(loss.item(), logprobs, gradient)


def case_for(family, folder, *overrides):
    update, _ = expected_for(family)
    return Case(trainer_spec(vision_config(family, *overrides)), update, folder)


def is_in_tower(name):
    return not any(part in name for part in ("language_model", "text_model", "lm_head"))
