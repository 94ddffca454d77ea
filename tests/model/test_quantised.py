"""Quantised checkpoints load for training, and FP8 generation refuses what cannot work."""

import pytest
import torch
from safetensors.torch import load_file

from rl_core import BadInput
from rl_core.model.checkpoint import fetch_weights
from rl_core.model.files import TensorFolder
from rl_core.model.source import describe_model, read_settings
from rl_core.run.plan import plan_run
from tests.builders import FP8, local_trainer, recipe
from tests.model.folders import copy_of_model, edit_json, edit_weights
from tests.random_models import blocky_model, random_model
from tests.trainer.gradients import published

E2M1 = [0, 0.5, 1, 1.5, 2, 3, 4, 6]


def in_fp8(tensors, expected, block=24):
    """No side of a tiny model is a multiple of the block, so the last blocks are short, as in DeepSeek-V3."""
    for name in [name for name in tensors if name.endswith("proj.weight") and "visual" not in name]:
        rows, columns = tensors[name].shape
        scales = torch.rand(-(-rows // block), -(-columns // block)) / 100 + 0.01
        factors = torch.kron(scales, torch.ones(block, block))[:rows, :columns]
        tensors[name] = (tensors[name] / factors).to(torch.float8_e4m3fn)
        tensors[f"{name}_scale_inv"] = scales
        expected[name] = (tensors[name].float() * factors).bfloat16().float()


def in_fp8_with_one_scale(tensors, expected):
    for name in [name for name in tensors if name.endswith("proj.weight")]:
        tensors[name] = (tensors[name] * 64).to(torch.float8_e4m3fn)
        tensors[f"{name}_scale"] = torch.tensor(1 / 64)
        tensors[name.replace(".weight", ".input_scale")] = torch.tensor(1.0)
        expected[name] = tensors[name].float() / 64


def in_mxfp4(tensors, expected):
    """Two entries share a byte, with the first in its low half, and 32 share a power of two."""
    for name in [name for name in tensors if ".experts." in name and name.endswith("_proj")]:
        experts, inputs, outputs = tensors.pop(name).shape
        codes = torch.randint(16, (experts, outputs, inputs // 32, 32))
        exponents = torch.randint(-7, -3, codes.shape[:-1])
        tensors[f"{name}_blocks"] = (codes[..., 0::2] + 16 * codes[..., 1::2]).to(torch.uint8)
        tensors[f"{name}_scales"] = (exponents + 127).to(torch.uint8)
        values = torch.tensor(E2M1)[codes % 8] * (1 - 2 * (codes // 8)) * 2.0 ** exponents[..., None]
        expected[name] = values.flatten(2).mT


@pytest.mark.parametrize(
    ("architecture", "quantise", "settings"),
    [
        ("deepseek_v3", in_fp8, {"quant_method": "fp8", "weight_block_size": [24, 24]}),
        ("qwen3_5", in_fp8, {"quant_method": "fp8", "weight_block_size": [24, 24]}),
        ("llama", in_fp8_with_one_scale, {"quant_method": "fp8", "activation_scheme": "static"}),
        ("gpt_oss", in_mxfp4, {"quant_method": "mxfp4"}),
    ],
)
def test_the_trainer_holds_a_quantised_checkpoints_values(tmp_path, architecture, quantise, settings):
    folder = copy_of_model(tmp_path, architecture)
    expected = load_file(folder / "model.safetensors")
    edit_weights(folder, lambda tensors: quantise(tensors, expected))
    edit_json(folder / "config.json", quantization_config=settings)
    with local_trainer(recipe(model=folder)) as trainer:
        trainer.publish_untrained(tmp_path)
        weights = published(trainer) | dict(TensorFolder(tmp_path))
        assert "quantization_config" not in read_settings(trainer.model.folder / "config.json")
    torch.testing.assert_close(weights, expected, rtol=0, atol=0)


def test_an_fp8_tensor_without_its_scale_is_refused(tmp_path):
    folder = copy_of_model(tmp_path)
    edit_weights(folder, lambda tensors: in_fp8(tensors, {}))
    edit_weights(folder, lambda tensors: tensors.pop("model.layers.1.mlp.up_proj.weight_scale_inv"))
    edit_json(folder / "config.json", quantization_config={"quant_method": "fp8", "weight_block_size": [24, 24]})
    with pytest.raises(BadInput, match=r"layers\.1\.mlp\.up_proj\.weight has no scale"):
        fetch_weights(describe_model(recipe(model=folder).policy))


@pytest.mark.parametrize(
    ("architecture", "override", "message"),
    [
        ("qwen3", "loss_fn.use_importance_sampling_correction=false", "use_importance_sampling_correction"),
        ("qwen3", "policy.precision=float32", "bfloat16"),
        ("qwen3", "policy.generation.backend=auto", "embedded transformers generator"),
        ("qwen3", "policy.generation.vllm_cfg.tensor_parallel_size=4", "4 GPUs would cut the blocks"),
        ("gpt_oss", "grpo.seed=1", "does not load gpt_oss"),
        (None, "grpo.seed=1", "none of the model's matrices"),
    ],
)
def test_fp8_generation_is_refused_with_the_cause(architecture, override, message):
    model = blocky_model(architecture) if architecture else random_model()
    with pytest.raises(BadInput, match=message):
        plan_run(recipe(*FP8, "policy.generation.backend=vllm", override, model=model))


def test_check_gives_the_size_of_an_fp8_sync(tmp_path):
    config = recipe(*FP8, "policy.generation.backend=vllm", model=blocky_model("qwen3_moe"))
    with local_trainer(config) as trainer:
        trainer.publish_for_vllm(tmp_path)
    sent = sum(tensor.nbytes for tensor in TensorFolder(tmp_path).values())
    assert plan_run(config).estimate.weight_sync_gib * 2**30 == pytest.approx(sent, rel=0.01)
