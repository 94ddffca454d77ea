"""What the layers must not do on a GPU, although a CPU would give the right result all the same."""

import asyncio
from contextlib import closing
from unittest.mock import patch

import pytest
import torch

from benchmarks.gpu_plan.shapes import shape_of
from benchmarks.gpu_plan.trace import Work, trace_step
from rl_core.model.files import TensorFolder
from rl_core.trainer.megatron import MegatronTrainer
from tests.builders import recipe
from tests.pretend_gpu.cases import case_for
from tests.pretend_gpu.device import pretend_gpu
from tests.pretend_gpu.device.functions import Functions
from tests.pretend_gpu.test_generator import generate
from tests.random_models import random_model

pytestmark = pytest.mark.pretend_gpu

GPT_OSS = {"model_type": "gpt_oss", "vocab_size": 256, "num_hidden_layers": 2, "num_local_experts": 4}
GPT_OSS |= {"hidden_size": 64, "intermediate_size": 64, "num_attention_heads": 2, "num_key_value_heads": 1}


def test_the_experts_biases_do_not_sum_their_gradients_atomically_in_bfloat16():
    added = []

    def note(kernel, arguments, inputs, outputs):
        if getattr(kernel, "overloadpacket", None) in (torch.ops.aten.index_add, torch.ops.aten.index_add_):
            added.append((inputs[0].dtype, len(inputs[0])))

    case = case_for("gpt_oss bfloat16 plain", None)
    with pretend_gpu() as gpu, closing(MegatronTrainer(case.spec)) as trainer:
        gpu.on_kernel = note
        trainer.forward_backward(case.update)
        experts = trainer.model.experts.count
    assert (torch.int64, experts) in added  # The routers count so.
    assert (torch.bfloat16, experts) not in added


def test_windows_and_sinks_build_no_dense_mask():
    tokens = 32768
    trace = trace_step(Work(GPT_OSS, [(128, [tokens - 127])], tokens))
    assert trace.peak_bytes < tokens**2 / 2  # A mask would take four times as much.


def test_a_mixture_moves_each_row_once_in_each_direction():
    """Four kernels move rows: to the experts and back, in the forward and in the backward pass."""
    shape = shape_of("Qwen/Qwen3-30B-A3B", 1) | {"vocab_size": 256}
    trace = trace_step(Work(shape, [(1, [4096])], 4096))
    row_bytes = 4096 * shape["num_experts_per_tok"] * shape["hidden_size"] * 2
    moving = [kernel for kernel in trace.training if kernel.kind == "elementwise" and kernel.traffic > row_bytes]
    names = [kernel.name for kernel in moving if kernel.name not in ("zero_", "swiglu_forward", "swiglu_backward")]
    assert names == ["index_select", "gather_and_sum", "index_select", "gather_and_sum"]


def test_the_plain_scan_launches_six_kernels_for_each_further_chunk():
    shape = shape_of("Qwen/Qwen3.5-0.8B", 1) | {"vocab_size": 256}
    short, long = (trace_step(Work(shape, [(1, [64 * chunks])], 4096, without=["scan"])) for chunks in (2, 12))
    assert len(long.training) - len(short.training) == 6 * 10


@pytest.mark.parametrize("engine", ["trainer", "lanes", "cached"])
def test_attention_is_kept_from_cudnn(engine):
    allowed = []

    def note(mode, func, *arguments, real=Functions.__torch_function__, **options):
        if func is torch.nn.functional.scaled_dot_product_attention:
            allowed.append(torch.backends.cuda.cudnn_sdp_enabled())
        return real(mode, func, *arguments, **options)

    case = case_for("qwen3 bfloat16 plain", None)
    folder = random_model("deepseek_v3" if engine == "cached" else "qwen3")
    with patch.object(Functions, "__torch_function__", note), pretend_gpu():
        if engine == "trainer":
            with closing(MegatronTrainer(case.spec)) as trainer:
                trainer.forward_backward(case.update)
        else:
            asyncio.run(generate(recipe(model=folder), TensorFolder(folder).items()))
    assert set(allowed) == {False}
    assert torch.backends.cuda.cudnn_sdp_enabled()
