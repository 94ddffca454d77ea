"""The source of samples that a dataset holds, for SFT and DPO."""

from rl_core.data.prepare import Datasets
from rl_core.data.sampler import PromptSampler
from rl_core.data.stored.examples import samples_of
from rl_core.rollout.source import Draw, OnGroups
from rl_core.samples.sample import Samples
from rl_core.store.checkpoints import Progress


class StoredSource:
    """A `SampleSource`. A step's rows follow from the position in their order, which is all that a resume needs."""

    def __init__(self, prompts: PromptSampler, datasets: Datasets, start: Progress) -> None:
        self._prompts = prompts
        self._datasets = datasets
        self._start = start

    def has_step_after(self, progress: Progress) -> bool:
        return self._prompts.has_step_after(progress.step, progress.used)

    def draw(self, step: int, on_groups: OnGroups | None) -> Draw:
        count = self._prompts.per_draw
        position = self._start.position + (step - self._start.step - 1) * count
        samples = []
        for index, prompt in enumerate(self._prompts.draw(position).values()):
            samples += samples_of(prompt, f"{step}-{index}")
        end = position + count
        return Draw(Samples(samples), end, last=not self._prompts.has_step_after(step, end))

    def validate(self) -> Samples:
        samples = []
        for index, prompt in enumerate(self._datasets.validation_prompts(self._prompts.course.max_val_samples)):
            samples += samples_of(prompt, f"validation-{index}")
        return Samples(samples)

    def abandon(self) -> None:
        """Does nothing, because no work is ever under way."""
