"""Runs the real trainer on meta tensors of the full size, and lists the kernels that a GPU would run."""

import tempfile
from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, closing, contextmanager
from copy import deepcopy
from dataclasses import dataclass
from typing import Any
from unittest.mock import patch

import numpy as np
import torch
from torch import Tensor
from transformers import AutoConfig

from benchmarks.gpu_plan.rates import Kernel
from rl_core.algorithm.updates import Denominators, Row, Tokens, Update
from rl_core.config.algorithm import Loss
from rl_core.config.policy import Policy
from rl_core.trainer.forward import PackForward
from rl_core.trainer.megatron import MegatronTrainer
from rl_core.trainer.model import build_network
from rl_core.trainer.pack import Pack
from rl_core.trainer.protocol import TrainerSpec
from tests.pretend_gpu.device import Gpu, pretend_gpu

OPERATIONS = {
    "logprobs_forward": 15,
    "logprobs_backward": 17,
    "rope_forward": 9,
    "rope_backward": 16,
    "swiglu_forward": 12,
    "swiglu_backward": 16,
    "merge_attention": 5,
    "gather_and_sum": 1,
    "convolution_forward": 25,
    "convolution_backward": 40,
    "convolution_transposed": 8,
    "quack::forward": 5,
    "quack::backward": 10,
    "fla::forward": 0,
    "fla::backward": 0,
}
"""Each kernel's operations for an entry of its largest tensor. An exponential or a division counts as 8."""
PYTHON_LAUNCHES = {"flash4::backward": 2, "fla::forward": 5, "fla::backward": 8}
"""The host's cost of these calls, counted in Triton launches. It is assumed. Every other call counts as one."""

aten = torch.ops.aten


@dataclass(frozen=True)
class Work:
    """One step of one model."""

    shape: dict[str, Any]
    """The arguments of `AutoConfig.for_model`."""
    groups: Sequence[tuple[int, Sequence[int]]]
    """The length of each prompt, and those of its replies."""
    pack_tokens: int
    without: Sequence[str] = ()
    """The fast paths that are left out."""

    @property
    def tokens(self) -> int:
        """Counts a prompt once for each of its replies."""
        return sum(prompt + reply for prompt, replies in self.groups for reply in replies)

    def update(self) -> Update:
        random = np.random.default_rng(0)
        vocabulary = self.shape["vocab_size"]
        rows: dict[int, Row] = {}
        for group, (prompt_length, replies) in enumerate(self.groups):
            prompt = random.integers(vocabulary, size=prompt_length)
            for length in replies:
                ids = np.concatenate([prompt, random.integers(vocabulary, size=length)])
                ones = np.ones(length, dtype=np.float32)
                tokens = Tokens(ids, np.arange(prompt_length, len(ids)), str(group))
                rows[len(rows)] = Row(tokens, ones, -ones, None, None)
        return Update(rows, Denominators(sum(sum(replies) for _, replies in self.groups), len(rows)))


class Trace:
    """The kernels of a step: the forward and backward passes, and then the optimizer's."""

    def __init__(self) -> None:
        self.stretches: list[list[Kernel]] = [[]]
        """The host waits for the GPU after each."""
        self.packs: list[Pack] = []
        self.training: list[Kernel] = []
        self.forward_arithmetic_s: Counter[str] = Counter()
        """By kind of kernel."""
        self.syncs: Counter[str] = Counter()
        self.paths: dict[str, str] = {}
        self.peak_bytes = 0

    @property
    def kernels(self) -> list[Kernel]:
        return [kernel for stretch in self.stretches for kernel in stretch]

    def add(self, kernel: Kernel, gpu: Gpu) -> None:
        if gpu.syncs != self.syncs:
            self.syncs = gpu.syncs.copy()
            self.stretches.append([])
        self.stretches[-1].append(kernel)
        if torch._C._current_autograd_node() is None:
            self.forward_arithmetic_s[kernel.kind] += kernel.arithmetic_s


def trace_step(work: Work) -> Trace:
    """Every fast path that serves the model is in use, except for those in `work.without`."""
    trace = Trace()

    def record(*call: Any) -> None:
        if kernel := _describe(*call, trace.packs):
            trace.add(kernel, gpu)

    def run_pack(forward: Any, network: Any, pack: Pack, run: Any = PackForward.__call__, **options: Any) -> Any:
        trace.packs.append(pack)
        return run(forward, network, pack, **options)

    with (
        _spec(work) as spec,
        _without_values(work.without),
        pretend_gpu("meta", has_fla=True) as gpu,
        closing(MegatronTrainer(spec)) as trainer,
    ):
        trainer.step()  # Adam makes its state in the first step.
        gpu.syncs.clear()
        gpu.peak = gpu.live
        gpu.on_kernel = record
        with patch.object(PackForward, "__call__", run_pack):
            trainer.forward_backward(work.update())
        trace.training = trace.kernels
        trainer.step()
        gpu.on_kernel = lambda *_: None
        trace.syncs = gpu.syncs.copy()
        trace.paths = trainer.info().kernels
        trace.peak_bytes = gpu.peak
    return trace


def _describe(
    kernel: Any, arguments: tuple[Any, ...], inputs: list[Tensor], outputs: list[Tensor], packs: list[Pack]
) -> Kernel | None:
    """Returns None for an operator that launches nothing."""
    if not isinstance(kernel, torch._ops.OpOverload):
        return _describe_launch(kernel, arguments, inputs + outputs, packs)
    operator = kernel.overloadpacket
    name = operator.__name__
    if kernel.is_view or "empty" in name or operator is aten._unsafe_view or kernel.namespace == "c10d":
        return None
    traffic = _traffic(operator, inputs, outputs)
    if operator in (aten.mm, aten.addmm, aten.bmm, aten.baddbmm_):
        left, right = arguments[:2] if operator in (aten.mm, aten.bmm) else arguments[1:3]
        kind = "float32 product" if left.dtype == torch.float32 else "product"
        return Kernel(name, traffic, 2 * left.numel() * right.shape[-1], kind)
    if operator is aten._grouped_mm:
        return Kernel(name, traffic, 2 * inputs[0].numel() * inputs[1].shape[-1], "grouped product")
    if "flash_attention" in name:
        return Kernel(name, traffic, _attention_flops(name, arguments, packs[-1]), "flash attention 2")
    if operator in (aten.index_add, aten.index_add_):
        return Kernel(name, traffic, atomic_bytes=inputs[-1].nbytes)
    return Kernel(name, traffic)


def _describe_launch(kernel: Any, arguments: tuple[Any, ...], tensors: list[Tensor], packs: list[Pack]) -> Kernel:
    """Describes a Triton kernel, or the stand-in for a library's kernels that has this name."""
    name = kernel if isinstance(kernel, str) else kernel.fn.__name__
    if not isinstance(kernel, str) and kernel.fn.__module__.endswith("fused_swiglu_triton"):
        name = "swiglu_forward" if "fwd" in name else "swiglu_backward"
        tensors = list({id(tensor): tensor for tensor in tensors}.values())  # It repeats one in the place of None.
    if name.startswith("flash4"):
        kind, flops = "flash attention 4", _attention_flops(name, arguments, packs[-1])
    elif name == "add_expert_gradients":
        kind, flops = "accumulating grouped product", 2 * tensors[0].numel() * tensors[1].shape[1]
    else:
        kind = "fused scan" if name.startswith("fla::") else "elementwise"
        flops = OPERATIONS[name] * max(tensor.numel() for tensor in tensors)
    return Kernel(name, _bytes(tensors), flops, kind, python_launches=PYTHON_LAUNCHES.get(name, 1))


def _attention_flops(name: str, arguments: tuple[Any, ...], pack: Pack) -> int:
    """Counts two products for each visible pair of a query and a key, and five in the backward pass.

    It knows no sliding window.
    """
    is_causal = next(argument for argument in arguments if isinstance(argument, bool))
    if is_causal:
        pairs = sum(len(part.own) * (len(part.own) + 1) // 2 for part in pack.segments)
    else:
        pairs = sum(len(part.own) * part.prefix_length for part in pack.segments)
    return (10 if "backward" in name else 4) * pairs * arguments[0].shape[1:].numel()


def _traffic(operator: Any, inputs: list[Tensor], outputs: list[Tensor]) -> int:
    """Counts the bytes that an operator reads and writes."""
    if operator in (aten.copy_, aten.zeros_like, aten.new_zeros, aten.zero_, aten.fill_):
        return _bytes(inputs[1:] + outputs)
    if operator in (aten.index, aten.index_select, aten.embedding, aten.gather):
        return 2 * _bytes(outputs)
    if operator in (aten.index_add, aten.index_add_, aten.scatter_add_):
        return 3 * _bytes(inputs[-1:])
    if operator is aten.addmm:  # With `out`, its result is among the inputs too.
        return _bytes(inputs[:3] + outputs)
    if operator is aten._fused_adamw_:  # It writes the weights and both moments, and only reads the gradient.
        return _bytes(inputs) * 7 // 4
    if operator is aten.native_layer_norm_backward:  # A second kernel reads both again, for the weight's gradient.
        return _bytes(inputs[:2] + inputs + outputs)
    return _bytes(inputs + outputs)


def _bytes(tensors: Sequence[Tensor]) -> int:
    return sum(tensor.nbytes for tensor in tensors)


@contextmanager
def _spec(work: Work) -> Iterator[TrainerSpec]:
    with tempfile.TemporaryDirectory() as folder:
        AutoConfig.for_model(**deepcopy(work.shape)).save_pretrained(folder)
        packing = {"train_mb_tokens": work.pack_tokens}
        policy = Policy.model_validate({"model_name": folder, "precision": "bfloat16", "sequence_packing": packing})
        yield TrainerSpec(policy=policy, loss=Loss(reference_policy_kl_penalty=0.0), total_updates=10)


@contextmanager
def _without_values(left_out: Sequence[str]) -> Iterator[None]:
    """Lets the trainer start without weights, and without the kernels' proofs, which compare values."""
    replacements = {
        "rl_core.trainer.megatron.fetch_weights": lambda model: model,
        "rl_core.trainer.megatron.build_network": _build_on_meta,
        "rl_core.trainer.state.weights.TensorFolder": lambda folder: {},
        "rl_core.trainer.state.weights.WeightMap.load": lambda self: None,
        "rl_core.trainer.kernels.choice.failure": lambda name, _: "it is left out" if name in left_out else None,
        "rl_core.trainer.kernels.choice.find_spec": lambda _: True,
        "torch.distributed.all_gather_object": _gather_alone,
        "torch.nn.functional.rms_norm": _rms_norm,
    }
    with ExitStack() as stack:
        for target, replacement in replacements.items():
            stack.enter_context(patch(target, replacement))
        yield


def _build_on_meta(*arguments: Any) -> Any:
    """Moving a parameter from the host to a meta tensor would replace it, and lose what Megatron has noted on it."""
    with torch.device("meta"):
        return build_network(*arguments)


def _gather_alone(gathered: list[Any], own: Any, **_: Any) -> None:
    """Replaces the collective that would send `own` through a meta tensor."""
    gathered[:] = [own]


def _rms_norm(values: Tensor, shape: Sequence[int], weight: Tensor | None, eps: float) -> Tensor:
    """Has the traffic of CUDA's RMSNorm. On meta tensors, torch would decompose it."""
    return torch.native_layer_norm(values, shape, weight, None, eps)[0]
