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
