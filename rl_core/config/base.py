"""What all recipe sections share: strictness, and errors that name the key."""

import inspect
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any, get_args, get_origin

from pydantic import BaseModel, ConfigDict, ValidationError
from pydantic.fields import FieldInfo
from pydantic_core import ErrorDetails

from rl_core.errors import BadInput, nearest

type Key = tuple[str | int, ...]
"""The names and list indices that lead to a setting, such as `("data", "train", 0, "seed")`."""

_MAX_ERROR_LINES = 20


class Section(BaseModel):
    """A frozen group of recipe keys. It refuses unknown keys and does not convert between types."""

    model_config = ConfigDict(
        extra="forbid", frozen=True, strict=True, allow_inf_nan=False, use_attribute_docstrings=True
    )

    def changed(self, *names: str) -> list[str]:
        """Returns those of the named keys that are not at their default. With no names, it checks every key."""
        fields = type(self).model_fields
        return [name for name in names or fields if getattr(self, name) != default_of(fields[name])]

    def unused_keys(self) -> Iterator[tuple[str, str]]:
        """Yields each key that was set but can have no effect, with the reason."""
        yield from ()

    def unused_unless(self, condition: object, reason: str, *names: str) -> Iterator[tuple[str, str]]:
        """Yields each of the named keys that was changed, with `reason`, unless `condition` holds."""
        if not condition:
            yield from ((name, reason) for name in self.changed(*names))

    def warnings(self, prefix: str = "") -> Iterator[str]:
        """Yields a warning for each key that can have no effect, in this section and those inside it."""
        for name, reason in self.unused_keys():
            yield f"{prefix}{name} has no effect {reason}."
        for name, value in self:
            if isinstance(value, Section):
                yield from value.warnings(f"{prefix}{name}.")


def require(condition: object, message: str) -> None:
    """Fails a pydantic validator with `message`, unless `condition` holds."""
    if not condition:
        raise ValueError(message)


def default_of(field: FieldInfo) -> Any:
    return field.get_default(call_default_factory=True)


def flatten(tree: Mapping[str, Any], prefix: str = "") -> dict[str, Any]:
    """Returns nested settings by dotted key. A list of mappings is numbered, and any other list is one value."""
    flat: dict[str, Any] = {}
    for name, value in tree.items():
        key = f"{prefix}{name}"
        if value and isinstance(value, list) and all(isinstance(item, Mapping) for item in value):
            value = dict(enumerate(value))
        if value and isinstance(value, Mapping):
            flat |= flatten(value, f"{key}.")
        else:
            flat[key] = value
    return flat


def changed_keys(before: Mapping[str, Any], after: Mapping[str, Any]) -> list[str]:
    """Returns the dotted keys whose values differ. A key that is empty on one side and absent on the other does not."""
    old = flatten(before)
    new = flatten(after)
    changed = []
    for key in old | new:
        on_both_sides = key in old and key in new
        has_value = old.get(key) or new.get(key)
        if old.get(key) != new.get(key) and (on_both_sides or has_value):
            changed.append(key)
    return changed


def validate[T: BaseModel](
    model: type[T], tree: Any, origin: Callable[[ErrorDetails], str | None] | str | None = None
) -> T:
    """Builds `model`, or raises `BadInput` with a line for each error. `origin` says where an error was made."""
    try:
        return model.model_validate(tree)
    except ValidationError as failure:
        errors = failure.errors()
    lines = []
    for error in errors:
        place = origin(error) if callable(origin) else origin
        explanation = _explain(model, error)
        lines.append(f"{place}: {explanation}" if place else explanation)
    distinct_lines = list(dict.fromkeys(lines))
    raise BadInput("\n".join(distinct_lines[:_MAX_ERROR_LINES]))


def section_of(annotation: Any) -> type[BaseModel] | None:
    """Returns the model inside an annotation such as `list[Dataset] | None`, if there is one."""
    if isinstance(annotation, type) and issubclass(annotation, BaseModel):
        return annotation
    for argument in get_args(annotation):
        if section := section_of(argument):
            return section
    return None


def has_named_entries(annotation: Any) -> bool:
    """Tells whether a field holds sections under names that the user chooses, as `grpo.gates` does."""
    return get_origin(annotation) is dict and section_of(annotation) is not None


def section_at(model: type[BaseModel], names: Iterable[str]) -> Iterator[tuple[type[BaseModel] | None, str]]:
    """Yields each name of a key, after the section in which it is looked up. A name that the user chose has None."""
    section: type[BaseModel] | None = model
    is_users_name = False
    for name in names:
        if is_users_name or name.isdecimal():
            yield None, name
            is_users_name = False
            continue
        yield section, name
        if section and name in section.model_fields:
            annotation = section.model_fields[name].annotation
            is_users_name = has_named_entries(annotation)
            section = section_of(annotation)
        elif section:  # Only `env` has extra keys, each of which is a section.
            section = section_of(inspect.get_annotations(section).get("__pydantic_extra__"))


def schema_keys(model: type[BaseModel], prefix: str = "") -> Iterator[str]:
    """Yields the dotted key of every field and section in `model`, without list indices."""
    for name, field in model.model_fields.items():
        yield prefix + name
        if section := section_of(field.annotation):
            entry = "NAME." if has_named_entries(field.annotation) else ""
            yield from schema_keys(section, f"{prefix}{name}.{entry}")


def _explain(model: type[BaseModel], error: ErrorDetails) -> str:
    """Rewords one of pydantic's errors as a sentence that names the key."""
    key = ".".join(map(str, error["loc"]))
    match error["type"]:
        case "extra_forbidden":
            return f"unknown key {key}.{_suggest(model, error['loc'])}"
        case "missing":
            return f"{key} is required."
        case "value_error":
            message = error["msg"].removeprefix("Value error, ")
            return f"{key}: {message}" if key else message
        case "model_type":
            return f"{key or 'the top level'} should be a mapping of keys, not {error['input']!r}."
    return f"{key} {error['msg'].removeprefix('Input ')}, not {error['input']!r}."


def _suggest(model: type[BaseModel], location: Key) -> str:
    """Suggests a valid key for an unknown one: the same name in another section, or else a similar name in this one."""
    *parents, name = (part for part in location if isinstance(part, str))
    keys = list(schema_keys(model))
    same_name = [key for key in keys if key.rpartition(".")[2] == name]
    if len(same_name) == 1:
        return f" Did you mean {same_name[0]}?"
    if same_name:
        return nearest(".".join([*parents, name]), same_name)
    *_, (section, _) = section_at(model, [*parents, name])
    return nearest(name, section.model_fields if section else [])
