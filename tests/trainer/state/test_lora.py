"""LoRA against peft on transformers, which loads the adapter that the trainer wrote."""

import json
import zlib
from contextlib import closing
from dataclasses import replace

import numpy as np
import pytest
import torch
from peft import PeftModel, get_peft_model_state_dict
from transformers import AutoModelForCausalLM

from rl_core import BadInput
from rl_core.algorithm.masking import mask_batch
from rl_core.algorithm.updates import Tokens, plan_updates
from rl_core.model.files import TensorFolder
from rl_core.model.source import describe_model
from rl_core.step.updates import train_batch
from rl_core.trainer.megatron import MegatronTrainer
from rl_core.trainer.state.checkpoint_files import StoredCheckpoint
from rl_core.trainer.state.stored import StoredWeights
from tests.builders import hf_logprobs, local_trainer, random_samples, recipe, trainer_spec
from tests.random_models import ARCHITECTURES, hf_model
from tests.running import logged
from tests.trainer.families import SAMPLES, TOLERANCE, Case, family_config, with_stored_names
from tests.trainer.gradients import config_for, plain_backward, published, score
from tests.trainer.rank_pool import run_on_ranks

MEGATRON = "policy.megatron_cfg"
LORA = f"{MEGATRON}.peft={{enabled: true, dim: 4, alpha: 6}}"
TP = f"{MEGATRON}.tensor_model_parallel_size=2"
RECOMPUTE = f"{MEGATRON}.activation_checkpointing=true"
SOME_TARGETS = f"{MEGATRON}.peft.target_modules=[q_proj, v_proj, linear_fc2]"
NOT_LAYER_0 = f"{MEGATRON}.peft.exclude_modules=['*.layers.0.*']"
QUICK = [("qwen2", ()), ("qwen3_moe", (SOME_TARGETS, RECOMPUTE)), ("qwen3_5_moe", ()), ("qwen3_moe", (NOT_LAYER_0,))]
TWO_RANKS = [
    ("qwen2", (TP,)),
    ("qwen3_5_text", (TP, f"{MEGATRON}.sequence_parallel=true")),
    ("deepseek_v3", (TP, f"{MEGATRON}.optimizer.use_distributed_optimizer=true")),
    ("granitemoe", (f"{MEGATRON}.expert_model_parallel_size=2",)),
    ("llama", (f"{MEGATRON}.pipeline_model_parallel_size=2", RECOMPUTE)),
    ("qwen3", (f"{MEGATRON}.pipeline_model_parallel_size=2", NOT_LAYER_0)),
]


def lora_case(architecture, settings, folder):
    config = family_config(architecture, LORA, *settings)
    unscored = [replace(one, policy_logprobs=None) for one in SAMPLES]
    (update,) = plan_updates(mask_batch(unscored, config), len(SAMPLES))
    return Case(trainer_spec(config), update, folder)


def run_case(case, *, torchrun=False):
    with closing(MegatronTrainer(case.spec, torchrun=torchrun)) as trainer:
        for name, entry in trainer.adapters.sharded_state().items():  # At zero, B would hide A's gradient.
            if "lora_B" in name:
                random = torch.Generator().manual_seed(zlib.crc32(f"{name}{entry.global_offset}".encode()))
                entry.data.data.normal_(std=0.05, generator=random)
        trainer.publish_adapters(case.folder / "adapter")
        trainer.publish(case.folder / "merged")
        trainer.save(case.folder / "checkpoint")
        logprobs = trainer.forward_backward(case.update)
        trainer.publish(case.folder / "gradient", gradient=True)
        reference = trainer.score({0: case.update.rows[0].tokens}, reference=True)
        return logprobs, reference, trainer.step()


def check_case(architecture, settings, case, outcomes):
    config = family_config(architecture, LORA, *[setting for setting in settings if "peft" in setting])
    model = hf_model(config.policy.model_name)
    unadapted = hf_logprobs(model, SAMPLES[0].token_ids, SAMPLES[0].positions, 0.7).detach()
    model = PeftModel.from_pretrained(model, case.folder / "adapter", is_trainable=True)
    expected = plain_backward(model, SAMPLES, config)
    assert np.abs(expected.logprobs[0] - unadapted.numpy()).max() > 100 * TOLERANCE
    logprobs, reference = (
        {row: values for outcome in outcomes for row, values in outcome[kind].items()} for kind in (0, 1)
    )
    torch.testing.assert_close(
        [logprobs[row] for row in range(len(SAMPLES))], expected.logprobs, rtol=0, atol=TOLERANCE
    )
    np.testing.assert_allclose(reference[0], unadapted, rtol=0, atol=TOLERANCE)

    wanted = {name.replace(".default", ""): tensor for name, tensor in expected.gradient.items() if tensor is not None}
    gradient = dict(TensorFolder(case.folder / "gradient"))
    assert gradient.keys() == wanted.keys() == get_peft_model_state_dict(model).keys()
    for name, tensor in wanted.items():
        assert (gradient[name] - tensor).abs().max() <= TOLERANCE * tensor.abs().max(), name
    norm = torch.stack([tensor.norm() for tensor in wanted.values()]).norm().item()
    assert outcomes[0][2].grad_norm == pytest.approx(norm, rel=TOLERANCE)

    merged = dict(TensorFolder(case.folder / "merged"))
    by_peft = model.merge_and_unload()
    by_peft = with_stored_names(by_peft, by_peft.state_dict())
    torch.testing.assert_close(merged, {name: by_peft[name] for name in merged}, rtol=0, atol=1e-6)

    with closing(StoredWeights(trainer_spec(config), case.folder / "checkpoint")) as stored:
        stored.publish(case.folder / "stored")
        stored.publish_adapters(case.folder / "stored-adapter")
    torch.testing.assert_close(dict(TensorFolder(case.folder / "stored")), merged, rtol=0, atol=1e-7)
    adapters = [dict(TensorFolder(case.folder / name)) for name in ("stored-adapter", "adapter")]
    torch.testing.assert_close(*adapters, rtol=0, atol=0)


@pytest.mark.parametrize(
    ("architecture", "settings"),
    [*QUICK, *(pytest.param(name, (), marks=pytest.mark.verify) for name in ARCHITECTURES if (name, ()) not in QUICK)],
)
def test_logprobs_gradient_and_merged_weights_equal_pefts(architecture, settings, tmp_path):
    case = lora_case(architecture, settings, tmp_path)
    check_case(architecture, settings, case, [run_case(case)])


@pytest.fixture(scope="module")
def on_two_ranks(tmp_path_factory):
    cases = {key: lora_case(*key, tmp_path_factory.mktemp("case")) for key in TWO_RANKS}
    return cases, run_on_ranks(
        2, {key: (run_case, case) for key, case in cases.items()}, tmp_path_factory.mktemp("ranks")
    )


@pytest.mark.slow
@pytest.mark.parametrize("key", TWO_RANKS, ids=lambda key: key[0])
def test_they_do_on_two_ranks(on_two_ranks, key):
    cases, results = on_two_ranks
    check_case(*key, cases[key], results(key))


def step(trainer, seed, config):
    return train_batch(trainer, *score(trainer, random_samples(seed), config), config).metrics


def test_only_adapters_have_training_state_and_a_resumed_run_equals_an_unbroken_one(tmp_path):
    settings = ("policy.precision=bfloat16", "loss_fn.reference_policy_kl_penalty=0.1", f"{MEGATRON}.optimizer.lr=1e-2")
    config = config_for(LORA, *settings, architecture="granitemoe")
    with local_trainer(config) as trainer:
        sequences = dict(enumerate(map(Tokens.of, random_samples())))
        first_logprobs = trainer.score(sequences)
        step(trainer, 0, config)
        trainer.save(tmp_path)
        assert step(trainer, 1, config)["kl_penalty"] > 0
        unbroken = published(trainer)
        torch.testing.assert_close(trainer.score(sequences, reference=True), first_logprobs, rtol=0, atol=0)
        size = sum(
            parameter.numel() for adapter in trainer.adapters.by_weight.values() for parameter in adapter.parameters()
        )
        assert sum(master.numel() for master in trainer.optimizer.megatron.get_parameters()) == size
        assert not any(hasattr(weight.tensor, "main_grad") for weight in trainer.weights.weights)
        assert trainer.reference is None
    keys = StoredCheckpoint(tmp_path)._metadata.state_dict_metadata
    assert [key for key in keys if ".lora_" not in key] == ["common_state/shard_0_1"]
    with local_trainer(config) as trainer:
        trainer.load(tmp_path)
        step(trainer, 1, config)
        torch.testing.assert_close(published(trainer), unbroken, rtol=0, atol=0)


def test_a_target_that_the_model_lacks_is_refused_with_those_that_it_has():
    with pytest.raises(BadInput, match=r"has no in_proj, q_prj to adapt\. It has down_proj, gate_proj"):
        describe_model(config_for(LORA, f"{MEGATRON}.peft.target_modules=[q_prj, v_proj, in_proj]").policy)


@pytest.mark.slow
def test_a_run_exports_merged_weights_and_an_adapter_that_agree(train, cli, tmp_path):
    run = train(LORA, f"{MEGATRON}.optimizer.lr=1e-2", "checkpointing={enabled: true, save_period: 2}")
    assert all(error < 1.001 for _, error in logged(run, "train/token_mult_prob_error"))
    one = SAMPLES[-1]
    source = run.settings["policy"]["model_name"]
    source = describe_model(config_for(f"policy.model_name={source}").policy).folder
    before = hf_logprobs(hf_model(source), one.token_ids, one.positions)
    for name, which in (("final", ()), ("stored", ("--step", 2))):
        assert cli("export", run.path, tmp_path / name, *which).status == 0
        assert cli("export", run.path, tmp_path / f"{name}-adapter", *which, "--adapter").status == 0
        adapted = PeftModel.from_pretrained(hf_model(source), tmp_path / f"{name}-adapter")
        assert (tmp_path / f"{name}-adapter" / "chat_template.jinja").exists()
        assert "revision" in json.loads((tmp_path / f"{name}-adapter" / "adapter_config.json").read_text())
        merged, apart = (
            hf_logprobs(model, one.token_ids, one.positions) for model in (hf_model(tmp_path / name), adapted)
        )
        torch.testing.assert_close(merged, apart, rtol=0, atol=TOLERANCE)
        assert (merged - before).abs().max() > 100 * TOLERANCE


@pytest.mark.slow
def test_a_change_that_bfloat16_would_round_away_is_merged_in_float32(train, cli, tmp_path):
    small = (f"{MEGATRON}.optimizer.lr=1e-5", "policy.precision=bfloat16", "checkpointing={enabled: true}")
    run = train(LORA, *small)
    assert logged(run, "train/lora/merge_error")[-1][1] > 0.1
    assert cli("export", run.path, tmp_path / "stored", "--step", 2).status == 0
    source = describe_model(config_for(f"policy.model_name={run.settings['policy']['model_name']}").policy).folder
    one = SAMPLES[-1]

    def logprobs(model):
        return hf_logprobs(model, one.token_ids, one.positions)

    before = logprobs(hf_model(source, dtype=torch.bfloat16).float())
    adapted = logprobs(PeftModel.from_pretrained(hf_model(source, dtype=torch.bfloat16).float(), run.final_adapter))
    for folder in (run.final, tmp_path / "stored"):
        merged = AutoModelForCausalLM.from_pretrained(folder)
        assert merged.dtype == torch.float32
        assert (logprobs(merged) - adapted).norm() < 0.1 * (adapted - before).norm()

    # Final weights that were stored rounded give way to their checkpoint.
    config = run.final / "config.json"
    config.write_text(config.read_text().replace("float32", "bfloat16"))
    assert cli("export", run.path, tmp_path / "again").status == 0
    assert AutoModelForCausalLM.from_pretrained(tmp_path / "again").dtype == torch.float32


@pytest.mark.slow
def test_a_plain_run_has_no_adapter(gated_run, cli, tmp_path):
    assert "has no adapter" in cli("export", gated_run.path, tmp_path / "adapter", "--adapter", "--json").json["error"]


@pytest.mark.vllm
@pytest.mark.parametrize("architecture", ["qwen2", "qwen3_5_moe"])
def test_vllms_loader_reads_the_adapter(architecture, tmp_path, monkeypatch):
    from vllm.lora.lora_model import LoRAModel
    from vllm.lora.peft_helper import PEFTHelper

    monkeypatch.setattr("vllm.lora.lora_model.PIN_MEMORY", False)  # Pinning needs a GPU.
    run_case(lora_case(architecture, (), tmp_path))
    tensors = TensorFolder(tmp_path / "adapter")
    folder = str(tmp_path / "adapter")
    modules = {name.removeprefix("base_model.model.").rpartition(".lora_")[0] for name in tensors}
    known = {name.removesuffix(".base_layer").rpartition(".")[2] for name in modules}
    helper = PEFTHelper.from_local_dir(folder, max_position_embeddings=512)
    loaded = LoRAModel.from_local_checkpoint(folder, known, helper, device="cpu", dtype=torch.float32)
    assert loaded.loras.keys() == modules
    for name, lora in loaded.loras.items():
        assert lora.scaling == 6 / 4
        assert torch.equal(lora.lora_b, tensors[f"base_model.model.{name}.lora_B.weight"])


def test_excluded_matrices_get_no_adapter_and_xavier_draws_the_first_matrix_by_both_of_its_sides():
    settings = "policy.megatron_cfg.peft={enabled: true, dim: 64, exclude_modules: ['*_fc*', k_proj]}"
    with local_trainer(recipe(settings, "policy.megatron_cfg.peft.lora_A_init_method=xavier")) as trainer:
        adapters = list(trainer.adapters.by_weight.values())
        assert {name.rpartition(".")[2] for each in adapters for name in each.names.values()} == {
            "q_proj",
            "v_proj",
            "o_proj",
        }
        assert all(
            a.std().item() == pytest.approx((2 / sum(a.shape)) ** 0.5, rel=0.1) for each in adapters for a in each.a
        )
