"""Asks for replies to a prompt that has images. The server runs the processor again, and must find the same tokens."""

from typing import Any

from rl_core.chat.image_tokens import ImageTokens
from rl_core.config.policy import Policy
from rl_core.errors import BadInput
from rl_core.generator.protocol import Completion, Request
from rl_core.generator.vllm.completions import CompletionFormat, Json, TokenFormat
from rl_core.model.source import ModelSpec
from rl_core.system.images import image_cache


def check_tile_size(policy: Policy, model: ModelSpec) -> None:
    """Refuses Idefics3's tiles in another size than the model's. The first image would end vLLM's engine."""
    tile = policy.processor_kwargs.get("max_image_size")
    if tile and tile != {"longest_edge": model.whole_config.vision_config.image_size}:
        raise BadInput(
            f"vLLM takes only tiles of {model.whole_config.vision_config.image_size} pixels for this model. Leave "
            "policy.processor_kwargs.max_image_size out, or set policy.generation.backend=transformers."
        )


class ImageFormat(TokenFormat):
    """The token route, which alone takes token ids together with images. The server's caches know each by its hash."""

    def __init__(self, text: CompletionFormat, images: ImageTokens) -> None:
        super().__init__(text.model, text.stops, returns_routes=text.returns_routes)
        self._images = images

    def body(self, request: Request, count: int) -> Json:
        body = super().body(request, count)
        if self.stops.strings:
            body["sampling_params"] |= self._stop_strings() | {"detokenize": True}
        store = image_cache()
        parts = [{"type": "image_url", "url": store.data_url(each.hash), "uuid": each.hash} for each in request.images]
        token_ids = self._images.collapse(request.prompt, request.images)
        return body | {"token_ids": token_ids, "content_parts": parts, "return_token_ids": True}

    def read(self, reply: Any, request: Request, count: int) -> list[Completion | None]:
        served = tuple(reply["prompt_token_ids"])
        if served != request.prompt:
            raise BadInput(
                f"vLLM made other tokens of a prompt with images: {len(served)}, where the trainer has "
                f"{len(request.prompt)}. Either the model wrote a token that stands for images, or the server lacks "
                "policy.processor_kwargs as its --mm-processor-kwargs."
            )
        return super().read(reply, request, count)
