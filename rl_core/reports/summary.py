"""A run in a few lines and rows, as the terminal, the report and Prefect all show it."""

from collections.abc import Iterator, Mapping
from typing import Any

from rl_core.analysis.explain import Explanation
from rl_core.samples.gates import GATES
from rl_core.store.folder import RunFolder

type Series = Mapping[str, Mapping[int, float]]

GATE_HEADER = ("gate", "state", "masked", "would mask", "correct among them")


def gate_rows(series: Series) -> Iterator[tuple[Any, ...]]:
    """What each gate masked over the run, or would have if it is off."""

    def total(name: str) -> int:
        return _total(series, f"train/gates/{name}")

    for name in (gate.name for gate in GATES):
        threshold = max(series.get(f"train/gates/{name}/threshold", {}).values(), default=0)
        above = f" (above {threshold:g})" if threshold else ""
        if total(f"{name}/enabled"):
            yield name, f"on{above}", total(f"{name}/masked"), None, total(f"{name}/masked_correct")
        else:
            yield name, f"off{above}", None, total(f"{name}/fired"), total(f"{name}/fired_correct")


def overview(run: RunFolder) -> dict[str, Any]:
    manifest, series = run.manifest, run.journal.series()
    last = {name: values[max(values)] for name, values in series.items()}
    generated = _total(series, "train/samples/generated")
    return {
        **manifest.model_dump(include={"run_id", "name", "created", "host"}),
        **{"status": run.status, "run_dir": run.path, "mlflow_run_id": run.mlflow and run.mlflow.run_id},
        "steps": max(series.get("train/samples/generated", [0])),
        "reward": last.get("train/reward"),
        "accuracy": last.get("validation/accuracy"),
        "masked_fraction": _total(series, "train/samples/masked") / generated if generated else None,
    }


def balance(trained: int, masked: int, dropped: int) -> str:
    return f"{trained + masked + dropped:,} samples = {trained:,} trained + {masked:,} masked + {dropped:,} dropped"


def outcome_lines(series: Series) -> Iterator[str]:
    """The books, and how validation accuracy moved."""
    yield balance(*(_total(series, f"train/samples/{fate}") for fate in ("trained", "masked", "dropped")))
    accuracy = series.get("validation/accuracy", {})
    if ends := sorted({min(accuracy), max(accuracy)} if accuracy else ()):
        yield "Validation accuracy: " + " → ".join(f"{accuracy[step]:.3f} at step {step}" for step in ends)


BIAS_HEADER = ("gate", "fired on", "their length", "others' length", "their accuracy", "others' accuracy")


def bias_rows(explanation: Explanation) -> Iterator[tuple[Any, ...]]:
    for gate in (gate for gate in explanation.gates if gate.fired):
        yield gate.name, gate.fired, gate.length.fired, gate.length.rest, gate.correct.fired, gate.correct.rest


def bias_notes(explanation: Explanation) -> Iterator[str]:
    for gate in explanation.gates:
        contrasts = (gate.length, "longer", "shorter"), (gate.correct, "more often correct", "less often correct")
        if traits := [up if (c.fired or 0) > (c.rest or 0) else down for c, up, down in contrasts if c.differs]:
            verb = "masks" if gate.enabled else "would mask"
            yield f"Bias: {gate.name} {verb} samples that are {' and '.join(traits)} than the rest."


def _total(series: Series, metric: str) -> int:
    return int(sum(series.get(metric, {}).values()))
