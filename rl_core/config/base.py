"""What all recipe sections share: strictness, and errors that name the key."""

from collections.abc import Callable, Iterator, Mapping
from typing import Any, get_args

from pydantic import BaseModel, ConfigDict, ValidationError
from pydantic_core import ErrorDetails

from rl_core.errors import BadInput, nearest

type Key = tuple[str | int, ...]

_MOST_FAULTS = 20


class Section(BaseModel):
    model_config = ConfigDict(
        extra="forbid", frozen=True, strict=True, allow_inf_nan=False, use_attribute_docstrings=True
    )

    def changed(self, *names: str) -> list[str]:
        """Those of the named keys (all, if none is named) that are not at their default."""
        fields = type(self).model_fields
        return [n for n in names or fields if getattr(self, n) != fields[n].get_default(call_default_factory=True)]

    def unused_keys(self) -> Iterator[tuple[str, str]]:
        """Yields each key that was set but can have no effect, with the reason."""
        yield from ()

    def unused_unless(self, condition: object, reason: str, *names: str) -> Iterator[tuple[str, str]]:
        if not condition:
            yield from ((name, reason) for name in self.changed(*names))

    def warnings(self, prefix: str = "") -> Iterator[str]:
        for name, reason in self.unused_keys():
            yield f"{prefix}{name} has no effect {reason}."
        for name, value in self:
            if isinstance(value, Section):
                yield from value.warnings(f"{prefix}{name}.")


def require(condition: object, message: str) -> None:
    if not condition:
        raise ValueError(message)


def flatten(tree: Mapping[str, Any], prefix: str = "") -> dict[str, Any]:
    """Nested settings by dotted key. A list of mappings is numbered; any other list is one value."""
    flat: dict[str, Any] = {}
    for name, value in tree.items():
        if value and isinstance(value, list) and all(isinstance(item, Mapping) for item in value):
            value = dict(enumerate(value))
        flat |= (
            flatten(value, f"{prefix}{name}.") if value and isinstance(value, Mapping) else {f"{prefix}{name}": value}
        )
    return flat


def changed_keys(before: Mapping[str, Any], after: Mapping[str, Any]) -> list[str]:
    """By dotted key. An empty value on one side is no change from an absent one on the other."""
    old, new = flatten(before), flatten(after)
    differing = [key for key in old | new if old.get(key) != new.get(key)]
    return [key for key in differing if old.get(key) or new.get(key) or (key in old and key in new)]


def validate[T: BaseModel](model: type[T], tree: Any, origin: Callable[[Key], str | None] | str | None = None) -> T:
    """Builds `model`, or raises one message with a line for each fault. `origin` says where a key was set."""
    try:
        return model.model_validate(tree)
    except ValidationError as error:
        faults = error.errors()
    places = [origin(fault["loc"]) if callable(origin) else origin for fault in faults]
    lines = [": ".join(filter(None, [at, _explain(model, fault)])) for at, fault in zip(places, faults, strict=True)]
    raise BadInput("\n".join(list(dict.fromkeys(lines))[:_MOST_FAULTS]))


def section_of(annotation: Any) -> type[BaseModel] | None:
    """The model inside an annotation such as `list[Dataset] | None`."""
    if isinstance(annotation, type) and issubclass(annotation, BaseModel):
        return annotation
    return next(filter(None, map(section_of, get_args(annotation))), None)


def schema_keys(model: type[BaseModel], prefix: str = "") -> Iterator[str]:
    for name, field in model.model_fields.items():
        yield prefix + name
        if inner := section_of(field.annotation):
            yield from schema_keys(inner, f"{prefix}{name}.")


def _explain(model: type[BaseModel], fault: ErrorDetails) -> str:
    key = ".".join(map(str, fault["loc"]))
    match fault["type"]:
        case "extra_forbidden":
            return f"unknown key {key}.{_suggest(model, fault['loc'])}"
        case "missing":
            return f"{key} is required."
        case "value_error":
            return ": ".join(filter(None, [key, fault["msg"].removeprefix("Value error, ")]))
        case "model_type":
            return f"{key or 'the top level'} should be a mapping of keys, not {fault['input']!r}."
    return f"{key} {fault['msg'].removeprefix('Input ')}, not {fault['input']!r}."


def _suggest(model: type[BaseModel], location: Key) -> str:
    *parents, name = (part for part in location if isinstance(part, str))
    keys = list(schema_keys(model))
    if elsewhere := [key for key in keys if key.rpartition(".")[2] == name]:
        return nearest(".".join([*parents, name]), elsewhere) if elsewhere[1:] else f" Did you mean {elsewhere[0]}?"
    siblings = [key.rpartition(".")[2] for key in keys if key.split(".")[:-1] == parents]
    return nearest(name, siblings)
