"""Puts images into text. A message's content stays a string, in which a stored image is the mark `<image:HASH>`."""

import base64
import re
from collections.abc import Callable, Mapping
from typing import Any

from rl_core.errors import BadInput
from rl_core.system.images import check_file_size, image_cache

MARK = re.compile(r"<image:([0-9a-f]{16})>")
EMPTY_MARK = "<image:>"
"""Stands for a part that says only where an image goes, as in TRL's rows. A column of the row must fill it."""
IMAGE_PARTS = ("image", "image_url", "input_image")

_LIKE_A_MARK = re.compile(r"<image:((?:[0-9a-f]{16})?>)")
_SOURCE_FIELDS = ("bytes", "image", "image_url", "source", "base64", "data", "url", "path")
_RESIZING_FIELDS = ("min_pixels", "max_pixels", "resized_height", "resized_width")
_URL = re.compile(r"(?!file:)[a-z][a-z0-9+.-]*://", re.IGNORECASE)
_BASE64 = re.compile(r"(iVBORw0KGgo|/9j/|R0lGOD|UklGR)[A-Za-z0-9+/=\s]*")
"""It begins as a PNG, JPEG, GIF or WebP file does."""

type ReadFile = Callable[[str], bytes]


def mark_of(image_hash: str) -> str:
    return f"<image:{image_hash}>"


def is_mark(value: Any) -> bool:
    return isinstance(value, str) and bool(MARK.fullmatch(value))


def as_mere_text(text: str) -> str:
    """Puts a space into whatever looks like a mark, so that a text from outside can name no image."""
    return _LIKE_A_MARK.sub(r"<image: \1", text)


def is_url(value: Any) -> bool:
    return isinstance(value, str) and bool(_URL.match(value.strip()))


def is_inline(text: str) -> bool:
    """Tells whether a text holds an image's content, as a data URL or as bare Base64."""
    return text.startswith("data:") or bool(_BASE64.fullmatch(text))


def source_of(value: Any) -> Any:
    """Returns the bytes or the text that an image is given by, however deep a part or a cell nests it."""
    if not isinstance(value, Mapping):
        return value
    for name in _RESIZING_FIELDS:
        if value.get(name) is not None:
            raise BadInput(f"an image has its own {name}. Set sizes for all images, in policy.processor_kwargs.")
    if value.get("file_id"):
        raise BadInput("an image is given by a file_id, and Winnow keeps no uploads. Give it as a data URL.")
    return next((source_of(value[name]) for name in _SOURCE_FIELDS if value.get(name)), None)


def store_image(source: Any, read_file: ReadFile | None = None) -> str:
    """Stores an image, and returns its mark. Without `read_file`, a path is refused. A URL always is."""
    if isinstance(source, bytes):
        return mark_of(image_cache().add(source))
    if not isinstance(source, str):
        raise BadInput(f"an image should be bytes, a data URL or a file, not {source!r:.60}.")
    text = source.strip()
    if is_mark(text):
        return text
    if is_inline(text):
        return store_image(_decode_inline(text))
    if is_url(text):
        raise BadInput(f"the image {text!r:.80} is a URL, and Winnow fetches nothing. Give its content instead.")
    if read_file is None:
        raise BadInput(f"an image should be a data URL, not {text!r:.60}.")
    return store_image(read_file(text))


def as_parts(text: str, image_part: Callable[[str], dict[str, Any]], text_type: str = "text") -> list[dict[str, Any]]:
    """Splits a text at its marks. `image_part` makes the part for a hash."""
    parts = []
    for place, piece in enumerate(MARK.split(text)):
        if place % 2:
            parts.append(image_part(piece))
        elif piece:
            parts.append({"type": text_type, "text": piece})
    return parts


def with_data_urls(value: Any) -> Any:
    """Returns a row as JSON for another program: each stored image is a data URL."""
    if isinstance(value, Mapping):
        return {name: with_data_urls(item) for name, item in value.items()}
    if isinstance(value, list):
        return list(map(with_data_urls, value))
    if isinstance(value, str) and (mark := MARK.fullmatch(value)):
        return image_cache().data_url(mark[1])
    return value


def _decode_inline(text: str) -> bytes:
    header, _, encoded = text.rpartition(",")
    if header.startswith(("data:video", "data:audio")):
        raise BadInput(f"{header:.40} is no image. Winnow trains on text and images, not on video or audio.")
    check_file_size(len(encoded) * 3 // 4)
    try:
        return base64.b64decode("".join(encoded.split()), validate=True)
    except ValueError:
        raise BadInput(f"the image {text!r:.40} is not valid Base64.") from None
