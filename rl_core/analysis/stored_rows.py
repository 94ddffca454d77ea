"""Finds the dataset's row of a stored sample. The ledger keeps only the row's place."""

from collections import defaultdict
from collections.abc import Collection

import numpy as np

from rl_core.chat.messages import PREFILL, Reply
from rl_core.chat.replies import ReplyParser
from rl_core.config.recipe import Recipe
from rl_core.data.cache import Preparation
from rl_core.data.prepare import ANY_LENGTH
from rl_core.data.prompts import Prompt, PromptSet
from rl_core.data.sources import open_source
from rl_core.data.stored.examples import ExampleSet
from rl_core.data.stored.preparation import StoredPreparation
from rl_core.errors import BadInput
from rl_core.samples.sample import Sample
from rl_core.store.folder import RunFolder


class StoredRows:
    """Reads the datasets of one split of a run, which must be as they were."""

    def __init__(
        self, run: RunFolder, recipe: Recipe, split: str = "train", for_trl: Collection[str] | None = None
    ) -> None:
        """`for_trl` names the environments with a reward in TRL's form. With it, prompts are read as in training."""
        self.columns: dict[str, set[str]] = defaultdict(set)
        """For each environment, every column that some row has."""
        self._places: dict[str, tuple[PromptSet, int]] = {}
        self._has_shared_lines = False
        datasets = recipe.data.train
        if split == "validation":
            datasets = [*(each for each in recipe.data.train if each.split_validation_size), *recipe.data.validation]
        reports = [report for report in run.manifest.datasets if report.split == split]
        if len({report.name for report in reports}) < len(reports):
            raise BadInput(f"Two {split} sets have the same name, so the ledger does not say which one a row is from.")
        for dataset, report in zip(datasets, reports, strict=False):
            source = open_source(dataset.model_copy(update={"revision": report.revision}))
            if source.content_hash != report.content_hash:
                raise BadInput(f"{source.label} has changed since the run read it.")
            if not recipe.generates:
                table, _ = StoredPreparation(dataset, source, None, ANY_LENGTH, pairs=bool(recipe.dpo)).load()
                self._add(ExampleSet(report.name, report.environment, table, np.arange(len(table))))
                continue
            name = recipe.env.name_for(dataset)
            rules = 1 if for_trl is None else recipe.data.rules_version  # The first refuse no row that a run has read.
            section = recipe.env.sections[name]
            is_for_trl = name in (for_trl or ())
            table, stats = Preparation(
                dataset, source, name, section, (), None, ANY_LENGTH, rules, is_for_trl, has_images=report.images > 0
            ).load()
            if stats.image_files_hash != report.image_files_hash:
                raise BadInput(f"The images that {source.label} names have changed since the run read them.")
            self.columns[name] |= stats.columns
            self._add(PromptSet(report.name, name, table, np.arange(len(table))))

    def _add(self, prompts: PromptSet) -> None:
        self._places |= {prompt_id: (prompts, index) for index, prompt_id in enumerate(prompts.ids())}
        self._has_shared_lines |= bool((prompts.column("place") > 1).any())

    def prompt_of(self, prompt_id: str, environment: str | None) -> Prompt:
        """Takes a sample's columns of these names."""
        has_only_line = environment is None  # Such a ledger's ids do not tell the rows of one line apart.
        if prompt_id not in self._places or (has_only_line and self._has_shared_lines):
            raise BadInput(f"The ledger does not say which row of the data {prompt_id} is.")
        prompts, index = self._places[prompt_id]
        return prompts[index]


def reply_of(sample: Sample, prompt: Prompt, parser: ReplyParser) -> Reply:
    """Parses a sample's first turn as its rollout did: with the start of the reply, if the prompt supplied one."""
    turn = sample.turns[0]
    ids = sample.token_ids.tolist()
    before = ids[: turn.start]
    prefill = []
    if prompt.messages and prompt.messages[-1].get(PREFILL):
        text = prompt.messages[-1]["content"]
        ends_in_space = parser.tokenizer.decode(before[-2:])[-1:].isspace()  # A template may have trimmed it.
        prefill = parser.tokenizer.encode(text if ends_in_space else text.rstrip(), add_special_tokens=False)
    return parser.parse(before[: len(before) - len(prefill)], [*prefill, *ids[turn.start : turn.end]], prompt.tools)
