"""The failures that a user should read as a message, not as a traceback."""

from collections.abc import Iterable
from difflib import get_close_matches


class WinnowError(Exception):
    """The base of every error that the command line prints as a message."""

    exit_status = 1


class BadInput(WinnowError, ValueError):
    """A recipe, file or argument is wrong. The message names the file and line, or the key."""

    exit_status = 2


class RunFailed(WinnowError):
    """A run cannot go on: an engine died, a guard tripped, the disk is full."""


class GeneratorLost(RunFailed):
    """No generation server is left. The trainer is still whole, so its last finished step can be saved."""


class Interrupted(RunFailed):
    """A run was asked to stop, and can be resumed."""

    exit_status = 75  # This is EX_TEMPFAIL, which schedulers can be told to answer with a restart.

    def __init__(self, message: str, *, wants_restart: bool = False) -> None:
        super().__init__(message)
        self.wants_restart = wants_restart


def nearest(word: str, choices: Iterable[str]) -> str:
    """Returns a sentence to append to an error about `word`.

    It names the closest valid choice, or else all of them.
    """
    options = sorted(choices)
    if close := get_close_matches(word, options, n=1):
        return f" Did you mean {close[0]}?"
    return f" Choose from: {', '.join(options)}." if options else ""


def install_hint(extra: str) -> str:
    return f"Install the `{extra}` extra: pip install '.[{extra}]' in Winnow's source, or 'winnow_rl-*.whl[{extra}]'."


def describe(error: BaseException) -> str:
    """Returns an error as text. Its type is included unless it is one of Winnow's own."""
    if isinstance(error, WinnowError):
        return str(error)
    return f"{type(error).__name__}: {error}".removesuffix(": ")
