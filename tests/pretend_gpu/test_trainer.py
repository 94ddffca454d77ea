"""One rank of the trainer on the pretend GPU, against transformers."""

import pytest

from rl_core.model.families import families
from tests.pretend_gpu.cases import case_for, check_case, run_case

pytestmark = pytest.mark.pretend_gpu

DISTRIBUTED = "policy.megatron_cfg.optimizer.use_distributed_optimizer"


@pytest.mark.parametrize("distributed", ["false", "true"])
@pytest.mark.parametrize("precision", ["float32", "bfloat16"])
@pytest.mark.parametrize("family", families())
def test_a_trainer_scores_trains_offloads_and_resumes(tmp_path, family, precision, distributed):
    case = case_for(family, tmp_path, f"policy.precision={precision}", f"{DISTRIBUTED}={distributed}")
    check_case(family, case, [run_case(case)])
