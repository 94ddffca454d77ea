"""Whole runs of SFT and DPO, from their rows to their weights."""

import pytest
import torch

from tests.generator.pictured import Reference, mark
from tests.running import ledger_text, rows, weights, write_rows
from tests.vision_models import picture, vision_model


@pytest.mark.parametrize(
    "key", [pytest.param("sft", marks=pytest.mark.slow), pytest.param("dpo", marks=pytest.mark.verify)]
)
def test_a_run_that_is_resumed_across_an_epochs_end_equals_an_unbroken_one(train, key):
    settings = ["policy.train_global_batch_size=64", "policy.megatron_cfg.scheduler.lr_decay_iters=4"]
    unbroken = train(*settings, f"{key}.max_num_steps=4", recipe=f"smoke-{key}")
    stopped = train(*settings, f"{key}.max_num_steps=2", recipe=f"smoke-{key}")
    resumed = train(f"{key}.max_num_steps=4", resume=stopped)
    assert ledger_text(resumed) == ledger_text(unbroken)
    assert weights(resumed) == weights(unbroken)
    losses = unbroken.journal.series()["validation/loss"]
    assert losses[4] < losses[0]


@pytest.mark.parametrize(
    "family", [pytest.param("idefics3", marks=pytest.mark.slow), pytest.param("qwen3_vl", marks=pytest.mark.verify)]
)
def test_the_loss_on_rows_with_images_is_that_of_transformers(train, tmp_path, family):
    question = {"role": "user", "content": [{"type": "image"}, {"type": "text", "text": "What is it?"}]}
    items = []
    for seed in range(3):
        picture(seed).save(tmp_path / f"{seed}.png")
        items.append({"messages": [question, {"role": "assistant", "content": "Noise"}], "images": [f"{seed}.png"]})
    data = f"data={{train: {write_rows(tmp_path / 'rows.jsonl', items)}, validation: null, shuffle: false}}"
    model = vision_model(family)
    settings = [f"policy.model_name={model}", "policy.train_global_batch_size=3", "sft.max_num_steps=1"]
    run = train(*settings, data, recipe="smoke-sft")

    reference = Reference(model)
    logprobs = []
    for seed, row in enumerate(rows(run)):
        inputs = reference.inputs(f"{mark(seed)}What is it?")
        (turn,) = row["turns"]
        assert row["token_ids"][: turn["start"]] == inputs["input_ids"][0].tolist()
        reply = torch.tensor([row["token_ids"][turn["start"] :]])
        assert reference.processor.decode(reply[0, :-1]) == "Noise"
        tails = {"input_ids": reply, "attention_mask": torch.ones_like(reply), "mm_token_type_ids": 0 * reply}
        inputs |= {name: torch.cat([inputs[name], tail], 1) for name, tail in tails.items() if name in inputs}
        logits = reference.model(**inputs).logits[0, turn["start"] - 1 : -1].detach()
        logprobs.append(logits.log_softmax(-1).gather(1, reply.T))
        assert row["policy_logprobs"] == pytest.approx(logprobs[-1].flatten().tolist(), abs=1e-4)
    assert not torch.allclose(logprobs[0], logprobs[1], atol=1e-3)
    assert run.journal.series()["train/loss"][1] == pytest.approx(-torch.cat(logprobs).mean().item(), abs=1e-4)
