"""Lets each rank read only its own part of a batch's routes, which are by far the batch's largest array.

The batch's file has a table of routes for each router, and a sequence has each token's place in those tables.
Tokens of a common prefix have one place, so a rank can plan every rank's packs from the places alone.
"""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from itertools import pairwise
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray
from safetensors import safe_open

from rl_core.algorithm.updates import Tokens
from rl_core.samples.arrays import ROUTE_PLACES, ROUTED_EXPERTS, TokenArray, TokenArrays
from rl_core.samples.images import distinct_ids
from rl_core.samples.prefix_tree import common_length, sort_key
from rl_core.trainer.pack import Pack

TABLE_PREFIX = "routes."
"""In a batch's file, a table's name is this and its router's number."""


@dataclass(frozen=True, eq=False)
class FiledTokens(Tokens):
    """A sequence that was read from a batch's file. It has `ROUTE_PLACES` instead of `ROUTED_EXPERTS`."""

    file: Path = field(kw_only=True)


@dataclass(frozen=True)
class _Context:
    """The tokens of one context that have routes."""

    ids: NDArray[Any]
    routes: NDArray[Any]
    places: NDArray[Any]
    """A view into its sequence's places."""

    def common_with(self, other: "_Context") -> int:
        same_ids = common_length(self.ids, other.ids)
        return common_length(self.routes[:same_ids], other.routes[:same_ids])


def split_off_routes(sequences: Mapping[int, Tokens]) -> tuple[dict[int, Tokens], dict[str, NDArray[Any]]]:
    """Returns the sequences with places instead of routes, and the tables by name, each as [places, top k]."""
    placed = dict(sequences)
    contexts: list[_Context] = []
    for number, tokens in sequences.items():
        if ROUTED_EXPERTS in tokens.arrays:
            places = np.empty(len(tokens.arrays[ROUTED_EXPERTS]), ROUTE_PLACES.dtype)
            placed[number] = replace(tokens, arrays=_exchanged(tokens.arrays, ROUTED_EXPERTS, ROUTE_PLACES, places))
            contexts += _contexts_of(tokens, places)
    if not contexts:
        return placed, {}
    pieces = list(_assign_places(contexts))
    routers = range(pieces[0].shape[1])
    tables = {f"{TABLE_PREFIX}{router}": np.concatenate([piece[:, router] for piece in pieces]) for router in routers}
    return placed, tables


def with_routes(pack: Pack, sequences: Mapping[int, Tokens], routers: Sequence[int]) -> Pack:
    """Reads the routes of a pack that has only their places. Those of other routers than these are left as zeros."""
    if ROUTE_PLACES not in pack.arrays:
        return pack
    tokens = sequences[pack.rows[0]]
    assert isinstance(tokens, FiledTokens)
    places = pack.arrays[ROUTE_PLACES]
    stretches = np.split(places, np.flatnonzero(np.diff(places) != 1) + 1)
    parts = [slice(int(stretch[0]), int(stretch[-1]) + 1) for stretch in stretches]
    with safe_open(tokens.file, "numpy") as file:
        all_routers = sum(name.startswith(TABLE_PREFIX) for name in file.offset_keys())
        _, top_k = file.get_slice(f"{TABLE_PREFIX}0").get_shape()
        routes = np.zeros((len(places), all_routers, top_k), ROUTED_EXPERTS.dtype)
        for router in routers:
            table = file.get_slice(f"{TABLE_PREFIX}{router}")
            routes[:, router] = np.concatenate([table[part] for part in parts])
    return replace(pack, arrays=_exchanged(pack.arrays, ROUTE_PLACES, ROUTED_EXPERTS, routes))


def _contexts_of(tokens: Tokens, places: NDArray[Any]) -> Iterator[_Context]:
    routes = tokens.arrays[ROUTED_EXPERTS]
    ids = distinct_ids(tokens.ids, tokens.arrays)
    for start, end in pairwise([*tokens.context_starts, len(routes)]):
        yield _Context(ids[start:end], routes[start:end], places[start:end])


def _assign_places(contexts: Sequence[_Context]) -> Iterator[NDArray[Any]]:
    """Fills in each context's places, and yields the routes that are new, in the order of their places."""
    taken = 0
    previous = None
    for context in sorted(contexts, key=lambda context: sort_key(context.ids)):
        common = 0
        if previous:
            common = context.common_with(previous)
            context.places[:common] = previous.places[:common]
        new_routes = context.routes[common:]
        context.places[common:] = np.arange(taken, taken + len(new_routes))
        taken += len(new_routes)
        previous = context
        yield new_routes


def _exchanged(arrays: TokenArrays, old: TokenArray, new: TokenArray, values: NDArray[Any]) -> TokenArrays:
    return {array: kept for array, kept in arrays.items() if array != old} | {new: values}
