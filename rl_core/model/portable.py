"""Writes a model's configs and tokenizer so that transformers 4.57, transformers 5 and vLLM read them alike.

transformers 5 saves these files in a form that version 4 misreads without an error. So the source's own files are
kept, and what version 4 needs is added to files that version 5 wrote.
"""

import json
import shutil
from pathlib import Path
from typing import Any

from rl_core.model.source import ModelSpec, read_settings

_TOKENIZER_FILES = (
    "tokenizer.json",
    "tokenizer_config.json",
    "special_tokens_map.json",
    "added_tokens.json",
    "tokenizer.model",
    "vocab.json",
    "merges.txt",
)


def write_configs(model: ModelSpec, folder: Path, end_of_turn: int | None = None) -> None:
    """Writes config.json and generation_config.json. `end_of_turn` is added to the tokens that end a reply."""
    config = read_settings(model.folder / "config.json")
    config["torch_dtype"] = model.precision
    if "dtype" in config:
        config["dtype"] = model.precision
    _write_settings(folder / "config.json", _with_old_rope_keys(config))

    source = model.folder / "generation_config.json"
    generation = read_settings(source) if source.exists() else model.generation_config.to_diff_dict()
    stops = generation.get("eos_token_id", model.config.eos_token_id)
    stops = stops if isinstance(stops, list) else [stops]
    if end_of_turn is not None and end_of_turn not in stops:
        generation["eos_token_id"] = [token for token in [*stops, end_of_turn] if token is not None]
    _write_settings(folder / "generation_config.json", generation)


def write_tokenizer(tokenizer: Any, source: Path, folder: Path) -> None:
    """Writes the source's own tokenizer files, with the chat template that `tokenizer` has."""
    tokenizer.save_pretrained(folder)  # This writes the template, and a tokenizer.json for a source that has none.
    for file in tokenizer_files(source):
        shutil.copyfile(file, folder / file.name)
    settings = read_settings(folder / "tokenizer_config.json")
    if "chat_template" in settings and isinstance(tokenizer.chat_template, str):
        settings["chat_template"] = tokenizer.chat_template
    _write_settings(folder / "tokenizer_config.json", _with_old_tokenizer_keys(settings))


def tokenizer_files(folder: Path) -> list[Path]:
    return [folder / name for name in _TOKENIZER_FILES if (folder / name).exists()]


def processor_files(folder: Path) -> list[Path]:
    """Returns the settings of a model's processor, and of those for images and video within it."""
    return sorted(folder.glob("*processor_config.json"))


def make_portable(folder: Path) -> None:
    """Adds what transformers 4 needs to a model that transformers 5 saved."""
    for name, convert in {
        "config.json": _with_old_rope_keys,
        "tokenizer_config.json": _with_old_tokenizer_keys,
    }.items():
        _write_settings(folder / name, convert(read_settings(folder / name)))


def _with_old_rope_keys(config: dict[str, Any]) -> dict[str, Any]:
    """Version 4 ignores `rope_parameters`, and would take a base of 10,000 and no scaling."""
    scaling = dict(config.get("rope_parameters") or {})
    old_keys = {}
    if "rope_theta" in scaling:
        old_keys["rope_theta"] = scaling.pop("rope_theta")
    if scaling.get("rope_type", "default") != "default":
        old_keys["rope_scaling"] = scaling
    return config | {key: value for key, value in old_keys.items() if config.get(key) is None}


def _with_old_tokenizer_keys(settings: dict[str, Any]) -> dict[str, Any]:
    settings = dict(settings)
    if settings.get("tokenizer_class") == "TokenizersBackend":
        settings["tokenizer_class"] = "PreTrainedTokenizerFast"
    if isinstance(settings.get("extra_special_tokens"), list):  # Version 4 takes only a mapping under this key.
        settings["additional_special_tokens"] = settings.pop("extra_special_tokens")
    return settings


def _write_settings(file: Path, settings: dict[str, Any]) -> None:
    file.write_text(json.dumps(settings, indent=2, ensure_ascii=False) + "\n", encoding="utf-8")
