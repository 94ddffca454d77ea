"""Markers that say what a recipe key means on resume, on replay and as a path, and the lookup that finds them.

A marker goes in the annotation of the key's field:

    max_num_steps: Annotated[PositiveInt | None, OnResume.SAME_RUN] = None

An `OnResume` or `OnReplay` marker on a section applies to every key in it that has no marker of its own. To ask about
a key, call `on_resume` or `on_replay` in `recipe.py`.
"""

from collections.abc import Iterator
from dataclasses import dataclass
from enum import Enum, auto

from pydantic import BaseModel

from rl_core.config.base import section_at


class OnResume(Enum):
    """What happens when a run is resumed with another value for the key."""

    SAME_RUN = auto()
    """The run continues. The key says how long it lasts, where it runs or what it records, and not what it learns."""
    NEW_RUN = auto()
    """A new run starts from the latest checkpoint. This is the default."""
    FIXED = auto()
    """The change is refused, because the checkpoint, or its position in the data, would mean something else."""


class OnReplay(Enum):
    """What another value for the key does to a stored batch."""

    MASKS_OR_ADVANTAGES = auto()
    """It changes the masks or the advantages, which a replay recomputes without a model."""
    ADVANTAGES_IF_KL_IN_REWARD = auto()
    """It changes the advantages if the KL is in the reward, and otherwise only the gradient."""
    GRADIENT = auto()
    """It can change only the gradient, which `winnow replay --train` measures."""
    NOT_MEASURED = auto()
    """It acts before the batch exists or after its gradient, so no replay shows its effect. This is the default."""


class PathKind(Enum):
    """When the key's value is a path, which the loader makes absolute.

    On a list, the marker applies to the entries. It never applies to the keys inside a section.
    """

    ALWAYS = auto()
    IF_FOUND = auto()
    """If it exists, or starts with `.` or `~`. Otherwise it is a hub name, a program on PATH or a file inside Gym."""
    COMMAND = auto()
    """The first entry of the list is treated as `IF_FOUND`. The other entries are arguments."""
    RECIPE_FOLDER = auto()
    """Always. If the key is not set, its value is the folder of the file or override that set the keys beside it."""
    CODE = auto()
    """If it has the form `file.py:name`, and not `module:name`."""
    TEMPLATE = auto()
    """If it ends in `.jinja`. Otherwise it is the text of a template."""


@dataclass(frozen=True)
class OnlyUnder:
    """Limits a marker to one section, for a field whose class is used in several sections."""

    section: str
    marker: OnResume | OnReplay


def inherited_marker[M: (OnResume, OnReplay)](model: type[BaseModel], key: str, default: M) -> M:
    """Returns the key's marker of the same type as `default`, or else that of the nearest section that has one."""
    found = default
    for markers in _markers_along(model, key):
        for marker in markers:
            if isinstance(marker, OnlyUnder) and key.startswith(f"{marker.section}."):
                marker = marker.marker
            if isinstance(marker, type(default)):
                found = marker
    return found


def path_kind(model: type[BaseModel], key: str) -> PathKind | None:
    """Returns the path marker on the key's own field, if there is one."""
    *_, own_markers = _markers_along(model, key)
    for marker in own_markers:
        if isinstance(marker, PathKind):
            return marker
    return None


def _markers_along(model: type[BaseModel], key: str) -> Iterator[list[object]]:
    """Yields the markers on each name in a dotted key, outermost first. List indices are skipped."""
    yield []  # The top level has no markers.
    for section, name in section_at(model, key.split(".")):
        if section and name in section.model_fields:
            yield section.model_fields[name].metadata
        elif not name.isdecimal():
            yield []
