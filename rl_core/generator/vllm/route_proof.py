"""Proves that a server answers on the token route as it does on the text route."""

import numpy as np

from rl_core.errors import RunFailed, describe
from rl_core.generator.protocol import Completion, Request
from rl_core.generator.vllm.completions import CompletionFormat
from rl_core.generator.vllm.connection import Connection, ServerFault

_REQUEST = Request(prompt=(1, 2), max_tokens=1, temperature=0.7, seed=0)
_LOGPROB_TOLERANCE = 0.01


async def disagreement(server: Connection, text: CompletionFormat, tokens: CompletionFormat, most: int) -> str | None:
    """Says why the token route cannot be used, if so. `most` is the most replies that one request will ask for."""

    async def ask(completions: CompletionFormat, count: int) -> Completion | None:
        reply = await server.call(completions.route, completions.body(_REQUEST, count))
        return completions.read(reply, _REQUEST, count)[0]

    try:
        # Each request runs alone, because a GPU's rounding depends on the batch.
        expected = await ask(text, 1)
        found = await ask(tokens, 1)
        await ask(tokens, most)  # This route refuses more replies than the server runs at once.
    except (RunFailed, ServerFault, LookupError, TypeError, ValueError, EOFError) as error:
        return describe(error)
    if not (expected and found and found.token_ids == expected.token_ids):
        return f"{server.name} sampled other tokens on {tokens.route} than on {text.route}"
    if not np.allclose(found.logprobs, expected.logprobs, rtol=0, atol=_LOGPROB_TOLERANCE):
        return f"{server.name} gave other logprobs on {tokens.route} than on {text.route}"
    return None
