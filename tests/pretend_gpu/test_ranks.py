"""Two ranks of the trainer on a pretend GPU each, against transformers. One pair of processes runs all the cases."""

from itertools import cycle

import pytest

from tests.pretend_gpu.cases import case_for, check_case, run_case
from tests.random_models import MIXTURES, TEXT_FAMILIES
from tests.trainer.rank_pool import run_on_ranks

pytestmark = pytest.mark.pretend_gpu

CASES = [
    "llama bfloat16 sharded",
    "qwen2 float32 TP recompute",
    "qwen3 bfloat16 PP",
    "qwen3_moe bfloat16 EP sharded recompute",
    "deepseek_v3 bfloat16 TP SP",
    "qwen3_5_text float32 CP",
    "nemotron_h float32 PP",
]
# Each family meets two layouts, and each layout both precisions.
MIXTURE_LAYOUTS = cycle(["EP", "TP EP recompute", "CP EP sharded", "PP", "TP"])
DENSE_LAYOUTS = cycle(["CP recompute", "TP SP", "PP", "sharded", "TP"])
EVERY_FAMILY = [
    f"{family} {precision} {next(MIXTURE_LAYOUTS if family in MIXTURES else DENSE_LAYOUTS)}"
    for family in sorted(TEXT_FAMILIES)
    for precision in ("float32", "bfloat16")
]


@pytest.fixture(scope="module")
def finished(request, tmp_path_factory):
    """Runs the cases that pytest selected. Returns them by name, and a function that gives a case's outcomes."""
    names = [item.callspec.params["name"] for item in request.session.items if item.path == request.path]
    cases = {name: case_for(name, tmp_path_factory.mktemp("case")) for name in names}
    jobs = {name: (run_case, case) for name, case in cases.items()}
    return cases, run_on_ranks(2, jobs, tmp_path_factory.mktemp("ranks"))


@pytest.mark.parametrize(
    "name", [*CASES, *(pytest.param(name, marks=pytest.mark.verify) for name in EVERY_FAMILY if name not in CASES)]
)
def test_two_ranks_score_train_offload_and_resume(finished, name):
    cases, outcomes = finished
    check_case(cases[name], outcomes(name))
