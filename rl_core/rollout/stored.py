"""The source of samples that a dataset holds, for SFT and DPO."""

from collections.abc import Iterable
from dataclasses import replace

from rl_core.chat.replies import ReplyParser
from rl_core.chat.texts import texts_of
from rl_core.data.prepare import Datasets
from rl_core.data.prompts import Prompt
from rl_core.data.sampler import PromptSampler
from rl_core.data.stored.examples import samples_of
from rl_core.rollout.source import Draw, OnGroups
from rl_core.samples.sample import Samples
from rl_core.store.checkpoints import Progress


class StoredSource:
    """A `SampleSource`. A step's rows follow from the position in their order, which is all that a resume needs."""

    def __init__(self, prompts: PromptSampler, datasets: Datasets, parser: ReplyParser, start: Progress) -> None:
        self._prompts = prompts
        self._datasets = datasets
        self._parser = parser
        self._start = start

    def has_step_after(self, progress: Progress) -> bool:
        return self._prompts.has_step_after(progress.step, progress.used)

    def draw(self, step: int, on_groups: OnGroups | None) -> Draw:
        count = self._prompts.per_draw
        position = self._start.position + (step - self._start.step - 1) * count
        samples = self._samples(self._prompts.draw(position).values(), str(step))
        end = position + count
        return Draw(samples, end, last=not self._prompts.has_step_after(step, end))

    def validate(self) -> Samples:
        return self._samples(self._datasets.validation_prompts(self._prompts.course.max_val_samples), "validation")

    def abandon(self) -> None:
        """Does nothing, because no work is ever under way."""

    def _samples(self, rows: Iterable[Prompt], label: str) -> Samples:
        """Returns a group for each row, with the texts that the ledger keeps."""
        samples = []
        for index, row in enumerate(rows):
            for sample in samples_of(row, f"{label}-{index}"):
                texts = texts_of(sample.token_ids.tolist(), sample.turns, self._parser)
                samples.append(replace(sample, prompt=texts.prompt, completion=texts.completion))
        return Samples(samples)
