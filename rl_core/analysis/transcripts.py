"""Chooses a few of a step's samples that are worth reading, and decodes each into its turns."""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import partial
from itertools import chain, zip_longest
from typing import Any

import pyarrow as pa

from rl_core.chat.messages import ToolCall
from rl_core.chat.replies import ReplyParser
from rl_core.samples.sample import Turn
from rl_core.samples.turn_tree import TurnNode, turn_tree


@dataclass(frozen=True)
class Exchange:
    """One turn of a sample."""

    seen: str
    """What was added to the context before the turn: the prompt, the results of tools, or a rewritten history."""
    said: str
    tool_calls: tuple[ToolCall, ...]
    node: TurnNode
    images: tuple[str, ...] = ()
    """The hashes of the images in `seen`, which has `<image HASH>` in the place of each."""

    @property
    def turn(self) -> Turn:
        return self.node.turn


def rows_to_read(table: pa.Table, limit: int, step: int) -> list[int]:
    """Returns a row for each gate that masked, then the best and the worst trained row, and so on in turn.

    The gates' order rotates with the step, so that each appears even if there are more gates than places.
    """
    by_gate: dict[str, list[int]] = {}
    for row, reasons in enumerate(table["reasons"].to_pylist()):
        for gate in reasons:
            by_gate.setdefault(gate, []).append(row)
    masked = list(by_gate.values())
    first = step % len(masked) if masked else 0
    rewards = table["reward"].to_pylist()
    trained = [row for row, fate in enumerate(table["fate"].to_pylist()) if fate == "trained"]
    trained.sort(key=rewards.__getitem__)
    in_turn = chain.from_iterable(zip_longest(*masked[first:], *masked[:first], trained[::-1], trained))
    return list(dict.fromkeys(row for row in in_turn if row is not None))[:limit]


def exchanges(row: dict[str, Any], parser: ReplyParser) -> Iterator[Exchange]:
    """Yields the turns of a row of the ledger, in the order of their tree."""
    ids = row["token_ids"]
    decode = partial(parser.tokenizer.decode, clean_up_tokenization_spaces=False)
    for node in turn_tree(ids, [Turn(**fields) for fields in row["turns"]]):
        turn = node.turn
        images = [image for image in row.get("images") or [] if node.input_start <= image["start"] < turn.start]
        seen = ""
        start = node.input_start
        for image in images:
            seen += f"{decode(ids[start : image['start']])}<image {image['hash']}>"
            start = image["end"]
        seen += decode(ids[start : turn.start])
        reply = parser.parse(ids[: turn.start], ids[turn.start : turn.end], tools=())
        yield Exchange(seen, reply.text, reply.tool_calls, node, tuple(image["hash"] for image in images))
