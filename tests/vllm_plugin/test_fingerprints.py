import torch
from hypothesis import assume, given
from hypothesis import strategies as st

from rl_core.vllm_plugin import fingerprints
from rl_core.vllm_plugin.fingerprints import Fingerprints, as_bytes


@st.composite
def matrices(draw):
    shape = draw(st.integers(2, 9)), draw(st.sampled_from([1, 3, 64, 4096, 8192, 8193]))
    dtype = draw(st.sampled_from([torch.bfloat16, torch.float32, torch.float8_e4m3fn]))
    scale = draw(st.sampled_from([0, 1]))
    return (scale * torch.randn(shape, generator=torch.Generator().manual_seed(draw(st.integers(0, 99))))).to(dtype)


def fingerprint(tensor):
    both = Fingerprints()
    both.add("other", torch.ones(3))
    both.add("own", tensor)
    return both.result()["own"]


@given(matrices(), st.data())
def test_any_one_changed_bit_is_found(matrix, data):
    changed = matrix.clone()
    as_bytes(changed)[data.draw(st.integers(0, matrix.nbytes - 1))] ^= 1 << data.draw(st.integers(0, 7))
    assert fingerprint(changed) != fingerprint(matrix)


@given(matrices(), st.data())
def test_any_two_swapped_rows_are_found(matrix, data):
    order = list(range(len(matrix)))
    first, second = data.draw(st.permutations(order))[:2]
    order[first], order[second] = second, first
    swapped = matrix.view(torch.uint8)[order]
    assume(not torch.equal(swapped, matrix.view(torch.uint8)))
    assert fingerprint(swapped) != fingerprint(matrix)


@given(matrices())
def test_only_the_bytes_count_and_not_where_they_lie(matrix):
    shifted = torch.cat([torch.zeros(1, dtype=torch.uint8), as_bytes(matrix)])[1:]
    assert fingerprint(shifted) == fingerprint(matrix.T.contiguous().T) == fingerprint(matrix)


def test_two_swapped_blocks_are_found(monkeypatch):
    monkeypatch.setattr(fingerprints, "_SIDE", 4)
    monkeypatch.setattr(fingerprints, "_ROW_BYTES", 16)
    blocks = torch.arange(32.0).view(2, 16)
    assert (
        fingerprint(blocks.flip(0)).split("-") == fingerprint(blocks).split("-")[::-1] != fingerprint(blocks).split("-")
    )
