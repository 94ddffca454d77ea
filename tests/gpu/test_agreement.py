"""Compares the fused trainer, the plain trainer and transformers in float32: logprobs and every gradient."""

from dataclasses import replace
from functools import partial

import pytest
import torch
from transformers.core_model_loading import revert_weight_conversion

from benchmarks.gpu import padded
from rl_core.trainer.kernels.layers import FusedMlp
from tests.gpu.cases import Case, assert_kernels, open_trainer, timed_case
from tests.gpu.distances import LIMITS, Pass, assert_close, pass_errors
from tests.random_models import MIXTURES, TEXT_FAMILIES, hf_model, random_model
from tests.routes import Choices, routes_of

ROUNDING_FACTOR = 2
"""In bfloat16, an error may be this many times that of transformers itself."""


@pytest.mark.parametrize("precision", LIMITS)
@pytest.mark.parametrize("family", TEXT_FAMILIES)
def test_a_family_agrees_with_transformers(device, family, precision):
    """In bfloat16 a router may flip a near tie, so every side then takes the routes of transformers in float32."""
    case = Case(random_model(family))
    with Choices() as choices:
        exact = by_transformers(case, torch.float32)
    limits = LIMITS[precision]
    if precision == "bfloat16":
        with Choices(follow=choices):
            rounding = pass_errors(by_transformers(case, torch.bfloat16), exact)
        limits = {name: max(limit, ROUNDING_FACTOR * rounding[name]) for name, limit in limits.items()}
        if family in MIXTURES:
            case = replace(case, routes=partial(routes_of, reference_model(case, torch.float32)))
    assert_trainers_agree(case, precision, exact, limits)


def test_the_timed_model_agrees_with_transformers(device, tiny):
    """Rounding errors grow with a model's depth, so this test measures its limits."""
    case = timed_case(tiny)
    exact = by_transformers(case, torch.float32)
    rounding = pass_errors(by_transformers(case, torch.bfloat16), exact)
    limits = {name: ROUNDING_FACTOR * error for name, error in rounding.items()}
    assert limits["whole gradient"] < 1, "transformers in bfloat16 is too far off to set a limit."
    assert_trainers_agree(case, "bfloat16", exact, limits)


def test_a_fault_that_passes_the_proofs_is_found(device, tiny, monkeypatch):
    monkeypatch.setattr(FusedMlp, "forward", lambda self, x, real=FusedMlp.forward, **_: real(self, 1.1 * x))
    with pytest.raises(AssertionError, match="fused against transformers"):
        test_a_family_agrees_with_transformers(device, "llama", "bfloat16")
    with pytest.raises(AssertionError, match="fused against transformers"):
        test_the_timed_model_agrees_with_transformers(device, tiny)


def assert_trainers_agree(case, precision, exact, limits):
    plain = by_trainer(case, precision, "plain")
    assert_close("plain against transformers", plain, exact, limits)
    fused = by_trainer(case, precision, "auto")
    assert_close("fused against transformers", fused, exact, limits)
    assert_close("fused against plain", fused, plain, limits)


def by_trainer(case, precision, kernels):
    with open_trainer(case, kernels=kernels, precision=precision) as trainer:
        assert_kernels(trainer)
        return Pass.of(trainer, case.update)


def reference_model(case, dtype):
    return hf_model(case.model, dtype=dtype, experts_implementation="eager", use_kernels=False).to("cuda:0").train()


def by_transformers(case, dtype):
    model = reference_model(case, dtype)
    logprobs = padded.forward_backward(model, case.update, 2, case.temperature)
    gradient = {name: parameter.grad for name, parameter in model.named_parameters() if parameter.grad is not None}
    return Pass(logprobs.cpu().numpy(), revert_weight_conversion(model, gradient))
