"""Carried groups on the real vLLM, where the engines share their processors."""

from dataclasses import replace

import numpy as np
import pytest

from rl_core.run import starting
from rl_core.store.ledger import samples_of
from tests.builders import smoke
from tests.generator.vllm.real_vllm import ON_CPU, attached, vllm_server
from tests.random_models import random_model
from tests.running import reward

pytestmark = [pytest.mark.vllm, pytest.mark.verify]

SETTINGS = (
    "grpo={num_prompts_per_step: 2, num_generations_per_prompt: 2, max_num_steps: 5}",
    "grpo={carry_over_groups: 4, carry_over_max_age: 2}",
    "loss_fn.use_importance_sampling_correction=true",
    f"policy.generation={{max_new_tokens: 400, stop_token_ids: {list(range(60, 63))}, weight_transport: ipc}}",
    "policy.megatron_cfg.optimizer.lr=0.005",
    "checkpointing={enabled: true, save_period: 2}",  # A save wakes the server without a sync.
    "guards.max_logprob_error=null",
    reward("by_length"),
)


@pytest.fixture(scope="module")
def served(tmp_path_factory):
    model = f"policy.model_name={random_model('qwen3')}"
    with vllm_server(smoke(*ON_CPU, model), tmp_path_factory.mktemp("vllm")) as url:
        yield model, *attached(url)


@pytest.mark.parametrize("takes_turns", [True, False])
def test_a_carried_reply_goes_on_under_the_new_weights(train, served, monkeypatch, takes_turns):
    def on_shared_gpus(recipe, plan, *others, real=starting.open_engines):
        layout = replace(plan.layout, shares_gpus=True, takes_turns=takes_turns)
        return real(recipe, replace(plan, layout=layout), *others)

    monkeypatch.setattr(starting, "open_engines", on_shared_gpus)
    run = train(*served, *SETTINGS)
    series = run.journal.series()
    assert not any(series["train/generator/repeated_requests"].values())
    assert list(series["train/samples/trained"].values()) == [4] * 5

    across_a_sync = 0
    for step in run.ledger.steps():
        table = run.ledger.table(step)
        for sample, age in zip(samples_of(table), table["age"].to_pylist(), strict=True):
            agrees = np.abs(sample.generation_logprobs - sample.policy_logprobs) < 1e-3
            assert age <= 2 and (age or agrees.all())
            across_a_sync += bool(not agrees[0] and sample.length > 8 and agrees[-8:].all())
    assert across_a_sync or not takes_turns  # A server that stays awake may finish its replies during training.
