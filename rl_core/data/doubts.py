"""Finds what a row holds that would not reach the model or the grader as its author meant."""

import re
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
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
_BOX = re.compile(r"\\boxed\{((?:[^{}]|\{[^{}]*\})*)\}")
# One number with a decimal comma, or a list of two: 2,5 or 1.200,5, perhaps with a name, a currency or a unit.
_COMMA_NUMBER = re.compile(
    r"""(?P<before>[^\d,(\[{]*)
        (?P<whole>\d+ | \d{1,3}(?:[.\s]\d{3})+) , (?P<decimals>\d{1,2} | \d{4,} | (?<=\b0,)\d{3})
        (?P<after>(?:[^\d,]|(?<=[a-z}]\^)\d)*)""",
    re.VERBOSE,
)
# What is not written where a comma marks decimals: 0.5, (1,2), 1,-2 and 1,2,3.
_COMMA_IS_NO_DECIMAL = re.compile(
    r"\d\.(?!\d{3}\b)\d | \b0\.\d | [(\[{]-?\d+,\d+\\?[)\]}] | \d,[-\\] | \d,\d\d?,\d", re.VERBOSE
)
_ASKS_FOR_LIST = re.compile(
    r"separat\w+ .{0,30}\bcommas?\b|\bcommas?[- ](to )?separat|\b(find|enter|list|determine) all\b", re.IGNORECASE
)


@dataclass
class Commas:
    """Weighs whether a dataset's references such as `2,5` are lists, as in MATH, or may have a decimal comma."""

    doubtful: list[tuple[int, str]] = field(default_factory=list)
    """Each such reference whose own row does not settle it, after its line."""
    signs_of_lists: int = 0
    """The number of rows whose reference has a decimal point, or a comma that can only part a list."""

    def count(self, line: int, answers: Sequence[str], prompt: Sequence[str]) -> None:
        values = list(map(_last_box, answers))
        numbers = [value for value in values if _COMMA_NUMBER.fullmatch(value)]
        if not numbers:
            self.signs_of_lists += any(map(_COMMA_IS_NO_DECIMAL.search, values))
        elif numbers[0].replace(",", ".") not in values and not any(map(_ASKS_FOR_LIST.search, prompt)):
            self.doubtful.append((line, numbers[0][:40]))

    @property
    def are_lists(self) -> bool:
        return self.signs_of_lists > len(self.doubtful)


def with_decimal_point(answer: str) -> str:
    """Rewrites a reference such as `2,05`, which is no list, because no item of one would begin with a zero."""
    number = _COMMA_NUMBER.fullmatch(answer)
    if not number or not re.match(r"0\d", number["decimals"]):
        return answer
    whole = re.sub(r"\D", "", number["whole"])
    return f"{number['before']}{whole}.{number['decimals']}{number['after']}"


def _last_box(answer: str) -> str:
    boxes: list[str] = _BOX.findall(answer)
    return boxes[-1] if boxes else answer


def media_columns(row: Mapping[str, Any], prompt: str, named: Collection[str]) -> Iterator[str]:
    """Yields the columns that hold an image, a sound or a video. A caption or a container's name is only text."""
    for name, value in row.items():
        kind = _MEDIA_COLUMN.fullmatch(normalise_name(name))
        if not kind or normalise_name(name) in named or not as_text(value).strip():
            continue
        if is_media(unpack(value)) or (unpack(value) and f"<{kind[1]}>" in prompt):
            yield name


def is_media(value: Any) -> bool:
    """Tells whether a cell looks like a file's content, name or address."""
    if isinstance(value, str):
        return bool(_MEDIA_AS_TEXT.search(value[:1000]))
    if isinstance(value, list):
        return any(map(is_media, value))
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
