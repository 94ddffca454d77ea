"""Finds the program in a reply."""

import re
import textwrap

from rl_core.envs.grading.reply import after_thought

# A fence that names its language may follow other text, as in `<answer>```python`.
_OPENING = re.compile(r"(?:^\s*|(?<=[^`])(?=`{3,}\w))(?P<fence>`{3,}+|~{3,}+) ?(?P<language>[\w+#-]*)[^`]*$")
_PYTHON = ("python", "python3", "py", "py3")


def last_python_block(completion: str) -> str | None:
    """Returns the last closed block after the thought that is marked as Python, or else the last unmarked one."""
    marked = None
    unmarked = None
    lines = iter(after_thought(completion).replace("\r\n", "\n").split("\n"))
    for line in lines:
        opening = _OPENING.search(line[:1000])
        if not opening:
            continue
        closing = re.compile(rf"\s*{opening['fence']}+\s*(<.*)?")
        body = []
        for inner in lines:
            if closing.fullmatch(inner):
                break
            body.append(inner)
        else:
            break
        if opening["language"].lower() in _PYTHON:
            marked = body
        elif not opening["language"]:
            unmarked = body
    chosen = unmarked if marked is None else marked
    return None if chosen is None else textwrap.dedent("\n".join(chosen))
