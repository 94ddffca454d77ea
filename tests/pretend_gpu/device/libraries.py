"""Stands in for the libraries whose kernels need a real GPU, with plain arithmetic behind their signatures.

`test_libraries.py` compares the signatures with the installed libraries'.
"""

import sys
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from functools import partial
from importlib.machinery import ModuleSpec
from importlib.util import module_from_spec
from inspect import Parameter, Signature
from itertools import pairwise
from types import ModuleType
from typing import Any

import torch
from torch import Tensor

from . import flash
from .state import Gpu, bare_torch, on_gpu, require_memory, storage_of, tensors_in

FLASH4 = "vllm.vllm_flash_attn.cute.interface"
QUACK = "quack.rmsnorm"
DELTA_RULE = "fla.ops.gated_delta_rule"
SIMPLE_GLA = "fla.ops.simple_gla"
PARAMETERS = {
    (FLASH4, "_flash_attn_fwd"): """q k v qv cu_seqlens_q cu_seqlens_k seqused_q seqused_k max_seqlen_q max_seqlen_k
        min_seqlen_k page_table softmax_scale causal dynamic_causal softcap window_size_left window_size_right
        learnable_sink tile_mn mma_pv_is_rs intra_wg_overlap num_splits pack_gqa _arch score_mod mask_mod
        block_sparse_tensors return_lse out lse aux_tensors aux_tensor_leading_dims aux_scalars q_descale k_descale
        v_descale gather_kv_indices gather_kv_valid_length output_scale compile_only fp8_kv_dequant scheduler_metadata
        seqlen_k_per_split disable_scheduler_metadata gather_bwd_recompute_p""",
    (FLASH4, "_flash_attn_bwd"): """q k v out dout lse softmax_scale causal softcap window_size_left window_size_right
        m_block_size n_block_size num_threads pack_gqa num_stages_Q num_stages_dO SdP_swapAB dKV_swapAB dQ_swapAB
        AtomLayoutMSdP AtomLayoutNdKV AtomLayoutMdQ V_in_regs cu_seqlens_q cu_seqlens_k seqused_q seqused_k
        max_seqlen_q max_seqlen_k deterministic dq dk dv score_mod score_mod_bwd mask_mod aux_tensors aux_scalars
        block_sparse_tensors dlse learnable_sink""",
    (QUACK, "rmsnorm"): "x weight bias residual out_dtype residual_dtype eps prenorm weight_offset",
    (DELTA_RULE, "chunk_gated_delta_rule"): """q k v g beta scale initial_state output_final_state
        use_qk_l2norm_in_kernel use_beta_sigmoid_in_kernel allow_neg_eigval state_v_first cu_seqlens cu_seqlens_cpu
        chunk_indices cp_context return_intermediate_states disable_recompute use_graph max_num_seqs""",
    (SIMPLE_GLA, "chunk_simple_gla"): """q k v g g_gamma scale initial_state output_final_state state_v_first
        cu_seqlens cu_seqlens_cpu""",
}
"""Each function's positional parameters. A stand-in raises `TypeError` for those that it does not implement."""


def kernel_libraries(gpu: Gpu, *, has_fla: bool) -> AbstractContextManager[None]:
    """Without `has_fla`, flash-linear-attention is absent, also where it is installed."""
    functions = {
        "_flash_attn_fwd": _flash4_forward,
        "_flash_attn_bwd": _flash4_backward,
        "rmsnorm": _rmsnorm,
        "chunk_gated_delta_rule": _scan,
        "chunk_simple_gla": _scan,
    }
    modules: dict[str, Any] = {name: _module(name) for name, _ in PARAMETERS} | {"fla": None}
    for (module, name), parameters in PARAMETERS.items():
        setattr(modules[module], name, _with_parameters(partial(functions[name], gpu), parameters.split()))
    if has_fla:
        modules["fla"] = _module("fla")
        modules["fla"].__version__ = "0.6.2"
    else:
        del modules[DELTA_RULE], modules[SIMPLE_GLA]
    return _imported(modules)


def _module(name: str) -> ModuleType:
    return module_from_spec(ModuleSpec(name, None))


@contextmanager
def _imported(modules: dict[str, Any]) -> Iterator[None]:
    """Unlike `patch.dict`, it keeps the modules that are imported meanwhile."""
    earlier = {name: sys.modules[name] for name in modules if name in sys.modules}
    sys.modules.update(modules)
    try:
        yield
    finally:
        for name in modules:
            del sys.modules[name]
        sys.modules.update(earlier)


def _with_parameters(function: Callable[..., Any], names: list[str]) -> Callable[..., Any]:
    signature = Signature([Parameter(name, Parameter.POSITIONAL_OR_KEYWORD) for name in names])
    return lambda *arguments, **options: function(**signature.bind_partial(*arguments, **options).arguments)


def _run(gpu: Gpu, name: str, compute: Callable[..., Any], arguments: tuple[Any, ...], like: list[Tensor]) -> Any:
    """Runs `compute` as one kernel. Its results have the shapes and dtypes of `like`."""
    inputs = tensors_in(arguments)
    assert all(map(on_gpu, inputs)), "inputs must be on CUDA device"
    require_memory(inputs, name)
    with bare_torch():
        outputs = [torch.empty(tensor.shape, dtype=tensor.dtype, device=gpu.backing) for tensor in like]
        if gpu.backing.type != "meta":
            for output, values in zip(outputs, compute(*arguments), strict=True):
                output.copy_(values.detach())
    for output in outputs:
        gpu.hold(storage_of(output))
    gpu.kernels[name] += 1
    gpu.on_kernel(name, arguments, inputs, outputs)
    return tuple(outputs)


def _float32(*shape: int) -> Tensor:
    with bare_torch():
        return torch.empty(shape, dtype=torch.float32, device="meta")


def _flash4_forward(
    gpu, q, k, v, cu_seqlens_q, cu_seqlens_k, max_seqlen_q, max_seqlen_k, causal, window_size_left, return_lse
):
    def compute(*arguments):
        output, log_sum_exp, *_ = flash.forward(*arguments, False, window_size_left=window_size_left)
        return output, log_sum_exp.masked_fill(log_sum_exp == torch.inf, -torch.inf)  # Its mark for no keys differs.

    arguments = (q, k, v, cu_seqlens_q, cu_seqlens_k, max_seqlen_q, max_seqlen_k, 0.0, causal)
    output, log_sum_exp = _run(gpu, "flash4::forward", compute, arguments, [q, _float32(q.shape[1], len(q))])
    return output, log_sum_exp if return_lse else None, None, None, None


def _flash4_backward(
    gpu, q, k, v, out, dout, lse, cu_seqlens_q, cu_seqlens_k, max_seqlen_q, max_seqlen_k, causal, window_size_left
):
    arguments = (dout, q, k, v, out, lse, cu_seqlens_q, cu_seqlens_k, max_seqlen_q, max_seqlen_k, 0.0, causal)
    return _run(
        gpu, "flash4::backward", partial(flash.backward, window_size_left=window_size_left), arguments, [q, k, v]
    )


class _Norm(torch.autograd.Function):
    """Like QuACK's, it keeps the sum, and returns one tensor as the gradient of both terms."""

    @staticmethod
    def forward(context, gpu, normalise, x, residual, weight):
        def compute(x, residual, weight):
            total = x.float() + residual
            return normalise(total, weight), total

        output, total = _run(gpu, "quack::forward", compute, (x, residual, weight), [x, residual])
        context.save_for_backward(total, weight)
        context.parts = (gpu, normalise)
        return output, total

    @staticmethod
    def backward(context, *upstreams):
        gpu, normalise = context.parts
        saved = context.saved_tensors

        def compute(total, weight, *upstreams):
            return _gradients(lambda total, weight: (normalise(total, weight), total), (total, weight), upstreams)

        total_grad, weight_grad = _run(gpu, "quack::backward", compute, (*saved, *upstreams), saved)
        return None, None, total_grad, total_grad, weight_grad


def _rmsnorm(gpu, x, weight, residual, eps, prenorm, weight_offset):
    def normalise(total, weight):
        return total * (total.square().mean(-1, keepdim=True) + eps).rsqrt() * (weight.float() + weight_offset)

    output, total = _Norm.apply(gpu, normalise, x, residual, weight)
    return (output, total) if prenorm else output


@torch.enable_grad()
def _gradients(function, inputs, upstreams):
    leaves = [None if tensor is None else tensor.detach().float().requires_grad_() for tensor in inputs]
    outputs = function(*leaves)
    return torch.autograd.grad(outputs, tensors_in(leaves), [upstream.float() for upstream in upstreams])


class _Scan(torch.autograd.Function):
    @staticmethod
    def forward(context, gpu, offsets, *inputs):
        context.save_for_backward(*inputs)
        context.parts = (gpu, partial(_scan_token_by_token, offsets))
        _, key, value, *_ = inputs
        last_states = _float32(len(offsets) - 1, *key.shape[2:], value.shape[-1])
        return _run(gpu, "fla::forward", context.parts[1], inputs, [value, last_states])

    @staticmethod
    def backward(context, *upstreams):
        gpu, scan = context.parts
        inputs = context.saved_tensors
        grads = iter(_run(gpu, "fla::backward", partial(_gradients, scan), (inputs, upstreams), tensors_in(inputs)))
        return None, None, *(None if tensor is None else next(grads) for tensor in inputs)


def _scan(gpu, q, k, v, g, scale, initial_state, output_final_state, cu_seqlens, cu_seqlens_cpu, beta=None):
    assert len(q) == 1, "The batch size is expected to be 1 when using `cu_seqlens`."
    assert on_gpu(cu_seqlens) and not on_gpu(cu_seqlens_cpu)
    assert initial_state is None or initial_state.dtype == torch.float32
    assert scale == 1
    output, last_states = _Scan.apply(gpu, cu_seqlens_cpu.tolist(), q, k, v, g, beta, initial_state)
    return output, last_states if output_final_state else None


def _scan_token_by_token(offsets, query, key, value, decay, beta, first_states):
    query, key, value = (heads[0, ..., None].float() for heads in (query, key, value))
    outputs = []
    last_states = []
    for number, (start, stop) in enumerate(pairwise(offsets)):
        state = key.new_zeros(*key.shape[1:3], value.shape[2]) if first_states is None else first_states[number]
        for token in range(start, stop):
            state = state * decay[0, token, :, None, None].exp()
            written = value[token].mT
            if beta is not None:
                written = beta[0, token, :, None, None] * (written - key[token].mT @ state)
            state = state + key[token] * written
            outputs.append((query[token] * state).sum(1))
        last_states.append(state)
    return torch.stack(outputs)[None], torch.stack(last_states)
