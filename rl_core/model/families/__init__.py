"""The model families that Winnow trains. A file in this package that defines a `Family` also registers it."""

from functools import cache
from importlib import import_module
from pkgutil import iter_modules

from rl_core.model.families.family import Family


@cache
def families() -> dict[str, Family]:
    """Returns every family, by the `model_type` in its models' config.json."""
    found = {}
    for file in iter_modules(__path__):
        module = import_module(f"{__name__}.{file.name}")
        for value in vars(module).values():
            if isinstance(value, Family):
                found[value.model_type] = value
    return found
