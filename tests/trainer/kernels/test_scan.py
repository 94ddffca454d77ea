"""The plain scan over any tree of segments, against a recurrence that takes one token at a time."""

from unittest.mock import patch

import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from rl_core.trainer import scan
from rl_core.trainer.layout import PackLayout
from rl_core.trainer.pack import Segment


@st.composite
def trees(draw):
    segments = []
    for length in draw(st.lists(st.integers(1, 9), min_size=1, max_size=6)):
        start = segments[-1].own.stop if segments else 0
        segments.append(Segment(range(start, start + length), draw(st.sampled_from([None, *segments]))))
    return segments


def token_by_token(query, key, value, decay, beta, segments):
    states = {None: torch.zeros(*key.shape[1:], value.shape[-1])}
    outputs = []
    for segment in segments:
        state = states[segment.parent]
        for token in segment.own:
            state = state * decay[token, :, None, None].exp()
            written = value[token, :, None]
            if beta is not None:
                written = beta[token, :, None, None] * (written - key[token, :, None] @ state)
            state = state + key[token, :, :, None] * written
            outputs.append((query[token, :, None] @ state)[:, 0])
        states[segment] = state
    return torch.stack(outputs)


@settings(max_examples=25)
@given(trees(), st.booleans())
def test_outputs_and_gradients_equal_the_recurrences(segments, has_delta_rule):
    torch.manual_seed(0)
    tokens = segments[-1].own.stop
    inputs = [
        torch.randn(tokens, 2, 3),
        torch.randn(tokens, 2, 3) / 2,
        torch.randn(tokens, 2, 5),
        -torch.rand(tokens, 2),
    ]
    inputs.append(torch.rand(tokens, 2) if has_delta_rule else None)
    leaves = [tensor.requires_grad_() for tensor in inputs if tensor is not None]
    with patch.object(scan, "_CHUNK_TOKENS", 4):
        actual = scan.scan(*inputs, PackLayout(segments, torch.ones(tokens, 2), torch.ones(tokens, 2)))
    expected = token_by_token(*inputs, segments)
    upstream = torch.randn_like(expected)
    close = {"rtol": 1e-4, "atol": 1e-4}
    torch.testing.assert_close(actual, expected, **close)
    torch.testing.assert_close(
        *(torch.autograd.grad(output, leaves, upstream) for output in (actual, expected)), **close
    )
