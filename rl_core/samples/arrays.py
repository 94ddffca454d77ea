"""Further arrays that a sample carries beside its logprobs, with an entry for each token.

A new array needs a declaration in `TOKEN_ARRAYS`, a generator that fills it, and code that reads it. Conversations,
the trainer's messages, packing and the ledger carry every declared array, and name none.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Literal

import numpy as np
from numpy.typing import NDArray


@dataclass(frozen=True)
class TokenArray:
    """Declares an array whose first dimension runs over tokens. It may have further dimensions."""

    name: str
    dtype: type[np.generic]
    covers: Literal["input_tokens", "generated_tokens"]
    """The input tokens are all that the model read: every token before the last generated one."""
    used_by: Literal["forward", "loss", "objective"]
    """The forward pass finds the array in `Pack.arrays`, and the loss in `Row.arrays`. No rank gets another."""
    in_ledger: bool


type TokenArrays = Mapping[TokenArray, NDArray[Any]]

ROUTED_EXPERTS = TokenArray(
    name="routed_experts",
    dtype=np.int16,
    covers="input_tokens",
    used_by="forward",
    in_ledger=False,
)
"""The experts that the generator chose: [input tokens, layers that have a router, top k], sorted along top k."""

ROUTE_PLACES = TokenArray(
    name="route_places",
    dtype=np.int64,
    covers="input_tokens",
    used_by="forward",
    in_ledger=False,
)
"""Where a batch's file has each token's `ROUTED_EXPERTS`. A rank gets these instead, and reads only what it needs."""

KEPT_TOKENS = TokenArray(
    name="kept_tokens",
    dtype=np.int32,
    covers="generated_tokens",
    used_by="forward",
    in_ledger=False,
)
"""The tokens that top-k and top-p kept: [generated tokens, width], filled up with `NO_TOKEN`.

A set that is too large for the generator to report has only `NO_TOKEN`.
"""
NO_TOKEN = -1

UNTRUNCATED_LOGPROBS = TokenArray(
    name="untruncated_logprobs",
    dtype=np.float32,
    covers="generated_tokens",
    used_by="loss",
    in_ledger=True,
)
"""The policy's logprobs over the whole vocabulary. Scoring adds them if top-k or top-p meets a KL penalty."""

IMAGE_SLOTS = TokenArray(
    name="image_slots",
    dtype=np.int64,
    covers="input_tokens",
    used_by="forward",
    in_ledger=False,
)
"""[input tokens, 2]: for a placeholder, its image's hash as a number and its row of that image's features.

Text has zeros. The array follows from `Sample.images`, and only a sample that has images gets it.
"""

TEACHER_LOGPROBS = TokenArray(
    name="teacher_logprobs",
    dtype=np.float32,
    covers="generated_tokens",
    used_by="objective",
    in_ledger=True,
)
"""The teacher's logprobs over the whole vocabulary, at the sampling temperature."""

TOKEN_ARRAYS: tuple[TokenArray, ...] = (
    ROUTED_EXPERTS,
    ROUTE_PLACES,
    KEPT_TOKENS,
    UNTRUNCATED_LOGPROBS,
    IMAGE_SLOTS,
    TEACHER_LOGPROBS,
)


def arrays_by_name() -> dict[str, TokenArray]:
    return {array.name: array for array in TOKEN_ARRAYS}


def arrays_used_by(user: Literal["forward", "loss"], arrays: TokenArrays) -> TokenArrays:
    return {array: values for array, values in arrays.items() if array.used_by == user}


def check_arrays(arrays: TokenArrays, *, input_tokens: int, generated_tokens: int) -> None:
    """Refuses an array that is not declared, or whose type or length is not the declared one."""
    for array, values in arrays.items():
        if array not in TOKEN_ARRAYS:
            raise ValueError(f"The per-token array {array.name} is not declared in TOKEN_ARRAYS.")
        if values.dtype != array.dtype:
            raise ValueError(f"The per-token array {array.name} holds {values.dtype}, not {np.dtype(array.dtype)}.")
        expected = input_tokens if array.covers == "input_tokens" else generated_tokens
        if len(values) != expected:
            raise ValueError(f"The per-token array {array.name} has {len(values)} entries for {expected} tokens.")


def append_turn(earlier: TokenArrays, turn: TokenArrays) -> TokenArrays:
    """Adds the arrays of a conversation's latest turn to those of its earlier turns.

    A turn has entries only for the input tokens that no earlier turn read. Those keep the entries that they had.
    """
    return dict(turn) | {array: np.concatenate([values, turn[array]]) for array, values in earlier.items()}


def leading_entries(arrays: TokenArrays, *, input_tokens: int, generated_tokens: int) -> TokenArrays:
    """Returns each array's entries for that many of the first tokens that it covers."""
    counts = {"input_tokens": input_tokens, "generated_tokens": generated_tokens}
    return {array: values[: counts[array.covers]] for array, values in arrays.items()}


def join_contexts(contexts: Sequence[TokenArrays], lengths: Sequence[int]) -> TokenArrays:
    """Joins the arrays of contexts that have these numbers of tokens. A token that nothing read gets zeros."""
    if len(contexts) == 1:
        return contexts[0]
    joined = {}
    for array in contexts[0]:
        pieces = [context[array] for context in contexts]
        if array.covers == "input_tokens":
            for number, piece in enumerate(pieces[:-1]):
                unread = np.zeros((lengths[number] - len(piece), *piece.shape[1:]), piece.dtype)
                pieces[number] = np.concatenate([piece, unread])
        joined[array] = np.concatenate(pieces)
    return joined
