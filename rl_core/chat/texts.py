"""Decodes the text of a sample, for the user's gates and for those who read a run."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import lru_cache
from pathlib import Path

from rl_core.chat.replies import ReplyParser
from rl_core.errors import BadInput
from rl_core.samples.sample import Turn


@dataclass(frozen=True)
class Texts:
    prompt: str
    """All that came before the first turn, with the chat template's special tokens."""
    turns: list[str]
    """The sampled text of each turn, without the token that ended it."""

    @property
    def completion(self) -> str:
        return "\n".join(self.turns)


def texts_of(ids: list[int], turns: Sequence[Turn], parser: ReplyParser) -> Texts:
    return Texts(prompt_of(ids, turns, parser), [parser.decode(ids[turn.start : turn.end]) for turn in turns])


def prompt_of(ids: list[int], turns: Sequence[Turn], parser: ReplyParser) -> str:
    return _decode_prompt(tuple(ids[: turns[0].start] if turns else ids), parser)


@lru_cache(maxsize=1)  # The samples of a group follow each other.
def _decode_prompt(ids: tuple[int, ...], parser: ReplyParser) -> str:
    return str(parser.tokenizer.decode(list(ids), clean_up_tokenization_spaces=False))


def stored_parser(tokenizer_folder: Path) -> ReplyParser:
    from transformers import AutoTokenizer  # This import takes seconds.

    if not tokenizer_folder.is_dir():
        raise BadInput(f"The samples cannot be decoded, because {tokenizer_folder} is missing.")
    return ReplyParser(AutoTokenizer.from_pretrained(tokenizer_folder))
