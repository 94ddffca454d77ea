"""Finds what a row holds that would not reach the model as its author meant."""

import re
from collections.abc import Collection, Iterator, Mapping
from typing import Any

from rl_core.data.cells import as_text, unpack
from rl_core.data.names import normalise_name

CHOICE_COLUMNS = ("choices", "options")
COMPANION_COLUMNS = ("instruction", "input", "context", "passage", "history", *CHOICE_COLUMNS)
_MEDIA_COLUMN = re.compile(r"(?:decoded_)?(image|audio|video)s?(_(urls?|paths?|files?|\d+))?")
_MEDIA_AS_TEXT = re.compile(
    r"^\s*(data:|(https?|file|s3|gs)://|[A-Za-z0-9+/=]{200})"
    r"|\.(png|jpe?g|gif|webp|bmp|tiff?|wav|mp3|flac|ogg|m4a|mp4|webm|avi|mov|mkv)\s*$",
    re.IGNORECASE,
)
_OPEN_ENDING = re.compile(r"(\b(is|are|equals|that|so|first)|[:=,({\[]|<\w+>|<\|\w+\|>)\s*\Z", re.IGNORECASE)


def media_columns(row: Mapping[str, Any], prompt: str, named: Collection[str]) -> Iterator[str]:
    """Yields the columns that hold an image, a sound or a video. A caption or a container's name is only text."""
    for name, value in row.items():
        kind = _MEDIA_COLUMN.fullmatch(normalise_name(name))
        if not kind or normalise_name(name) in named or not as_text(value).strip():
            continue
        if _is_media(unpack(value)) or (unpack(value) and f"<{kind[1]}>" in prompt):
            yield name


def _is_media(value: Any) -> bool:
    if isinstance(value, str):
        return bool(_MEDIA_AS_TEXT.search(value[:1000]))
    if isinstance(value, list):
        return any(map(_is_media, value))
    if isinstance(value, Mapping):
        return any(item is not None for item in value.values())
    return not isinstance(value, int | float | None)


def unshown_columns(row: Mapping[str, Any], names: Collection[str], shown: str) -> Iterator[str]:
    """Yields those of the named columns that hold something which the text `shown` does not."""
    return (name for name, value in row.items() if normalise_name(name) in names and not _is_shown(value, shown))


def _is_shown(cell: Any, text: str) -> bool:
    if as_text(cell).strip() in text:
        return True
    value = unpack(cell)
    if isinstance(value, Mapping):
        value = list(value.values())
    return isinstance(value, list) and all(_is_shown(item, text) for item in value)


def is_plainly_unfinished(reply: str, answers: Collection[str]) -> bool:
    """Tells whether a reply breaks off, as `The answer is` does, before it has named an accepted answer."""
    names_answer = any(re.search(rf"(?<!\w){re.escape(answer)}(?!\w)", reply) for answer in answers if answer)
    return not names_answer and bool(_OPEN_ENDING.search(reply[-100:]))
