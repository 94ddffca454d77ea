"""Makes a dataset of the replies that a query chooses from a run, which gives rejection sampling."""

import json
from collections.abc import Collection, Iterator
from typing import Any

import pyarrow as pa
import pyarrow.compute as pc

from rl_core.analysis.query import select
from rl_core.analysis.stored_rows import StoredRows, reply_of
from rl_core.chat.messages import PREFILL, Message, Reply
from rl_core.chat.replies import ReplyParser
from rl_core.chat.texts import prompt_of, stored_parser
from rl_core.config.data import Dataset
from rl_core.config.loading import load_recipe
from rl_core.config.recipe import Recipe
from rl_core.data.prompts import Prompt
from rl_core.data.sources import replies_file
from rl_core.errors import BadInput
from rl_core.samples.sample import Sample
from rl_core.store.folder import RunFolder, find_run
from rl_core.store.ledger import samples_of
from rl_core.system.files import hash_json, write_text

type Row = dict[str, Any]

_PAIR = ("chosen", "rejected")


def with_chosen_replies(recipe: Recipe) -> Recipe:
    """Writes the rows of each dataset that names a run, and gives the dataset their `revision`."""
    splits = {split: list(map(_written, getattr(recipe.data, split))) for split in ("train", "validation")}
    return recipe.model_copy(update={"data": recipe.data.model_copy(update=splits)})


def _written(dataset: Dataset) -> Dataset:
    """A dataset that has a revision keeps those rows, whatever the query would choose by now."""
    if not (dataset.run and dataset.query) or (dataset.revision and replies_file(dataset).exists()):
        return dataset
    text = "".join(json.dumps(row) + "\n" for row in _rows(find_run(dataset.run), dataset.query))
    written = dataset.model_copy(update={"revision": hash_json(text)[:16]})
    if dataset.revision not in (None, written.revision):
        raise BadInput(
            f"{replies_file(dataset)} is missing, and the query now chooses other replies from the run {dataset.run}. "
            "Restore the file, or start a new run without the dataset's `revision`."
        )
    write_text(replies_file(written), text)
    return written


def _rows(run: RunFolder, sql: str) -> Iterator[Row]:
    """Yields rows in TRL's formats. Their order is the ledger's, because a query's own may differ from call to call."""
    chosen = _chosen_ids(run, sql)
    rows = dict(_single_rows(run, {name for ids in chosen for name in ids}))
    places = {name: place for place, name in enumerate(rows)}
    if unknown := sorted({name for ids in chosen for name in ids} - rows.keys()):
        raise BadInput(f"The query chooses {unknown[0]!r:.60}, which is no id in the table samples.")
    for ids in sorted(chosen, key=lambda ids: [places[name] for name in ids]):
        row, *others = (dict(rows[name]) for name in ids)
        if others:
            if others[0]["prompt"] != row["prompt"]:
                raise BadInput(f"The query pairs the samples {' and '.join(ids)}, which have different prompts.")
            row |= {"chosen": row.pop("completion"), "rejected": others[0]["completion"]}
        yield row | {"sample_ids": ids}


def _chosen_ids(run: RunFolder, sql: str) -> list[tuple[str, ...]]:
    """Returns an id for each of the query's rows, or the two of a pair."""
    with select([run], sql) as reader:
        columns = _PAIR if set(_PAIR) <= set(reader.schema.names) else ("id",)
        if any(reader.schema.names.count(name) != 1 for name in columns):
            raise BadInput("A dataset's query must give one column `id`, or for DPO ids in `chosen` and `rejected`.")
        chosen = [tuple(map(str, row.values())) for batch in reader for row in batch.select(columns).to_pylist()]
    if not chosen:
        raise BadInput(f"The query chooses no sample of the run {run.path.name}.")
    return chosen


def _single_rows(run: RunFolder, ids: Collection[str]) -> Iterator[tuple[str, Row]]:
    recipe = load_recipe(run.settings)
    if not recipe.generates:
        raise BadInput(f"The run {run.path.name} generated no replies. Use its own data.")
    stored_rows = StoredRows(run, recipe)
    parser = stored_parser(run.tokenizer)
    wanted = pa.array(ids, pa.string())
    for step in run.ledger.steps():
        is_chosen = pc.is_in(run.ledger.table(step, ["id"])[0], wanted)
        if not pc.any(is_chosen).as_py():
            continue
        for sample in samples_of(run.ledger.table(step).filter(is_chosen)):
            prompt = stored_rows.prompt_of(sample.prompt_id, sample.environment)
            _check_usable(sample, is_single_turn=not recipe.env.sections[prompt.environment].calls_tools)
            yield sample.id, _row(sample, prompt, parser)


def _check_usable(sample: Sample, *, is_single_turn: bool) -> None:
    start = f"The query chooses the sample {sample.id}"
    if not is_single_turn or sample.images:
        raise BadInput(f"{start}, which had tools, an agent or images. A dataset takes only single turns of text.")
    if sample.truncated or not sample.turns:
        raise BadInput(
            f"{start}, which has no whole reply and would teach the model to stop early. "
            "Add `AND finish_reason = 'stop'`."
        )


def _row(sample: Sample, prompt: Prompt, parser: ReplyParser) -> Row:
    """Returns the prompt as the run put it to the model, with its system prompt and prompt file, and the reply."""
    reply = reply_of(sample, prompt, parser)
    messages = [message for message in prompt.messages if not message.get(PREFILL)]
    text = messages[-1]["content"]
    had_no_template = prompt_of(sample.token_ids.tolist(), sample.turns, parser).endswith(text)
    if messages == prompt.messages and len(messages) == 1 and had_no_template:
        return {"prompt": text, "completion": reply.text}
    return {"prompt": messages, "completion": [_message(reply)]} | ({"tools": prompt.tools} if prompt.tools else {})


def _message(reply: Reply) -> Message:
    opened_by_template = "<think>" if reply.graded == f"<think>{reply.text}" else ""
    message: Message = {"role": "assistant", "content": opened_by_template + reply.content}
    calls = [{"name": call.name, "arguments": call.arguments} for call in reply.tool_calls]
    return message | ({"tool_calls": [{"type": "function", "function": call} for call in calls]} if calls else {})
