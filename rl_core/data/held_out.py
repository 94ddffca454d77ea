"""Keeps validation prompts out of training: it chooses held-out rows, and separates sets that share prompts."""

import math
from collections.abc import Sequence
from itertools import product

import numpy as np

from rl_core.data.prompts import PromptSet
from rl_core.errors import BadInput
from rl_core.samples.sample import Flags, Ints


def choose_held_out(prompts: PromptSet, size: float, seed: int, rules_version: int) -> Flags:
    """Marks the rows to hold out for validation. `size` is a number of rows, or a fraction if it is below 1.

    Rows with the same prompt stay on the same side, even if that holds out a few more than were asked for.
    """
    keys = prompts.column("key")
    wanted_rows = int(size) if size >= 1 else math.ceil(round(size * len(keys), 6))
    unique_keys, first_rows, rows_per_key = np.unique(keys, return_index=True, return_counts=True)
    if rules_version == 1:
        order = np.random.default_rng(seed).permutation(len(unique_keys))
    else:  # A row's rank depends on no other row, so adding or losing rows leaves the others on their side.
        questions = prompts.column("question")[first_rows]
        order = np.lexsort((_ranks(unique_keys, seed), _ranks(questions, seed)))
    keys_needed = np.searchsorted(rows_per_key[order].cumsum(), wanted_rows) + 1
    return np.isin(keys, unique_keys[order[:keys_needed]])


def _ranks(hashes: Ints, seed: int) -> Ints:
    """Shuffles 64-bit hashes, by a product with an odd number that follows from the seed."""
    (factor,) = np.random.SeedSequence(seed).generate_state(1, np.uint64) | np.uint64(1)
    ranks: Ints = hashes.astype(np.uint64) * factor
    return ranks


def shared_rows(prompts: PromptSet, others: Sequence[PromptSet]) -> Flags:
    """Marks the rows whose prompt is also in one of the other sets."""
    shared = np.zeros(len(prompts), bool)
    for other, column in product(others, ("key", "shown")):
        shared |= np.isin(prompts.column(column), other.column(column))
    return shared


def rows_to_leave_out(train: Sequence[PromptSet], validation: Sequence[PromptSet]) -> tuple[list[Flags], list[Flags]]:
    """Marks the rows of each training set, and of each validation set, that must go for the splits to share none.

    A shared prompt leaves training. If that would empty a training set, that set's prompts leave validation instead.
    """
    kept_whole = [prompts for prompts in train if shared_rows(prompts, validation).all()]
    from_validation = [shared_rows(prompts, kept_whole) for prompts in validation]
    for prompts, rows in zip(validation, from_validation, strict=True):
        if rows.all():
            raise BadInput(
                f"Every prompt of the validation set {prompts.task} is also trained on, so it would measure nothing "
                "new. Give it other prompts, or set data.allow_validation_overlap=true."
            )
    remaining = [prompts.without(rows) for prompts, rows in zip(validation, from_validation, strict=True)]
    return [shared_rows(prompts, remaining) for prompts in train], from_validation
