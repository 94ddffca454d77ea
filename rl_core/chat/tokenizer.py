"""Loads the tokenizer that a recipe names, and finds the tokens that end a turn."""

from dataclasses import replace
from pathlib import Path
from typing import Any

from jinja2 import TemplateError
from transformers import AutoTokenizer

from rl_core.chat.calls import HARMONY, call_format
from rl_core.chat.harmony import TURN_END
from rl_core.config.policy import Policy, Tokenizer
from rl_core.errors import BadInput
from rl_core.model.hub import Repository, explaining_load_errors, open_repository
from rl_core.model.source import ModelSpec, read_settings
from rl_core.system.text import read_text

_PLACEHOLDER = "winnow-5d1c9e-reply"


def tokenizer_repository(settings: Tokenizer, model: ModelSpec) -> Repository:
    if settings.name is None:
        return model.repository
    return open_repository("policy.tokenizer.name", settings.name, settings.revision)


def load_tokenizer(settings: Tokenizer, model: ModelSpec) -> Any:
    """Returns a transformers tokenizer that has the recipe's chat template."""
    repository = tokenizer_repository(settings, model)
    tokenizer = _from_files(repository)
    if template := settings.chat_template:
        tokenizer.chat_template = read_text(Path(template)) if template.endswith(".jinja") else template
    processors_template = repository.folder / "chat_template.json"
    if not tokenizer.chat_template and processors_template.exists():
        tokenizer.chat_template = read_settings(processors_template).get("chat_template")
    if not tokenizer.chat_template:
        raise BadInput(f"{repository.name} has no chat template. Give one as policy.tokenizer.chat_template.")
    if len(tokenizer) - len(surplus_tokens(tokenizer, model)) > model.config.vocab_size:
        raise BadInput(
            f"The tokenizer of {repository.name} has more tokens than the model's {model.config.vocab_size}."
        )
    return tokenizer


def check_same_vocabulary(tokenizer: Any, model: ModelSpec) -> None:
    """Refuses a frozen model that would read any of the policy's token ids as another token."""
    surplus = surplus_tokens(tokenizer, model)
    for frozen in model.frozen:
        theirs = _from_files(replace(frozen.model.repository, key=frozen.key)).get_vocab()
        differing = sorted(
            (number, text)
            for text, number in tokenizer.get_vocab().items()
            if theirs.get(text) != number and number not in surplus
        )
        if differing:
            number, text = differing[0]
            raise BadInput(
                f"{frozen.key}: {frozen.model.name} has another vocabulary than the policy. Its tokenizer differs in "
                f"{len(differing):,} of the policy's tokens, first in number {number}, {text!r}."
            )


def _from_files(repository: Repository) -> Any:
    config_file = repository.folder / "tokenizer_config.json"
    config = read_settings(config_file) if config_file.exists() else {}  # If it is broken, this error names the file.
    with explaining_load_errors(repository.key, repository.name):
        try:
            # Where vLLM has brought mistral-common, a tekken.json would give a tokenizer that has no chat template.
            return AutoTokenizer.from_pretrained(repository.folder, trust_remote_code=False, mistral_format=False)
        except ValueError as error:
            if "auto_map" not in config or "trust_remote_code" not in str(error):
                raise
            raise BadInput(
                f"{repository.key}: the tokenizer of {repository.name} is code in that repository, and Winnow runs no "
                "such code. Name a copy that has a tokenizer.json, and no auto_map in its tokenizer_config.json."
            ) from None


def surplus_tokens(tokenizer: Any, model: ModelSpec) -> dict[int, str]:
    """Returns the added tokens that the model has no embedding for, such as Gemma 3 1B's token for images."""
    return {number: text for text, number in tokenizer.get_added_vocab().items() if number >= model.config.vocab_size}


def stop_token_ids(policy: Policy, model: ModelSpec, tokenizer: Any) -> frozenset[int]:
    """Returns the recipe's stop tokens. Without any, it returns those that end a sequence, a turn or a tool call."""
    if policy.generation.stop_token_ids is not None:
        return frozenset(policy.generation.stop_token_ids)
    configured = model.generation_config.eos_token_id
    if configured is None:
        configured = model.config.eos_token_id
    listed = configured if isinstance(configured, list) else [configured]
    if not all(isinstance(token, int | None) for token in listed):
        raise BadInput(f"policy.model_name: the eos_token_id of {policy.model_name} is not a token id: {configured!r}.")
    end_of_turn = end_of_turn_id(tokenizer, policy.tokenizer)
    template = str(tokenizer.chat_template)
    added = tokenizer.get_added_vocab()
    after_calls = [added.get(token) for token in call_format(tokenizer).stop_tokens if token in template]
    tokens = [*listed, tokenizer.eos_token_id, end_of_turn, *after_calls]
    return frozenset(token for token in tokens if token is not None)


def end_of_turn_id(tokenizer: Any, settings: Tokenizer) -> int | None:
    """Returns the special token that the chat template puts after a reply. In many base models it is not the EOS."""
    if call_format(tokenizer) is HARMONY:  # Its earlier replies end as any message does, also a thought.
        turn_end: int | None = tokenizer.get_added_vocab().get(TURN_END)
        return turn_end
    chat = [
        {"role": "user", "content": "One"},
        {"role": "assistant", "content": _PLACEHOLDER},
        {"role": "user", "content": "Two"},
    ]
    try:
        text = tokenizer.apply_chat_template(chat, tokenize=False, **settings.chat_template_kwargs or {})
    except (TemplateError, TypeError, ValueError):  # Rendering a real prompt reports such an error with its row.
        return None
    after_reply = text.partition(_PLACEHOLDER)[2].lstrip()
    for number, token in tokenizer.added_tokens_decoder.items():
        if token.special and after_reply.startswith(token.content):
            return int(number)
    return None
