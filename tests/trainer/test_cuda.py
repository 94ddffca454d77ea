"""The CUDA path. `make test-gpu` runs these and `tests/gpu/`, and they fail where there is no GPU."""

import pytest
import torch

from tests.builders import local_trainer, random_samples
from tests.random_models import DENSE, TEXT_FAMILIES
from tests.trainer.families import case_for, check_case, expected_for, run_case
from tests.trainer.gradients import assert_same, by_transformers, config_for, distance, on_one_rank, published, through

pytestmark = pytest.mark.gpu


@pytest.fixture(autouse=True)
def _needs_a_gpu():
    assert torch.cuda.is_available()


@pytest.mark.parametrize("architecture", DENSE)
@pytest.mark.parametrize("kernels", ["fused", "plain"])
def test_gradients_equal_transformers(architecture, kernels):
    samples = random_samples()
    config = config_for(f"policy.kernels={kernels}", architecture=architecture)
    expected = by_transformers(samples, config)
    assert_same(on_one_rank(samples, config), expected, tolerance=1e-4)
    config = config_for(f"policy.kernels={kernels}", "policy.precision=bfloat16", architecture=architecture)
    assert distance(on_one_rank(samples, config).gradient, expected.gradient) < 0.1


@pytest.mark.parametrize("family", TEXT_FAMILIES)
def test_every_family_equals_transformers_in_float32(family, tmp_path):
    case = case_for(family, tmp_path, "policy.kernels=fused")
    check_case(case, expected_for(family)[1], [run_case(case)])


def test_offloading_gives_the_memory_back_and_changes_nothing():
    config = config_for("policy.precision=bfloat16")
    with local_trainer(config) as trainer:
        through(trainer, random_samples(), config)
        trainer.step()
        before, held = published(trainer), torch.cuda.memory_allocated()
        trainer.offload()
        assert held - torch.cuda.memory_allocated() >= 8 * sum(tensor.nbytes for tensor in before.values())
        trainer.restore()
        torch.testing.assert_close(published(trainer), before, rtol=0, atol=0)
