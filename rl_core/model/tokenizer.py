"""Loads the tokenizer that a recipe names, and finds the tokens that end a turn."""

from pathlib import Path
from typing import Any

from transformers import AutoTokenizer

from rl_core.config.policy import Policy, Tokenizer
from rl_core.errors import BadInput
from rl_core.model.source import ModelSpec, explaining_load_errors, locate
from rl_core.system.text import read_text


def load_tokenizer(settings: Tokenizer, model: ModelSpec) -> Any:
    """Returns a transformers tokenizer that has the recipe's chat template."""
    key = "policy.tokenizer.name" if settings.name else "policy.model_name"
    location = locate(settings.name) if settings.name else model.location
    with explaining_load_errors(key, location):
        tokenizer: Any = AutoTokenizer.from_pretrained(location, trust_remote_code=False)
    if template := settings.chat_template:
        tokenizer.chat_template = read_text(Path(template)) if template.endswith(".jinja") else template
    if not tokenizer.chat_template:
        raise BadInput(f"{location} has no chat template. Give one as policy.tokenizer.chat_template.")
    if len(tokenizer) > model.config.vocab_size:
        raise BadInput(f"The tokenizer of {location} has more tokens than the model's {model.config.vocab_size}.")
    return tokenizer


def stop_token_ids(policy: Policy, model: ModelSpec, tokenizer: Any) -> frozenset[int]:
    """Returns the recipe's stop tokens, or else the end-of-sequence tokens of the model and the tokenizer."""
    if policy.generation.stop_token_ids is not None:
        return frozenset(policy.generation.stop_token_ids)
    configured = model.generation_config().eos_token_id
    listed = configured if isinstance(configured, list) else [configured]
    return frozenset(token for token in [*listed, tokenizer.eos_token_id] if token is not None)
