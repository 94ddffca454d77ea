"""Compares a fast path with its plain twin on a small input: the outputs, and the gradient of every input.

The fast path computes in the model's dtype, and the plain one in float32 on the same numbers. No proof uses a
collective, so one that fails on a single rank cannot leave the others waiting.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor
from torch.nn.functional import pad, rms_norm, silu

from rl_core.trainer.attention import attend_padded
from rl_core.trainer.kernels.upload import upload
from rl_core.trainer.layers.mixture import GROUPED_ALIGNMENT, expert_products
from rl_core.trainer.layers.norm import normalise
from rl_core.trainer.layers.recurrent import convolve
from rl_core.trainer.layout import PackLayout
from rl_core.trainer.logprobs import token_logprobs
from rl_core.trainer.pack import Segment
from rl_core.trainer.rows import Moves, sum_rows
from rl_core.trainer.scan import scan

TOLERANCES = {torch.float32: 1e-4, torch.bfloat16: 2e-2}
"""The largest relative error of a result, by the dtype in which the fast path returns it."""

_EXPERT_ROWS = np.array([0, 1, 131, 0, 18, 0])
"""It has experts with no rows, first and last among them, and counts that are no multiple of a tile."""

type Kernel = Callable[..., Any]


class Differs(Exception):
    """A fast path's result is not that of its plain twin."""


@dataclass(frozen=True)
class ScanShape:
    key_size: int
    value_size: int
    has_delta_rule: bool
    heads: int = 2
    """flash-linear-attention tunes its kernels for each number of heads, and so does that during the proof."""
    taps: int = 4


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
    hidden_size: int = 64
    experts_per_token: int = 2
    has_plain_residual: bool = True
    """Each layer adds its output to the residual stream as it is."""
    recomputes_each_layer_apart: bool = False
    """No addition is followed by a norm within what is recomputed."""
    has_centred_norms: bool = False
    has_windows: bool = False
    has_sinks: bool = False
    has_float32_logits: bool = False
    logit_cap: float | None = None


class Alone:
    """A tensor-parallel group of one rank."""

    def size(self) -> int:
        return 1

    def rank(self) -> int:
        return 0


def plain_swiglu(joined: Tensor, weights: Tensor | None = None) -> Tensor:
    gate, up = joined.chunk(2, dim=-1)
    return silu(gate) * up if weights is None else silu(gate) * up * weights


def plain_add_and_normalise(
    update: Tensor, residual: Tensor, weight: Tensor, epsilon: float, centred: bool
) -> tuple[Tensor, Tensor]:
    total = update + residual
    return normalise(total, weight, epsilon, centred), total


def plain_rope(
    joined: Tensor, query_weight: Tensor | None, key_weight: Tensor | None, epsilon: float, layout: PackLayout
) -> tuple[Tensor, Tensor, Tensor]:
    """Does what Megatron's `SelfAttention` and `PackedAttention` do between the projection and attention."""

    def rotate(heads: Tensor, weight: Tensor | None) -> Tensor:
        return layout.rotate(heads if weight is None else rms_norm(heads, weight.shape, weight, epsilon))

    query, key, value = (part.flatten(1, 2) for part in joined.split([joined.shape[2] - 2, 1, 1], dim=2))
    return rotate(query, query_weight), rotate(key, key_weight), value


def prove_logprobs(fused: Kernel, shape: Shape) -> None:
    """The logprobs must agree closely. So unless the logits are float32, whole numbers keep them exact in bfloat16."""
    random = np.random.default_rng(0)
    vocabulary = 2**14 + 37  # This is more than one slice, and ends inside a tile.
    edges = [0, 2047, 2048, 2**14 - 1, 2**14, vocabulary - 1]
    targets = upload(np.array([*edges, *random.integers(vocabulary, size=5)]), shape.device)
    inputs: list[NDArray[Any]] = [
        random.integers(-1, 2, (len(targets), 64)),
        random.integers(-1, 2, (vocabulary, 64)) / 4,
    ]
    if shape.has_float32_logits:
        inputs = [values * random.uniform(0.5, 1.5, values.shape) for values in inputs]

    def call(kernel: Kernel, *tensors: Tensor) -> Any:
        return kernel(*tensors, targets, 0.7, Alone(), float32_logits=shape.has_float32_logits, cap=shape.logit_cap)

    compare(call, fused, token_logprobs, inputs, shape)


def prove_swiglu(fused: Kernel, shape: Shape) -> None:
    random = np.random.default_rng(0)
    compare(_call, fused, plain_swiglu, [2 * random.normal(size=(7, 1, 2 * shape.mlp_width))], shape)
    if shape.expert_shape:
        inputs = [2 * random.normal(size=(7, 2 * shape.expert_shape[0])), random.uniform(size=(7, 1))]
        compare(_call, fused, plain_swiglu, inputs, shape)


def prove_norm(fused: Kernel, shape: Shape) -> None:
    random = np.random.default_rng(0)
    inputs = [*random.normal(size=(2, 37, 1, shape.hidden_size)), random.normal(1, 0.3, shape.hidden_size)]

    def call(kernel: Kernel, *tensors: Tensor) -> Any:
        return kernel(*tensors, 0.5, shape.has_centred_norms)  # A small epsilon could be left out unseen.

    compare(call, fused, plain_add_and_normalise, inputs, shape)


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
    _compare_attention(fused, shape, window=None, has_sinks=False)


def prove_windows(fused: Kernel, shape: Shape) -> None:
    """The window is so short that one key more or less shows, and some prefixes are shorter still."""
    if shape.has_windows:
        _compare_attention(fused, shape, window=5, has_sinks=shape.has_sinks)
    if shape.has_sinks:
        _compare_attention(fused, shape, window=None, has_sinks=True)


def prove_all_attention(fused: Kernel, shape: Shape) -> None:
    prove_attention(fused, shape)
    prove_windows(fused, shape)


def _compare_attention(fused: Kernel, shape: Shape, *, window: int | None, has_sinks: bool) -> None:
    random = np.random.default_rng(0)
    head_counts = (shape.groups * shape.queries_per_group, shape.groups, shape.groups)
    inputs = [random.normal(size=(_TREE[-1].own.stop, heads, shape.head_size)) for heads in head_counts]
    if has_sinks:
        inputs.append(random.normal(2, 1, head_counts[0]))

    def call(kernel: Kernel, query: Tensor, key: Tensor, value: Tensor, sinks: Tensor | None = None) -> Any:
        return kernel(query, key, value, _tree_layout(query), window, sinks)

    compare(call, fused, attend_padded, inputs, shape)


def prove_weight_gradients(fused: Kernel, shape: Shape) -> None:
    """The sum is float32, so it must agree closely."""
    random = np.random.default_rng(0)
    sizes = [(37, shape.hidden_size), (37, shape.head_size), (shape.head_size, shape.hidden_size)]
    inputs, upstream, earlier = (_tensor(random.normal(size=size), shape) for size in sizes)
    total = earlier.to(torch.float32, copy=True)
    fused(inputs, upstream, total)
    _check("sum", total, earlier.float() + upstream.float().T @ inputs.float())


def prove_experts(fused: Kernel, shape: Shape) -> None:
    """Multiplies by an expert's matrix, and by one as thin as those that add the biases."""
    assert shape.expert_shape
    counts = upload(_EXPERT_ROWS, shape.device)
    for matrix in (shape.expert_shape, (shape.expert_shape[1], GROUPED_ALIGNMENT)):
        compare(partial(_multiply, counts), fused, expert_products, _expert_inputs(matrix), shape)


def prove_expert_gradients(fused: Kernel, shape: Shape) -> None:
    """Gives the matrices a float32 sum that is not empty. Matrices without one must get their gradient as ever."""
    assert shape.expert_shape
    prove_experts(fused, shape)
    call = partial(_multiply, upload(_EXPERT_ROWS, shape.device))
    tensors = [_tensor(values, shape) for values in _expert_inputs(shape.expert_shape)]
    expected = _results(call, expert_products, [tensor.float() for tensor in tensors], shape)
    total = torch.ones_like(tensors[1], dtype=torch.float32)

    def accumulating(rows: Tensor, matrices: Any, counts: Tensor) -> Any:
        matrices.main_grad = total
        return fused(rows, matrices, counts)

    actual = _results(call, accumulating, tensors, shape) | {"gradient of input 2": total - 1}
    for name, wanted in expected.items():
        _check(name, actual[name], wanted)


def _expert_inputs(matrix: tuple[int, int]) -> list[NDArray[Any]]:
    random = np.random.default_rng(0)
    return [random.normal(size=(_EXPERT_ROWS.sum(), matrix[1])), random.normal(size=(len(_EXPERT_ROWS), *matrix))]


def _multiply(counts: Tensor, kernel: Kernel, rows: Tensor, matrices: Tensor) -> Any:
    """Puts NaN into the spare row and into its gradient, from where it must not spread."""
    with_spare = pad(rows, (0, 0, 0, 1), value=torch.nan)
    products = kernel(with_spare, matrices, counts)
    products.register_hook(lambda grad: pad(grad[:-1], (0, 0, 0, 1), value=torch.nan))
    return products[:-1]


def prove_rows(fused: Kernel, shape: Shape) -> None:
    random = np.random.default_rng(0)
    choices = Moves.sorting(upload(random.integers(6, size=37 * shape.experts_per_token), shape.device))

    def call(kernel: Kernel, rows: Tensor) -> Any:
        return choices.grouped(shape.experts_per_token, kernel).collect(rows)

    compare(call, fused, sum_rows, [random.normal(size=(len(choices.sources), shape.hidden_size))], shape)


def prove_convolution(fused: Kernel, shape: Shape) -> None:
    """Delta layers have no bias, and Mamba layers have one."""
    assert shape.scan
    random = np.random.default_rng(0)
    channels = 144  # This is more than one tile.
    inputs = [random.normal(size=(_TREE[-1].own.stop, channels)), random.normal(size=(channels, 1, shape.scan.taps))]
    if not shape.scan.has_delta_rule:
        inputs.append(random.normal(size=channels))

    def call(kernel: Kernel, rows: Tensor, taps: Tensor, bias: Tensor | None = None) -> Any:
        return kernel(rows, taps, bias, _tree_layout(rows))

    compare(call, fused, convolve, inputs, shape)


def prove_scan(fused: Kernel, shape: Shape) -> None:
    """The states decay slowly, so that much of a prompt's gradient comes through them from its replies."""
    sizes = shape.scan
    assert sizes
    random = np.random.default_rng(0)
    by_head = (_TREE[-1].own.stop, sizes.heads)
    query, key = random.normal(size=(2, *by_head, sizes.key_size))
    query, key = (heads / np.linalg.norm(heads, axis=-1, keepdims=True) for heads in (query, key))
    inputs = [query, key, random.normal(size=(*by_head, sizes.value_size)), random.uniform(-0.1, 0, by_head)]
    if sizes.has_delta_rule:
        inputs.append(random.uniform(0, 1, by_head))

    def call(kernel: Kernel, query: Tensor, key: Tensor, value: Tensor, decay: Tensor, beta: Any = None) -> Any:
        return kernel(query, key, value, decay.float(), beta, _tree_layout(query))

    compare(call, fused, scan, inputs, shape)


def _tree() -> list[Segment]:
    """Has a tree of three levels, one of two, a lone sequence, and lengths on both sides of a kernel's block."""
    segments: list[Segment] = []
    tokens = 0
    for prompt, replies in ((131, (1, 140, 9, 3, 20)), (6, ()), (2, (17, 5))):
        parent = Segment(range(tokens, tokens + prompt))
        segments.append(parent)
        tokens += prompt
        for reply in replies:
            segments.append(Segment(range(tokens, tokens + reply), parent))
            tokens += reply
    return [*segments, Segment(range(tokens, tokens + 4), segments[2])]


_TREE = _tree()


def _tree_layout(by_token: Tensor) -> PackLayout:
    unused_angles = by_token.new_zeros(len(by_token), 2)
    return PackLayout(_TREE, unused_angles, unused_angles)


def _call(kernel: Kernel, *tensors: Tensor) -> Any:
    return kernel(*tensors)


def compare(call: Kernel, fused: Kernel, plain: Kernel, inputs: Sequence[NDArray[Any]], shape: Shape) -> None:
    """Raises `Differs` unless `call(fused, *inputs)` and `call(plain, *inputs)` agree, gradients included."""
    tensors = [_tensor(values, shape) for values in inputs]
    actual = _results(call, fused, tensors, shape)
    expected = _results(call, plain, [tensor.float() for tensor in tensors], shape)
    for name, wanted in expected.items():
        _check(name, actual[name], wanted)


def _check(name: str, actual: Tensor, wanted: Tensor) -> None:
    if actual.shape != wanted.shape:
        raise Differs(f"its {name} has the shape {list(actual.shape)}, and not {list(wanted.shape)}")
    error = relative_error(actual, wanted)
    tolerance = TOLERANCES[actual.dtype]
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
