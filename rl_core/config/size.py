"""Refuses settings that would grow too large when their YAML aliases or their `${…}` references are expanded."""

from contextvars import ContextVar
from dataclasses import dataclass
from typing import Any

import yaml
from omegaconf import OmegaConf, grammar_parser

MAX_VALUES = 10_000
MAX_CHARACTERS = 1_000_000
MAX_REFERENCES = 1_000


class TooLarge(Exception):
    """Raised as soon as an expansion passes a limit."""


@dataclass
class _Meter:
    """How much an expansion has produced so far."""

    cause: str
    values: int = 0
    characters: int = 0
    references: int = 0

    def count(self, characters: int = 0) -> None:
        """Counts one value."""
        self.values += 1
        self.characters += characters
        if self.values > MAX_VALUES or self.characters > MAX_CHARACTERS:
            raise TooLarge(f"{self.cause} more than {MAX_VALUES:,} values or {MAX_CHARACTERS:,} characters")

    def count_all(self, value: Any) -> None:
        """Counts a value and everything inside it."""
        if OmegaConf.is_config(value):
            value = OmegaConf.to_container(value, resolve=True)
        if isinstance(value, dict):
            value = [*value, *value.values()]
        if isinstance(value, list | tuple):
            self.count()
            for item in value:
                self.count_all(item)
        else:
            self.count(len(str(value)))


_references: ContextVar[_Meter] = ContextVar("references")


def check_aliases(text: str) -> None:
    """Raises `TooLarge` if a YAML text passes a limit. An alias counts as the value that it repeats."""
    meter = _Meter("with its aliases written out, it has")
    pending = [yaml.compose(text, yaml.CSafeLoader)]
    while pending:
        node = pending.pop()
        meter.count(len(node.value) if isinstance(node, yaml.ScalarNode) else 0)
        if isinstance(node, yaml.SequenceNode):
            pending += node.value
        elif isinstance(node, yaml.MappingNode):
            pending += [part for pair in node.value for part in pair]


def check_references(tree: dict[str, Any]) -> None:
    """Resolves a copy of `tree` in which each reference counts its result, so that OmegaConf fails at a limit."""
    counting_tree = _with_counting(tree)
    if counting_tree != tree:
        _references.set(_Meter("the references expand to"))
        OmegaConf.to_container(OmegaConf.create(counting_tree), resolve=True, throw_on_missing=True)


def _with_counting(value: Any) -> Any:
    """Returns the settings with each `${x}` rewritten as `${counted:${x}}`."""
    if isinstance(value, dict):
        return {key: _with_counting(item) for key, item in value.items()}
    if isinstance(value, list):
        return [_with_counting(item) for item in value]
    if isinstance(value, str) and "${" in value:
        parsed: Any = grammar_parser.parse(value)
        return _counting_text(parsed.text())
    return value


def _counting_text(node: Any) -> str:
    """Writes a node of OmegaConf's parse tree as text, with `counted` around each reference."""
    if not node.getChildCount():
        return str(node.getText())
    text = "".join(map(_counting_text, node.getChildren()))
    return "${counted:" + text + "}" if type(node).__name__ == "InterpolationContext" else text


def _counted(value: Any) -> Any:
    meter = _references.get()
    meter.references += 1
    if meter.references > MAX_REFERENCES:
        raise TooLarge(f"the references expand to more than {MAX_REFERENCES:,} references")
    meter.count_all(value)
    return value


OmegaConf.register_resolver("counted", _counted, replace=True)
