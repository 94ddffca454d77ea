"""Finds out which rank hangs and which ranks only wait for it, and describes them."""

import re
import time
from collections.abc import Collection, Mapping
from contextlib import suppress
from dataclasses import dataclass, field, replace
from multiprocessing.connection import Connection
from typing import Any, Literal

from rl_core.trainer.ranks import wire
from rl_core.trainer.ranks.watcher import ANSWER_SECONDS

_STATES = {
    "running": "hangs",
    "native": "hangs in native code",
    "stopped": "was stopped by a signal",
    "silent": "does not answer, and its node may be down",
}
_COMMUNICATING = re.compile(r"torch/distributed/(distributed_c10d|c10d_logger)\.py|p2p_communication\.py")
_RANKS_QUOTED = 4


@dataclass(frozen=True)
class Sighting:
    """What a rank's watcher saw."""

    state: Literal["running", "native", "stopped", "silent"] = "silent"
    stack: list[str] = field(default_factory=list)
    """The main thread's frames, with the most recent call first."""
    collectives: dict[str, int] = field(default_factory=dict)
    """The number of collectives that the rank has begun in each of its groups."""


def look_at_ranks(watchers: Mapping[int, Connection]) -> dict[int, Sighting]:
    """Asks every watcher. Stacks are forced out only afterwards, because that lets a stopped rank go on."""
    answers = _ask(watchers, "look")
    sightings = {rank: Sighting(**answers.get(rank, {})) for rank in sorted(watchers)}
    stuck = {rank: watchers[rank] for rank, seen in sightings.items() if seen.state in ("native", "stopped")}
    for rank, answer in _ask(stuck, "dump").items():
        sightings[rank] = replace(sightings[rank], stack=answer.get("stack", []))
    return sightings


def find_culprits(sightings: Mapping[int, Sighting], busy: Collection[int]) -> list[int]:
    """Returns those of the busy ranks that wait for no other. It is empty if all of them wait."""
    # A rank that only waits still answers, because torch gives up the interpreter lock while it waits.
    frozen = [rank for rank in busy if sightings[rank].state != "running"]
    return sorted(frozen or [rank for rank in busy if not _waits(sightings[rank], sightings.values())])


def describe_hang(sightings: Mapping[int, Sighting], busy: Collection[int]) -> str:
    """Names the ranks that hang, with their stacks. `busy` holds the ranks that have not finished the command."""
    culprits = find_culprits(sightings, busy)
    lines = []
    for rank in culprits[:_RANKS_QUOTED]:
        lines.append(f"Trainer rank {rank} {_STATES[sightings[rank].state]}. {_stack(sightings[rank])}")
    if unquoted := culprits[_RANKS_QUOTED:]:
        lines.append(f"Ranks that also hang: {_listed(unquoted)}.")
    if not culprits:
        lines.append("Every busy rank waits in a collective, so no single one can be named.")
        lines += [f"Rank {rank} waits. {_stack(sightings[rank])}" for rank in sorted(busy)[:_RANKS_QUOTED]]
    if waiting := set(busy) - set(culprits):
        lines.append(f"Ranks that wait for others: {_listed(waiting)}.")
    if finished := sightings.keys() - set(busy):
        lines.append(f"Ranks that have finished: {_listed(finished)}.")
    return "\n".join(lines)


def all_stacks(sightings: Mapping[int, Sighting]) -> str:
    return "".join(f"Rank {rank} ({seen.state}). {_stack(seen)}\n\n" for rank, seen in sightings.items())


def _waits(rank: Sighting, everyone: Collection[Sighting]) -> bool:
    """Tells whether a rank is inside a collective, or has begun one that another member has not.

    The stack alone is not enough. NCCL's calls return at once, and the rank blocks when it next needs a result.
    """
    if rank.stack and _COMMUNICATING.search(rank.stack[0]):
        return True
    return any(
        other.collectives.get(group, count) < count for other in everyone for group, count in rank.collectives.items()
    )


def _ask(watchers: Mapping[int, Connection], question: str) -> dict[int, dict[str, Any]]:
    """Returns the answers that come in time."""
    for connection in watchers.values():
        with suppress(OSError):
            wire.send(connection, ask=question)
    deadline = time.monotonic() + 5 * ANSWER_SECONDS
    answers: dict[int, dict[str, Any]] = {}
    for rank, connection in watchers.items():
        with suppress(EOFError, OSError):
            while rank not in answers and connection.poll(max(0, deadline - time.monotonic())):
                message = wire.receive(connection)
                if "progress" not in message:
                    answers[rank] = message
    return answers


def _stack(sighting: Sighting) -> str:
    if not sighting.stack:
        return "Its stack could not be read."
    return "\n  ".join(["Its stack, with the most recent call first:", *sighting.stack])


def _listed(ranks: Collection[int]) -> str:
    return ", ".join(map(str, sorted(ranks)))
