"""One rank of the trainer on the pretend GPU, against transformers."""

import pytest

from tests.pretend_gpu.cases import case_for, check_case, check_lora_case, run_case
from tests.random_models import TEXT_FAMILIES

pytestmark = pytest.mark.pretend_gpu

# Between them, these and the cases of two ranks have each kind of layer.
CASES = [
    "qwen3 bfloat16",
    "qwen2 float32 sharded",
    "qwen3_moe bfloat16 sharded",
    "nemotron_h bfloat16",
    "qwen3_5_moe_text bfloat16 plain",
    "deepseek_v3 float32 plain",
    "gpt_oss bfloat16",
]
# Each family meets both precisions and both optimizers.
EVERY_FAMILY = [
    f"{family} {precision}" + " sharded" * ((row + column) % 2)
    for row, family in enumerate(sorted(TEXT_FAMILIES))
    for column, precision in enumerate(["float32", "bfloat16"])
]
OTHER_CASES = [pytest.param(name, marks=pytest.mark.verify) for name in EVERY_FAMILY if name not in CASES]


@pytest.mark.parametrize("name", [*CASES, *OTHER_CASES])
def test_a_trainer_scores_trains_offloads_and_resumes(tmp_path, name):
    case = case_for(name, tmp_path)
    check_case(case, [run_case(case)])


def test_lora_does_too(tmp_path):
    case = case_for("qwen3_moe bfloat16 LoRA recompute", tmp_path)
    check_lora_case(case, [run_case(case)])
