"""Summarises a run in a few lines and rows, which the terminal, the report and Prefect all show."""

import re
from collections.abc import Iterator, Mapping
from contextlib import suppress
from typing import Any

from rl_core.algorithm.zeroed import REASONS
from rl_core.analysis.explain import Contrast, Explanation
from rl_core.errors import BadInput
from rl_core.store.folder import RunFolder

type Series = Mapping[str, Mapping[int, float]]
"""Each metric's values by step."""

GATE_HEADER = ("gate", "state", "masked", "would mask", "correct among them")
_PART = "train/reward/"
_GATE_SWITCH = re.compile(r"train/gates/([^/]+)/enabled")


def gate_rows(series: Series) -> Iterator[tuple[Any, ...]]:
    """Yields a row for each gate that the run recorded: what it masked, or what it would have masked if it is off."""
    names = [match[1] for match in map(_GATE_SWITCH.fullmatch, series) if match]
    for name in names:
        prefix = f"train/gates/{name}"
        threshold = max(series.get(f"{prefix}/threshold", {}).values(), default=0)
        above = f" (above {threshold:g})" if threshold else ""
        if _total(series, f"{prefix}/enabled"):
            masked = _total(series, f"{prefix}/masked")
            yield name, f"on{above}", masked, None, _total(series, f"{prefix}/masked_correct")
        else:
            fired = _total(series, f"{prefix}/fired")
            yield name, f"off{above}", None, fired, _total(series, f"{prefix}/fired_correct")


def overview(run: RunFolder) -> dict[str, Any]:
    """Returns the facts that a list of runs shows about one run."""
    manifest = run.manifest
    series: Series = {}
    mlflow = None
    problem = None
    try:
        series = run.journal.series()
        mlflow = run.mlflow
    except BadInput as error:  # One damaged run must not hide the others.
        problem = str(error)
    last = {name: values[max(values)] for name, values in series.items()}
    generated = _total(series, "train/samples/generated")
    return {
        **manifest.model_dump(include={"run_id", "name", "created", "host", "rehearsal"}),
        "run_name": manifest.run_name or _run_name(run) or manifest.name,
        "status": run.status,
        "run_dir": run.path,
        "problem": problem,
        "mlflow_run_id": mlflow.run_id if mlflow else None,
        "steps": max(series.get("train/samples/generated", {}), default=0),
        "reward": last.get("train/reward"),
        "reward_parts": reward_parts(last),
        "accuracy": last.get("validation/accuracy"),
        "best_accuracy": max(series.get("validation/accuracy", {}).values(), default=None),
        "masked_fraction": _total(series, "train/samples/masked") / generated if generated else None,
    }


def reward_parts[T](metrics: Mapping[str, T]) -> dict[str, T]:
    """Returns what the metrics have for each part of the training reward, by the part's name."""
    return {name.removeprefix(_PART): value for name, value in metrics.items() if name.startswith(_PART)}


def _run_name(run: RunFolder) -> str | None:
    with suppress(BadInput, KeyError):  # One damaged recipe must not hide the other runs.
        name: str | None = run.settings["logger"]["mlflow"]["run_name"]
        return name
    return None


def balance(trained: int, masked: int, dropped: int) -> str:
    """Formats the sample counts as a sum."""
    return f"{trained + masked + dropped:,} samples = {trained:,} trained + {masked:,} masked + {dropped:,} dropped"


def no_gradient_lines(counts: Mapping[str, int]) -> Iterator[str]:
    for reason, count in counts.items():
        yield f"{count:,} of the trained samples had an advantage and no policy gradient, because of {reason}."


def outcome_lines(series: Series) -> Iterator[str]:
    """Yields a line with the sample counts, and the first and last of the reward's parts and of validation."""
    yield balance(
        trained=_total(series, "train/samples/trained"),
        masked=_total(series, "train/samples/masked"),
        dropped=_total(series, "train/samples/dropped"),
    )
    zeroed = {reason: _total(series, f"train/zeroed/{reason}/samples") for reason in REASONS}
    yield from no_gradient_lines({reason: count for reason, count in zeroed.items() if count})
    for name, values in reward_parts(series).items():
        yield f"Reward part {name}: {_first_and_last(values)}"
    if loss := series.get("validation/loss"):
        yield f"Validation loss: {_first_and_last(loss)}"
    if accuracy := series.get("validation/accuracy"):
        yield f"Validation accuracy: {_first_and_last(accuracy)}"


def _first_and_last(values: Mapping[int, float]) -> str:
    return " → ".join(f"{values[step]:.3f} at step {step}" for step in sorted({min(values), max(values)}))


BIAS_HEADER = ("gate", "fired on", "their length", "others' length", "their accuracy", "others' accuracy")


def bias_rows(explanation: Explanation) -> Iterator[tuple[Any, ...]]:
    """Yields a row for each gate that fired, which compares the samples that it fired on with the rest."""
    for gate in explanation.gates:
        if gate.fired:
            yield gate.name, gate.fired, gate.length.fired, gate.length.rest, gate.correct.fired, gate.correct.rest


def bias_notes(explanation: Explanation) -> Iterator[str]:
    """Yields a sentence for each gate whose samples differ clearly from the rest, in length or in accuracy."""
    for gate in explanation.gates:
        traits = []
        if gate.length.differs:
            traits.append("longer" if _is_higher_where_fired(gate.length) else "shorter")
        if gate.correct.differs:
            traits.append("more often correct" if _is_higher_where_fired(gate.correct) else "less often correct")
        if traits:
            verb = "masks" if gate.enabled else "would mask"
            yield f"Bias: {gate.name} {verb} samples that are {' and '.join(traits)} than the rest."


def _is_higher_where_fired(contrast: Contrast) -> bool:
    return (contrast.fired or 0) > (contrast.rest or 0)


def _total(series: Series, metric: str) -> int:
    return int(sum(series.get(metric, {}).values()))
