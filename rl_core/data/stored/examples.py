"""Defines a prepared row of stored data, and a set of them."""

import json
from dataclasses import dataclass
from typing import Any

import numpy as np

from rl_core.data.prompts import Prompt, PromptSet
from rl_core.samples.images import PlacedImage
from rl_core.samples.sample import Sample, Turn


@dataclass(frozen=True)
class Example(Prompt):
    """Holds a row that brings its own replies. Only its `transcripts` have tokens."""

    transcripts: tuple[dict[str, Any], ...] = ()
    """The tokens, turns and images of the row's conversation, or of its chosen and its rejected one."""

    def samples(self, group_id: str) -> list[Sample]:
        is_pair = len(self.transcripts) == 2
        return [
            Sample(
                id=f"{group_id}-{member}",
                group_id=group_id,
                token_ids=np.array(transcript["token_ids"], dtype=np.int32),
                turns=tuple(Turn(**turn) for turn in transcript["turns"]),
                images=tuple(PlacedImage(**image) for image in transcript["images"]),
                task=self.task,
                prompt_id=self.id,
                data_source=self.data_source,
                preferred=member == 0 if is_pair else None,
                row=self.row,
                prompt_key=self.key,
            )
            for member, transcript in enumerate(self.transcripts)
        ]


class ExampleSet(PromptSet):
    def __getitem__(self, index: int) -> Example:
        (stored,) = self.table.slice(int(self.rows[index]), 1).to_pylist()
        return Example(
            id=self._id(stored["line"], stored["place"]),
            task=self.task,
            environment=self.environment,
            token_ids=[],
            messages=[],
            tools=[],
            row=json.loads(stored["row"]),
            key=stored["key"],
            transcripts=tuple(stored["transcripts"]),
        )


def samples_of(prompt: Prompt, group_id: str) -> list[Sample]:
    """Returns the samples of a prompt that has come from an `ExampleSet`."""
    assert isinstance(prompt, Example)
    return prompt.samples(group_id)
