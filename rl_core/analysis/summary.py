"""A run in a few lines, from its metrics alone."""

from collections.abc import Iterator, Mapping
from typing import Any

from rl_core.algorithm.gates import GATES

type Series = Mapping[str, Mapping[int, float]]

GATE_HEADER = ("gate", "state", "masked", "would mask", "correct among them")


def gate_rows(series: Series) -> Iterator[tuple[Any, ...]]:
    """What each gate masked over the run, or would have if it is off."""

    def total(name: str) -> int:
        return int(sum(series.get(f"train/gates/{name}", {}).values()))

    for name in (gate.name for gate in GATES):
        threshold = max(series.get(f"train/gates/{name}/threshold", {}).values(), default=0)
        above = f" (above {threshold:g})" if threshold else ""
        if total(f"{name}/enabled"):
            yield name, f"on{above}", total(f"{name}/masked"), None, total(f"{name}/masked_correct")
        else:
            yield name, f"off{above}", None, total(f"{name}/fired"), total(f"{name}/fired_correct")


def accuracy_change(series: Series) -> Iterator[str]:
    fates = [
        int(sum(series.get(f"train/samples/{fate}", {}).values()))
        for fate in ("generated", "trained", "masked", "dropped")
    ]
    yield "{:,} samples = {:,} trained + {:,} masked + {:,} dropped".format(*fates)
    accuracy = series.get("validation/accuracy", {})
    if ends := sorted({min(accuracy), max(accuracy)} if accuracy else ()):
        yield "Validation accuracy: " + " → ".join(f"{accuracy[step]:.3f} at step {step}" for step in ends)
