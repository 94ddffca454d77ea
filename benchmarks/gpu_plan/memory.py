"""Compares the estimate of a trainer rank's memory with the peak of the real trainer's tensors on a pretend GPU.

The tensors are meta tensors of the full size, and the other ranks do not exist. The peak counts each storage's exact
bytes. It leaves out the allocator's rounding, and what a kernel allocates for itself.
"""

import json
import tempfile
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, closing, contextmanager
from copy import deepcopy
from dataclasses import dataclass
from functools import partial
from typing import Any
from unittest.mock import patch

import torch
import torch.distributed as dist
from megatron.core.tensor_parallel import all_to_all
from torch import Tensor
from torch.testing._internal.distributed.fake_pg import FakeStore
from transformers import AutoConfig

from benchmarks.gpu_plan.shapes import shape_of
from rl_core.config.loading import BUNDLED, load_recipe
from rl_core.config.recipe import Recipe
from rl_core.config.stages import recipes_of
from rl_core.model.source import describe_model
from rl_core.run.cards import card_gib
from rl_core.run.memory.budget import Budget, divide_card
from rl_core.run.memory.estimate import GIB
from rl_core.run.memory.footprint import layout_on_gpus, with_pack_tokens, with_settings
from rl_core.run.memory.trainer import memory_by_stage
from rl_core.trainer.megatron import MegatronTrainer
from rl_core.trainer.model import build_network
from rl_core.trainer.protocol import TrainerSpec
from rl_core.trainer.trial import full_packs
from tests.pretend_gpu.device import pretend_gpu

_MEGATRON = "policy.megatron_cfg"
OTHER_SETTINGS = (
    ("qwen3-0.6b", f"{_MEGATRON}.activation_checkpointing=true", "policy.sequence_packing.train_mb_tokens=65536"),
    ("qwen3-0.6b", "policy.kernels=plain", "loss_fn.reference_policy_kl_penalty=0.1"),
    ("qwen3-0.6b", "policy.precision=float32"),
    ("qwen3-0.6b", f"{_MEGATRON}.peft.enabled=true", "loss_fn.reference_policy_kl_penalty=0.1"),
    ("qwen3-8b", f"{_MEGATRON}.tensor_model_parallel_size=4"),
    ("qwen3-0.6b", f"{_MEGATRON}.optimizer.optimizer_cpu_offload=true"),
)
"""Settings that no bundled recipe has. They show whether the formula holds elsewhere."""
FIRST_LAYERS = {"qwen3-30b-a3b": 8, "qwen3.5-397b": 4, "workplace-assistant": 2}
"""These recipes are compared on their first layers. Meta tensors are slow, above all in the plain scan."""


@dataclass(frozen=True)
class Measured:
    """One rank's bytes."""

    weights: int
    state: int
    """It is all that stays on the GPU between steps: the weights, the gradient and the optimizer's state."""
    peak: int


def measure_memory() -> dict[str, Any]:
    """`memory_estimate_error` is the largest relative error among the bundled GPU recipes."""
    bundled = {name: compare(name, layers=FIRST_LAYERS.get(name)) for name in gpu_recipes()}
    others = {" ".join(settings): compare(*settings) for settings in OTHER_SETTINGS}
    return {
        "memory_estimate_error": max(abs(result["error"]) for result in bundled.values()),
        "memory_by_recipe": bundled,
        "memory_by_other_setting": others,
        "state_of_the_largest_recipe": compare_state("qwen3.5-397b"),
        "context_parallel_activations": context_parallel_activations(),
    }


def gpu_recipes() -> list[str]:
    names = sorted(file.stem for file in BUNDLED.glob("*.yaml"))
    return [name for name in names if recipes_of(name, [])[-1].policy.generation.backend == "vllm"]


@contextmanager
def without_weights(name: str, overrides: Sequence[str] = (), layers: int | None = None) -> Iterator[Recipe]:
    """Loads a bundled recipe whose model is a folder with only a config, of the published shape."""
    shape = shape_of(load_recipe(name, overrides).policy.model_name, layers)
    with tempfile.TemporaryDirectory() as folder:
        AutoConfig.for_model(**deepcopy(shape)).save_pretrained(folder)
        yield load_recipe(name, [*overrides, f"policy.model_name={folder}"])


def budget_on_h100(recipe: Recipe) -> Budget:
    model = describe_model(recipe.policy)
    return divide_card(recipe, model, layout_on_gpus(recipe, model), card_gib("h100-80gb"))


@contextmanager
def one_stage(name: str, overrides: Sequence[str], layers: int | None) -> Iterator[tuple[Recipe, Budget, int]]:
    """Yields the recipe with the whole model's pack size, the whole model's budget, and the ranks of a stage.

    A stage cannot run without its neighbours, so a pipeline is cut to one stage.
    """
    with without_weights(name, overrides) as whole:
        budget = budget_on_h100(whole)
    ranks = budget.layout.ranks // whole.policy.megatron_cfg.pipeline_model_parallel_size
    with without_weights(name, overrides, layers) as recipe:
        recipe = with_settings(recipe, {f"{_MEGATRON}.pipeline_model_parallel_size": 1})
        yield with_pack_tokens(recipe, budget.pack_tokens), budget, ranks


def compare(name: str, *overrides: str, layers: int | None = None) -> dict[str, float]:
    """Compares the peak of a step, with the packs that the recipe has on an H100."""
    with one_stage(name, overrides, layers) as (recipe, _, ranks):
        (estimate,) = memory_by_stage(recipe, describe_model(recipe.policy), ranks)
        measured = _measure(recipe, ranks, trains=True)
    return {
        "estimate_gib": estimate.total / GIB,
        "peak_gib": measured.peak / GIB,
        "error": estimate.total / measured.peak - 1,
        "estimated_pack_gib": (estimate.activations + estimate.logits) / GIB,
        "pack_gib": (measured.peak - measured.state) / GIB,
    }


def compare_state(name: str, *overrides: str) -> dict[str, float]:
    """Builds the first rank of a recipe's whole layout, and compares what it holds between steps."""
    with without_weights(name, overrides) as recipe:
        ranks = budget_on_h100(recipe).layout.ranks
        estimate = memory_by_stage(recipe, describe_model(recipe.policy), ranks)[0]
        measured = _measure(recipe, ranks, trains=False)
    return {
        "estimated_weights_gib": estimate.weights / GIB,
        "weights_gib": measured.weights / GIB,
        "estimated_state_gib": (estimate.state + estimate.gradient) / GIB,
        "state_gib": measured.state / GIB,
    }


def context_parallel_activations(layers: int | None = None) -> dict[str, float]:
    """Measures the most that one sample of 65,536 tokens adds to a rank's memory, on one rank and on four."""
    settings = ["policy.max_total_sequence_length=65536", "policy.sequence_packing.train_mb_tokens=65535"]
    settings += [f"{_MEGATRON}.tensor_model_parallel_size=1", f"{_MEGATRON}.activation_checkpointing=false"]
    alone, divided = (
        compare("qwen3-4b-128k", *settings, f"{_MEGATRON}.context_parallel_size={size}", layers=layers)["pack_gib"]
        for size in (1, 4)
    )
    return {"cp1_gib": alone, "cp4_gib": divided, "ratio": divided / alone}


def _measure(recipe: Recipe, ranks: int, *, trains: bool) -> Measured:
    spec = TrainerSpec(policy=recipe.policy, loss=recipe.loss_fn, total_updates=10)
    replicas = recipe.policy.megatron_cfg.parallelism.replicas(ranks)
    with first_of(ranks), pretend_gpu("meta") as gpu, closing(MegatronTrainer(spec)) as trainer:
        trainer.step()  # Adam makes its state in the first step.
        state = gpu.live
        gpu.peak = state
        if trains:
            trainer.forward_backward(full_packs(trainer.model, recipe.policy.sequence_packing.tokens, replicas))
            trainer.step()
            is_fused = any(kernel.startswith("triton::") for kernel in gpu.kernels)
            if is_fused == (recipe.policy.kernels == "plain"):
                raise RuntimeError(f"The trainer did not take the path of policy.kernels={recipe.policy.kernels}.")
        return Measured(sum(parameter.nbytes for parameter in trainer.network.parameters()), state, gpu.peak)


@contextmanager
def first_of(ranks: int) -> Iterator[None]:
    """Makes this process rank 0 of a trainer that has no weights, and whose collectives move nothing."""
    join = partial(dist.init_process_group, "fake", store=FakeStore(), rank=0, world_size=ranks)
    replacements = {
        "torch.distributed.init_process_group": lambda *_, **__: join(),
        "torch.distributed.all_gather_object": _gather_idle_ranks,
        "torch.nn.functional.rms_norm": _rms_norm,
        "rl_core.trainer.attention.scaled_dot_product_attention": _attention,
        "rl_core.trainer.megatron.fetch_weights": lambda model: model,
        "rl_core.trainer.megatron.build_network": _build_on_meta,
        "rl_core.trainer.state.weights.TensorFolder": lambda folder: _NoFiles(),
        "rl_core.trainer.state.weights.WeightMap.load": lambda self: None,
        "rl_core.trainer.state.adapters.Adapters.metrics": lambda *_: {},
        # The sizes that ranks exchange have no values. Equal ones are those of an even load.
        "rl_core.trainer.layers.mixture.all_to_all": lambda group, rows, *_: all_to_all(group, rows),
        # These two read values, and meta tensors have none.
        "rl_core.trainer.megatron.common_precision": lambda own, _: own,
        "rl_core.trainer.kernels.choice.failure": lambda *_: None,
    }
    with ExitStack() as stack:
        for target, replacement in replacements.items():
            stack.enter_context(patch(target, replacement))
        yield


class _NoFiles(dict[str, Tensor]):
    def is_float32(self, name: str) -> bool:
        return False


def _gather_idle_ranks(gathered: list[Any], own: Any, *_: Any, **__: Any) -> None:
    """The other ranks say what this one does, except that they send no weights."""
    other = own | {"is_sender": False} if isinstance(own, dict) and "is_sender" in own else own
    gathered[:] = [own] + [other] * (len(gathered) - 1)


def _build_on_meta(*arguments: Any) -> Any:
    """Moving a parameter from the host to a meta tensor would replace it, and lose what Megatron has noted on it."""
    with torch.device("meta"):
        return build_network(*arguments)


def _rms_norm(values: Tensor, shape: Sequence[int], weight: Tensor | None, eps: float) -> Tensor:
    """Keeps only its input and its statistics, as CUDA's kernel does. On meta tensors, RMSNorm keeps float32 copies."""
    return torch.native_layer_norm(values, shape, weight, None, eps)[0]


def _attention(query: Tensor, key: Tensor, value: Tensor, bias: Tensor | None, *, is_causal: bool) -> Tensor:
    """Calls the kernel that CUDA would choose for the plain path. On meta tensors, SDPA keeps every score."""
    if bias is not None:
        bias = bias.expand(-1, query.shape[1], -1, -1)
    return torch.ops.aten._scaled_dot_product_efficient_attention(query, key, value, bias, True, 0.0, is_causal)[0]


if __name__ == "__main__":
    print(json.dumps(measure_memory(), indent=1))
