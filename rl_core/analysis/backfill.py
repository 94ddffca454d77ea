"""Works out the text and the reference of samples whose ledger file does not hold them."""

from functools import cached_property
from threading import Lock
from typing import Any

from rl_core.analysis.stored_rows import StoredRows
from rl_core.chat.replies import ReplyParser
from rl_core.chat.texts import prompt_of, stored_parser
from rl_core.config.loading import load_recipe
from rl_core.errors import BadInput
from rl_core.samples.sample import Turn
from rl_core.store.folder import RunFolder
from rl_core.store.ledger import kept_reference

_ONE_AT_A_TIME = Lock()
"""DuckDB calls from several threads, and transformers cannot be imported by two at once."""


class Backfill:
    """Loads the tokenizer and the data of one split of a run when they are first needed."""

    def __init__(self, run: RunFolder, split: str) -> None:
        self._run = run
        self._split = split
        self._references: dict[tuple[str, str | None], str | None] = {}

    def prompt(self, token_ids: list[int], turns: list[dict[str, Any]]) -> str:
        with _ONE_AT_A_TIME:
            return prompt_of(token_ids, [Turn(turn["start"], turn["end"]) for turn in turns], self._parser)

    def completion(self, token_ids: list[int], turns: list[dict[str, Any]]) -> str:
        with _ONE_AT_A_TIME:
            return "\n".join(self._parser.decode(token_ids[turn["start"] : turn["end"]]) for turn in turns)

    def reference(self, prompt_id: str, environment: str | None) -> str | None:
        """Returns None if the data is gone or has changed, because the rest of the sample is still worth reading."""
        with _ONE_AT_A_TIME:
            if (prompt_id, environment) not in self._references:
                self._references[prompt_id, environment] = self._look_up(prompt_id, environment)
            return self._references[prompt_id, environment]

    def _look_up(self, prompt_id: str, environment: str | None) -> str | None:
        try:
            return kept_reference(self._rows.prompt_of(prompt_id, environment).answer) if self._rows else None
        except BadInput:
            return None

    @cached_property
    def _parser(self) -> ReplyParser:
        return stored_parser(self._run.tokenizer)

    @cached_property
    def _rows(self) -> StoredRows | None:
        try:
            recipe = load_recipe(self._run.settings)
            return StoredRows(self._run, recipe, self._split) if recipe.generates else None
        except BadInput:
            return None
