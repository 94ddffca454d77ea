"""One rank of the trainer on the pretend GPU, against transformers."""

import pytest

from rl_core.model.families import families
from tests.pretend_gpu.cases import case_for, check_case, run_case

pytestmark = pytest.mark.pretend_gpu

DISTRIBUTED = "policy.megatron_cfg.optimizer.use_distributed_optimizer"
PRECISIONS = ("float32", "bfloat16")
# Each family meets both precisions and both optimizers, and so does each precision.
CASES = [
    (family, precision, (row + column) % 2 == 1)
    for row, family in enumerate(families())
    for column, precision in enumerate(PRECISIONS)
]


@pytest.mark.parametrize(("family", "precision", "distributed"), CASES)
def test_a_trainer_scores_trains_offloads_and_resumes(tmp_path, family, precision, distributed):
    case = case_for(family, tmp_path, f"policy.precision={precision}", f"{DISTRIBUTED}={distributed}")
    check_case(family, case, [run_case(case)])


@pytest.mark.parametrize("precision", PRECISIONS)
def test_the_plain_path_does_too(tmp_path, precision):
    case = case_for("qwen3", tmp_path, f"policy.precision={precision}", "policy.kernels=plain")
    check_case("qwen3", case, [run_case(case)])
