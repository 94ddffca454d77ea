"""Tells by its parameters whether a reward function is for Winnow, verl or TRL, and builds its arguments."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Literal

from rl_core.chat.messages import without_details
from rl_core.data.cells import unpack
from rl_core.data.columns import VERL_REFERENCE, has_verl_reference
from rl_core.data.names import lookup
from rl_core.data.prompts import Prompt

type Form = Literal["winnow", "verl", "trl"]

_NOT_TRL_COLUMNS = ("prompt", "completion")


@dataclass(frozen=True)
class Signature:
    """The names of a function's parameters."""

    names: list[str]
    takes_any: bool
    """The function has `**kwargs`."""
    is_async: bool

    @property
    def form(self) -> Form:
        if "completions" in self.names or "completion_ids" in self.names:
            return "trl"
        return "verl" if "solution_str" in self.names else "winnow"


@dataclass(frozen=True)
class Answer:
    """A reply, in each of the forms in which reward functions read one."""

    text: str
    graded: str
    """The text for a built-in grader."""
    plain: str
    """The sampled text without special tokens, as verl and TRL decode it."""
    token_ids: Sequence[int] = ()
    step: int = 0
    """The number of steps for which the weights that sampled it had been trained."""
    total_steps: int = 1


def verl_arguments(answer: Answer, prompt: Prompt) -> dict[str, Any]:
    return {
        "data_source": prompt.row.get("data_source") or prompt.task,
        "solution_str": answer.plain,
        "ground_truth": _ground_truth(prompt),
        "extra_info": unpack(prompt.row.get("extra_info")) or {},
    }


def _ground_truth(prompt: Prompt) -> Any:
    """Returns verl's own field as it is stored, unless the dataset's `output_key` names another reference."""
    if has_verl_reference(prompt.row) and prompt.output_key in (None, VERL_REFERENCE):
        return lookup(prompt.row, VERL_REFERENCE)
    return prompt.accepted_answers if len(prompt.accepted_answers) > 1 else prompt.answer


def trl_arguments(answers: Sequence[Answer], prompt: Prompt) -> dict[str, Any]:
    """Returns the arguments for one group. As in TRL, a row that holds a chat makes each completion a chat too."""
    stored = prompt.row.get("prompt")
    is_chat = isinstance(unpack(stored), list) or "messages" in prompt.row
    shown: Any
    if is_chat:
        shown = stored if isinstance(stored, list) else list(map(without_details, prompt.messages))
    else:
        shown = stored if isinstance(stored, str) else prompt.messages[-1]["content"]
    columns = {name: [value] * len(answers) for name, value in prompt.row.items() if name not in _NOT_TRL_COLUMNS}
    return columns | {
        "prompts": [shown] * len(answers),
        "completions": [[{"role": "assistant", "content": each.plain}] if is_chat else each.plain for each in answers],
        "completion_ids": [list(answer.token_ids) for answer in answers],
        "trainer_state": {"global_step": answers[0].step, "max_steps": answers[0].total_steps},
    }
