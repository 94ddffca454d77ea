"""Cuts a completion down to the part that may hold its answer."""

import re

MAX_REPLY_LENGTH = 200_000
"""Characters after the thought. A longer reply has no answer."""

# Opens or closes a thought: <think>, </reasoning>, [THINK].
_THOUGHT_TAG = re.compile(r"<(/?)(?:think|thinking|thought|reasoning)>|\[(/?)THINK\]")
# <|im_end|>, DeepSeek's form with full-width bars, and the common tokens without bars.
_SPECIAL_TOKEN = re.compile(r"<[|｜][^<>\s]{1,60}[|｜]>|</?(?:s|pad|unk|bos|eos|start_of_turn|end_of_turn)>")
# A pair of answer tags with no other pair opened inside.
_TAGGED = re.compile(r"<answer>((?:(?!<answer>).)*?)</answer>", re.DOTALL)


def answering_part(completion: str) -> str:
    """Returns the text after the thought, or inside its answer tags. It is empty if either was left open."""
    text = after_thought(completion)
    if len(text) > MAX_REPLY_LENGTH:
        return ""
    text = _SPECIAL_TOKEN.sub(" ", text)
    if "<answer>" in text:
        text = _inside_answer_tags(text)
    return text.strip()


def after_thought(completion: str) -> str:
    start = 0
    thinking = False
    for tag in _THOUGHT_TAG.finditer(completion):
        start = tag.end()
        thinking = "/" not in tag.groups()
    return "" if thinking else completion[start:]


def _inside_answer_tags(text: str) -> str:
    """Returns the last pair's content. Pairs with at most a word between them are a list, so they are joined."""
    if text.rfind("<answer>") > text.rfind("</answer>"):
        return ""
    *earlier, content, _ = _TAGGED.split(text)
    contents = [content]
    while len(earlier) > 1 and earlier.pop().strip(" \n,;.") in ("", "or", "and"):
        contents.append(earlier.pop())
    return " or ".join(reversed(contents))
