"""Every launch that the proofs make compiles for an H100, with no GPU."""

import pkgutil
from dataclasses import replace
from importlib import import_module

import pytest
import torch

from rl_core.trainer import kernels
from rl_core.trainer.kernels import launcher, proofs
from rl_core.trainer.kernels.choice import FAST_PATHS

triton = pytest.importorskip("triton")
pytestmark = pytest.mark.slow

CPU = torch.device("cpu")
SHAPES = {
    "qwen3": proofs.Shape(8, 2, 128, 3072, True, torch.bfloat16, CPU, hidden_size=2048, experts_per_token=8),
    "float32 and odd sizes": proofs.Shape(
        1, 7, 24, 100, False, torch.float32, CPU, hidden_size=36, experts_per_token=3, logit_cap=30.0
    ),
}
INLINED = {"_capped"}  # Other kernels call it, and the second shape has a cap, so it is compiled inside them.
WITH_OWN_KERNELS = ["logprobs", "rope", "attention", "rows", "convolution", "expert_gradients"]


def all_kernels():
    modules = [import_module(module.name) for module in pkgutil.walk_packages(kernels.__path__, f"{kernels.__name__}.")]
    members = [member for module in modules for member in vars(module).values()]
    return {member.fn.__name__ for member in members if isinstance(member, triton.JITFunction)}


def compile_for_sm90(kernel, arguments, constants):
    """Specialises the arguments as a launch would."""
    from triton.backends.compiler import GPUTarget
    from triton.compiler import ASTSource, make_backend
    from triton.runtime.jit import create_function_from_signature

    target = GPUTarget("cuda", 90, 32)
    backend = make_backend(target)
    bound = create_function_from_signature(kernel.signature, kernel.params, backend)(*arguments, **constants)
    options, signature, constexprs, attributes = kernel._pack_args(backend, constants, *bound)
    return triton.compile(ASTSource(kernel, signature, constexprs, attributes), target, vars(options))


@pytest.mark.parametrize("shape", SHAPES)
def test_every_kernel_compiles_for_sm90(shape, monkeypatch):
    compiled = {}

    def launch(kernel, grid, *arguments, **constants):
        compiled.setdefault(kernel.fn.__name__, []).append(compile_for_sm90(kernel, arguments, constants))

    monkeypatch.setattr(launcher, "launch", launch)
    sizes = replace(SHAPES[shape], expert_shape=(128, 256), scan=proofs.ScanShape(8, 8, shape == "qwen3"))
    for name in WITH_OWN_KERNELS:
        path = FAST_PATHS[name]
        with pytest.raises(proofs.Differs):  # No kernel has run.
            path.prove(pkgutil.resolve_name(path.function), sizes)
    assert set(compiled) == all_kernels() - INLINED
    for name, variants in compiled.items():
        assert all(variant.asm["cubin"] and ".target sm_90" in variant.asm["ptx"] for variant in variants)
        if shape == "qwen3" and name == "add_expert_gradients":
            assert "wgmma" in variants[0].asm["ptx"] and "cp.async" in variants[0].asm["ptx"]
        elif shape == "qwen3":
            assert "ld.global.v4" in variants[0].asm["ptx"], f"{name} does not load 16 bytes at a time."
