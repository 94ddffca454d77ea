"""The tokens that are counted as zeroed are exactly those that have an advantage and no gradient."""

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from rl_core.algorithm.loss import PolicyLoss, zeroed_rows
from rl_core.algorithm.masking import mask_batch
from rl_core.algorithm.updates import plan_updates
from tests.builders import NO_KL, recipe, sample

CORRECTED = "use_importance_sampling_correction: true"
BOUNDED = f"{CORRECTED}, truncated_importance_sampling_ratio_min: 0.8, truncated_importance_sampling_ratio: 1.2"
LOSSES = [
    "ratio_clip_c: 1.3",
    "sequence_level_importance_ratios: true, token_level_loss: false",
    "use_cispo: true",
    "disable_ppo_ratio: true",
    CORRECTED,
    *(f"{BOUNDED}, truncated_importance_sampling_type: {kind}" for kind in ("tis", "icepop", "seq-mask-tis")),
]


@pytest.fixture(scope="module", params=LOSSES)
def config(request):
    return recipe(NO_KL, f"loss_fn={{{request.param}}}")


@given(seed=st.integers(0, 10**6))
def test_the_counts_agree_with_autograd(config, seed):
    random = np.random.default_rng(seed)
    gaps = [*random.normal(0, 0.3, (5, 3)).astype(np.float32), np.float32(200)]  # The last one's weight overflows.
    samples = [sample(float(random.integers(2)), reply=(7, 8, 9), gap=gap) for gap in gaps]
    (update,) = plan_updates(mask_batch(samples, config), 6)
    current = random.normal(-1, 0.3, (6, 3)).astype(np.float32)
    leaf = torch.tensor(current.ravel(), requires_grad=True)
    PolicyLoss(leaf, list(update.rows.values()), update.denominators, config.loss_fn).value.backward()
    without = [
        int((own == 0).sum()) * row.advantages.any()
        for own, row in zip(leaf.grad.view(6, 3), update.rows.values(), strict=True)
    ]
    zeroed = zeroed_rows(update, list(current), config.loss_fn)
    assert {row: (sum(each.tokens.values()), each.is_whole) for row, each in zeroed.items()} == {
        row: (count, count == 3) for row, count in enumerate(without) if count
    }
