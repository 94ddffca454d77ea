"""Every vision family on every layout: logprobs and each gradient against transformers, with two sizes of image."""

from contextlib import closing
from pathlib import Path

import numpy as np
import pytest
import torch

from rl_core.model.files import TensorFolder
from rl_core.trainer.megatron import MegatronTrainer
from tests.trainer.families import TOLERANCE
from tests.trainer.rank_pool import run_on_ranks
from tests.trainer.test_families import MEGATRON, SIZES
from tests.trainer.vision.cases import TRAINED, case_for, expected_for, is_in_tower
from tests.vision_models import VISION_FAMILIES

TOWERS = {"frozen": (), "trained": (TRAINED,)}
LAYOUTS = ("TP", "PP", "CP", "DP", "TP+SP+recompute")
TWO_RANKS = [(family, layout, tower) for layout in LAYOUTS for family in VISION_FAMILIES for tower in TOWERS]
SAMPLE = [("idefics3", "TP", "trained"), ("qwen3_vl", "PP", "trained"), ("gemma3", "CP", "trained")]
SAMPLE += [("qwen3_5", "DP", "trained"), ("qwen3_vl", "TP+SP+recompute", "trained")]
THE_REST = [key for key in TWO_RANKS if key not in SAMPLE] + [("qwen3_5_moe", "EP", "trained")]


def prepare(family, layout, tower, folder):
    settings = [f"{MEGATRON}.{SIZES[name]}" for name in layout.split("+") if name]
    return case_for(family, folder, *settings, *TOWERS[tower])


def run_case(case, *, torchrun=False):
    """From the second backward pass on, ranks sum each bucket as soon as it is full, so that one is checked."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("rl_core.trainer.megatron.BUCKET_PARAMETERS", 10_000)
        trainer = MegatronTrainer(case.spec, torchrun=torchrun)
    with closing(trainer):
        trainer.publish(case.folder / "weights")
        scored = trainer.score({number: row.tokens for number, row in case.update.rows.items()})
        trainer.forward_backward(case.update)
        logprobs = trainer.forward_backward(case.update)
        trainer.publish(case.folder / "gradient", gradient=True)
        return scored, logprobs, trainer.step()


def check_case(family, case, outcomes):
    _, expected = expected_for(family)
    for kind in range(2):
        logprobs = {row: values for outcome in outcomes for row, values in outcome[kind].items()}
        for row, wanted in enumerate(expected.logprobs):
            np.testing.assert_allclose(logprobs[row], wanted, rtol=0, atol=TOLERANCE)

    is_frozen = case.spec.policy.megatron_cfg.freeze_vision_tower
    gradient = dict(TensorFolder(case.folder / "gradient"))
    wanted = {name: tensor * (not (is_frozen and is_in_tower(name))) for name, tensor in expected.gradient.items()}
    assert gradient.keys() == wanted.keys()
    for name, tensor in wanted.items():
        # A bias on the keys moves all of a query's scores alike, so its gradient is only rounding error.
        scale = wanted[name.replace("k_proj.bias", "q_proj.bias")].abs().max()
        assert (gradient[name] - tensor).abs().max() <= TOLERANCE * min(1, scale), name
    norm = torch.stack([tensor.norm() for tensor in wanted.values()]).norm().item()
    assert [step.grad_norm for *_, step in outcomes] == pytest.approx([norm] * len(outcomes), rel=TOLERANCE)

    source = dict(TensorFolder(Path(case.spec.policy.model_name)))
    torch.testing.assert_close(dict(TensorFolder(case.folder / "weights")), source, rtol=0, atol=0)


def run_all(keys, tmp_path_factory):
    cases = {key: prepare(*key, tmp_path_factory.mktemp("case")) for key in keys}
    jobs = {key: (run_case, case) for key, case in cases.items()}
    results = run_on_ranks(2, jobs, tmp_path_factory.mktemp("ranks"))
    return lambda key: check_case(key[0], cases[key], results(key))


@pytest.fixture(scope="module")
def check_sample(tmp_path_factory):
    return run_all(SAMPLE, tmp_path_factory)


@pytest.fixture(scope="module")
def check_the_rest(tmp_path_factory):
    return run_all(THE_REST, tmp_path_factory)


@pytest.mark.slow
@pytest.mark.parametrize("tower", TOWERS)
@pytest.mark.parametrize("family", VISION_FAMILIES)
def test_one_rank(family, tower, tmp_path):
    case = prepare(family, "", tower, tmp_path)
    check_case(family, case, [run_case(case)])


@pytest.mark.gpu
@pytest.mark.parametrize("family", VISION_FAMILIES)
def test_one_gpu_with_fused_kernels(family, tmp_path):
    assert torch.cuda.is_available()
    case = case_for(family, tmp_path, TRAINED, "policy.kernels=fused")
    with torch.backends.cudnn.flags(enabled=True, allow_tf32=False):  # The tower begins with a convolution.
        check_case(family, case, [run_case(case)])


@pytest.mark.slow
@pytest.mark.parametrize("key", SAMPLE, ids="-".join)
def test_two_ranks(check_sample, key):
    check_sample(key)


@pytest.mark.verify
@pytest.mark.parametrize("key", THE_REST, ids="-".join)
def test_two_ranks_in_the_other_cases(check_the_rest, key):
    check_the_rest(key)
