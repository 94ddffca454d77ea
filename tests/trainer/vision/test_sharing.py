"""What rows with images share in a pack, and how often the tower runs for them."""

from collections import Counter
from dataclasses import replace

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from rl_core import RunFailed
from rl_core.algorithm.updates import Tokens
from rl_core.config.policy.trainer import SequencePacking
from rl_core.samples.arrays import IMAGE_SLOTS
from rl_core.samples.images import PlacedImage, hash_of
from rl_core.trainer.packing import plan_packs
from rl_core.trainer.vision.features import FrozenFeatures
from tests.builders import local_trainer, recipe, sample
from tests.random_models import random_model
from tests.trainer.vision.cases import TRAINED, expected_for, samples_for, vision_config

PLACEHOLDER = 99
TEXT = 40
IMAGE = 20
KL = "loss_fn.reference_policy_kl_penalty=0.1"


def row_with(image, reply):
    """All rows have the same ids up to the reply. For the image 0, the placeholders are plain tokens."""
    prompt = [*range(TEXT), *[PLACEHOLDER] * IMAGE, 7]
    images = (PlacedImage(hash_of(image), TEXT, TEXT + IMAGE),) if image else ()
    return Tokens.of(sample(group=f"g{image}", prompt=prompt, reply=reply, images=images))


@settings(max_examples=40, derandomize=True, deadline=None)
@given(
    st.lists(
        st.tuples(st.sampled_from([0, 1, -1, 2**62]), st.lists(st.integers(0, 3), min_size=1, max_size=4)), min_size=1
    )
)
def test_a_pack_holds_the_text_once_and_each_image_once_and_no_row_sees_another_image(rows):
    ((pack,),) = plan_packs({row: row_with(*facts) for row, facts in enumerate(rows)}, SequencePacking(), 1, 64)
    numbers = pack.arrays.get(IMAGE_SLOTS, np.zeros((len(pack.ids), 2)))[:, 0]
    assert Counter(numbers[pack.ids == PLACEHOLDER].tolist()) == {image: IMAGE for image, _ in rows}
    assert (pack.ids == TEXT - 1).sum() == 1
    sources = np.split(pack.sources, np.cumsum([len(rows[row][1]) for row in pack.rows])[:-1])
    for row, places in zip(pack.rows, sources, strict=True):
        for place in places:
            seen = next(segment.visible for segment in pack.segments if place in segment.own)
            assert set(numbers[seen].tolist()) == {0, rows[row][0]}


def count_encodings(trainer):
    calls = []
    for network in filter(None, [trainer.network, trainer.reference]):
        network.tower.register_forward_hook(lambda *_: calls.append(1))
    return calls


def test_a_frozen_tower_encodes_each_image_once_for_all_passes_of_the_policy_and_the_reference():
    update, expected = expected_for("idefics3")
    sequences = {number: row.tokens for number, row in update.rows.items()}
    with local_trainer(vision_config("idefics3", KL)) as trainer:
        calls = count_encodings(trainer)
        trainer.score(sequences)
        reference = trainer.score(sequences, reference=True)
        trainer.forward_backward(
            replace(update, rows={row: replace(update.rows[row], reference=reference[row]) for row in sequences})
        )
    assert len(calls) == 3
    torch.testing.assert_close(reference, dict(enumerate(expected.logprobs)), rtol=0, atol=1e-4)


@pytest.mark.slow
def test_a_trained_tower_encodes_each_image_once_a_pass_and_the_reference_keeps_the_first_tower():
    update, expected = expected_for("idefics3")
    sequences = {number: row.tokens for number, row in update.rows.items()}
    rows = {row: replace(update.rows[row], reference=expected.logprobs[row]) for row in sequences}
    one_pack = "policy.sequence_packing.train_mb_tokens=1000"
    large_steps = "policy.megatron_cfg.optimizer.lr=0.01"
    with local_trainer(vision_config("idefics3", KL, TRAINED, one_pack, large_steps)) as trainer:
        calls = count_encodings(trainer)
        trainer.forward_backward(replace(update, rows=rows))
        assert len(calls) == 3
        trainer.step()
        assert np.abs(trainer.score(sequences)[0] - expected.logprobs[0]).max() > 0.01
        reference = trainer.score(sequences, reference=True)
    torch.testing.assert_close(reference, dict(enumerate(expected.logprobs)), rtol=0, atol=1e-4)


def test_the_features_that_were_used_longest_ago_make_room():
    encoded = []

    def pixels(image_hash):
        encoded.append(image_hash)
        return torch.full((4,), float(image_hash))

    features = FrozenFeatures(pixels, torch.device("cpu"), most_bytes=2 * 16)
    assert [features(torch.nn.Identity(), name)[0] for name in "121312"] == [1, 2, 1, 3, 1, 2]
    assert encoded == list("1232")


@pytest.mark.slow
def test_a_placeholder_that_the_policy_sampled_is_text():
    samples, _ = samples_for("idefics3")
    first = samples[0]
    ids = first.token_ids.copy()
    ids[first.positions[2]] = ids[first.images[0].start]
    with local_trainer(vision_config("idefics3")) as trainer:
        logprobs = trainer.score({0: Tokens.of(first), 1: Tokens.of(replace(first, token_ids=ids))})
    np.testing.assert_allclose(logprobs[1][:2], logprobs[0][:2], atol=1e-5)
    assert np.isfinite(logprobs[1]).all()


@pytest.mark.slow
@pytest.mark.parametrize(
    ("family", "change"), [("idefics3", "do_image_splitting: false"), ("qwen3_vl", "max_pixels: 256")]
)
def test_an_image_that_was_placed_under_other_settings_fails_the_run(family, change):
    first = samples_for(family)[0][0]
    config = vision_config(family, f"policy.processor_kwargs={{{change}}}")
    with local_trainer(config) as trainer, pytest.raises(RunFailed, match=r"has \d+ placeholders in a sample"):
        trainer.score({0: Tokens.of(first)})


@pytest.mark.slow
def test_an_image_fails_a_model_without_a_tower():
    with local_trainer(recipe(model=random_model())) as trainer, pytest.raises(RunFailed, match="no vision tower"):
        trainer.score({0: row_with(1, [2])})
