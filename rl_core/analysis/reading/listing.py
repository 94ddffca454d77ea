"""Lists the samples that pass a filter, and the replies that one prompt got at each step."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from itertools import groupby
from typing import Any

import duckdb
from pydantic import BaseModel, Field, NonNegativeInt

from rl_core.analysis.query import Connection, connect
from rl_core.analysis.reading.overview import Split, recorded_gates
from rl_core.analysis.search import FATES
from rl_core.errors import BadInput
from rl_core.store.folder import RunFolder

PAGE_SIZE = 50
_EXCERPT_CHARACTERS = 160
_BEFORE_MATCH = 16
_REPLY_CHARACTERS = 400
_REPLIES_PER_STEP = 4
_MOST_STEPS = 200

_TABLES = {
    "train": "samples",
    "validation": """(SELECT *, NULL AS fate, []::VARCHAR[] AS reasons, NULL::DOUBLE AS advantage,
        NULL::DOUBLE AS worst_logprob_gap FROM validation)""",
}
_REWARD = "CASE WHEN NOT isnan(reward) THEN reward END"
_ORDERS = {
    "newest": "-step",
    "oldest": "step",
    "highest reward": f"-{_REWARD}",
    "lowest reward": _REWARD,
    "highest advantage": "-advantage",
    "lowest advantage": "advantage",
    "longest": "-length",
    "largest logprob gap": "-worst_logprob_gap",
}
_CONDITIONS = {
    **{fate: f"fate = '{fate}'" for fate in FATES},
    "correct": "correct",
    "wrong": "NOT correct",
}


class Filter(BaseModel, frozen=True):
    split: Split = "train"
    step: NonNegativeInt | None = None
    only: str | None = None
    """A fate, `correct`, `wrong`, or `gate:NAME` for the samples on which that gate fired, whether or not it is on."""
    reply: str | None = None
    """Text that the reply has, in any case."""
    prompt: str | None = None
    """Text that the prompt has, in any case, or the prompt's id."""
    order: str = "newest"
    page: int = Field(0, ge=0, lt=10**9)


@dataclass(frozen=True)
class Listed:
    step: int
    id: str
    prompt_id: str
    fate: str | None
    reasons: list[str]
    reward: float | None
    length: int
    excerpt: str
    """The start of the reply, or the part of it around the text that was searched for."""


@dataclass(frozen=True)
class Page:
    total: int
    start: int
    samples: list[Listed]


@dataclass(frozen=True)
class CommonReply:
    id: str
    """The first sample that gave it."""
    count: int
    reward: float | None
    text: str
    """A long reply has lost its middle."""


@dataclass(frozen=True)
class PromptStep:
    """What one prompt got in one step."""

    step: int
    samples: int
    correct: int
    masked: int
    reward: float | None
    replies: list[CommonReply]
    """The most frequent ones."""


def list_samples(run: RunFolder, wanted: Filter) -> Page:
    """Returns one page of the matching samples. Only that page's text is read, unless text is searched for."""
    if wanted.order not in _ORDERS:
        raise BadInput(f"There is no order {wanted.order}, only {', '.join(_ORDERS)}.")
    table = _TABLES[wanted.split]
    conditions = dict(_conditions(run, wanted))
    start = wanted.page * PAGE_SIZE
    with _connected(run) as connection:
        connection.execute(
            f"""CREATE TEMP TABLE matches AS SELECT step, row, {_ORDERS[wanted.order]} AS rank
            FROM {table} WHERE {" AND ".join(conditions) or "true"}""",
            [value for values in conditions.values() for value in values],
        )
        ((total,),) = connection.execute("SELECT count(*) FROM matches").fetchall()
        places = connection.execute(
            "SELECT step, row FROM matches ORDER BY rank NULLS LAST, step DESC, row LIMIT ? OFFSET ?",
            [PAGE_SIZE, start],
        ).fetchall()
        return Page(total, start, _listed(connection, table, places, wanted.reply or "") if places else [])


def prompt_history(run: RunFolder, split: Split, prompt_id: str) -> list[PromptStep]:
    """Returns the steps in which a prompt was sampled. Of very many, it returns some at even distances."""
    half = _REPLY_CHARACTERS // 2
    with _connected(run) as connection:
        rows = connection.execute(
            f"""WITH replies AS (
                SELECT step, id, row, correct, fate, {_REWARD} AS reward, hash(completion) AS whole,
                    if(length(completion) > {_REPLY_CHARACTERS},
                        left(completion, {half}) || ' … ' || right(completion, {half}), completion) AS text
                FROM {_TABLES[split]} WHERE prompt_id = ?
            ), steps AS (
                SELECT step, count(*), count_if(correct), count(*) FILTER (fate = 'masked'), avg(reward)
                FROM replies GROUP BY step
            ), common AS (
                SELECT step, arg_min(id, row), count(*) AS n, avg(reward), any_value(text),
                    row_number() OVER (PARTITION BY step ORDER BY n DESC, min(row)) AS place
                FROM replies GROUP BY step, whole
            )
            SELECT * EXCLUDE (place) FROM steps JOIN common USING (step)
            WHERE place <= {_REPLIES_PER_STEP} ORDER BY step, place""",
            [prompt_id],
        ).fetchall()
    history = [
        PromptStep(step, samples, correct, masked, reward, [CommonReply(*row[5:]) for row in replies])
        for (step, samples, correct, masked, reward), replies in groupby(rows, key=lambda row: row[:5])
    ]
    if len(history) <= _MOST_STEPS:
        return history
    return [history[number * (len(history) - 1) // (_MOST_STEPS - 1)] for number in range(_MOST_STEPS)]


@contextmanager
def _connected(run: RunFolder) -> Iterator[Connection]:
    try:
        with connect(run) as connection:
            yield connection
    except duckdb.Error as error:
        raise BadInput(f"The samples cannot be read. {error}") from None


def _conditions(run: RunFolder, wanted: Filter) -> Iterator[tuple[str, list[Any]]]:
    """Yields each condition's SQL with its parameters."""
    if wanted.step is not None:
        yield "step = ?", [wanted.step]
    if wanted.only:
        gates = recorded_gates(run) if wanted.split == "train" else []
        known = _CONDITIONS | {f"gate:{name}": _quoted(f"{name}_fired") for name in gates}
        if wanted.only not in known:
            raise BadInput(f"These samples cannot be filtered by {wanted.only}, only by {', '.join(known)}.")
        yield known[wanted.only], []
    if wanted.prompt:
        yield "(prompt_id = ? OR contains(lower(prompt), lower(?)))", [wanted.prompt] * 2
    if wanted.reply:
        yield "contains(lower(completion), lower(?))", [wanted.reply]


def _listed(connection: Connection, table: str, places: list[tuple[int, int]], text: str) -> list[Listed]:
    steps = ", ".join(str(step) for step in {step for step, _ in places})
    rows = ", ".join(str(row) for row in {row for _, row in places})
    found = connection.execute(
        f"""SELECT row, step, id, prompt_id, fate, reasons, {_REWARD}, length,
            if(start > 1, '…', '') || substr(completion, start, {_EXCERPT_CHARACTERS})
        FROM (
            SELECT *, greatest(instr(lower(completion), lower(?)) - {_BEFORE_MATCH}, 1) AS start
            FROM {table} WHERE step IN ({steps}) AND row IN ({rows})
        )""",
        [text],
    ).fetchall()
    by_place = {(fields[0], row): Listed(*fields) for row, *fields in found}
    return [by_place[place] for place in places if place in by_place]


def _quoted(name: str) -> str:
    return '"' + name.replace('"', '""') + '"'
