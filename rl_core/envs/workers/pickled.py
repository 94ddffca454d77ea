"""Takes a function that was defined in a script or a notebook to the workers, through a file."""

import hashlib
import pickle
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any

import cloudpickle

from rl_core.errors import BadInput, describe
from rl_core.system.files import atomic

PICKLED = ".pickle"


def pickle_function(function: Callable[..., Any], folder: Path) -> str:
    """Stores a function with all that it refers to, and returns its location as a recipe takes it."""
    name = getattr(function, "__name__", type(function).__name__)
    import_path = [str(Path(entry).absolute()) for entry in sys.path]
    try:
        content = pickle.dumps(import_path) + cloudpickle.dumps(function)
    except Exception as error:
        raise BadInput(
            f"{name} cannot be sent to a worker process ({describe(error)}). Make what it uses, such as a client, "
            "inside the function, or put the function in a file."
        ) from None
    file = folder / f"{hashlib.sha256(content).hexdigest()[:16]}{PICKLED}"
    with atomic(file) as partial:
        partial.touch(0o600)  # It holds any key that the function refers to.
        partial.write_bytes(content)
    return f"{file}:{name}"


def unpickle_function(file: Path) -> Any:
    with file.open("rb") as stream:
        sys.path += pickle.load(stream)  # The function may refer to modules beside its script.
        return pickle.load(stream)
