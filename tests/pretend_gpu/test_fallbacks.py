"""Which fast paths a GPU gets, and what takes the place of one that is missing or wrong."""

import sys
from contextlib import closing
from dataclasses import replace
from functools import partial
from types import SimpleNamespace
from unittest.mock import patch

import pytest
import torch
import triton

from rl_core.errors import RunFailed
from rl_core.trainer.kernels import choice, gradients, launcher
from rl_core.trainer.kernels.proofs import ScanShape, Shape
from rl_core.trainer.megatron import MegatronTrainer
from tests.pretend_gpu.cases import bfloat16_limit, case_for, expected_for
from tests.pretend_gpu.device import pretend_gpu
from tests.pretend_gpu.device.libraries import DELTA_RULE, FLASH4, QUACK
from tests.trainer.gradients import distance, published

pytestmark = pytest.mark.pretend_gpu

SHAPE = Shape(1, 2, 8, 8, False, torch.bfloat16, torch.device("cuda", 0), expert_shape=(16, 8), hidden_size=2048)
SHAPE = replace(SHAPE, scan=ScanShape(8, 8, has_delta_rule=True), has_windows=True, has_sinks=True)


@pytest.fixture
def only(monkeypatch):
    """Leaves the trainer only these fast paths, which saves the time of the others' proofs."""
    return lambda *names: monkeypatch.setattr(choice, "FAST_PATHS", {name: choice.FAST_PATHS[name] for name in names})


def plant(module, function, change):
    """Wraps a stand-in's function. The pretend GPU discards it at its end."""
    library = sys.modules[module]
    setattr(library, function, partial(change, getattr(library, function)))


def ignores_the_window(real, *arguments, **options):
    return real(*arguments, **options | {"window_size_left": None})


def sees_one_key_too_many(real, *arguments, window_size_left, **options):
    return real(*arguments, window_size_left=window_size_left and window_size_left + 1, **options)


def scales_its_first_result(real, *arguments, **options):
    first, *others = real(*arguments, **options)
    return 1.1 * first, *others


def ignores_the_offset(real, *arguments, **options):
    return real(*arguments, **options | {"weight_offset": 0.0})


def loses_the_gradient_of_the_first_state(real, initial_state, **options):
    return real(initial_state=None if initial_state is None else initial_state.detach(), **options)


def test_a_wrong_flash_attention_4_falls_back_to_torchs_also_for_windows_and_sinks(tmp_path, only):
    only("attention", "windows", "flash4")
    case = case_for("gpt_oss bfloat16", tmp_path)
    with patch.object(choice, "find_spec", lambda _: True), pretend_gpu() as gpu:
        plant(FLASH4, "_flash_attn_bwd", scales_its_first_result)
        with closing(MegatronTrainer(case.spec)) as trainer:
            gpu.kernels.clear()
            trainer.forward_backward(case.update)
            gradient = published(trainer, gradient=True)
            info = trainer.info()
    assert info.kernels == {"attention": "fused", "windows": "fused", "flash4": "plain"}
    assert "gradient of input 1 differs" in info.kernel_fallbacks["flash4"]
    assert {name for name in gpu.kernels if "attention" in name or "flash" in name} <= {
        "aten::_flash_attention_forward",
        "aten::_flash_attention_backward",
        "triton::merge_attention",
    }
    assert distance(gradient, expected_for("gpt_oss").gradient) < bfloat16_limit("gpt_oss")


@pytest.mark.parametrize(
    ("name", "module", "function", "fault", "reason"),
    [
        ("flash4", FLASH4, "_flash_attn_fwd", scales_its_first_result, "its output 1 differs"),
        ("flash4", FLASH4, "_flash_attn_fwd", sees_one_key_too_many, "its output 1 differs"),
        ("flash4", FLASH4, "_flash_attn_bwd", ignores_the_window, "its gradient of input 1 differs"),
        ("norm", QUACK, "rmsnorm", ignores_the_offset, "its output 1 differs"),
        (
            "scan",
            DELTA_RULE,
            "chunk_gated_delta_rule",
            loses_the_gradient_of_the_first_state,
            "its gradient of input 2",
        ),
    ],
)
def test_a_proof_notices_a_fault_in_a_library(name, module, function, fault, reason):
    shape = replace(SHAPE, has_centred_norms=True)
    with pretend_gpu(has_fla=True):
        assert choice.failure(name, shape) is None
        plant(module, function, fault)
        assert reason in choice.failure(name, shape)


def test_the_proofs_notice_a_product_that_overwrites_the_gradients_sum(monkeypatch):
    def overwrites(inputs, upstream, total, real=gradients.add_weight_gradient):
        real(inputs, upstream, total.zero_())

    def launch(kernel, grid, *tensors, real=launcher.launch, **constants):
        tensors[-1].zero_()
        real(kernel, grid, *tensors, **constants)

    monkeypatch.setattr(gradients, "add_weight_gradient", overwrites)
    monkeypatch.setattr(launcher, "launch", launch)
    with pretend_gpu():
        assert "its sum differs" in choice.failure("weight_gradients", SHAPE)
        assert "its gradient of input 2 differs" in choice.failure("expert_gradients", SHAPE)


@pytest.mark.parametrize(("capability", "is_tried"), [((8, 9), False), ((9, 0), True)])
def test_the_kernels_that_come_with_vllm_are_tried_from_hopper_on(capability, is_tried):
    with (
        patch.object(choice, "find_spec", lambda _: True),
        patch("torch.cuda.get_device_capability", lambda _: capability),
    ):
        names = choice.candidates("auto", SHAPE)
    assert ("flash4" in names, "norm" in names, "attention" in names) == (is_tried, is_tried, True)


def test_a_missing_fla_is_a_fallback_that_names_the_extra(tmp_path, only):
    only("scan")
    spec = case_for("qwen3_5_text bfloat16", tmp_path).spec
    with pretend_gpu():
        with closing(MegatronTrainer(spec)) as trainer:
            assert "extra `vllm`" in trainer.info().kernel_fallbacks["scan"]
        with pytest.raises(RunFailed, match=r"The fused scan .* extra `vllm`"):
            MegatronTrainer(spec.model_copy(update={"policy": spec.policy.model_copy(update={"kernels": "fused"})}))


@pytest.mark.parametrize(
    ("fla", "triton_version", "has_tilelang", "reason"),
    [
        ("0.4.0", "3.8.0", True, "0.6.2 or later"),
        ("0.6.2", "3.6.0", False, "Triton 3.7.1"),
        ("0.6.2", "3.6.0", True, None),
    ],
)
def test_an_unusable_fla_is_found_before_any_of_its_kernels(monkeypatch, fla, triton_version, has_tilelang, reason):
    backends = SimpleNamespace(TileLangBackend=SimpleNamespace(is_available=lambda: has_tilelang))
    monkeypatch.setitem(sys.modules, "fla.backends", backends)
    monkeypatch.setattr(triton, "__version__", triton_version)
    with pretend_gpu(has_fla=True) as gpu:
        sys.modules["fla"].__version__ = fla
        failure = choice.failure("scan", SHAPE)
    assert reason in failure if reason else failure is None
    assert ("fla::forward" in gpu.kernels) == (reason is None)


def test_a_long_proof_reports_the_kernels_that_it_has_compiled(monkeypatch, caplog):
    def compiles_twice(*_):
        for _ in range(2):
            triton.knobs.compilation.listener(src=None, metadata={}, metadata_group={}, times=None, cache_hit=False)

    monkeypatch.setattr(choice, "_PROGRESS_SECONDS", 0)
    monkeypatch.setitem(choice.FAST_PATHS, "scan", replace(choice.FAST_PATHS["scan"], prove=compiles_twice))
    assert choice.failure("scan", SHAPE) is None
    assert "Still tuning the fused scan, with 2 kernels compiled" in caplog.text
    assert triton.knobs.compilation.listener is None
