from pathlib import Path

import torch
from vllm.platforms.cpu import CpuPlatform
from vllm.platforms.interface import CpuArchEnum

KERNELS = Path(__file__).parent.parent / "libvllm-cpu.so"


class TestPlatform(CpuPlatform):
    @classmethod
    def import_kernels(cls):
        # vLLM would pick its AMX attention wherever the processor has it, and the library holds only AVX2.
        torch.cpu._is_amx_tile_supported = lambda: False
        torch.ops.load_library(KERNELS)

    @classmethod
    def get_cpu_architecture(cls):
        """On x86 vLLM's runner needs triton-cpu; for an unknown architecture it uses plain kernels."""
        return CpuArchEnum.OTHER

    @classmethod
    def apply_config_platform_defaults(cls, vllm_config):
        super().apply_config_platform_defaults(vllm_config)
        if vllm_config.parallel_config.worker_cls == "auto":
            vllm_config.parallel_config.worker_cls = "winnow_vllm_cpu.worker.Worker"
        if vllm_config.kernel_config.moe_backend == "triton":  # The worker's experts take that backend's place.
            vllm_config.kernel_config.moe_backend = "auto"
        # vLLM's CPU runner refuses to return routes, and the worker's runner does return them.
        type(vllm_config)._get_standalone_cpu_model_runner_unsupported_features = lambda config: []
