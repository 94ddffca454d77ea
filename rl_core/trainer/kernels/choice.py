"""Chooses, for each fast path, between its fused kernel and the plain path. All ranks make the same choice."""

import os
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from pkgutil import resolve_name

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


FAST_PATHS = {
    "logprobs": FastPath("rl_core.trainer.kernels.logprobs:token_logprobs", proofs.prove_logprobs),
    "rope": FastPath("rl_core.trainer.kernels.rope:rotated_heads", proofs.prove_rope),
    "swiglu": FastPath("rl_core.trainer.kernels.swiglu:swiglu", proofs.prove_swiglu),
    "attention": FastPath("rl_core.trainer.kernels.attention:attend", proofs.prove_attention, (torch.bfloat16,)),
}


@dataclass(frozen=True)
class Kernels:
    fused: Mapping[str, Kernel] = field(default_factory=dict)
    """The function of each fast path that is in use."""
    fallbacks: Mapping[str, str] = field(default_factory=dict)
    """For each fast path that failed its proof, the reason."""

    @property
    def choices(self) -> dict[str, str]:
        return {name: "fused" if name in self.fused else "plain" for name in FAST_PATHS}


def choose_kernels(setting: str, shape: Shape) -> Kernels:
    """Applies `policy.kernels`. Every rank must call it, and a path that fails on one is used on none."""
    names = candidates(setting, shape)
    if not names:
        return Kernels()
    outcomes = {name: failure(name, shape) for name in names}
    fallbacks = _from_all_ranks({name: reason for name, reason in outcomes.items() if reason is not None})
    if fallbacks and setting == "fused":
        reasons = " ".join(f"The fused {name} failed its check: {reason}." for name, reason in fallbacks.items())
        raise RunFailed(f"{reasons} With policy.kernels=auto, the run would use the plain path instead.")
    fused = {name: resolve_name(FAST_PATHS[name].function) for name in names if name not in fallbacks}
    return Kernels(fused, fallbacks)


def candidates(setting: str, shape: Shape) -> list[str]:
    """Returns the names of the fast paths to try."""
    if setting == "plain":
        return []
    if shape.device.type == "cuda":
        return [name for name, path in FAST_PATHS.items() if shape.dtype in path.gpu_dtypes]
    if setting == "auto":
        return []
    if os.environ.get("TRITON_INTERPRET") != "1":
        raise BadInput(
            "policy.kernels: `fused` needs a GPU, and the trainer has none. Use `auto`, "
            "or set TRITON_INTERPRET=1 to run the kernels slowly in Triton's interpreter."
        )
    return list(FAST_PATHS)


def failure(name: str, shape: Shape) -> str | None:
    """Runs a fast path's proof on this rank, and returns the reason if it fails."""
    path = FAST_PATHS[name]
    try:
        path.prove(resolve_name(path.function), shape)
    except proofs.Differs as difference:
        return str(difference)
    except Exception as error:  # Importing, compiling and launching a kernel each have errors of their own.
        return describe(error)
    return None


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
