"""Checkpoints as they are published, and a family's state on its way from one layout to another."""

import json
import shutil
from contextlib import closing

import pytest
import torch
from safetensors.torch import save_file

from rl_core import BadInput
from rl_core.model.files import TensorFolder
from rl_core.model.source import describe_model
from rl_core.trainer.megatron import MegatronTrainer
from rl_core.trainer.state.stored import StoredWeights
from rl_core.trainer.state.weights import WeightMap
from tests.builders import NO_KL, local_trainer, recipe, trainer_spec
from tests.random_models import hf_model, random_model
from tests.trainer.families import case_for
from tests.trainer.rank_pool import run_on_ranks

MEGATRON = "policy.megatron_cfg"
ADAM = f"{MEGATRON}.optimizer={{lr: 1.0e-3, adam_eps: 1.0e-3, use_distributed_optimizer: true}}"
RESHARDED = {
    "qwen3_5_moe": "tensor_model_parallel_size",
    "nemotron_h": "tensor_model_parallel_size",
    "gpt_oss": "tensor_model_parallel_size",
    "gemma4": "tensor_model_parallel_size",
    "gemma4:experts": "expert_model_parallel_size",
    "deepseek_v3": "expert_model_parallel_size",
    "granitemoe": "pipeline_model_parallel_size",
}


def changed_copy(architecture, folder, tensors=None, **settings):
    copy = shutil.copytree(random_model(architecture), folder / "model")
    if tensors:
        save_file(tensors, copy / "model.safetensors", {"format": "pt"})
    (copy / "config.json").write_text(json.dumps(json.loads((copy / "config.json").read_text()) | settings))
    return copy


def as_published(architecture):
    """Tensors in bfloat16 but for a few vectors, with stacked experts in Qwen3.5, and a multi-token layer.

    Gemma 4 has no such layer. Its checkpoints hold unused matrices for the layers that share keys.
    """
    folder = random_model(architecture)
    tensors = hf_model(folder).state_dict() if architecture == "qwen3_5_moe" else dict(TensorFolder(folder))
    kept = ("A_log", "linear_attn.norm.weight", "e_score_correction_bias")
    tensors = {name: tensor if name.endswith(kept) else tensor.bfloat16() for name, tensor in tensors.items()}
    unused = {
        "deepseek_v3": "model.layers.3.mlp.gate.weight",
        "glm4_moe_lite": "model.layers.3.mlp.gate.weight",
        "gemma4": "model.language_model.layers.4.self_attn.k_proj.weight",
    }
    return tensors | {unused.get(architecture, "mtp.layers.0.mlp.gate.weight"): torch.randn(8, 64).bfloat16()}


@pytest.mark.parametrize("architecture", ["qwen3_5_moe", "nemotron_h:latent", "deepseek_v3", "glm4_moe_lite", "gemma4"])
def test_an_export_gives_back_every_tensor_in_its_own_type_and_form(architecture, tmp_path):
    tensors = as_published(architecture)
    assert any(name.endswith("experts.gate_up_proj") for name in tensors) == (architecture == "qwen3_5_moe")
    config = recipe(NO_KL, "policy.precision=bfloat16", model=changed_copy(architecture, tmp_path, tensors))
    with local_trainer(config) as trainer:
        trainer.publish(tmp_path / "live")
        trainer.publish_untrained(tmp_path / "live")
        trainer.save(tmp_path / "checkpoint")
    with closing(StoredWeights(trainer_spec(config), tmp_path / "checkpoint")) as stored:
        stored.publish(tmp_path / "stored")
        stored.publish_untrained(tmp_path / "stored")
    for name in ("live", "stored"):
        torch.testing.assert_close(dict(TensorFolder(tmp_path / name)), tensors, rtol=0, atol=0)


def test_the_export_of_a_checkpoint_holds_one_weight_at_a_time(tmp_path, monkeypatch):
    def counting(self, *arguments, real=WeightMap.export_one, **options):
        held.append(sum(weight.tensor.untyped_storage().nbytes() > 0 for weight in self.weights))
        return real(self, *arguments, **options)

    held, config = [], recipe(NO_KL, model=random_model("qwen3_moe"))
    with local_trainer(config) as trainer:
        trainer.save(tmp_path / "checkpoint")
    monkeypatch.setattr(WeightMap, "export_one", counting)
    with closing(StoredWeights(trainer_spec(config), tmp_path / "checkpoint")) as stored:
        stored.publish(tmp_path / "stored")
    assert set(held) == {1}


def train_around_a_checkpoint(case, *, torchrun):
    with closing(MegatronTrainer(case.spec, torchrun=torchrun)) as trainer:
        for step in range(2):
            trainer.forward_backward(case.update)
            trainer.step()
            trainer.save(case.folder / f"checkpoint-{step}")
        trainer.publish(case.folder / "weights")


@pytest.mark.slow
def test_a_checkpoint_of_two_ranks_resumes_on_one(tmp_path_factory):
    cases = {
        name: case_for(name, tmp_path_factory.mktemp("case"), ADAM, f"{MEGATRON}.{key}=2")
        for name, key in RESHARDED.items()
    }
    jobs = {name: (train_around_a_checkpoint, case) for name, case in cases.items()}
    results = run_on_ranks(2, jobs, tmp_path_factory.mktemp("ranks"))
    for name, case in cases.items():
        results(name)
        with closing(MegatronTrainer(case_for(name, case.folder, ADAM).spec)) as trainer:
            trainer.load(case.folder / "checkpoint-0")
            trainer.forward_backward(case.update)
            trainer.step()
            trainer.publish(case.folder / "resumed")
        resumed, unbroken = (dict(TensorFolder(case.folder / kind)) for kind in ("resumed", "weights"))
        torch.testing.assert_close(resumed, unbroken, rtol=0, atol=1e-6)


@pytest.mark.parametrize(
    ("architecture", "entry", "value"),
    [
        ("glm4_moe_lite", "mlp_layer_types", ["dense", "dense", "sparse"]),
        ("glm4_moe_lite", "first_k_dense_replace", 2),
        ("gemma4_text", "use_bidirectional_attention", "all"),
        ("nemotron_h", "mlp_hidden_act", "silu"),
        ("nemotron_h", "time_step_limit", [0.0, 0.5]),
        ("deepseek_v3", "scoring_func", "softmax"),
        ("deepseek_v3", "rope_interleave", False),
        ("qwen3_moe", "attention_bias", True),
        ("gemma3_text", "final_logit_softcapping", 30.0),
    ],
)
def test_an_option_that_is_not_implemented_is_refused_by_name(architecture, entry, value, tmp_path):
    with pytest.raises(BadInput, match=f"sets {entry}"):
        describe_model(recipe(model=changed_copy(architecture, tmp_path, **{entry: value})).policy)


def test_experts_of_another_width_than_the_config_says_are_refused(tmp_path):
    config = recipe(NO_KL, model=changed_copy("qwen3_moe", tmp_path, moe_intermediate_size=16))
    with pytest.raises(BadInput, match=r"experts\.0\.gate_proj\.weight in .* has another shape than config\.json says"):
        local_trainer(config)
