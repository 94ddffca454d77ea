"""Expands images into the tokens that stand for them, and finds them among those tokens again."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from rl_core.chat.images import ImageProcessor
from rl_core.chat.marks import MARK
from rl_core.config.policy import Policy
from rl_core.errors import BadInput
from rl_core.model.families import families
from rl_core.model.source import ModelSpec
from rl_core.samples.images import PlacedImage


class ImageTokens:
    def __init__(self, processor: ImageProcessor, tokenizer: Any) -> None:
        self.processor = processor
        self._tokenizer = tokenizer

    def expand(self, text: str) -> str:
        """Replaces each mark in a rendered text by its image's expansion."""
        for token in (self.processor.marker, self.processor.placeholder):
            if token in text:
                raise reserved_token(token)
        return MARK.sub(lambda mark: self.processor.expansion(mark[1]), text)

    def place(self, hashes: Sequence[str], token_ids: Sequence[int]) -> tuple[PlacedImage, ...]:
        """Finds the images among the tokens of a text that has their expansions, in this order."""
        counts = [self.processor.expansion(image_hash).count(self.processor.placeholder) for image_hash in hashes]
        (places,) = np.nonzero(np.asarray(token_ids) == self.processor.placeholder_id)
        if len(places) != sum(counts):
            raise BadInput(
                f"the tokenizer makes {len(places)} placeholders of images that need {sum(counts)}. "
                "policy.tokenizer must have the model's own tokens for images."
            )
        runs = np.split(places, np.cumsum(counts)[:-1])
        return tuple(PlacedImage(name, int(run[0]), int(run[-1]) + 1) for name, run in zip(hashes, runs, strict=True))

    def collapse(self, token_ids: Sequence[int], images: Sequence[PlacedImage]) -> list[int]:
        """Undoes the expansion, so that each image is its marker again. All other tokens stay as they are."""
        collapsed: list[int] = []
        trail = ""
        end = 0
        for image in images:
            expansion = self.processor.expansion(image.hash)
            lead, _, _ = expansion.partition(self.processor.placeholder)
            collapsed += self._without_end(self._without_start(token_ids[end : image.start], trail), lead)
            collapsed += self._encode(self.processor.marker)
            _, _, trail = expansion.rpartition(self.processor.placeholder)
            end = image.end
        return collapsed + self._without_start(token_ids[end:], trail)

    def _without_start(self, ids: Sequence[int], text: str) -> list[int]:
        """Removes a text from the start of some tokens. The last of its tokens may hold more, such as a newline."""
        count = next(count for count in range(len(ids) + 1) if self._decode(ids[:count]).startswith(text))
        return [*self._encode(self._decode(ids[:count]).removeprefix(text)), *ids[count:]]

    def _without_end(self, ids: Sequence[int], text: str) -> list[int]:
        start = next(start for start in range(len(ids), -1, -1) if self._decode(ids[start:]).endswith(text))
        return [*ids[:start], *self._encode(self._decode(ids[start:]).removesuffix(text))]

    def _encode(self, text: str) -> list[int]:
        return list(self._tokenizer.encode(text, add_special_tokens=False))

    def _decode(self, ids: Sequence[int]) -> str:
        return str(self._tokenizer.decode(list(ids), clean_up_tokenization_spaces=False))


def reserved_token(token: str) -> BadInput:
    return BadInput(f"a text beside an image holds {token}, which the model keeps for images.")


def refusal_of_images(policy: Policy, model: ModelSpec) -> BadInput:
    """Returns the error for an image, in a run whose model sees none."""
    if not families()[model.whole_config.model_type].vision:
        seeing = ", ".join(name for name, family in families().items() if family.vision)
        return BadInput(f"{model.name} cannot take an image. The architectures that can are {seeing}.")
    if policy.language_model_only:
        return BadInput("the model cannot take an image, because policy.language_model_only is true.")
    if any(model.folder.glob("*processor_config.json")):
        return BadInput("no dataset has images, so the vision tower is left out. Set policy.language_model_only=false.")
    return BadInput(f"{model.name} cannot take an image, because it has no preprocessor_config.json.")
