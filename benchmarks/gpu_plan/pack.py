"""Estimates the time of one `qwen3-0.6b` pack on an H100, and counts how often the host waits for the GPU.

The real trainer runs on meta tensors of the full size. The counts are those of the operators that torch dispatches,
and of the Triton launches. Each time is an estimate: a kernel's bytes or operations, divided by the rates below.
"""

import json
import tempfile
from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, closing, contextmanager
from typing import Any
from unittest.mock import Mock, patch

import numpy as np
import torch
from torch import Tensor
from torch.utils.flop_counter import flop_registry

from benchmarks.gpu.models import config_of
from rl_core.algorithm.updates import Denominators, Row, Tokens, Update
from rl_core.config.loading import load_recipe
from rl_core.trainer.megatron import MegatronTrainer
from rl_core.trainer.pack import Pack
from rl_core.trainer.packing import plan_packs
from rl_core.trainer.protocol import TrainerSpec
from tests.pretend_gpu.device import pretend_gpu

PRODUCT_FLOPS = 650e12
ATTENTION_FLOPS = 250e12
ELEMENTWISE_OPERATIONS = 30e12
MEMORY_BYTES = 2.7e12
SHORTEST_KERNEL_S = 2e-6
OPERATIONS = {
    "logprobs_forward": 15,
    "logprobs_backward": 17,
    "rope_forward": 9,
    "rope_backward": 16,
    "swiglu_forward": 12,
    "swiglu_backward": 16,
    "merge_attention": 5,
}
"""Each Triton kernel's operations for an entry of its largest tensor. An exponential or a division counts as 8."""

GROUPS = 2
REPLIES = 16
PROMPT_TOKENS = 100
REPLY_TOKENS = 244

aten = torch.ops.aten


def measure_pack(*overrides: str) -> dict[str, Any]:
    """Returns `pack_syncs`, `pack_roofline` and `pack_details`. `overrides` change the recipe."""
    update = _one_full_pack()
    with tempfile.TemporaryDirectory() as folder:
        config_of("qwen3-0.6b").save_pretrained(folder)
        pack_size = "policy.sequence_packing.train_mb_tokens=8192"
        recipe = load_recipe("qwen3-0.6b", [f"policy.model_name={folder}", pack_size, *overrides])
        sequences = {number: row.tokens for number, row in update.rows.items()}
        ((pack,),) = plan_packs(sequences, recipe.policy.sequence_packing, 1, config_of("qwen3-0.6b").hidden_size)
        spec = TrainerSpec(policy=recipe.policy, loss=recipe.loss_fn, total_updates=10)
        with _without_values(), pretend_gpu("meta") as gpu, closing(MegatronTrainer(spec)) as trainer:
            trainer.step()  # Adam makes its state in the first step.
            gpu.syncs.clear()
            gpu.peak = gpu.live
            training = Roofline(pack)
            gpu.on_kernel = training.record
            trainer.forward_backward(update)
            stepping = Roofline(pack)
            gpu.on_kernel = stepping.record
            trainer.step()
            syncs = gpu.syncs.copy()
            kernels = trainer.info().kernels
    total = training.milliseconds.total()
    necessary = 3 * training.forward_product_ms + 3.5 * training.forward_attention_ms
    details = {
        "tokens": len(pack.ids),
        "kernels": kernels,
        "launches": training.launches,
        "estimated_ms": total,
        "products_and_attention_ms": training.arithmetic_ms,
        "recomputed_ms": training.arithmetic_ms - necessary,
        "roofline_with_recomputation_as_overhead": total / necessary,
        "estimated_ms_by_kernel": dict(training.milliseconds.most_common()),
        "optimizer_step_estimated_ms": stepping.milliseconds.total(),
        "peak_gib": gpu.peak / 2**30,
        "syncs_by_line": dict(syncs),
    }
    return {"pack_syncs": syncs.total(), "pack_roofline": total / training.arithmetic_ms, "pack_details": details}


class Roofline:
    """Adds up the kernels' times. Each takes as long as its memory traffic or its arithmetic, whichever is slower."""

    def __init__(self, pack: Pack) -> None:
        self.own_pairs = sum(len(part.own) * (len(part.own) + 1) // 2 for part in pack.segments)
        self.prefix_pairs = sum(len(part.own) * part.prefix_length for part in pack.segments)
        self.milliseconds: Counter[str] = Counter()
        self.launches = 0
        self.arithmetic_ms = 0.0
        """The time of the arithmetic in matrix products and attention, recomputed ones included."""
        self.forward_product_ms = 0.0
        self.forward_attention_ms = 0.0

    def record(self, kernel: Any, arguments: tuple[Any, ...], inputs: list[Tensor], outputs: list[Tensor]) -> None:
        if not isinstance(kernel, torch._ops.OpOverload):
            name = kernel.fn.__name__
            operations = OPERATIONS[name] * max(tensor.numel() for tensor in inputs)
            self._add(name, _bytes(inputs), operations / ELEMENTWISE_OPERATIONS)
            return
        operator = kernel.overloadpacket
        name = operator.__name__
        does_nothing = kernel.is_view or "empty" in name or operator is aten._unsafe_view
        if does_nothing or kernel.namespace == "c10d":  # The recipe has one rank.
            return
        is_forward = torch._C._current_autograd_node() is None
        seconds = 0.0
        if operator in (aten.mm, aten.addmm, aten.bmm):
            seconds = flop_registry[operator](*arguments, out_val=outputs[0]) / PRODUCT_FLOPS
            self.forward_product_ms += is_forward * seconds * 1e3
        elif "flash_attention" in name or "varlen_attn" in name:
            seconds = self._attention_flops(name, arguments) / ATTENTION_FLOPS
            self.forward_attention_ms += is_forward * seconds * 1e3
        self.arithmetic_ms += seconds * 1e3
        self._add(name, _traffic(operator, inputs, outputs), seconds)

    def _attention_flops(self, name: str, arguments: tuple[Any, ...]) -> int:
        """Counts two products for each visible pair of a query and a key, and five in the backward pass."""
        is_backward = "backward" in name
        query, key = arguments[1:3] if is_backward else arguments[:2]
        is_causal = next(argument for argument in arguments if isinstance(argument, bool))
        has_prefix_keys = not is_causal or len(key) > len(query)
        pairs = is_causal * self.own_pairs + has_prefix_keys * self.prefix_pairs
        return int((10 if is_backward else 4) * pairs * query.shape[1:].numel())

    def _add(self, name: str, traffic: int, arithmetic_s: float) -> None:
        self.milliseconds[name] += max(traffic / MEMORY_BYTES, arithmetic_s, SHORTEST_KERNEL_S) * 1e3
        self.launches += 1


def _traffic(operator: Any, inputs: list[Tensor], outputs: list[Tensor]) -> int:
    """Counts the bytes that an operator reads and writes."""
    if operator in (aten.copy_, aten.zeros_like, aten.new_zeros):
        return _bytes(inputs[1:] + outputs)
    if operator in (aten.index, aten.index_select, aten.embedding, aten.gather):
        return 2 * _bytes(outputs)
    if operator in (aten.index_add_, aten.scatter_add_):
        return 3 * _bytes(inputs[-1:])
    return _bytes(inputs + outputs)


def _bytes(tensors: Sequence[Tensor]) -> int:
    return sum(tensor.nbytes for tensor in tensors)


def _one_full_pack() -> Update:
    random = np.random.default_rng(0)
    ones = np.ones(REPLY_TOKENS, dtype=np.float32)
    rows: dict[int, Row] = {}
    for group in range(GROUPS):
        prompt = random.integers(1000, size=PROMPT_TOKENS)
        for _ in range(REPLIES):
            ids = np.concatenate([prompt, random.integers(1000, size=REPLY_TOKENS)])
            rows[len(rows)] = Row(Tokens(ids, np.arange(PROMPT_TOKENS, len(ids)), str(group)), ones, -ones, None, None)
    return Update(rows, Denominators(REPLY_TOKENS * len(rows), len(rows)))


@contextmanager
def _without_values() -> Iterator[None]:
    """Lets the trainer start without weights, and without the kernels' proofs, which compare values."""
    replacements = {
        "rl_core.trainer.megatron.fetch_weights": lambda model: model,
        "rl_core.trainer.megatron.WeightMap": Mock(),
        "rl_core.trainer.kernels.choice.failure": lambda *_: None,
        "torch.distributed.all_gather_object": _gather_alone,
        "torch.nn.functional.rms_norm": _rms_norm,
    }
    with ExitStack() as stack:
        for target, replacement in replacements.items():
            stack.enter_context(patch(target, replacement))
        yield


def _gather_alone(gathered: list[Any], own: Any, **_: Any) -> None:
    """Replaces the collective that would send `own` through a meta tensor."""
    gathered[:] = [own]


def _rms_norm(values: Tensor, shape: Sequence[int], weight: Tensor, eps: float) -> Tensor:
    """Has the traffic of CUDA's RMSNorm, which is one kernel each way. On meta tensors, torch would decompose it."""
    return torch.native_layer_norm(values, shape, weight, None, eps)[0]


if __name__ == "__main__":
    print(json.dumps(measure_pack(), indent=1))
