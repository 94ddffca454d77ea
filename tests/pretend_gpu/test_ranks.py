"""Two ranks of the trainer on a pretend GPU each, against transformers. One pair of processes runs all the cases."""

import pickle
import sys
from itertools import cycle

import pytest

from rl_core.model.families import families
from tests.pretend_gpu.cases import case_for, check_case
from tests.running import ROOT, command

pytestmark = pytest.mark.pretend_gpu

MEGATRON = "policy.megatron_cfg"
LAYOUTS = {
    "DP": (f"{MEGATRON}.optimizer.use_distributed_optimizer=true",),
    "TP": (f"{MEGATRON}.tensor_model_parallel_size=2", f"{MEGATRON}.activation_checkpointing=true"),
    "PP": (f"{MEGATRON}.pipeline_model_parallel_size=2",),
}
CASES = list(zip([*LAYOUTS, "PP"], cycle(["bfloat16", "float32"]), cycle(families())))


@pytest.fixture(scope="module")
def finished(tmp_path_factory):
    """Every case by its parameters, and the ranks' output."""
    folder = tmp_path_factory.mktemp("ranks")
    cases = {}
    for layout, precision, family in CASES:
        settings = (*LAYOUTS[layout], f"policy.precision={precision}")
        cases[layout, precision, family] = case_for(family, tmp_path_factory.mktemp(layout), *settings)
    (folder / "cases").write_bytes(pickle.dumps(list(cases.values())))
    done = command(sys.executable, "-m", "tests.pretend_gpu.ranks", folder / "cases", cwd=ROOT, timeout=1200)
    return cases, done.err


@pytest.mark.parametrize(("layout", "precision", "family"), CASES)
def test_two_ranks_score_train_offload_and_resume(finished, layout, precision, family):
    cases, log = finished
    case = cases[layout, precision, family]
    outcomes = [pickle.loads(file.read_bytes()) for file in case.folder.glob("outcome-*")]
    assert len(outcomes) == 2, log[-6000:]
    check_case(family, case, outcomes)
