"""Holds a conversation between a person and a run's weights, in the tokens that a rollout would have."""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING

from rl_core.chat.marks import mark_of
from rl_core.chat.messages import Message
from rl_core.config.data import Dataset
from rl_core.data.prepare import prompt_files_hash
from rl_core.data.template import apply_template, placeholders
from rl_core.envs.context import Context, ContextOverflow
from rl_core.envs.conversation import derive_seed
from rl_core.errors import BadInput
from rl_core.run.chatting.serving import Served
from rl_core.store.folder import RunFolder
from rl_core.system.images import check_file_size, image_cache
from rl_core.system.text import read_text

if TYPE_CHECKING:
    from rl_core.chat.template import Chat

_SAMPLES_SEARCHED = 256
_MARKER = "winnow-marker"
_CLOSING_CHARACTERS = 8
"""What a template writes after these may depend on a row's own options."""


@dataclass(frozen=True)
class Opening:
    """What is put around the first message of a conversation."""

    system_prompt: str | None = None
    template: str | None = None
    """The text of a `prompt_file`."""
    apply_chat_template: bool | None = None
    """The dataset's own setting. With None, the form of its rows has decided."""

    @classmethod
    def of_run(cls, run: RunFolder, *, bare: bool = False) -> "Opening":
        """Returns that of the run's first training set. A `prompt_file` that needs a row's columns is left out."""
        dataset = Dataset.model_validate(run.settings["data"]["train"][0])
        if bare:
            return cls(apply_chat_template=dataset.apply_chat_template)
        recorded = [report.prompt_files_hash for report in run.manifest.datasets if report.split == "train"]
        if any(recorded[:1]) and not (_has_its_files(dataset) and prompt_files_hash(dataset) == recorded[0]):
            names = " or ".join(_prompt_files(dataset))
            raise BadInput(f"{names} is gone, or has changed since the run began. --bare chats without it.")
        system_prompt = read_text(Path(dataset.system_prompt_file)).strip() if dataset.system_prompt_file else None
        template = read_text(Path(dataset.prompt_file)).removesuffix("\n") if dataset.prompt_file else None
        if template and any(placeholders(template)):
            template = None
        return cls(system_prompt, template, dataset.apply_chat_template)

    def is_templated(self, run: RunFolder, chat: "Chat") -> bool:
        """Tells whether a message goes into the chat template. Otherwise the model continues its text."""
        if self.system_prompt:
            return True
        return _saw_template(run, chat) if self.apply_chat_template is None else self.apply_chat_template

    def messages(self, text: str) -> list[Message]:
        messages: list[Message] = [{"role": "user", "content": text}]
        if self.template:
            apply_template(self.template, messages, {})
        if self.system_prompt:
            messages.insert(0, {"role": "system", "content": self.system_prompt})
        return messages


def _saw_template(run: RunFolder, chat: "Chat") -> bool:
    """Looks in the run's first samples for the text with which the chat template closes a user's message."""
    steps = run.ledger.steps()
    first = run.ledger.table(steps[0], ["token_ids"])["token_ids"][:_SAMPLES_SEARCHED].to_pylist() if steps else []
    # A plain text may end in the same token as a message. Some tokenizers drop or add spaces beside such tokens.
    texts = ["".join(chat.tokenizer.decode(ids[:-1]).split()) for ids in first if ids]
    if not texts:
        return True
    _, _, after = chat.render([{"role": "user", "content": _MARKER}], []).partition(_MARKER)
    closing = "".join(after.split())[:_CLOSING_CHARACTERS]
    return any(closing in text for text in texts)


def _prompt_files(dataset: Dataset) -> Iterator[str]:
    return filter(None, [dataset.prompt_file, dataset.system_prompt_file])


def _has_its_files(dataset: Dataset) -> bool:
    return all(Path(file).is_file() for file in _prompt_files(dataset))


@dataclass(frozen=True)
class Answer:
    message: str
    seen: str
    """What the message added to the model's context, with the chat template's special tokens."""
    reply: str
    tokens: int
    finish_reason: str


class Dialogue:
    """Adds each message to the tokens so far. Earlier replies stay as they were sampled, with their reasoning."""

    def __init__(self, served: Served, run: RunFolder, opening: Opening, seed: int) -> None:
        self._served = served
        self._opening = opening
        self._is_templated = opening.is_templated(run, served.sampler.chat)
        self._seed = seed
        self._context: Context | None = None
        self._marks = ""
        self.answers: list[Answer] = []

    def restart(self) -> None:
        """Makes the next message the first of a conversation."""
        self._context = None
        self._marks = ""

    def attach(self, file: Path) -> None:
        """Puts an image before the text of the next message."""
        try:
            check_file_size(file.stat().st_size)
            self._marks += mark_of(image_cache().add(file.read_bytes()))
        except (OSError, BadInput) as error:
            raise BadInput(f"{file} cannot be shown to the model: {error}") from None

    def ask(self, message: str) -> Answer:
        """Samples the reply. A message that is refused leaves the conversation as it was."""
        marks = self._marks
        self._marks = ""
        try:
            context = self._context_with(message, marks)
        except ContextOverflow as overflow:
            raise BadInput(f"{overflow}. Begin again with /new, or raise policy.max_total_sequence_length.") from None
        self._context = context
        start = context.turns[-1].end if context.turns else 0
        seed = derive_seed(self._seed, len(self.answers))
        reply = self._served.loop.run(partial(context.reply, seed, 0))
        turn = context.turns[-1]
        seen = self._served.sampler.chat.tokenizer.decode(
            context.token_ids[start : turn.start], clean_up_tokenization_spaces=False
        )
        self.answers.append(Answer(message, seen, reply.text, turn.end - turn.start, turn.finish_reason))
        return self.answers[-1]

    def _context_with(self, message: str, marks: str) -> Context:
        sampler = self._served.sampler
        if not (self._is_templated or marks):  # Such a model has no turns, so each message stands alone.
            ids = sampler.chat.tokenizer(self._opening.messages(message)[-1]["content"], verbose=False)["input_ids"]
            if len(ids) >= sampler.context:
                raise ContextOverflow(len(ids), sampler.context)
            return Context(sampler, ids, [], [])
        if self._context is None:
            return Context.rendered(sampler, self._opening.messages(marks + message), [])
        self._context.observe([{"role": "user", "content": marks + message}])
        return self._context
