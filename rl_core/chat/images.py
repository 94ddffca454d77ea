"""Runs a model's own processor, which says what tokens stand for an image, and what its vision tower reads."""

import math
from functools import cached_property, lru_cache
from pathlib import Path
from typing import Any

from PIL import Image
from torch import Tensor

from rl_core.config.policy import Policy
from rl_core.errors import BadInput, nearest
from rl_core.model.hub import explaining_load_errors
from rl_core.model.source import ModelSpec
from rl_core.system.files import hash_json
from rl_core.system.images import MAX_PIXELS, ImageStore, image_cache

_KEY = "policy.processor_kwargs"
_TRIAL_SIZE = (96, 64)
_TEXT_OUTPUTS = ("input_ids", "attention_mask", "token_type_ids", "mm_token_type_ids")
_OWN_SETTINGS = ("image_seq_len", "image_seq_length")
"""The settings of a processor itself. All others are those of its image processor."""


class ImageProcessor:
    """transformers' processor, with the recipe's `processor_kwargs`. It loads when it is first needed."""

    def __init__(self, policy: Policy, model: ModelSpec, store: ImageStore | None = None) -> None:
        self.store = store or image_cache()
        self._model = model
        self._settings = policy.processor_kwargs
        self._expansion_for = lru_cache(maxsize=4096)(self._expand_size)

    @cached_property
    def processor(self) -> Any:
        from transformers import AutoProcessor  # This import takes seconds.

        with explaining_load_errors("policy.model_name", f"the processor of {self._model.name}"):
            processor = AutoProcessor.from_pretrained(self._model.folder, trust_remote_code=False, **self._settings)
        known = [*processor.image_processor.valid_kwargs.__annotations__, *filter(vars(processor).get, _OWN_SETTINGS)]
        for name in self._settings:
            if name not in known:
                raise BadInput(f"{_KEY}: {type(processor).__name__} has no setting {name}.{nearest(name, known)}")
        return processor

    @property
    def marker(self) -> str:
        """What a chat template writes for an image."""
        return str(self.processor.image_token)

    @property
    def placeholder_id(self) -> int:
        """The token whose embedding is replaced by a row of an image's features."""
        return int(self._model.whole_config.image_token_id)

    @property
    def placeholder(self) -> str:
        return str(self.processor.tokenizer.convert_ids_to_tokens(self.placeholder_id))

    @property
    def fingerprint(self) -> str:
        """A hash that changes whenever the same image would give other tokens."""
        files = sorted(self._model.folder.glob("*processor_config.json"))
        return hash_json([self._settings, [file.read_text(encoding="utf-8") for file in files]])

    def check_settings(self) -> None:
        """Raises `BadInput` unless the processor can work with the recipe's settings."""
        self._expansion_for(_TRIAL_SIZE)

    @property
    def most_tokens(self) -> int:
        """The placeholders of a square image that is as large as any may be. No pixel is processed for this."""
        side = math.isqrt(MAX_PIXELS)
        return int(self.processor._get_num_multimodal_tokens(image_sizes=[(side, side)]).num_image_tokens[0])

    def expansion(self, image_hash: str) -> str:
        """Returns the text that replaces an image's marker. It depends only on the image's size."""
        return self._expansion_for(self.store.size(image_hash))

    def pixels(self, image_hash: str) -> dict[str, Tensor]:
        """Returns what transformers' model takes for this one image, such as `pixel_values`."""
        outputs = self._process(self.store.open(image_hash), return_tensors="pt")
        return {name: value for name, value in outputs.items() if name not in _TEXT_OUTPUTS}

    def save(self, folder: Path) -> None:
        """Writes the processor's files, with the recipe's settings. They include those of its tokenizer."""
        self.processor.save_pretrained(folder)

    def _expand_size(self, size: tuple[int, int]) -> str:
        outputs = self._process(Image.new("RGB", size), return_text_replacement_offsets=True)
        ((replaced,),) = outputs["text_replacement_offsets"]
        return str(replaced["replacement"])

    def _process(self, image: Image.Image, **options: Any) -> Any:
        # They are given again, because some processors put defaults of their own over their image processor's.
        settings = {name: value for name, value in self._settings.items() if name not in _OWN_SETTINGS}
        try:
            return self.processor(images=[[image]], text=[self.marker], images_kwargs=settings, **options)
        except BadInput:
            raise
        except Exception as error:  # The library has no common class for its errors.
            advice = f" See {_KEY}." if self._settings else ""
            reason = " ".join(str(error).split()).rstrip(".")
            raise BadInput(
                f"the processor refuses an image of {image.width} × {image.height} pixels: {reason:.300}.{advice}"
            ) from None
