"""Checks at the start of a run that both engines give the same tokens the same logprobs.

That shows the weight mapping and the generator's logprob settings to be right.
"""

import asyncio

import numpy as np
from PIL import Image

from rl_core.algorithm.truncation import Truncation
from rl_core.algorithm.updates import Tokens, split_logprobs
from rl_core.chat.marks import store_image
from rl_core.config.policy.generation import Generation
from rl_core.errors import RunFailed
from rl_core.generator.protocol import Completion, Request
from rl_core.run.engines import Engines
from rl_core.run.plan import Plan
from rl_core.samples.arrays import arrays_used_by
from rl_core.samples.images import PlacedImage, image_arrays
from rl_core.system.images import png_bytes

# Rounding stays far below these, and a tensor in the wrong place goes far above.
_ERROR_LIMITS = {"float32": 1.02, "bfloat16": 1.5}
_PROMPT = "One, two, three, and after that come"
_PICTURE_SIZE = (192, 48)
_REPLY_TOKENS = 16
_REPLIES_PER_SERVER = 2


def check_agreement(engines: Engines, generation: Generation) -> float:
    """Samples a few replies and scores them in the trainer. Returns the worst logprob error, if that is small."""
    model = engines.plan.model
    prompt, images = _probe_prompt(engines.plan)
    completions = _sample_from_every_server(engines, prompt, images, generation)
    sequences = {row: _as_sequence(prompt, images, completion) for row, completion in enumerate(completions)}
    scores = engines.for_training().score(sequences)

    logprobs = {row: split_logprobs(score)[0] for row, score in scores.items()}
    gaps = [np.array(completion.logprobs) - logprobs[row] for row, completion in enumerate(completions)]
    error = float(np.max([np.exp(np.abs(gap)).mean() for gap in gaps]))
    limit = _ERROR_LIMITS[model.precision] ** max(1, 1 / generation.temperature)
    if not error <= limit:  # This also catches NaN.
        raise RunFailed(
            f"Generator and trainer disagree on the same weights: the logprob error is {error:.3g}, and "
            f"{limit:.3g} is allowed. A vLLM server needs --logprobs-mode processed_logprobs, the recipe's "
            "model, its precision and any processor_kwargs."
        )
    return error


def _probe_prompt(plan: Plan) -> tuple[tuple[int, ...], tuple[PlacedImage, ...]]:
    """A model that sees images is shown one, if that fits, so that its processor and its tower are compared too."""
    chat = plan.chat
    if chat.images:
        picture = Image.merge("RGB", [Image.radial_gradient("L"), *[Image.linear_gradient("L")] * 2])
        mark = store_image(png_bytes(picture.resize(_PICTURE_SIZE)))
        text = chat.render([{"role": "user", "content": mark + _PROMPT}])
        (ids,) = chat.encode([text])
        if len(ids) < plan.model.context:
            return tuple(ids), chat.place_images(text, ids)
    (ids,) = chat.encode([_PROMPT])
    return tuple(ids[: max(1, plan.model.context // 2)]), ()


def _sample_from_every_server(
    engines: Engines, prompt: tuple[int, ...], images: tuple[PlacedImage, ...], generation: Generation
) -> list[Completion]:
    servers = len(engines.plan.layout.servers) or len(generation.vllm_cfg.urls) or 1
    max_tokens = min(_REPLY_TOKENS, engines.plan.model.context - len(prompt))
    truncation = Truncation.for_training(generation)
    requests = [
        Request(prompt, max_tokens, generation.temperature, number, number, truncation, bool(truncation), images=images)
        for number in range(_REPLIES_PER_SERVER * servers)
    ]

    async def generate_all() -> list[Completion]:
        return await asyncio.gather(*map(engines.generator.generate, requests))

    return engines.loop.wait(engines.loop.submit(generate_all), engines.catch_up)


def _as_sequence(prompt: tuple[int, ...], images: tuple[PlacedImage, ...], completion: Completion) -> Tokens:
    ids = np.array([*prompt, *completion.token_ids])
    return Tokens(
        ids,
        positions=np.arange(len(prompt), len(ids)),
        group="probe",
        arrays={**arrays_used_by("forward", completion.arrays), **image_arrays(ids[:-1], images)},
    )
