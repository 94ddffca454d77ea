"""Finds the dataset's row of a stored sample. The ledger keeps only the row's place."""

import numpy as np

from rl_core.config.recipe import Recipe
from rl_core.data.cache import Preparation
from rl_core.data.prepare import ANY_LENGTH
from rl_core.data.prompts import Prompt, PromptSet
from rl_core.data.sources import open_source
from rl_core.errors import BadInput
from rl_core.store.folder import RunFolder


class StoredRows:
    """Reads the datasets of one split of a run, which must be as they were."""

    def __init__(self, run: RunFolder, recipe: Recipe, split: str = "train") -> None:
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
            section = recipe.env.sections[report.environment]
            # Only the rows are wanted, and the first rules refuse none that the run has read.
            table, _ = Preparation(
                dataset, source, report.environment, section, (), None, ANY_LENGTH, rules_version=1
            ).load()
            prompts = PromptSet(report.name, report.environment, table, np.arange(len(table)))
            self._places |= {prompt_id: (prompts, index) for index, prompt_id in enumerate(prompts.ids())}
            self._has_shared_lines |= bool((prompts.column("place") > 1).any())

    def prompt_of(self, prompt_id: str, environment: str | None) -> Prompt:
        """Takes a sample's columns of these names."""
        has_only_line = environment is None  # Such a ledger's ids do not tell the rows of one line apart.
        if prompt_id not in self._places or (has_only_line and self._has_shared_lines):
            raise BadInput(f"The ledger does not say which row of the data {prompt_id} is.")
        prompts, index = self._places[prompt_id]
        return prompts[index]
