"""FP8 generation, beside vLLM's own quantiser and on a real server."""

import pytest
import torch

from rl_core.model.files import TensorFolder
from rl_core.model.fp8 import SCALE_SUFFIX
from tests.builders import FP8, local_trainer, recipe
from tests.generator.vllm.real_vllm import ON_CPU
from tests.random_models import blocky_model, random_model
from tests.trainer.gradients import published

pytestmark = pytest.mark.vllm


@pytest.mark.parametrize("architecture", ["qwen3", "qwen3_moe"])
def test_the_weights_as_sent_equal_those_of_vllms_quantiser(architecture, tmp_path):
    from vllm.utils.deep_gemm import per_block_cast_to_fp8

    with local_trainer(recipe(*FP8, model=blocky_model(architecture))) as trainer:
        plain = published(trainer)
        trainer.publish_for_vllm(tmp_path)
    sent = dict(TensorFolder(tmp_path))
    for name, tensor in plain.items():
        if "_proj." in name:
            with torch.compiler.set_stance("force_eager"):
                entries, scales = per_block_cast_to_fp8(tensor, [128, 128], use_ue8m0=False)
            assert torch.equal(sent.pop(name).view(torch.uint8), entries.view(torch.uint8))
            assert torch.equal(sent.pop(name + SCALE_SUFFIX), scales)
        else:
            assert torch.equal(sent.pop(name), tensor)
    assert not sent


@pytest.mark.verify
def test_a_mixture_trains_on_a_server_that_holds_fp8(train):
    # The CPU build has no attention for heads of 128, so four of 32 fill a block. Its dense layer stays in bfloat16.
    model = random_model("qwen3_moe", hidden_size=128, num_key_value_heads=4, moe_intermediate_size=128)
    no_restarts = "policy.generation.vllm_cfg.max_restarts=0"
    run = train(*ON_CPU, *FP8, no_restarts, f"policy.model_name={model}", "policy.router_replay.enabled=true")
    errors = run.journal.series()["train/token_mult_prob_error"]
    assert len(errors) == 2 and all(1.01 < error < 1.3 for error in errors.values())
    assert {tensor.dtype for tensor in TensorFolder(run.final).values()} == {torch.bfloat16}
