"""The CUDA path. `make test-gpu` runs these, and they fail where there is no GPU."""

import pytest
import torch

from rl_core.trainer import attention
from rl_core.trainer.packing import Segment
from tests.builders import ARCHITECTURES, local_trainer, random_samples
from tests.running import ASYNC
from tests.trainer.gradients import assert_same, by_transformers, config_for, distance, on_one_rank, published, through

pytestmark = pytest.mark.gpu


@pytest.fixture(autouse=True)
def _needs_a_gpu():
    assert torch.cuda.is_available()


@pytest.mark.parametrize("architecture", ARCHITECTURES)
def test_gradients_equal_transformers(architecture):
    samples, config = random_samples(), config_for(architecture=architecture)
    expected = by_transformers(samples, config)
    assert_same(on_one_rank(samples, config), expected, tolerance=1e-4)
    fused = on_one_rank(samples, config_for("policy.precision=bfloat16", architecture=architecture))
    assert distance(fused.gradient, expected.gradient) < 0.1


def test_the_fused_kernel_is_causal_from_the_bottom_right():
    segments = [Segment(range(9)), Segment(range(9, 14), range(9)), Segment(range(14, 16), range(9))]
    cos = torch.ones(16, 64, device="cuda")
    layout, heads = (
        attention.PackLayout(segments, cos, 0 * cos),
        [torch.randn(16, n, 64, device="cuda") for n in (4, 2, 2)],
    )
    expected = attention.PackedAttention()(*heads, packed_seq_params=layout)
    fused = attention.attend_fused(*(tensor.bfloat16() for tensor in heads), layout)
    torch.testing.assert_close(fused.float(), expected, rtol=0, atol=0.05)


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


@pytest.mark.parametrize(
    "settings",
    [("policy.generation.backend=transformers", *ASYNC), ("policy.generation.backend=vllm",)],
    ids=["embedded", "vllm on the same GPU"],
)
def test_smoke_learns(train, settings):
    run = train("policy.precision=bfloat16", "policy.max_total_sequence_length=512", *settings, recipe="smoke")
    series = run.journal.series()
    assert series["validation/accuracy"][15] > series["validation/accuracy"][0] + 0.2
    assert max(series["train/seq_mult_prob_error_by_age/0"].values()) < 1.1
