"""What a run with LoRA exports and evaluates."""

import pyarrow.parquet as pq
import pytest
import torch
from peft import AutoPeftModel, AutoPeftModelForCausalLM, PeftModel

from rl_core.model.files import TensorFolder
from rl_core.model.tiny import tiny_model
from tests.builders import hf_logprobs
from tests.random_models import hf_model, random_model
from tests.running import SHORT, reward

pytestmark = pytest.mark.slow

LORA = (*SHORT, "grpo.num_prompts_per_step=2", "policy.megatron_cfg.peft={enabled: true, dim: 4}")
LEARNING = (*LORA, reward("varied_if_odd"), "grpo.num_prompts_per_step=4")
TEXT = list(range(40, 60))


@pytest.mark.parametrize(("architecture", "loader"), [("qwen2", AutoPeftModelForCausalLM), ("qwen3_5", AutoPeftModel)])
def test_peft_loads_an_exported_adapter_with_its_base_by_itself(trained, cli, tmp_path, architecture, loader):
    base = random_model(architecture)
    run = trained("smoke", *LEARNING, f"policy.model_name={base}", "policy.megatron_cfg.optimizer.lr=1e-2")
    assert cli("export", run.path, "adapter", "--adapter").status == cli("export", run.path, "merged").status == 0
    models = loader.from_pretrained(tmp_path / "adapter", dtype=torch.float32), hf_model("merged"), hf_model(base)
    loaded, merged, before = (hf_logprobs(model, TEXT, range(1, len(TEXT))) for model in models)
    torch.testing.assert_close(loaded, merged, rtol=0, atol=1e-4)
    assert (loaded - before).abs().max() > 1e-2


def test_eval_has_the_adapters_logprobs_although_bfloat16_would_round_its_change_away(trained, winnow):
    run = trained("smoke", *LEARNING, "policy.megatron_cfg.optimizer.lr=1e-5", "policy.precision=bfloat16")
    sampling = "policy={precision: auto, generation: {val_temperature: 1.0}}", "grpo.max_val_samples=8"
    result = winnow("eval", "smoke", *sampling, "--model", run.path, "--json").json
    replies = pq.read_table(result["replies"]).to_pylist()

    def logprobs(model):
        ids = [(reply["token_ids"], reply["turns"][0]["start"]) for reply in replies]
        return torch.cat([hf_logprobs(model, tokens, range(start, len(tokens))) for tokens, start in ids])

    base = hf_model(tiny_model(), dtype=torch.bfloat16).float()
    before = logprobs(base)
    adapted = logprobs(PeftModel.from_pretrained(base, run.final_adapter))
    sampled = torch.tensor([logprob for reply in replies for logprob in reply["generation_logprobs"]])
    assert (sampled - adapted).norm() < 0.1 * (adapted - before).norm()


def test_an_excluded_layer_and_excluded_experts_are_not_in_the_adapter(trained):
    run = trained("smoke-moe", *LORA, "policy.megatron_cfg.peft.exclude_modules=['*.layers.0.*', '*experts*']")
    modules = {name.rsplit(".", 3)[0] for name in TensorFolder(run.final_adapter)}
    assert modules == {"base_model.model.model.layers.1.self_attn"}
