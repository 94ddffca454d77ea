"""The state of a conversion. Each step takes the keys that it handles out of the source, so none is overlooked."""

from dataclasses import dataclass, field
from typing import Any

from rl_core.config.base import flatten
from rl_core.config.nemo.rules import why_dropped, why_unsupported
from rl_core.config.nemo.variables import restore_variables

type Tree = dict[str, Any]

MANDATORY = "???"


@dataclass
class Conversion:
    """A conversion in progress, and in the end its result. All keys are dotted."""

    source: Tree
    """The NeMo-RL settings that no step has taken yet."""
    recipe: Tree = field(default_factory=dict)
    """The Winnow recipe."""
    dropped: dict[str, str] = field(default_factory=dict)
    """The keys that were left out without changing what the run learns, each with the reason."""
    unsupported: dict[str, str] = field(default_factory=dict)
    """The keys that Winnow cannot honour, each with its value and the reason."""
    notes: list[str] = field(default_factory=list)
    """A sentence for each setting that was carried over in the nearest form that Winnow has."""

    def peek(self, key: str, default: Any = None) -> Any:
        """Returns a value from the source, or `default` if it is absent or null."""
        value: Any = self.source
        for part in key.split("."):
            value = value.get(part) if isinstance(value, dict) else None
        return default if value is None else value

    def has(self, key: str) -> bool:
        """Tells whether the source has a key, even if it is null."""
        parent, _, name = key.rpartition(".")
        section = self.peek(parent) if parent else self.source
        return isinstance(section, dict) and name in section

    def take(self, key: str, default: Any = None) -> Any:
        """Removes a key from the source and returns its value, or `default` if it is absent or null."""
        parent, _, name = key.rpartition(".")
        section = self.peek(parent) if parent else self.source
        value = section.pop(name, None) if isinstance(section, dict) else None
        return default if value is None else value

    def put(self, key: str, value: Any) -> None:
        """Sets a key in the Winnow recipe."""
        *parents, name = key.split(".")
        section = self.recipe
        for parent in parents:
            section = section.setdefault(parent, {})
        section[name] = value

    def move(self, key: str, target: str) -> None:
        """Moves a value, if there is one, from `key` in the source to `target` in the recipe."""
        value = self.take(key)
        if value is not None:
            self.put(target, value)

    def drop(self, key: str, reason: str) -> None:
        """Removes a key or a whole section from the source, and lists every key in it as dropped."""
        if not self.has(key):
            return
        for dropped_key in flatten({key: self.take(key)}):
            self.dropped[dropped_key] = reason

    def refuse(self, key: str, value: Any, reason: str | None = None) -> None:
        """Lists a key as unsupported."""
        self.unsupported[key] = f"{restore_variables(value)!r:.80}: {reason or why_unsupported(key)}"

    def drop_or_refuse(self, key: str, value: Any, refusal: str | None = None) -> None:
        """Lists a key as dropped if the rules allow that, and otherwise as unsupported."""
        if reason := why_dropped(key, value):
            self.dropped[key] = reason
        else:
            self.refuse(key, value, refusal)
