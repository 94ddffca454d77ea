"""Gives the user's code a row's images as PIL images, and takes those that it returns. This runs in a worker."""

import base64
import json
import re
import sys
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

IMAGE_FILES = "image_files"
"""The field of a request that has the file for each mark in it."""

_PART_TYPES = ("text", "image", "image_url", "input_text", "input_image")
_IMAGE_FIELDS = ("image", "image_url", "source", "data", "base64")
_PART_FIELDS = {
    *_IMAGE_FIELDS,
    *("type", "text", "detail", "mimeType", "mime_type", "source_type", "annotations", "_meta", "cache_control"),
}
_PLACE = "winnow-5d1c9e-image-{}."

type Content = str | list[Any]
"""A text, or the parts of a message."""


def with_opened_images(request: dict[str, Any]) -> dict[str, Any]:
    """Returns a request with a PIL image in the place of each mark."""
    files = request.pop(IMAGE_FILES, None)
    if not files:
        return request
    from PIL import Image

    images = {mark: Image.open(Path(file)) for mark, file in files.items()}

    def opened(value: Any) -> Any:
        if isinstance(value, dict):
            return {name: opened(item) for name, item in value.items()}
        if isinstance(value, list):
            return list(map(opened, value))
        return images.get(value, value) if isinstance(value, str) else value

    return dict(opened(request))


def as_content(result: Any, to_json: Callable[[Any], Any] = str) -> Content:
    """Returns what a tool or a step gave as a message's content. `to_json` converts what JSON has no form for."""
    items = result if isinstance(result, list | tuple) else [result]
    if any(map(is_image, items)) and all(is_image(item) or _is_part(item) or isinstance(item, str) for item in items):
        return list(map(_as_part, items))
    if isinstance(result, list) and result and all(map(_is_part, result)):
        return list(map(_as_part, result))
    images: list[Any] = []

    def default(value: Any) -> Any:
        if not is_image(value):
            return to_json(value)
        images.append(value)
        return _PLACE.format(len(images) - 1)

    text = result if isinstance(result, str) else json.dumps(result, ensure_ascii=False, default=default, skipkeys=True)
    if not images:
        return _encodable(text)
    pieces = re.split(_PLACE.format(r"(\d+)"), text)
    return [_as_part(images[int(piece)] if place % 2 else piece) for place, piece in enumerate(pieces)]


def _is_part(value: Any) -> bool:
    """A record such as `{"type": "text", "text": "a", "page": 1}` is data, of which the model must see every field."""
    if not isinstance(value, Mapping) or value.get("type") not in _PART_TYPES:
        return False
    if any(name not in _PART_FIELDS and field is not None for name, field in value.items()):
        return False
    if value["type"].endswith("text"):
        return isinstance(value.get("text"), str)
    return any(value.get(name) for name in _IMAGE_FIELDS)


def is_image(value: Any) -> bool:
    if isinstance(value, bytes):
        return value.startswith((b"\x89PNG\r\n", b"\xff\xd8\xff"))
    if _is_part(value):
        return not value["type"].endswith("text")
    pillow = sys.modules.get("PIL.Image")  # Code that has not imported it has no such image.
    return pillow is not None and isinstance(value, pillow.Image)


def _as_part(item: Any) -> Any:
    if isinstance(item, str):
        return {"type": "text", "text": _encodable(item)}
    if isinstance(item, Mapping):
        if item["type"].endswith("text"):
            return _as_part(item["text"])
        return _as_part(item["image"]) if is_image(item.get("image")) else json.loads(json.dumps(item, default=str))
    if not isinstance(item, bytes):
        from rl_core.system.images import png_bytes

        item = png_bytes(item)
    return {"type": "image", "image": f"data:;base64,{base64.b64encode(item).decode()}"}


def _encodable(text: str) -> str:
    return text.encode(errors="replace").decode()
