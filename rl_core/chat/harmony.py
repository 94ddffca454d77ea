"""Reads a reply of gpt-oss, which is a series of messages, each on a channel.

`analysis` holds reasoning, `commentary` holds remarks and calls, and `final` holds the answer.
"""

import re

from rl_core.chat.calls import HARMONY, Cursor, MalformedCall
from rl_core.chat.messages import Reply, ToolCall

MESSAGE_END = "<|end|>"
"""Ends a message, but not the turn."""
TURN_END = "<|return|>"

_CHANNEL = re.compile(r"<\|channel\|>\s*(\w+)")
_RECIPIENT = re.compile(HARMONY.opening)
_THINK_TAG = re.compile(r"</?think>")


def read_channels(prompt_tail: str, text: str) -> Reply:
    """Parses a reply. The end of the prompt has the start of the first message's header, or all of it."""
    _, started, opening = prompt_tail.rpartition("<|start|>")
    unread = opening + text if started else text
    content = ""
    answer = ""
    malformed = False
    while unread:
        header, has_body, after_header = unread.partition("<|message|>")
        if recipient := _RECIPIENT.search(header):
            call = _last_call(unread, recipient.start())
            if call is None:
                return Reply(text, content + unread, "", (), invalid_tool_call=True, malformed_thinking=malformed)
            return Reply(text, content, "", (call,), invalid_tool_call=False, malformed_thinking=malformed)

        body, ended, unread = after_header.partition(MESSAGE_END)
        named = _CHANNEL.search(header)
        is_well_formed = has_body and not any(tag in body for tag in HARMONY.tags)
        channel = named[1] if named and is_well_formed else None
        answer = body if channel == "final" else ""
        if channel in ("final", "commentary"):
            content += body
        else:  # What is on no known channel counts as reasoning, so it is never taken for the answer.
            thought = body if has_body else header.removeprefix("<|start|>").removeprefix("assistant")
            thought = _THINK_TAG.sub(" ", thought)
            content += f"<think>{thought}</think>" if ended else f"<think>{thought}"
            malformed |= channel != "analysis" or not ended
    return Reply(text, content, answer, (), invalid_tool_call=False, malformed_thinking=malformed)


def _last_call(text: str, start: int) -> ToolCall | None:
    """Returns the call at `start`, or None if it is malformed or does not end the turn."""
    cursor = Cursor(text, start)
    try:
        (call,) = HARMONY.read(cursor, ())
        cursor.expect(r"\Z")
    except MalformedCall:
        return None
    return call
