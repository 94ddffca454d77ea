"""Chooses, for each fast path, between its fused kernel and the plain path. All ranks make the same choice."""

import logging
import os
import time
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, field
from importlib import import_module
from importlib.util import find_spec
from pkgutil import resolve_name
from typing import Any
from unittest.mock import patch

import torch
import torch.distributed as dist

from rl_core.errors import BadInput, RunFailed, describe
from rl_core.trainer.kernels import proofs
from rl_core.trainer.kernels.proofs import Kernel, Shape


@dataclass(frozen=True)
class FastPath:
    function: str
    """The fused function's module and name. It is imported late, because the plain path needs no Triton."""
    prove: Callable[[Kernel, Shape], None]
    gpu_dtypes: tuple[torch.dtype, ...] = (torch.bfloat16, torch.float32)
    serves: Callable[[Shape], object] = lambda shape: True
    """Tells whether the model has the layers that this path is for."""
    package: str = "torch"
    """The path is tried only where this package is installed."""
    extra: str | None = None
    """The extra that brings the package, if the plain path is so slow that its absence counts as a fallback."""


def _is_hopper_or_later(shape: Shape) -> bool:
    return shape.device.type == "cuda" and torch.cuda.get_device_capability(shape.device)[0] >= 9


def _can_add_inside_norms(shape: Shape) -> bool:
    has_additions = shape.has_plain_residual and not shape.recomputes_each_layer_apart
    return has_additions and shape.hidden_size >= NARROWEST_NORM and _is_hopper_or_later(shape)


NARROWEST_NORM = 2048
"""In a narrower model the host limits the step, and launching the fused norm costs more than it saves."""
_BFLOAT16 = (torch.bfloat16,)
_KERNELS = "rl_core.trainer.kernels"
_PROGRESS_SECONDS = 15
FAST_PATHS = {
    "logprobs": FastPath(f"{_KERNELS}.logprobs:token_logprobs", proofs.prove_logprobs),
    "rope": FastPath(f"{_KERNELS}.rope:rotated_heads", proofs.prove_rope, serves=lambda shape: shape.has_plain_heads),
    "swiglu": FastPath(f"{_KERNELS}.swiglu:swiglu", proofs.prove_swiglu, serves=lambda shape: shape.has_swiglu),
    "attention": FastPath(f"{_KERNELS}.attention.calls:attend_with_flash2", proofs.prove_attention, _BFLOAT16),
    "windows": FastPath(
        f"{_KERNELS}.attention.calls:attend_with_flash2",
        proofs.prove_windows,
        _BFLOAT16,
        lambda shape: shape.has_windows or shape.has_sinks,
    ),
    "flash4": FastPath(
        f"{_KERNELS}.attention.calls:attend_with_flash4",
        proofs.prove_all_attention,
        _BFLOAT16,
        _is_hopper_or_later,
        "vllm",
    ),
    "norm": FastPath(
        f"{_KERNELS}.norm:add_and_normalise",
        proofs.prove_norm,
        _BFLOAT16,
        _can_add_inside_norms,
        "quack",
    ),
    "weight_gradients": FastPath(
        f"{_KERNELS}.gradients:add_weight_gradient",
        proofs.prove_weight_gradients,
        _BFLOAT16,
        lambda shape: shape.device.type == "cuda",
    ),
    "experts": FastPath(
        f"{_KERNELS}.experts:expert_products", proofs.prove_experts, _BFLOAT16, lambda shape: shape.expert_shape
    ),
    "expert_gradients": FastPath(
        f"{_KERNELS}.gradients:accumulating_expert_products",
        proofs.prove_expert_gradients,
        _BFLOAT16,
        lambda shape: shape.expert_shape and shape.device.type == "cuda",
    ),
    "rows": FastPath(f"{_KERNELS}.rows:sum_rows", proofs.prove_rows, serves=lambda shape: shape.expert_shape),
    "convolution": FastPath(
        f"{_KERNELS}.convolution:convolve", proofs.prove_convolution, serves=lambda shape: shape.scan
    ),
    "scan": FastPath(f"{_KERNELS}.scan:scan", proofs.prove_scan, _BFLOAT16, lambda shape: shape.scan, "fla", "vllm"),
}


@dataclass(frozen=True)
class Kernels:
    paths: tuple[str, ...] = ()
    """The fast paths that serve this model."""
    fused: Mapping[str, Kernel] = field(default_factory=dict)
    """The function of each fast path that is in use."""
    fallbacks: Mapping[str, str] = field(default_factory=dict)
    """For each fast path that failed its proof, the reason."""

    @property
    def choices(self) -> dict[str, str]:
        return {name: "fused" if name in self.fused else "plain" for name in self.paths}

    def first_of(self, *names: str, plain: Kernel) -> Kernel:
        """Returns the function of the first of these fast paths that is in use."""
        return next((self.fused[name] for name in names if name in self.fused), plain)


def paths_for(shape: Shape) -> tuple[str, ...]:
    return tuple(name for name, path in FAST_PATHS.items() if path.serves(shape))


def choose_kernels(setting: str, shape: Shape) -> Kernels:
    """Applies `policy.kernels`. Every rank must call it, and a path that fails on one is used on none."""
    names = candidates(setting, shape)
    if not names:
        return Kernels(paths_for(shape))
    outcomes = {name: _absence(name) or failure(name, shape) for name in names}
    fallbacks = _from_all_ranks({name: reason for name, reason in outcomes.items() if reason is not None})
    if fallbacks and setting == "fused":
        reasons = " ".join(f"The fused {name} failed its check: {reason}." for name, reason in fallbacks.items())
        raise RunFailed(f"{reasons} With policy.kernels=auto, the run would use the plain path instead.")
    fused = {name: resolve_name(FAST_PATHS[name].function) for name in names if name not in fallbacks}
    return Kernels(paths_for(shape), fused, fallbacks)


def candidates(setting: str, shape: Shape) -> list[str]:
    """Returns the names of the fast paths to try."""
    if setting == "plain":
        return []
    paths = {name: FAST_PATHS[name] for name in paths_for(shape)}
    installed = [name for name, path in paths.items() if find_spec(path.package)]
    if shape.device.type == "cuda":
        return [
            name for name, path in paths.items() if shape.dtype in path.gpu_dtypes and (name in installed or path.extra)
        ]
    if setting == "auto":
        return []
    if os.environ.get("TRITON_INTERPRET") != "1":
        raise BadInput(
            "policy.kernels: `fused` needs a GPU, and the trainer has none. Use `auto`, "
            "or set TRITON_INTERPRET=1 to run the kernels slowly in Triton's interpreter."
        )
    return installed


def failure(name: str, shape: Shape) -> str | None:
    """Runs a fast path's proof on this rank, and returns the reason if it fails."""
    path = FAST_PATHS[name]
    try:
        with _showing_progress(name):
            path.prove(resolve_name(path.function), shape)
    except proofs.Differs as difference:
        return str(difference)
    except Exception as error:  # Importing, compiling and launching a kernel each have errors of their own.
        return describe(error)
    return None


def _absence(name: str) -> str | None:
    path = FAST_PATHS[name]
    if find_spec(path.package):
        return None
    return f"the package {path.package} is not installed; Winnow's extra `{path.extra}` brings it"


@contextmanager
def _showing_progress(name: str) -> Iterator[None]:
    """Reports how many kernels Triton has compiled, if a proof takes long. Tuning compiles many variants of each."""
    knobs = import_module("triton").knobs
    compiled = 0
    last_report = time.monotonic()

    def count(**_: Any) -> None:
        nonlocal compiled, last_report
        compiled += 1
        if time.monotonic() - last_report >= _PROGRESS_SECONDS:
            last_report = time.monotonic()
            message = "Still tuning the fused %s, with %d kernels compiled. Later runs read the results from %s."
            logging.getLogger(__name__).warning(message, name, compiled, knobs.cache.dir)

    with patch.object(knobs.compilation, "listener", count):
        yield


def _from_all_ranks(own: dict[str, str]) -> dict[str, str]:
    """Returns each failure that any rank had, with the reason of the first such rank."""
    if dist.get_world_size() == 1:
        return own
    by_rank: list[dict[str, str]] = [{} for _ in range(dist.get_world_size())]
    dist.all_gather_object(by_rank, own)
    reasons: dict[str, str] = {}
    for rank, failures in enumerate(by_rank):
        for name, reason in failures.items():
            reasons.setdefault(name, f"on rank {rank}, {reason}")
    return reasons
