"""The model families that Winnow trains. A file in or under this package that defines a `Family` also registers it."""

from functools import cache
from importlib import import_module
from pkgutil import walk_packages

from rl_core.model.families.family import Family


@cache
def families() -> dict[str, Family]:
    """Returns every family, by the `model_type` in its models' config.json."""
    found = {}
    for file in walk_packages(__path__, prefix=f"{__name__}."):
        for value in vars(import_module(file.name)).values():
            if isinstance(value, Family):
                found[value.model_type] = value
    return found
