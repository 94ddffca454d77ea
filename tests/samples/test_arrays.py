"""A per-token array that only this file declares, from a generator to a pack and the ledger."""

from dataclasses import replace

import numpy as np
import pytest

from rl_core.algorithm.masking import mask_batch
from rl_core.algorithm.updates import Tokens, plan_updates
from rl_core.samples import arrays
from rl_core.samples.arrays import TokenArray
from rl_core.store.ledger import Ledger, samples_of
from rl_core.trainer.packing import plan_packs
from rl_core.trainer.ranks import wire
from tests.builders import recipe, sample
from tests.rollout.scripted import Scripted, call, stage
from tests.running import USER_CODE, write_rows

ROUTES = TokenArray(name="routes", dtype=np.int16, covers="input_tokens", used_by="forward", in_ledger=True)
KEPT = TokenArray(name="kept", dtype=np.int32, covers="generated_tokens", used_by="forward", in_ledger=False)
ENTROPY = TokenArray(name="entropy", dtype=np.float32, covers="generated_tokens", used_by="loss", in_ledger=True)


@pytest.fixture(autouse=True)
def _declare(monkeypatch):
    monkeypatch.setattr(arrays, "TOKEN_ARRAYS", (ROUTES, KEPT, ENTROPY))


def routes_of(ids):
    """Each token's entry holds its id and its position, so that a misplaced entry shows."""
    return np.column_stack([ids, np.arange(len(ids))]).astype(np.int16)


def with_routes(reply, change=lambda routes: routes):
    plain = sample(prompt=(1, 2, 3, 4), reply=reply)
    return replace(plain, arrays={ROUTES: change(routes_of(plain.token_ids[:-1]))})


def pack_of(sequences):
    ((pack,),) = plan_packs(sequences, recipe().policy.sequence_packing, ranks=1, hidden_size=64)
    return pack


def test_arrays_that_a_generator_fills_reach_the_pack_the_loss_and_the_ledger(tmp_path, monkeypatch):
    async def generate(self, request, real=Scripted._generate):
        completion = await real(self, request)
        ids = np.array(completion.token_ids, dtype=np.int32)
        filled = {
            ROUTES: routes_of([*request.prompt, *ids[:-1]])[request.known_inputs :],
            KEPT: ids,
            ENTROPY: ids.astype(np.float32) / 2,
        }
        return replace(completion, arrays=filled)

    monkeypatch.setattr(Scripted, "_generate", generate)
    config = recipe(
        f"data.train={write_rows(tmp_path / 'rows.jsonl', [{'question': 'Make 5', 'answer': 5}])}",
        f"env.own.tools={USER_CODE}:Counter",
        "grpo={num_prompts_per_step: 1, num_generations_per_prompt: 3}",
    )
    with stage(config) as scene:
        samples = scene.play(lambda text, request: "Done" if "<|tool|>" in text else call("add", amount=request.seed))
    assert [len(one.turns) for one in samples] == [2, 2, 2]

    batch = mask_batch(samples, config)
    (update,) = plan_updates(batch, 3)
    wire.write_update(tmp_path / "update", update)
    received = wire.read_update(tmp_path / "update", update.denominators)
    pack = pack_of({number: row.tokens for number, row in received.rows.items()})
    assert len(pack.segments[0].own) >= samples[0].turns[0].start  # One shared prompt.
    assert pack.arrays.keys() == {ROUTES, KEPT}
    np.testing.assert_array_equal(pack.arrays[ROUTES], np.column_stack([pack.ids, pack.positions]))
    np.testing.assert_array_equal(pack.arrays[KEPT], pack.targets)
    for row in received.rows.values():
        np.testing.assert_array_equal(row.arrays[ENTROPY], row.tokens.ids[row.tokens.positions] / 2)

    ledger = Ledger(tmp_path)
    ledger.write(1, batch)
    for stored, original in zip(samples_of(ledger.table(1)), samples, strict=True):
        assert stored.arrays.keys() == {ROUTES, ENTROPY}
        np.testing.assert_array_equal(stored.arrays[ROUTES], original.arrays[ROUTES], strict=True)


def test_a_shared_prefix_ends_where_a_forward_array_differs():
    def reroute(routes):
        routes[2, 1] = 99
        return routes

    alike = pack_of({0: Tokens.of(with_routes((8, 9))), 1: Tokens.of(with_routes((7, 9)))})
    unlike = pack_of({0: Tokens.of(with_routes((8, 9))), 1: Tokens.of(with_routes((7, 9), reroute))})
    assert alike.ids.tolist() == [1, 2, 3, 4, 7, 8]
    assert unlike.ids.tolist() == [1, 2, 3, 4, 7, 3, 4, 8]
    assert unlike.arrays[ROUTES][:, 1].tolist() == [0, 1, 99, 3, 4, 2, 3, 4]


def test_earlier_turns_keep_the_entries_that_they_were_sampled_with():
    joined = arrays.append_turn({ROUTES: np.array([1, 1]), KEPT: [5]}, {ROUTES: np.array([2]), KEPT: [6]})
    assert (joined[ROUTES].tolist(), joined[KEPT].tolist()) == ([1, 1, 2], [5, 6])


@pytest.mark.parametrize(
    ("array", "values", "message"),
    [
        (replace(KEPT, name="other"), np.zeros(2, np.int32), "other is not declared"),
        (KEPT, np.zeros(2, np.int64), "holds int64, not int32"),
        (ROUTES, np.zeros(5, np.int16), "has 5 entries for 4 tokens"),
    ],
)
def test_an_array_that_is_not_as_declared_is_refused(array, values, message):
    with pytest.raises(ValueError, match=message):
        sample(arrays={array: values})


def test_a_pack_in_which_only_some_sequences_have_an_array_is_refused():
    with pytest.raises(ValueError, match="Only some sequences have"):
        pack_of({0: Tokens.of(with_routes((8, 9))), 1: Tokens.of(sample(group="b"))})
