"""Decodes the first row of each stored dataset, with its trained tokens marked, for `winnow check`."""

from collections.abc import Iterator
from dataclasses import dataclass
from itertools import groupby
from operator import attrgetter
from typing import TYPE_CHECKING

from rl_core.data.prepare import Datasets
from rl_core.data.stored.examples import ExampleSet
from rl_core.samples.sample import Sample

if TYPE_CHECKING:
    from rl_core.chat.template import Chat

_REPLIES = {None: None, True: "chosen", False: "rejected"}


@dataclass(frozen=True)
class Piece:
    text: str
    trained: bool


@dataclass(frozen=True)
class FirstRow:
    name: str
    split: str
    reply: str | None
    """For a pair, `chosen` or `rejected`."""
    trained_tokens: int
    contexts: list[list[Piece]]


def first_rows_of(datasets: Datasets, chat: "Chat") -> Iterator[FirstRow]:
    for split, sets in [("train", datasets.train), ("validation", datasets.validation)]:
        for examples in sets:
            if isinstance(examples, ExampleSet):
                for sample in examples[0].samples("first"):
                    yield FirstRow(
                        examples.task, split, _REPLIES[sample.preferred], sample.length, marked(sample, chat)
                    )


def marked(sample: Sample, chat: "Chat") -> list[list[Piece]]:
    """Returns the text of each of a sample's contexts, in pieces that are trained on or not."""

    def piece(start: int, end: int, *, trained: bool) -> Piece:
        return Piece(chat.tokenizer.decode(sample.token_ids[start:end], clean_up_tokenization_spaces=False), trained)

    contexts = []
    for start, turns in groupby(sample.turns, key=attrgetter("context_start")):
        pieces = []
        for turn in turns:
            pieces += [piece(start, turn.start, trained=False), piece(turn.start, turn.end, trained=True)]
            start = turn.end
        contexts.append(pieces)
    return contexts
