"""What a rank reads of a batch's routes."""

from collections import Counter
from contextlib import contextmanager
from types import SimpleNamespace
from unittest import mock

import numpy as np
from hypothesis import given
from hypothesis import strategies as st
from safetensors import safe_open

from rl_core.algorithm.updates import Tokens
from rl_core.config.policy.trainer import SequencePacking
from rl_core.samples.arrays import ROUTED_EXPERTS
from rl_core.trainer.packing import plan_packs
from rl_core.trainer.ranks import routes, wire
from rl_core.trainer.ranks.routes import with_routes

ROUTERS = 6
TOP_K = 8


def routed(ids, positions, group, context_starts=(0,), rerouted=()):
    """A token's routes follow from its id and its position in its context, unless it is among `rerouted`."""
    ids = np.array(ids)
    starts = np.array(context_starts)
    read = np.arange(len(ids) - 1)
    in_context = read - starts[np.searchsorted(starts, read, side="right") - 1]
    by_token = ids[:-1] * 100 + in_context + 50 * np.isin(read, rerouted)
    chosen = by_token[:, None, None] + np.arange(1, 1 + ROUTERS * TOP_K).reshape(ROUTERS, TOP_K)
    return Tokens(ids, np.array(positions), group, {ROUTED_EXPERTS: chosen.astype(np.int16)}, context_starts)


@st.composite
def rows(draw):
    contexts = draw(st.lists(st.lists(st.integers(0, 1), min_size=2, max_size=8), min_size=1, max_size=2))
    ends = np.cumsum(list(map(len, contexts)))
    rerouted = draw(st.lists(st.integers(0, 8), max_size=1))
    return routed(np.concatenate(contexts), ends - 1, draw(st.sampled_from("ab")), (0, *ends[:-1]), rerouted)


@given(st.lists(rows(), min_size=1, max_size=8), st.integers(1, 3), st.sets(st.integers(0, ROUTERS - 1)))
def test_every_row_gets_its_own_routes_for_the_routers_of_its_rank(tmp_path_factory, sent, ranks, routers):
    file = tmp_path_factory.mktemp("batch") / "file"
    wire.write_sequences(file, dict(enumerate(sent)))
    received = wire.read_sequences(file)
    is_own = np.isin(np.arange(ROUTERS), list(routers))[:, None]
    shares = plan_packs(received, SequencePacking(train_mb_tokens=20), ranks, 64)
    for pack in (with_routes(pack, received, sorted(routers)) for share in shares for pack in share):
        contexts = [
            (sent[row], *span)
            for row in pack.rows
            for span in zip(sent[row].context_starts, sent[row].positions, strict=True)
        ]
        for (tokens, start, end), source in zip(contexts, pack.sources, strict=True):
            (segment,) = [segment for segment in pack.segments if source in segment.own]
            expected = tokens.arrays[ROUTED_EXPERTS][start:end] * is_own
            np.testing.assert_array_equal(pack.arrays[ROUTED_EXPERTS][segment.visible], expected, strict=True)


@contextmanager
def counting_reads():
    """Counts the bytes that are taken from safetensors files, as `routes` and as `rest`."""
    read = Counter()

    def count(name, array):
        read["routes" if "route" in name and array.ndim > 1 else "rest"] += array.nbytes
        return array

    @contextmanager
    def counting_open(*arguments):
        def get_slice(name):
            real = file.get_slice(name)
            table = mock.MagicMock(get_shape=real.get_shape)
            table.__getitem__.side_effect = lambda part: count(name, real[part])
            return table

        with safe_open(*arguments) as file:
            yield SimpleNamespace(
                offset_keys=file.offset_keys,
                get_tensor=lambda name: count(name, file.get_tensor(name)),
                get_slice=get_slice,
            )

    with mock.patch.object(wire, "safe_open", counting_open), mock.patch.object(routes, "safe_open", counting_open):
        yield read


def test_each_of_two_ranks_reads_only_its_rows_and_routers_and_a_shared_prompt_once(tmp_path):
    sent = {}
    for row in range(8):
        prompt = [row // 4] * 30
        sent[row] = routed([*prompt, *[10 + row] * 11], range(30, 41), group=str(row // 4))
    wire.write_sequences(tmp_path / "batch", sent)
    all_routes = sum(tokens.arrays[ROUTED_EXPERTS].nbytes for tokens in sent.values())
    for rank in range(2):
        with counting_reads() as read:
            received = wire.read_sequences(tmp_path / "batch")
            (pack,) = plan_packs(received, SequencePacking(), 2, 64)[rank]
            with_routes(pack, received, routers=[3, 4])
        assert read["routes"] == (30 + 4 * 10) * 2 * TOP_K * 2
        assert read["rest"] < all_routes / 4
