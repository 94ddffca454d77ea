"""Importing this module lets vLLM's CPU worker run mixtures, hybrids and latent attention, and return routes.

Only kernels are replaced. Loading, routing, the state caches, and the capture and storage of routes are vLLM's own.
"""

from contextlib import suppress

import numpy as np
import torch
import torch.nn.functional as F
from vllm.distributed.aux_output_connector.worker import get_aux_output_connector
from vllm.model_executor.layers.fused_moe.config import FusedMoEConfig
from vllm.model_executor.layers.fused_moe.experts.cpu_moe import CPUUnquantizedExperts
from vllm.v1.attention.backends.mla.cpu_mla import CPUMLABackend
from vllm.v1.worker.cpu import standalone_model_runner
from vllm.v1.worker.cpu_worker import CPUWorker as Worker

from winnow_vllm_cpu.kernels import OPERATORS

__all__ = ["Worker"]

ACTIVATIONS = {
    "silu": lambda inner: F.silu(inner.chunk(2, dim=-1)[0]) * inner.chunk(2, dim=-1)[1],
    "relu2_no_mul": lambda inner: F.relu(inner).square(),
}


def apply_experts(self, output, hidden_states, w1, w2, topk_weights, topk_ids, activation, expert_map, **_):
    """Reads the experts as they were loaded, and skips those of other ranks, as the Triton backend does."""
    local_ids = topk_ids if expert_map is None else expert_map[topk_ids.long()]
    total = torch.zeros_like(hidden_states, dtype=torch.float32)
    for expert in range(len(w1)):
        tokens, choices = torch.where(local_ids == expert)
        inner = ACTIVATIONS[activation.value](F.linear(hidden_states[tokens], w1[expert]))
        total[tokens] += F.linear(inner, w2[expert]) * topk_weights[tokens, choices].unsqueeze(-1)
    output.copy_(total)


def allow_ungated_experts(config, check=FusedMoEConfig.__post_init__):
    with suppress(NotImplementedError):  # Its last statement refuses such experts on a CPU.
        check(config)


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
FusedMoEConfig.__post_init__ = allow_ungated_experts
CPUUnquantizedExperts.apply = apply_experts
CPUUnquantizedExperts.process_weights_after_loading = lambda self, layer: None
CPUUnquantizedExperts._supports_grouped_gemm = classmethod(lambda cls, config: (True, None))
CPUUnquantizedExperts._supports_no_act_and_mul = staticmethod(lambda: True)
CPUUnquantizedExperts._supports_activation = staticmethod(lambda activation: activation.value in ACTIVATIONS)
CPUMLABackend.get_supported_head_sizes = classmethod(lambda cls: [])  # This means any size.
