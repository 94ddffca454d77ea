"""Checks each fused kernel alone against its plain twin."""

from importlib.util import find_spec

import pytest
import torch

from benchmarks.gpu.models import config_of
from rl_core.config.policy.trainer import Optimizer
from rl_core.trainer.kernels.choice import FAST_PATHS, failure
from rl_core.trainer.kernels.proofs import TOLERANCES, ScanShape, Shape
from tests.gpu.cases import gradient_of, open_trainer, small_case, weights_of
from tests.gpu.distances import relative_errors

ADAM = Optimizer(lr=1e-2, adam_eps=1e-2, weight_decay=0.0)  # With a tiny epsilon, Adam would hide a wrong clipping.
EXPERT_SHAPE = (768, 2048)  # This is Qwen3-30B-A3B's.
SCANS = (ScanShape(128, 128, has_delta_rule=True), ScanShape(128, 80, has_delta_rule=False))  # Qwen3.5 and Nemotron.


@pytest.mark.parametrize(
    ("name", "dtype"), [(name, dtype) for name in FAST_PATHS for dtype in FAST_PATHS[name].gpu_dtypes]
)
def test_a_fast_path_passes_its_proof_at_published_sizes(device, tiny, name, dtype):
    if not find_spec(FAST_PATHS[name].package):
        pytest.skip("Its package comes with the extra `vllm`.")
    config = config_of("tiny-qwen3-0.6b" if tiny else "qwen3-0.6b")
    for scan in SCANS if name in ("scan", "convolution") else [None]:
        shape = Shape(
            groups=config.num_key_value_heads,
            queries_per_group=config.num_attention_heads // config.num_key_value_heads,
            head_size=config.head_dim,
            mlp_width=config.intermediate_size,
            has_head_norms=True,
            dtype=dtype,
            device=device,
            expert_shape=EXPERT_SHAPE,
            scan=scan,
            hidden_size=EXPERT_SHAPE[1],
            has_windows=True,
            has_sinks=True,
            has_float32_logits=True,
        )
        if not FAST_PATHS[name].serves(shape):
            pytest.skip("This GPU is older than Hopper.")
        assert failure(name, shape) is None


def test_two_steps_equal_those_of_torchs_plain_clipping_and_adamw(device):
    case = small_case()
    limit = TOLERANCES[torch.float32]
    with open_trainer(case, kernels="plain", precision="float32", optimizer=ADAM) as trainer:
        start = weights_of(trainer)
        copies = weights_of(trainer)
        adam = torch.optim.AdamW(copies.values(), ADAM.lr, eps=ADAM.adam_eps, weight_decay=0, foreach=False)
        for _ in range(2):
            trainer.forward_backward(case.update)
            for name, gradient in gradient_of(trainer).items():
                copies[name].grad = gradient
            norm = torch.nn.utils.clip_grad_norm_(copies.values(), trainer.spec.policy.max_grad_norm, foreach=False)
            adam.step()
            assert trainer.step().grad_norm == pytest.approx(float(norm), rel=limit)
        change = {name: tensor - start[name] for name, tensor in trainer.named_weights()}
    whole, _ = relative_errors(change, {name: tensor - start[name] for name, tensor in copies.items()})
    assert whole <= limit


def test_a_lost_clipping_is_found(device, monkeypatch):
    monkeypatch.setattr(torch, "_foreach_mul_", lambda *_: None)
    with pytest.raises(AssertionError):
        test_two_steps_equal_those_of_torchs_plain_clipping_and_adamw(device)
