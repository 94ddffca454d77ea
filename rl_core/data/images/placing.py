"""Puts the images of a row's columns into its messages."""

import re
from collections.abc import Mapping, Sequence
from typing import Any

from rl_core.chat.marks import EMPTY_MARK
from rl_core.chat.messages import Message
from rl_core.data.images.rows import IMAGE_COLUMNS, column_images
from rl_core.data.names import first_column
from rl_core.errors import BadInput

IMAGE_TAG = "<image>"
_PLACE = re.compile(f"{IMAGE_TAG}|{EMPTY_MARK}")
_NUMBERED_PLACE = re.compile(r"<image (\d+)>")


def attach_images(messages: Sequence[Message], row: Mapping[str, Any]) -> None:
    """Changes the messages, so that they show the images of a row that `RowImages` has stored.

    The images fill each `<image>` and each empty image part, in order, or else each `<image 1>` by its number. Without
    such places, they go before the first user message.
    """
    text = "".join(message["content"] for message in messages)
    marks = column_images(row)
    places = len(_PLACE.findall(text))
    if not marks and EMPTY_MARK not in text and not (places and first_column(row, IMAGE_COLUMNS)):
        return
    if places:
        if places != len(marks):
            raise BadInput(f"the prompt has places for {places} images, and the row's columns hold {len(marks)}.")
        remaining = iter(marks)
        for message in messages:
            message["content"] = _PLACE.sub(lambda _: next(remaining), message["content"])
        return
    for message in messages:
        message["content"] = _NUMBERED_PLACE.sub(lambda place: _numbered(marks, int(place[1])), message["content"])
    unshown = [mark for mark in marks if not any(mark in message["content"] for message in messages)]
    first = next((message for message in messages if message["role"] == "user"), None)
    if unshown and first is None:
        raise BadInput(f"the row has images, and neither {IMAGE_TAG} nor a user message to put them into.")
    if first:
        first["content"] = "".join(unshown) + first["content"]


def _numbered(marks: Sequence[str], number: int) -> str:
    if not 1 <= number <= len(marks):
        raise BadInput(f"the prompt has <image {number}>, and the row's columns hold {len(marks)} images.")
    return marks[number - 1]
