"""Images with the fused kernels on the pretend GPU, against transformers."""

from contextlib import closing
from copy import deepcopy
from unittest.mock import patch

import pytest
import torch

from rl_core.trainer.megatron import MegatronTrainer
from tests.pretend_gpu.device import pretend_gpu
from tests.trainer.gradients import distance, published
from tests.trainer.vision.cases import TRAINED, case_for, expected_for, is_in_tower
from tests.vision_models import VISION_FAMILIES

pytestmark = pytest.mark.pretend_gpu

SAMPLE = [("qwen3_vl", "float32", "trained"), ("gemma3", "bfloat16", "frozen")]
CASES = [
    pytest.param(*key, marks=() if key in SAMPLE else pytest.mark.verify)
    for family in VISION_FAMILIES
    for key in [(family, "float32", "trained"), (family, "bfloat16", "frozen")]
]


@pytest.mark.parametrize(("family", "precision", "tower"), CASES)
def test_a_trainer_with_images_agrees_with_transformers_after_an_offload(family, precision, tower, tmp_path):
    is_trained = tower == "trained"
    case = case_for(family, tmp_path, f"policy.precision={precision}", *[TRAINED] * is_trained)
    _, expected = expected_for(family)
    with (
        patch("rl_core.trainer.kernels.choice.NARROWEST_NORM", 0),
        pretend_gpu(has_fla=True),
        closing(MegatronTrainer(case.spec)) as trainer,
    ):
        assert trainer.info().kernel_fallbacks == {}
        trainer.score({0: case.update.rows[0].tokens})
        trainer.offload()
        assert not any(weight.untyped_storage().nbytes() for weight in trainer.network.tower.parameters())
        trainer.restore()
        logprobs = deepcopy(trainer.forward_backward(case.update))
        gradient = published(trainer, gradient=True)
    tolerance = 1e-4 if precision == "float32" else 0.1
    torch.testing.assert_close(logprobs, dict(enumerate(expected.logprobs)), rtol=0, atol=tolerance)
    wanted = {name: tensor for name, tensor in expected.gradient.items() if is_trained or not is_in_tower(name)}
    assert distance(gradient, wanted) < tolerance
