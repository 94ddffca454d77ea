"""Compares the estimate of a trainer rank's memory with the peak of the real trainer's tensors on a pretend GPU.

The tensors are meta tensors of the full size, and the other ranks do not exist. The peak counts each storage's exact
bytes. It leaves out the allocator's rounding, and what a kernel allocates for itself.
"""

import json
import tempfile
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, closing, contextmanager
from functools import partial
from typing import Any
from unittest.mock import Mock, patch

import numpy as np
import torch
import torch.distributed as dist
from torch import Tensor
from torch.testing._internal.distributed.fake_pg import FakeStore
from transformers import AutoConfig

from rl_core.algorithm.updates import Denominators, Row, Tokens, Update
from rl_core.cluster.layout import plan_layout
from rl_core.config.loading import BUNDLED, load_recipe
from rl_core.config.recipe import Recipe
from rl_core.model.source import describe_model
from rl_core.run.estimate import GIB, estimate_needs
from rl_core.trainer.megatron import MegatronTrainer
from rl_core.trainer.protocol import TrainerSpec
from tests.pretend_gpu.device import pretend_gpu

_QWEN3 = {"num_key_value_heads": 8, "head_dim": 128, "vocab_size": 151936, "max_position_embeddings": 40960}
SHAPES = {
    "Qwen/Qwen3-0.6B": _QWEN3
    | {"num_hidden_layers": 28, "hidden_size": 1024, "intermediate_size": 3072, "num_attention_heads": 16}
    | {"tie_word_embeddings": True},
    "Qwen/Qwen3-8B": _QWEN3
    | {"num_hidden_layers": 36, "hidden_size": 4096, "intermediate_size": 12288, "num_attention_heads": 32}
    | {"tie_word_embeddings": False},
}
_MEGATRON = "policy.megatron_cfg"
OTHER_SETTINGS = (
    ("qwen3-0.6b", f"{_MEGATRON}.activation_checkpointing=true", "policy.sequence_packing.train_mb_tokens=65536"),
    ("qwen3-0.6b", "policy.kernels=plain", "loss_fn.reference_policy_kl_penalty=0.1"),
    ("qwen3-0.6b", "policy.precision=float32"),
    ("qwen3-8b", f"{_MEGATRON}.tensor_model_parallel_size=4", f"{_MEGATRON}.activation_checkpointing=false"),
)
"""Settings that no bundled recipe has. They show whether the formula holds elsewhere."""
_PROMPT_TOKENS = 128


def measure_memory() -> dict[str, Any]:
    """`memory_estimate_error` is the largest relative error among the bundled GPU recipes."""
    bundled = {name: compare(name) for name in gpu_recipes()}
    others = {" ".join(settings): compare(*settings) for settings in OTHER_SETTINGS}
    return {
        "memory_estimate_error": max(abs(result["error"]) for result in bundled.values()),
        "memory_by_recipe": bundled,
        "memory_by_other_setting": others,
    }


def gpu_recipes() -> list[str]:
    names = sorted(file.stem for file in BUNDLED.glob("*.yaml"))
    return [name for name in names if load_recipe(name).policy.generation.backend == "vllm"]


@contextmanager
def without_weights(name: str, overrides: Sequence[str] = ()) -> Iterator[Recipe]:
    """Loads a bundled recipe whose model is a folder with only a config, of the published shape."""
    with tempfile.TemporaryDirectory() as folder:
        AutoConfig.for_model("qwen3", **SHAPES[load_recipe(name).policy.model_name]).save_pretrained(folder)
        yield load_recipe(name, [f"policy.model_name={folder}", *overrides])


def compare(name: str, *overrides: str) -> dict[str, float]:
    with without_weights(name, overrides) as recipe:
        return compare_recipe(recipe)


def compare_recipe(recipe: Recipe) -> dict[str, float]:
    """The recipe must have one pipeline stage, because a stage cannot run without its neighbours' messages."""
    model = describe_model(recipe.policy)
    layout = plan_layout(recipe, model.split_limits, recipe.cluster.gpus_per_node)
    estimate = estimate_needs(recipe, model, layout).trainer_gib_per_gpu
    peak = _peak_bytes(recipe, layout.ranks, model.context) / GIB
    return {"estimate_gib": estimate, "peak_gib": peak, "error": estimate / peak - 1}


def _peak_bytes(recipe: Recipe, ranks: int, context: int) -> int:
    spec = TrainerSpec(policy=recipe.policy, loss=recipe.loss_fn, total_updates=10)
    update = _full_packs(recipe, recipe.policy.megatron_cfg.parallelism.replicas(ranks), context)
    with _first_of(ranks), pretend_gpu("meta") as gpu, closing(MegatronTrainer(spec)) as trainer:
        trainer.step()  # Adam makes its state in the first step.
        gpu.peak = gpu.live
        trainer.forward_backward(update)
        trainer.step()
        is_fused = any(kernel.startswith("triton::") for kernel in gpu.kernels)
        if is_fused == (recipe.policy.kernels == "plain"):
            raise RuntimeError(f"The trainer did not take the path of policy.kernels={recipe.policy.kernels}.")
        return gpu.peak


def _full_packs(recipe: Recipe, replicas: int, context: int) -> Update:
    """Returns one group for each replica. Its prompt and its replies fill a pack exactly."""
    random = np.random.default_rng(0)
    room = max(recipe.policy.sequence_packing.train_mb_tokens, context - 1) - _PROMPT_TOKENS
    longest = context - 1 - _PROMPT_TOKENS
    rows = {}
    for group in range(replicas):
        prompt = random.integers(100, size=_PROMPT_TOKENS)
        for start in range(0, room, longest):
            length = min(longest, room - start) + 1  # The model does not read a reply's last token.
            ids = np.concatenate([prompt, np.full(length, len(rows))])
            tokens = Tokens(ids, np.arange(_PROMPT_TOKENS, len(ids)), str(group))
            ones = np.ones(length, dtype=np.float32)
            rows[len(rows)] = Row(tokens, ones, -ones, -ones, -ones)
    return Update(rows, Denominators(replicas * room, len(rows)))


@contextmanager
def _first_of(ranks: int) -> Iterator[None]:
    """Makes this process rank 0 of a trainer that has no weights, and whose collectives move nothing."""
    join = partial(dist.init_process_group, "fake", store=FakeStore(), rank=0, world_size=ranks)
    replacements = {
        "torch.distributed.init_process_group": lambda *_, **__: join(),
        "torch.nn.functional.rms_norm": _rms_norm,
        "rl_core.trainer.attention.scaled_dot_product_attention": _attention,
        "rl_core.trainer.megatron.fetch_weights": lambda model: model,
        "rl_core.trainer.megatron.WeightMap": Mock(),
        # These two read values, and meta tensors have none.
        "rl_core.trainer.megatron.common_precision": lambda own, _: own,
        "rl_core.trainer.kernels.choice.failure": lambda *_: None,
    }
    with ExitStack() as stack:
        for target, replacement in replacements.items():
            stack.enter_context(patch(target, replacement))
        yield


def _rms_norm(values: Tensor, shape: Sequence[int], weight: Tensor, eps: float) -> Tensor:
    """Keeps only its input and its statistics, as CUDA's kernel does. On meta tensors, RMSNorm keeps float32 copies."""
    return torch.native_layer_norm(values, shape, weight, None, eps)[0]


def _attention(query: Tensor, key: Tensor, value: Tensor, bias: Tensor | None, *, is_causal: bool) -> Tensor:
    """Calls the kernel that CUDA would choose for the plain path. On meta tensors, SDPA keeps every score."""
    if bias is not None:
        bias = bias.expand(-1, query.shape[1], -1, -1)
    return torch.ops.aten._scaled_dot_product_efficient_attention(query, key, value, bias, True, 0.0, is_causal)[0]


if __name__ == "__main__":
    print(json.dumps(measure_memory(), indent=1))
