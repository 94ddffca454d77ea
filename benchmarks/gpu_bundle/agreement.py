"""Compares the fused trainer, the plain trainer and transformers in float32: logprobs and every gradient."""

from dataclasses import replace
from functools import partial

import torch
from transformers.core_model_loading import revert_weight_conversion

from benchmarks.gpu_bundle import padded
from benchmarks.gpu_bundle.distances import Pass, pass_errors
from benchmarks.gpu_bundle.result import Result
from benchmarks.gpu_bundle.trainers import open_trainer, require_kernels
from benchmarks.gpu_bundle.workloads import Workload, family_workload
from tests.random_models import MIXTURES
from tests.routes import Choices, routes_of

LIMITS = {
    "float32": {"worst logprob": 1e-4, "whole gradient": 1e-4, "worst tensor's gradient": 1e-4},
    "bfloat16": {"worst logprob": 0.1, "whole gradient": 0.03, "worst tensor's gradient": 0.1},
}
ROUNDING_FACTOR = 2
"""In bfloat16, an error may be this many times that of transformers itself."""


def check_family(family: str, precision: str, result: Result) -> None:
    """In bfloat16 a router may flip a near tie, so every side then takes the routes of transformers in float32."""
    workload = family_workload(family)
    with Choices() as choices:
        exact = _by_transformers(workload, torch.float32)
    limits = LIMITS[precision]
    if precision == "bfloat16":
        with Choices(follow=choices):
            rounding = pass_errors(_by_transformers(workload, torch.bfloat16), exact)
        limits = {name: max(limit, ROUNDING_FACTOR * rounding[name]) for name, limit in limits.items()}
        if family in MIXTURES:
            workload = replace(workload, routes=partial(routes_of, padded.load_model(workload, torch.float32)))
    _compare(workload, precision, exact, limits, result)


def check_timed_model(workload: Workload, result: Result) -> None:
    """Rounding errors grow with a model's depth, so this check measures its limits."""
    exact = _by_transformers(workload, torch.float32)
    rounding = pass_errors(_by_transformers(workload, torch.bfloat16), exact)
    limits = {name: ROUNDING_FACTOR * error for name, error in rounding.items()}
    result.require(limits["whole gradient"] < 1, "transformers in bfloat16 is too far off to set a limit.")
    _compare(workload, "bfloat16", exact, limits, result)


def _compare(workload: Workload, precision: str, exact: Pass, limits: dict[str, float], result: Result) -> None:
    def compare(sides: str, actual: Pass, expected: Pass) -> None:
        for name, error in pass_errors(actual, expected).items():
            result.at_most(f"{sides}: {name}", error, limits[name])

    plain = _by_trainer(workload, precision, "plain", result)
    compare("plain against transformers", plain, exact)
    fused = _by_trainer(workload, precision, "auto", result)
    compare("fused against transformers", fused, exact)
    compare("fused against plain", fused, plain)


def _by_trainer(workload: Workload, precision: str, kernels: str, result: Result) -> Pass:
    with open_trainer(workload, kernels=kernels, precision=precision) as trainer:
        require_kernels(trainer, result)
        return Pass.of(trainer, workload.update)


def _by_transformers(workload: Workload, dtype: torch.dtype) -> Pass:
    model = padded.load_model(workload, dtype)
    logprobs = padded.forward_backward(model, workload, workload.micro_batch_sizes[0])
    gradient = {name: parameter.grad for name, parameter in model.named_parameters() if parameter.grad is not None}
    return Pass(logprobs.cpu().numpy(), revert_weight_conversion(model, gradient))
