"""Separates a reply's reasoning from its answer, and joins the two again."""

import re

from rl_core.chat.messages import Reply

_LEADING_THOUGHT = re.compile(r"\s*<think>(.*?)(?:</think>\s*|\Z)", re.DOTALL)
GEMMA_THINK_TAGS = {"<|channel>thought": "<think>", "<channel|>": "</think>"}


def without_gemma_tags(text: str) -> str:
    """Puts Gemma 4's thoughts between the tags that graders know."""
    for own, usual in GEMMA_THINK_TAGS.items():
        text = text.replace(own, usual)
    return text


def split_reasoning(content: str) -> tuple[str, str]:
    """Returns the text of the `<think>` blocks that begin a message, and the rest. The last may be unfinished."""
    reasoning = ""
    position = 0
    while thought := _LEADING_THOUGHT.match(content, position):
        reasoning += thought[1]
        position = thought.end()
    return reasoning, content[position:]


def with_reasoning(reasoning: str, answer: str) -> str:
    return f"<think>{reasoning}</think>{answer}" if reasoning else answer


def whole_content(reply: Reply) -> str:
    """Returns a reply's content, after the `<think>` that the chat template opened for it, if it did."""
    was_opened = reply.graded in (f"<think>{reply.text}", f"<think>{without_gemma_tags(reply.text)}")
    return f"<think>{reply.content}" if was_opened else reply.content
