"""Tells from an exception in the user's code whether calling that code again could succeed."""

import errno
import re
import traceback
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from http import HTTPStatus
from typing import Any, Literal

from rl_core.errors import BadInput

type Blame = Literal["outage", "denied", "timeout", "code", "reply", "unknown"]
"""What explains a failure: a service that is down or refuses the credential, work that took too long, a mistake that
no reply avoids, or a reply in another form."""

# Clients are recognised by the names of their exception classes, so that none of them has to be imported.
_OUTAGE_CLASS = re.compile(
    r"Connect(ion)?(Error|Closed|Failure|Refused|Reset)|(Read|Write|Connect|Pool|API|Server|Socket)Timeout"
    r"|Disconnected"
    r"|NetworkError|RemoteProtocolError|ProxyError|IncompleteRead|ChunkedEncodingError|gaierror|RateLimit|Throttl|Unavailable"
)
_OUTAGE_TEXT = re.compile(
    r"connection (refused|reset|failed)|(could not|cannot|failed to) connect|rate limit|too many requests"
    r"|service unavailable|(http|status|status.code|error.code|too many)\W{1,3}(429|5\d\d)\b"
    r"|StatusCode\.(UNAVAILABLE|DEADLINE_EXCEEDED|RESOURCE_EXHAUSTED)",
    re.IGNORECASE,
)
_TIMEOUT = re.compile(r"Time(d)?out|timed out", re.IGNORECASE)
_NETWORK_MODULE = re.compile(r"(socket|ssl|http|urllib3?|requests|httpx|httpcore|aiohttp|grpc|asyncio\.streams)\b")
_UNREACHABLE = (errno.ENETDOWN, errno.ENETUNREACH, errno.EHOSTDOWN, errno.EHOSTUNREACH)
_OUTAGE_STATUSES = {408, 429, *range(500, 600)}
_DENIAL_STATUSES = {401, 403}

_PARSING_CLASS = re.compile(r"IndexError|SyntaxError|DecodeError|Pars(e|er|ing)Error|ValidationError")
_PARSING_TEXT = re.compile(r"'NoneType' object (has no attribute '(group|start|end|span)|is not subs)|substring|unpack")
_SHORTEST_QUOTED_REPLY = 10


class MissingColumn(KeyError):
    """Marks, as its cause, the `KeyError` for a column that a row lacks."""


@dataclass(frozen=True)
class Doubt:
    """The words of an error that point to an outage, and the blame that holds instead if replies have said them all."""

    words: Sequence[str]
    otherwise: Blame


def blame(error: BaseException, completion: str = "") -> Blame:
    """Says what explains an exception that was raised while `completion` was scored."""
    if isinstance(error, BadInput):  # the code returned something that is no reward
        return "unknown"
    errors = list(_with_causes(error, set()))
    if any(map(_came_from_generated_code, errors)):
        return "reply"
    statuses = {status for each in errors for status in _http_statuses(each)}
    if statuses & _OUTAGE_STATUSES or any(_is_outage(each, completion) for each in errors):
        return "outage"
    if any(_has_class(each, _TIMEOUT) or _says(each, _TIMEOUT, completion) for each in errors):
        # A judge that does not answer is an outage. A program from the reply that does not end is not.
        return "outage" if any(map(_came_from_the_network, errors)) else "timeout"
    if statuses & _DENIAL_STATUSES:
        return "denied"
    if HTTPStatus.NOT_FOUND in statuses or _is_mistake_in_code(error):
        return "code"
    if any(_is_parsing_error(each, completion) for each in errors):
        return "reply"
    return "unknown"


def doubt_about(error: BaseException, completion: str) -> Doubt:
    """Returns what is needed to judge an exception again, by someone who knows all of the rollout's replies."""
    errors = list(_with_causes(error, set()))
    patterns = [_OUTAGE_TEXT, _TIMEOUT] if any(map(_came_from_the_network, errors)) else [_OUTAGE_TEXT]
    words = sorted({found[0] for each in errors for pattern in patterns for found in pattern.finditer(str(each))})
    return Doubt(words, blame(error, "\n".join([completion, *words])))


def blame_of_program(last_words: str, replies: str) -> Blame:
    """Says what explains a program's failure, from the last line that it wrote to standard error."""
    found = [each[0] for pattern in (_OUTAGE_CLASS, _OUTAGE_TEXT) for each in pattern.finditer(last_words)]
    return "unknown" if all(is_quoted(words, replies) for words in found) else "outage"


def is_quoted(words: str, replies: str) -> bool:
    """Tells whether replies have these words. Case and punctuation do not count, because parsing changes them."""
    return _plain(words) in _plain(replies)


def _plain(text: str) -> str:
    return re.sub(r"[\W_]+", " ", text.lower())


def _with_causes(error: object, seen: set[int]) -> Iterator[BaseException]:
    """Yields an exception, and every exception that it wraps or was raised from."""
    if not isinstance(error, BaseException) or id(error) in seen:
        return
    seen.add(id(error))
    yield error
    members = error.exceptions if isinstance(error, BaseExceptionGroup) else error.args
    for cause in (error.__cause__, error.__context__, *members):
        yield from _with_causes(cause, seen)


def _http_statuses(error: BaseException) -> Iterator[int]:
    """Yields the statuses that an exception carries, and those of the responses that the failing code was reading."""
    holders = [error, _attribute(error, "response")]
    for frame, _ in traceback.walk_tb(error.__traceback__):
        holders += [value for value in frame.f_locals.values() if type(value).__name__.endswith("Response")]
    for holder in holders:
        for name in ("status_code", "status", "code"):
            status = _attribute(holder, name)
            if isinstance(status, int):
                yield status
                break


def _attribute(holder: object, name: str) -> Any:
    with suppress(Exception):  # a property may raise anything
        return getattr(holder, name)
    return None


def _is_outage(error: BaseException, completion: str) -> bool:
    if isinstance(error, OSError) and error.errno in _UNREACHABLE:
        return True
    return _has_class(error, _OUTAGE_CLASS) or _says(error, _OUTAGE_TEXT, completion)


def _says(error: BaseException, words: re.Pattern[str], completion: str) -> bool:
    """Looks for words in an error's message. Those that it quotes from the reply do not count."""
    return any(not is_quoted(found[0], completion) for found in words.finditer(str(error)))


def _came_from_the_network(error: BaseException) -> bool:
    modules = [frame.f_globals.get("__name__", "") for frame, _ in traceback.walk_tb(error.__traceback__)]
    return any(_NETWORK_MODULE.match(module) for module in [type(error).__module__, *modules])


def _came_from_generated_code(error: BaseException) -> bool:
    """Recognises what `exec` or `eval` ran. A dataclass's `__init__` is made in the same way."""
    codes = [frame.f_code for frame, _ in traceback.walk_tb(error.__traceback__)]
    return any(code.co_filename == "<string>" and code.co_name != "__init__" for code in codes)


def _is_mistake_in_code(error: BaseException) -> bool:
    if isinstance(error, TypeError):
        return "positional argument" in str(error)
    return isinstance(error.__cause__, MissingColumn) or isinstance(error, ImportError) or type(error) is NameError


def _is_parsing_error(error: BaseException, completion: str) -> bool:
    """Recognises what parsers raise, and what follows from a search that found nothing."""
    text = str(error)
    quotes_reply = len(completion) >= _SHORTEST_QUOTED_REPLY and completion in text
    return quotes_reply or _has_class(error, _PARSING_CLASS) or bool(_PARSING_TEXT.search(text))


def _has_class(error: BaseException, names: re.Pattern[str]) -> bool:
    return any(names.search(kind.__name__) for kind in type(error).__mro__)
