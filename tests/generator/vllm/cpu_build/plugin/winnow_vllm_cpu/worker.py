"""Importing this module lets vLLM's CPU worker run mixtures, hybrids, latent attention and FP8, and return routes.

Only kernels are replaced. Loading, routing, the state caches, and the capture and storage of routes are vLLM's own.
"""

import inspect
from contextlib import suppress

import numpy as np
import torch
import torch.nn.functional as F
from vllm.distributed.aux_output_connector.worker import get_aux_output_connector
from vllm.model_executor.kernels.linear.scaled_mm.cpu import CPUFp8BlockScaledMMKernel
from vllm.model_executor.layers.attention.mla_attention import MLACommonBackend
from vllm.model_executor.layers.fused_moe.config import FusedMoEConfig
from vllm.model_executor.layers.fused_moe.experts import cpu_moe
from vllm.model_executor.layers.fused_moe.experts.cpu_moe import CPUExpertsFp8, CPUUnquantizedExperts
from vllm.model_executor.layers.mamba.ops.cpu import gdn_attention
from vllm.model_executor.layers.rotary_embedding import RotaryEmbedding
from vllm.v1.attention.backends.mla.cpu_mla import CPUMLABackend
from vllm.v1.worker.cpu import standalone_model_runner
from vllm.v1.worker.cpu_worker import CPUWorker as Worker

from winnow_vllm_cpu.kernels import OPERATORS

__all__ = ["Worker"]

ACTIVATIONS = {
    "silu": lambda inner: F.silu(inner.chunk(2, dim=-1)[0]) * inner.chunk(2, dim=-1)[1],
    "gelu_tanh": lambda inner: F.gelu(inner.chunk(2, dim=-1)[0], approximate="tanh") * inner.chunk(2, dim=-1)[1],
    "relu2_no_mul": lambda inner: F.relu(inner).square(),
    "swigluoai": lambda inner: clamped_swiglu(inner[..., 0::2].clamp(max=7), inner[..., 1::2].clamp(-7, 7)),
}


def clamped_swiglu(gate, value):
    return gate * torch.sigmoid(1.702 * gate) * (value + 1)


def apply_experts(self, output, hidden_states, w1, w2, topk_weights, topk_ids, activation, expert_map, **_):
    """Reads the experts as they were loaded, and skips those of other ranks, as the Triton backend does."""
    local_ids = topk_ids if expert_map is None else expert_map[topk_ids.long()]
    total = torch.zeros_like(hidden_states, dtype=torch.float32)
    for expert in range(len(w1)):
        tokens, choices = torch.where(local_ids == expert)
        first_bias, second_bias = (None if bias is None else bias[expert] for bias in (self.w1_bias, self.w2_bias))
        inner = ACTIVATIONS[activation.value](F.linear(hidden_states[tokens], w1[expert], first_bias))
        total[tokens] += F.linear(inner, w2[expert], second_bias) * topk_weights[tokens, choices].unsqueeze(-1)
    output.copy_(total)


def restored(weight, scales):
    return (weight.float() * scales.repeat_interleave(128, -2).repeat_interleave(128, -1)).bfloat16()


def apply_fp8_linear(self, layer, x, bias=None, **_):
    """Activations stay in bfloat16 here. A GPU quantises them too."""
    return F.linear(x, restored(layer.weight, layer.weight_scale_inv), bias)


def apply_fp8_experts(self, output, hidden_states, w1, w2, **options):
    apply_experts(self, output, hidden_states, restored(w1, self.w1_scale), restored(w2, self.w2_scale), **options)


def rotate_any_shape(self, positions, query, key=None, rotate=RotaryEmbedding.forward_cpu):
    """Latent attention passes [tokens, heads, size], which the CPU's kernel misreads as [tokens, heads × size]."""
    return rotate(self, positions, query, key) if query.ndim == 2 else self.forward_native(positions, query, key)


def allow_ungated_experts(config, check=FusedMoEConfig.__post_init__):
    with suppress(NotImplementedError):  # Its last statement refuses such experts on a CPU.
        check(config)


def allow_float32(function):
    """Takes out an assertion that guards bfloat16 kernels, which plain torch replaces here."""
    source = inspect.getsource(function).replace("assert mixed_qkv.dtype == torch.bfloat16", "assert True")
    defined = {}
    exec(source, function.__globals__, defined)
    function.__code__ = defined[function.__name__].__code__


class RunnerWithRoutes(standalone_model_runner.StandaloneCPUModelRunner):
    """Calls vLLM's connector for routed experts at the points where the GPU's runner does."""

    connector = None

    def initialize_kv_cache(self, kv_cache_config, *arguments, **options):
        super().initialize_kv_cache(kv_cache_config, *arguments, **options)
        if self.vllm_config.aux_output_config.enabled:
            self.connector = get_aux_output_connector(self.model, self.vllm_config)
            self.connector.initialize_output_storage(kv_cache_config)

    def update_requests(self, scheduler_output):
        super().update_requests(scheduler_output)
        if self.connector:
            self.connector.begin_step(scheduler_output.aux_output_connector_metadata)

    @torch.inference_mode()
    def sample_tokens(self, grammar_output):
        routes = None
        if self.connector and self.execute_model_state:
            routes = self.connector.prepare_output(self.execute_model_state.input_batch)
        if routes is None:
            return super().sample_tokens(grammar_output)
        routes.token_starts = routes.token_starts.copy()  # Sampling advances the array that this is a view of.
        output = super().sample_tokens(grammar_output)
        sampled = np.array([len(tokens) for tokens in output.sampled_token_ids])
        routes.enqueue_cpu_copy(sampled, np.zeros_like(sampled))
        output.aux_output_connector_output = routes.process_output()
        return output


standalone_model_runner.StandaloneCPUModelRunner = RunnerWithRoutes
torch.cpu._is_avx512_bf16_supported = lambda: False  # Otherwise vLLM picks convolutions that the library lacks.
for operator in OPERATORS:
    setattr(torch.ops._C, operator.__name__, operator)
allow_float32(gdn_attention.cpu_gdn_attention_core)
RotaryEmbedding.forward_cpu = rotate_any_shape
FusedMoEConfig.__post_init__ = allow_ungated_experts
CPUUnquantizedExperts.apply = apply_experts
CPUUnquantizedExperts.process_weights_after_loading = lambda self, layer: None
CPUUnquantizedExperts._supports_grouped_gemm = classmethod(lambda cls, config: (True, None))
for experts in (CPUUnquantizedExperts, CPUExpertsFp8):
    experts._supports_no_act_and_mul = staticmethod(lambda: True)
    experts._supports_activation = staticmethod(lambda activation: activation.value in ACTIVATIONS)
CPUExpertsFp8.apply = apply_fp8_experts
CPUExpertsFp8._supports_current_device = staticmethod(lambda: True)
cpu_moe.prepare_fp8_moe_layer_for_cpu = lambda first, second: (first, second)
CPUFp8BlockScaledMMKernel.is_supported = classmethod(lambda cls, capability=None: (True, None))
del CPUFp8BlockScaledMMKernel.process_weights_after_loading  # This leaves the one that a GPU's kernel has.
CPUFp8BlockScaledMMKernel.apply_weights = apply_fp8_linear
for backend in (CPUMLABackend, MLACommonBackend):
    backend.get_supported_head_sizes = classmethod(lambda cls: [])  # This means any size.
