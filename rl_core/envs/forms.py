"""Tells by its parameters whether a reward function is for Winnow, verl or TRL, and builds its arguments."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Literal

from rl_core.chat.messages import without_details
from rl_core.data.cells import unpack
from rl_core.data.columns import VERL_REFERENCE, has_verl_reference
from rl_core.data.names import lookup
from rl_core.data.prompts import Prompt
from rl_core.envs.conversation import TrainerState

type Form = Literal["winnow", "verl", "verl_batch", "trl"]

_FORM_OF_PARAMETER: dict[str, Form] = {
    "completions": "trl",
    "completion_ids": "trl",
    "solution_strs": "verl_batch",
    "solution_str": "verl",
}
_NOT_TRL_COLUMNS = ("prompt", "completion")
_VERL_TURNS = 2
"""verl counts a prompt and its one reply as two turns."""


def form_of(parameters: Sequence[str]) -> Form:
    return next((form for name, form in _FORM_OF_PARAMETER.items() if name in parameters), "winnow")


@dataclass(frozen=True)
class Answer:
    """A reply, in each of the forms in which reward functions read one."""

    text: str
    graded: str
    """The text for a built-in grader."""
    plain: str
    """The sampled text without special tokens, as verl and TRL decode it."""
    token_ids: Sequence[int] = ()
    state: TrainerState = field(default_factory=TrainerState)
    """How far the weights that sampled it had been trained."""


def verl_arguments(answer: Answer, prompt: Prompt) -> dict[str, Any]:
    extra_info = unpack(prompt.row.get("extra_info")) or {}
    if isinstance(extra_info, Mapping):
        extra_info = {**extra_info, "num_turns": _VERL_TURNS, "rollout_reward_scores": {}}
    return {
        "data_source": prompt.row.get("data_source") or prompt.task,
        "solution_str": answer.plain,
        "ground_truth": _ground_truth(prompt),
        "extra_info": extra_info,
    }


def verl_batch_arguments(answers: Sequence[Answer], prompt: Prompt) -> dict[str, Any]:
    """Returns the arguments for one group: a list of each of the single form's, under its plural."""
    singles = [verl_arguments(answer, prompt) for answer in answers]
    return {f"{name}s": [single[name] for single in singles] for name in singles[0]}


def _ground_truth(prompt: Prompt) -> Any:
    """Returns verl's own field as it is stored, unless the dataset's `output_key` names another reference."""
    if has_verl_reference(prompt.row) and prompt.output_key in (None, VERL_REFERENCE):
        return lookup(prompt.row, VERL_REFERENCE)
    answers = prompt.accepted_answers
    return answers if len(answers) > 1 else next(iter(answers), prompt.answer)


def trl_arguments(answers: Sequence[Answer], prompt: Prompt) -> dict[str, Any]:
    """Returns the arguments for one group.

    As in TRL, a prompt that is a chat makes each completion a chat too, and a column that the row lacks is None.
    """
    row = dict.fromkeys(prompt.columns) | prompt.row
    columns = {name: [value] * len(answers) for name, value in row.items() if name not in _NOT_TRL_COLUMNS}
    completions = [[{"role": "assistant", "content": each.plain}] if prompt.is_chat else each.plain for each in answers]
    state = answers[0].state
    return columns | {
        "prompts": [_trl_prompt(prompt)] * len(answers),
        "completions": completions,
        "completion_ids": [list(answer.token_ids) for answer in answers],
        "trainer_state": {"global_step": state.step, "max_steps": state.total_steps, "epoch": state.epoch},
    }


def _trl_prompt(prompt: Prompt) -> Any:
    """Returns the prompt as it is stored, unless that is in a form which TRL does not have."""
    stored = lookup(prompt.row, prompt.prompt_column) if prompt.prompt_column else None
    if prompt.is_chat:
        return stored if isinstance(stored, list) else list(map(without_details, prompt.messages))
    return stored if isinstance(stored, str) else prompt.messages[-1]["content"]
