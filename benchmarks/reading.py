"""Measures the commands that read a run, on a million samples and on a tenth of that."""

import shutil
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

from benchmarks.audit import measure_audit
from benchmarks.measure import WINNOW, measure
from benchmarks.synthetic import PLANTED_PHRASE, synthetic_run
from benchmarks.viewing import view
from rl_core.store.folder import RunFolder

type Figures = dict[str, float]

_SIZES = (100_000, 1_000_000)
_QUERIES = {
    "query_numbers": "SELECT step, count(*) FROM samples WHERE correct AND fate = 'masked' GROUP BY step",
    "query_text": f"SELECT step, avg(reward) FROM samples WHERE completion LIKE '%{PLANTED_PHRASE}%' GROUP BY step",
    "query_examples": (
        f"SELECT id, prompt, completion, reference FROM samples WHERE NOT correct AND contains(completion, "
        f"'{PLANTED_PHRASE}') ORDER BY reward DESC, length DESC LIMIT 20"
    ),
}


def _query(sql: str, run: RunFolder) -> Figures:
    measured = measure([WINNOW, "query", run.path, sql, "--json"], {})
    assert measured.result["rows"]
    return {"seconds": measured.seconds, "peak_gib": measured.peak_gib}


_MEASURES: dict[str, Callable[[RunFolder], Figures]] = {name: partial(_query, sql) for name, sql in _QUERIES.items()}
_MEASURES["view"] = view
_MEASURES["audit"] = measure_audit


def reading(scratch: Path) -> dict[str, Any]:
    """Each figure is of a whole command, from its start, and of the first that reads the run in that way."""
    results = {}
    for size in _SIZES:
        run = synthetic_run(scratch / f"reading-{size}", size)
        results[str(size)] = {name: measure_one(run) for name, measure_one in _MEASURES.items()}
        shutil.rmtree(run.path)
    return results


def worst_query(results: dict[str, Any]) -> Figures:
    figures = [results[str(_SIZES[-1])][name] for name in _QUERIES]
    return {f"query_{name}": max(each[name] for each in figures) for name in ("seconds", "peak_gib")}
