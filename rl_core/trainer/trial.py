"""Makes up the update that takes the most memory, with which a trainer tries a pack size."""

import numpy as np

from rl_core.algorithm.updates import Denominators, Row, Tokens, Update
from rl_core.model.source import ModelSpec

_LONGEST_PROMPT = 128


def full_packs(model: ModelSpec, pack_tokens: int, packs: int) -> Update:
    """Returns groups that each fill a pack. Their samples are as long as the context allows."""
    random = np.random.default_rng(0)
    vocabulary = int(model.config.vocab_size)
    prompt_tokens = min(_LONGEST_PROMPT, model.context // 2)
    room = max(pack_tokens, model.context - 1) - prompt_tokens
    longest = max(1, model.context - 1 - prompt_tokens)
    rows: dict[int, Row] = {}
    for group in range(packs):
        prompt = random.integers(vocabulary, size=prompt_tokens)
        for start in range(0, room, longest):
            length = min(longest, room - start) + 1  # The model does not read a reply's last token.
            ids = np.concatenate([prompt, random.integers(vocabulary, size=length)])
            tokens = Tokens(ids, np.arange(prompt_tokens, len(ids)), str(group))
            ones = np.ones(length, dtype=np.float32)
            rows[len(rows)] = Row(tokens, advantages=ones, generation=-ones, previous=None, reference=-ones)
    return Update(rows, Denominators(packs * room, len(rows)))
