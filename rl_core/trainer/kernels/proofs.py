"""Compares a fast path with its plain twin on a small input: the outputs, and the gradient of every input.

The fast path computes in the model's dtype, and the plain one in float32 on the same numbers. No proof uses a
collective, so one that fails on a single rank cannot leave the others waiting.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor
from torch.nn.functional import rms_norm, silu

from rl_core.trainer.attention import attend_padded
from rl_core.trainer.kernels.upload import upload
from rl_core.trainer.layers.mixture import expert_products
from rl_core.trainer.layout import PackLayout
from rl_core.trainer.logprobs import token_logprobs
from rl_core.trainer.pack import Segment
from rl_core.trainer.scan import Sequences, scan

TOLERANCES = {torch.float32: 1e-4, torch.bfloat16: 2e-2}
"""The largest relative error of a result, by the dtype in which the fast path returns it."""

type Kernel = Callable[..., Any]


class Differs(Exception):
    """A fast path's result is not that of its plain twin."""


@dataclass(frozen=True)
class ScanShape:
    key_size: int
    value_size: int
    has_delta_rule: bool


@dataclass(frozen=True)
class Shape:
    """The sizes with which one rank calls the kernels."""

    groups: int
    """The number of key heads."""
    queries_per_group: int
    head_size: int
    mlp_width: int
    has_head_norms: bool
    dtype: torch.dtype
    device: torch.device
    has_plain_heads: bool = True
    """Each head is rotated whole, and has no gate, no centred norm and no trade between ranks."""
    has_swiglu: bool = True
    expert_shape: tuple[int, int] | None = None
    """The rows and columns of an expert's matrix, if the model has experts."""
    scan: ScanShape | None = None


class Alone:
    """A tensor-parallel group of one rank."""

    def size(self) -> int:
        return 1

    def rank(self) -> int:
        return 0


def plain_swiglu(joined: Tensor) -> Tensor:
    gate, up = joined.chunk(2, dim=-1)
    return silu(gate) * up


def plain_rope(
    joined: Tensor, query_weight: Tensor | None, key_weight: Tensor | None, epsilon: float, layout: PackLayout
) -> tuple[Tensor, Tensor, Tensor]:
    """Does what Megatron's `SelfAttention` and `PackedAttention` do between the projection and attention."""

    def rotate(heads: Tensor, weight: Tensor | None) -> Tensor:
        return layout.rotate(heads if weight is None else rms_norm(heads, weight.shape, weight, epsilon))

    query, key, value = (part.flatten(1, 2) for part in joined.split([joined.shape[2] - 2, 1, 1], dim=2))
    return rotate(query, query_weight), rotate(key, key_weight), value


def prove_logprobs(fused: Kernel, shape: Shape) -> None:
    """Uses small whole numbers, so that the logits are exact in bfloat16 and the logprobs must agree closely."""
    random = np.random.default_rng(0)
    vocabulary = 2**14 + 37  # This is more than one slice, and ends inside a tile.
    edges = [0, 2047, 2048, 2**14 - 1, 2**14, vocabulary - 1]
    targets = upload(np.array([*edges, *random.integers(vocabulary, size=5)]), shape.device)
    inputs = [random.integers(-1, 2, (len(targets), 64)), random.integers(-1, 2, (vocabulary, 64)) / 4]
    compare(lambda kernel, *tensors: kernel(*tensors, targets, 0.7, Alone()), fused, token_logprobs, inputs, shape)


def prove_swiglu(fused: Kernel, shape: Shape) -> None:
    joined = 2 * np.random.default_rng(0).normal(size=(7, 1, 2 * shape.mlp_width))
    compare(lambda kernel, tensor: kernel(tensor), fused, plain_swiglu, [joined], shape)


def prove_rope(fused: Kernel, shape: Shape) -> None:
    random = np.random.default_rng(0)
    tokens = 37
    angles = np.tile(random.uniform(0, 2 * np.pi, (tokens, shape.head_size // 2)), 2)
    cos, sin = (_tensor(values, shape) for values in (np.cos(angles), np.sin(angles)))
    inputs = [random.normal(size=(tokens, shape.groups, shape.queries_per_group + 2, shape.head_size))]
    if shape.has_head_norms:
        inputs += list(random.normal(1, 0.3, (2, shape.head_size)))

    def call(kernel: Kernel, joined: Tensor, *weights: Tensor) -> Any:
        layout = PackLayout([Segment(range(tokens))], cos.to(joined.dtype), sin.to(joined.dtype))
        return kernel(joined, *(weights or (None, None)), 0.1, layout)  # A small epsilon could be left out unseen.

    compare(call, fused, plain_rope, inputs, shape)


def prove_attention(fused: Kernel, shape: Shape) -> None:
    """Uses a tree of three levels, one of two, a lone sequence, and lengths on both sides of a kernel's block."""
    segments: list[Segment] = []
    tokens = 0
    for prompt, replies in ((131, (1, 140, 9, 3, 20)), (6, ()), (2, (17, 5))):
        parent = Segment(range(tokens, tokens + prompt))
        segments.append(parent)
        tokens += prompt
        for reply in replies:
            segments.append(Segment(range(tokens, tokens + reply), parent))
            tokens += reply
    segments.append(Segment(range(tokens, tokens + 4), segments[2]))
    tokens += 4
    random = np.random.default_rng(0)
    head_counts = (shape.groups * shape.queries_per_group, shape.groups, shape.groups)
    inputs = [random.normal(size=(tokens, heads, shape.head_size)) for heads in head_counts]

    def call(kernel: Kernel, query: Tensor, key: Tensor, value: Tensor) -> Any:
        unused_angles = query.new_zeros(tokens, shape.head_size)
        return kernel(query, key, value, PackLayout(segments, unused_angles, unused_angles))

    compare(call, fused, attend_padded, inputs, shape)


def prove_experts(fused: Kernel, shape: Shape) -> None:
    """Has experts with no rows, first and last among them, and counts that are no multiple of a tile."""
    assert shape.expert_shape
    random = np.random.default_rng(0)
    counts = np.array([0, 1, 131, 0, 18, 0])
    inputs = [random.normal(size=(counts.sum(), shape.expert_shape[1])), random.normal(size=(6, *shape.expert_shape))]
    compare(
        lambda kernel, *tensors: kernel(*tensors, upload(counts, shape.device)), fused, expert_products, inputs, shape
    )


def prove_scan(fused: Kernel, shape: Shape) -> None:
    """Starts from given states, whose gradient a shared prompt depends on, with lengths on both sides of a chunk."""
    sizes = shape.scan
    assert sizes
    random = np.random.default_rng(0)
    rows = Sequences([70, 1, 9], shape.device)
    by_head = (rows.offsets[-1], 2)
    query, key = random.normal(size=(2, *by_head, sizes.key_size)) / np.sqrt(sizes.key_size)
    inputs = [query, key, random.normal(size=(*by_head, sizes.value_size)), random.uniform(-0.1, 0, by_head)]
    inputs.append(random.normal(size=(len(rows.lengths), 2, sizes.key_size, sizes.value_size)))
    if sizes.has_delta_rule:
        inputs.append(random.uniform(0, 1, by_head))

    def call(
        kernel: Kernel, query: Tensor, key: Tensor, value: Tensor, decay: Tensor, state: Tensor, beta: Any = None
    ) -> Any:
        output, last_state = kernel(query, key, value, decay.float(), beta, state.float(), rows)
        return output, last_state.to(output.dtype)

    compare(call, fused, scan, inputs, shape)


def compare(call: Kernel, fused: Kernel, plain: Kernel, inputs: Sequence[NDArray[Any]], shape: Shape) -> None:
    """Raises `Differs` unless `call(fused, *inputs)` and `call(plain, *inputs)` agree, gradients included."""
    tensors = [_tensor(values, shape) for values in inputs]
    actual = _results(call, fused, tensors, shape)
    expected = _results(call, plain, [tensor.float() for tensor in tensors], shape)
    for name, wanted in expected.items():
        if actual[name].shape != wanted.shape:
            raise Differs(f"its {name} has the shape {list(actual[name].shape)}, and not {list(wanted.shape)}")
        error = relative_error(actual[name], wanted)
        tolerance = TOLERANCES[actual[name].dtype]
        if not error <= tolerance:
            raise Differs(f"its {name} differs from the plain path's by {error:.2g}, and the limit is {tolerance:g}")


def relative_error(actual: Tensor, expected: Tensor) -> float:
    """Returns the larger of the errors in the L2 and the maximum norm. The second shows a few wrong entries."""
    difference = actual.float() - expected
    errors = [difference.norm() / expected.norm(), difference.abs().max() / expected.abs().max()]
    return float(torch.stack(errors).max())


@torch.enable_grad()
def _results(call: Kernel, kernel: Kernel, tensors: Sequence[Tensor], shape: Shape) -> dict[str, Tensor]:
    leaves = [tensor.clone().requires_grad_() for tensor in tensors]
    returned = call(kernel, *leaves)
    outputs = [returned] if isinstance(returned, Tensor) else list(returned)
    random = np.random.default_rng(1)
    upstreams = [_tensor(random.normal(size=output.shape), shape).to(output.dtype) for output in outputs]
    torch.autograd.backward(outputs, upstreams)
    results = {f"output {number}": output.detach() for number, output in enumerate(outputs, 1)}
    for number, leaf in enumerate(leaves, 1):
        results[f"gradient of input {number}"] = torch.zeros_like(leaf) if leaf.grad is None else leaf.grad
    return results


def _tensor(values: NDArray[Any], shape: Shape) -> Tensor:
    return upload(values.astype(np.float32), shape.device).to(shape.dtype)
