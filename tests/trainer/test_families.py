"""Every family on every layout: logprobs and each gradient against transformers, and export against the source."""

import pytest

from tests.random_models import ARCHITECTURES, MIXTURES
from tests.trainer.families import case_for, check_case, expected_for, run_case
from tests.trainer.rank_pool import run_on_ranks

MEGATRON = "policy.megatron_cfg"
SHARING = {"shared": (), "unshared": ("policy.sequence_packing.share_prompts=false",)}
SIZES = {
    "DP": "optimizer.use_distributed_optimizer=true",
    "TP": "tensor_model_parallel_size=2",
    "SP": "sequence_parallel=true",
    "PP": "pipeline_model_parallel_size=2",
    "EP": "expert_model_parallel_size=2",
    "CP": "context_parallel_size=2",
    "first": "num_layers_in_first_pipeline_stage=1",
    "last": "num_layers_in_last_pipeline_stage=1",
    "recompute": "activation_checkpointing=true",
}


def cases(layouts, sharings=SHARING):
    return [
        (architecture, layout, sharing)
        for layout in layouts
        for architecture in ARCHITECTURES
        for sharing in sharings
        if "EP" not in layout or architecture in MIXTURES
        if sharing == "shared" or ":" not in architecture  # One model of a family is enough without sharing.
        if layout != "TP+SP" or architecture not in MIXTURES  # For a mixture, TP is always that.
    ]


TWO_RANKS = cases(["DP", "TP", "PP", "EP"]) + cases(["TP+SP", "CP+recompute"], ["shared"])
TWO_RANKS += [("qwen3", "PP+first", "shared"), ("nemotron_h", "PP+last", "shared")]
SAMPLE = TWO_RANKS[:-2:4] + TWO_RANKS[-2:]
SAMPLE += [(name, "TP", "shared") for name in ARCHITECTURES if name not in {key[0] for key in SAMPLE}]
THE_REST = [key for key in TWO_RANKS if key not in SAMPLE]
FOUR_RANKS = cases(["EP+PP", "EP+TP+DP+recompute", "CP+PP"], ["shared"])


def prepare(architecture, layout, sharing, folder):
    settings = [f"{MEGATRON}.{SIZES[name]}" for name in layout.split("+") if name]
    return case_for(architecture, folder, *settings, *SHARING[sharing])


def run_all(ranks, all_cases, tmp_path_factory):
    prepared = {key: prepare(*key, tmp_path_factory.mktemp("case")) for key in all_cases}
    results = run_on_ranks(
        ranks, {key: (run_case, case) for key, case in prepared.items()}, tmp_path_factory.mktemp("ranks")
    )
    return lambda key: check_case(prepared[key], expected_for(key[0])[1], results(key))


@pytest.fixture(scope="module")
def check_two_ranks(tmp_path_factory):
    return run_all(2, SAMPLE, tmp_path_factory)


@pytest.fixture(scope="module")
def check_the_rest(tmp_path_factory):
    return run_all(2, THE_REST, tmp_path_factory)


@pytest.fixture(scope="module")
def check_four_ranks(tmp_path_factory):
    return run_all(4, FOUR_RANKS, tmp_path_factory)


@pytest.mark.parametrize("sharing", SHARING)
@pytest.mark.parametrize("architecture", ARCHITECTURES)
def test_one_rank(architecture, sharing, tmp_path):
    case = prepare(architecture, "", sharing, tmp_path)
    check_case(case, expected_for(architecture)[1], [run_case(case)])


@pytest.mark.slow
@pytest.mark.parametrize("key", SAMPLE, ids="-".join)
def test_two_ranks(check_two_ranks, key):
    check_two_ranks(key)


def test_the_sample_meets_each_architecture_and_each_layout():
    for part in (0, 1, 2):
        assert {key[part] for key in SAMPLE} == {key[part] for key in TWO_RANKS}


@pytest.mark.verify
@pytest.mark.parametrize("key", THE_REST, ids="-".join)
def test_two_ranks_in_the_other_cases(check_the_rest, key):
    check_the_rest(key)


@pytest.mark.verify
@pytest.mark.parametrize("key", FOUR_RANKS, ids="-".join)
def test_four_ranks(check_four_ranks, key):
    check_four_ranks(key)
