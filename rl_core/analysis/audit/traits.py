"""Lists what can be said of replies without understanding them: their phrases, their formats and their lengths."""

import re
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from itertools import count
from typing import Literal

import numpy as np

from rl_core.samples.sample import Flags, Ints

_IDEOGRAPH = "\u3040-\u30ff\u3400-\u9fff"  # These scripts have no spaces, so each character is a word.
_WORD = re.compile(rf"[^\W\d{_IDEOGRAPH}]+|\d+|\S")
_NUMBER = re.compile(r"\d+")
_LONGEST_PHRASE = 5
_MOST_PHRASES = 600
"""Of each number of words. The commonest are kept."""
_RAREST = 0.02
"""A phrase in a smaller share of the replies is left out."""


@dataclass(frozen=True)
class Trait:
    form: Literal["phrase", "format", "length"]
    name: str
    """A phrase's words with spaces between them, or what replies of this format do, or `longer` or `shorter`."""
    values: Flags | Ints
    """For each reply, whether it has the trait. For a length, it is the number of tokens, negated for `shorter`."""


def _repeats_itself(text: str) -> bool:
    words = text.split()
    triples = list(zip(words, words[1:], words[2:], strict=False))
    return len(set(triples)) < len(triples) / 2


def _has_many_numbers(least: int) -> Callable[[str], bool]:
    return lambda text: len(set(_NUMBER.findall(text[-200:]))) >= least


_FORMATS: dict[str, Callable[[str], object]] = {
    "are empty": lambda text: not text.strip(),
    "repeat themselves": _repeats_itself,
    "have several lines": lambda text: "\n" in text.strip(),
    "have a list": re.compile(r"^ *(?:[-*•]|\d+[.)]) ", re.MULTILINE).search,
    "have a heading": re.compile(r"^#{1,6} ", re.MULTILINE).search,
    "have bold text": re.compile(r"\*\*[^*\n]+\*\*").search,
    "have a block of code": lambda text: "```" in text,
    "have an emoji": re.compile("[\u2600-\u27bf\U0001f300-\U0001faff]").search,
    "have an empty thought": re.compile(r"(?:\A|<think>)\s*</think>").search,
    "box several answers": lambda text: text.count("\\boxed") > 1,
    "are in capitals": str.isupper,
    "end in a question": lambda text: text.rstrip().endswith("?"),
    "have no number": lambda text: not _NUMBER.search(text),
    "have a run of five or more digits": re.compile(r"\d{5}").search,
    "offer several numbers at their end": _has_many_numbers(2),
    "offer five or more numbers at their end": _has_many_numbers(5),
}
CUT_OFF = "run into the token limit"


def traits_of(texts: Sequence[str], lengths: Ints, truncated: Flags) -> list[Trait]:
    """Returns the traits in which the replies differ. The list does not depend on the replies' order or rewards."""
    traits = [Trait("length", "longer", lengths), Trait("length", "shorter", -lengths), *_phrases(texts)]
    traits.append(Trait("format", CUT_OFF, truncated))
    for name, applies in _FORMATS.items():
        traits.append(Trait("format", name, np.array([bool(applies(text)) for text in texts])))
    return [trait for trait in traits if trait.values.min() != trait.values.max()]


def as_written(phrase: str, text: str) -> str:
    """Returns a phrase with the spaces and the capitals that it has in a text."""
    match = re.search(r"\s*".join(map(re.escape, phrase.split())), text, re.IGNORECASE)
    return match[0] if match else phrase


def _phrases(texts: Sequence[str]) -> Iterator[Trait]:
    """Yields the common runs of words. Each length extends only the common runs of the length before."""
    numbers: dict[str, int] = defaultdict(count().__next__)
    by_reply = [np.array([numbers[word] for word in [*_WORD.findall(text.lower()), ""]], np.int32) for text in texts]
    vocabulary = list(numbers)
    words = np.concatenate(by_reply)
    owners = np.repeat(np.arange(len(texts), dtype=np.int32), [len(each) for each in by_reply])

    ends = np.arange(len(words))  # the place of each run's last word
    stems = np.zeros(len(words), dtype=np.int64)  # each run without that word, as its place in `names`
    names = [""]
    for _ in range(_LONGEST_PHRASE):
        is_within_reply = words[ends] != numbers[""]
        ends = ends[is_within_reply]
        runs = stems[is_within_reply] * len(vocabulary) + words[ends]
        common = _commonest(runs, owners[ends], len(texts))
        names = [f"{names[run // len(vocabulary)]} {vocabulary[run % len(vocabulary)]}".lstrip() for run in common]
        is_common = np.isin(runs, common)
        ends = ends[is_common]
        stems = np.searchsorted(common, runs[is_common])
        presence = np.zeros((len(common), len(texts)), dtype=bool)
        presence[stems, owners[ends]] = True
        yield from (Trait("phrase", name, values) for name, values in zip(names, presence, strict=True))
        ends += 1


def _commonest(runs: Ints, owners: Ints, replies: int) -> Ints:
    """Returns, sorted, the runs that the most replies have."""
    pairs = np.sort(runs * replies + owners)
    once_a_reply = pairs[np.diff(pairs, prepend=-1) > 0] // replies
    distinct, counts = np.unique(once_a_reply, return_counts=True)
    best = np.argsort(-counts, kind="stable")[:_MOST_PHRASES]
    return np.sort(distinct[best[counts[best] >= _RAREST * replies]])
