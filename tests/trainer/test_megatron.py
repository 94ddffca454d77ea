"""One real Megatron rank against plain transformers."""

import math
from dataclasses import replace

import numpy as np
import pytest
import torch
from transformers import AutoModelForCausalLM

from rl_core.algorithm.updates import Tokens
from rl_core.step import schedule
from rl_core.step.updates import train_batch
from rl_core.trainer import attention, logprobs
from tests.builders import NO_KL, hf_logprobs, local_trainer, random_samples, recipe, sample
from tests.trainer.gradients import (
    assert_same,
    by_transformers,
    config_for,
    distance,
    on_one_rank,
    plain_backward,
    published,
    score,
    through,
)

GRANITE = "ibm-granite/granite-3.1-1b-a400m-instruct"
PACKING = "policy.sequence_packing"
OPTIMIZER = "policy.megatron_cfg.optimizer"


def step(trainer, samples, config):
    return train_batch(trainer, *score(trainer, samples, config), config).metrics


def test_logprobs_and_gradient_equal_transformers_over_several_turns():
    config = config_for("policy.generation.temperature=0.7")
    ours, theirs = on_one_rank(random_samples(), config), by_transformers(random_samples(), config)
    torch.testing.assert_close(ours.logprobs, theirs.logprobs, rtol=0, atol=1e-4)
    assert_same(ours, theirs)


@pytest.mark.parametrize(
    ("name", "settings", "tolerance"),
    [
        pytest.param("HuggingFaceTB/SmolLM2-135M-Instruct", [], 1e-4, marks=pytest.mark.slow),
        # New adapters change nothing, and spare the trainer 5 GB of gradient.
        pytest.param(GRANITE, ["policy.megatron_cfg.peft.enabled=true"], 1e-3, marks=pytest.mark.verify),
    ],
)
def test_a_real_models_logprobs_equal_transformers(name, settings, tolerance):
    samples = random_samples(groups=2)
    with local_trainer(recipe(NO_KL, *settings, model=name)) as trainer:
        ours = trainer.score(dict(enumerate(map(Tokens.of, samples))))
    model = AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32).requires_grad_(False)
    errors = [ours[row] - hf_logprobs(model, one.token_ids, one.positions).numpy() for row, one in enumerate(samples)]
    largest = np.abs(np.concatenate(errors)).max()
    print(f"The largest error is {largest:.1e}.")
    assert largest <= tolerance


@pytest.mark.parametrize(
    "setting",
    [
        f"{PACKING}.enabled=false",
        f"{PACKING}.share_prompts=false",
        f"{PACKING}.train_mb_tokens=1",
        f"{PACKING}.train_mb_tokens=30",
        f"{PACKING}.train_mb_tokens=70",
        "policy.megatron_cfg.activation_checkpointing=true",
        f"{OPTIMIZER}.use_distributed_optimizer=true",
        "grpo.seq_logprob_error_threshold=1000",
    ],
)
@pytest.mark.parametrize("loss", ["token_level_loss=true", "token_level_loss=false"])
def test_layout_cannot_change_the_gradient(setting, loss):
    samples = random_samples(seed=1)
    shuffled = [samples[row] for row in np.random.default_rng(0).permutation(len(samples))]
    config = config_for(f"loss_fn.{loss}", setting)
    assert_same(on_one_rank(shuffled, config), by_transformers(samples, config))


def test_chunked_head_and_long_sequence_attention_change_nothing(monkeypatch):
    monkeypatch.setitem(logprobs.CHUNK_LOGITS, "cpu", 1000)
    monkeypatch.setattr(logprobs, "KEPT_LOGITS", 0)
    monkeypatch.setattr(attention, "_PLAIN_PRODUCT_KEYS", 0)
    monkeypatch.setattr(attention, "_PADDING_FREE", 0)
    config = config_for("policy.generation.temperature=0.7")
    assert_same(on_one_rank(random_samples(), config), by_transformers(random_samples(), config))


def test_bfloat16_gradient_stays_close_over_64_packs():
    samples = random_samples(groups=16)
    low = ["policy.precision=bfloat16"]
    exact = by_transformers(samples, config_for(size=64)).gradient
    one_pack = on_one_rank(samples, config_for(*low, size=64)).gradient
    many_packs = on_one_rank(samples, config_for(*low, f"{PACKING}.enabled=false", size=64)).gradient
    assert {tensor.dtype for tensor in many_packs.values()} == {torch.float32}
    assert distance(many_packs, exact) < 0.03
    assert distance(many_packs, exact) < 1.2 * distance(one_pack, exact)


def test_rows_without_gradient_skip_the_backward_pass_and_change_nothing():
    samples = [replace(s, reward=0.3) if s.group_id == "g1" else s for s in random_samples()]
    samples[0] = replace(samples[0], flagged=True)
    config = config_for()
    with local_trainer(config) as trainer:
        seen = {"train": [], "score": []}
        train, real_score = trainer.forward_backward, trainer.score
        trainer.forward_backward = lambda update: seen["train"].append([*update.rows]) or train(update)
        trainer.score = lambda rows: seen["score"].append([*rows]) or real_score(rows)
        ours = through(trainer, samples, config)
    assert seen == {"train": [[1, 2, 3, 8, 9, 10, 11]], "score": [[0, 4, 5, 6, 7]]}
    theirs = by_transformers(samples, config)
    assert_same(ours, theirs)
    torch.testing.assert_close(ours.logprobs, theirs.logprobs, rtol=0, atol=1e-4)


def test_held_gradient_is_recomputed_when_logprobs_mask_a_row(monkeypatch):
    monkeypatch.setattr(schedule, "_can_train_before_scoring", lambda recipe: True)
    samples = random_samples()
    samples[2] = replace(samples[2], generation_logprobs=samples[2].generation_logprobs - 20)
    config = config_for("grpo.seq_logprob_error_threshold=100")
    assert_same(on_one_rank(samples, config), by_transformers(samples, config))


def test_a_masked_rows_tokens_and_logprobs_cannot_change_the_gradient():
    samples, config = random_samples(), config_for("loss_fn.use_importance_sampling_correction=true")
    samples[1] = replace(samples[1], flagged=True)
    spoiled = replace(samples[1], token_ids=samples[1].token_ids[::-1].copy())
    spoiled = replace(spoiled, generation_logprobs=spoiled.generation_logprobs * np.nan)
    before, after = (on_one_rank([samples[0], one, *samples[2:]], config) for one in (samples[1], spoiled))
    torch.testing.assert_close(after.gradient, before.gradient, rtol=0, atol=0)


@pytest.mark.parametrize("precision", ["float32", "bfloat16"])
def test_packing_does_not_leak_even_nan(precision):
    neighbours = [sample(reply=(8, 9, 10)), sample(reply=(11, 12, 13)), sample(group="b", prompt=(1, 2))]
    with local_trainer(config_for(f"policy.precision={precision}", architecture="qwen2")) as trainer:
        before = trainer.score(dict(enumerate(map(Tokens.of, neighbours))))
        trainer.network.embedding.word_embeddings.weight.data[99] = torch.nan
        neighbours[0] = sample(reply=(99, 9, 10))
        after = trainer.score(dict(enumerate(map(Tokens.of, neighbours))))
    assert np.isnan(after[0][1:]).all()
    np.testing.assert_array_equal(np.r_[after[1], after[2]], np.r_[before[1], before[2]])


def test_three_steps_equal_adamw_with_warm_up_decay_clipping_and_a_reference():
    schedule = "policy.megatron_cfg.scheduler={lr_warmup_iters: 1, lr_warmup_init: 2e-3, lr_decay_style: linear}"
    optimizer = f"{OPTIMIZER}={{lr: 9e-3, weight_decay: 0.1, adam_eps: 1e-4, adam_beta1: 0.8, adam_beta2: 0.9}}"
    config = config_for(schedule, optimizer, "policy.max_grad_norm=0.5", "loss_fn.reference_policy_kl_penalty=0.5")
    model, reference = (AutoModelForCausalLM.from_pretrained(config.policy.model_name) for _ in range(2))
    groups = [{"params": [p for p in model.parameters() if p.ndim == n], "weight_decay": 0.1 * (n - 1)} for n in (1, 2)]
    adam = torch.optim.AdamW(groups, eps=1e-4, betas=(0.8, 0.9))
    with local_trainer(config) as trainer:
        for seed, lr in enumerate([2e-3, 9e-3, 8e-3]):
            metrics = step(trainer, random_samples(seed), config)
            adam.zero_grad()
            loss = plain_backward(model, random_samples(seed), config, reference).loss
            norm = torch.nn.utils.clip_grad_norm_(model.parameters(), 0.5).item()
            for group in adam.param_groups:
                group["lr"] = lr
            adam.step()
            assert norm > 0.5
            assert [metrics[name] for name in ("lr", "loss", "grad_norm")] == pytest.approx([lr, loss, norm], abs=1e-4)
        assert metrics["kl_penalty"] > 0.01
        torch.testing.assert_close(published(trainer), dict(model.named_parameters()), rtol=0, atol=1e-4)


def test_several_updates_a_step_see_a_moving_ratio():
    config = config_for("policy.train_global_batch_size=4", f"{OPTIMIZER}.lr=1e-2")
    samples = [replace(s, reward=0.0) if s.group_id == "g2" else s for s in random_samples()]
    with local_trainer(config) as trainer:
        metrics = step(trainer, samples[:4] + samples[8:], config)
        assert trainer.optimizer.updates == 2
    assert (
        metrics["backward_samples"] == 2
    )  # 4 and 0: the second update has only zero advantages, and is still measured
    assert metrics["probs_ratio_max"] > 1.01


def test_an_empty_or_non_finite_update_changes_nothing_and_a_zero_gradient_still_steps():
    config = config_for(f"{OPTIMIZER}.lr=1e-2")
    with local_trainer(config) as trainer:
        start = published(trainer)
        empty = step(trainer, [replace(s, flagged=True) for s in random_samples()], config)
        with np.errstate(over="ignore"):
            huge = config_for(
                "grpo.adv_estimator.normalize_rewards=false",
                "grpo.reward_scaling={enabled: true, target_max: 1.0e+300}",
            )
            broken = step(trainer, random_samples(), huge)
        assert (empty["skipped_empty_updates"], empty["loss"], "grad_norm" in empty) == (1, 0, False)
        assert broken["skipped_non_finite_updates"] == 1 and not math.isfinite(broken["grad_norm"])
        assert trainer.optimizer.updates == 0
        torch.testing.assert_close(published(trainer), start, rtol=0, atol=0)
        flat = step(trainer, [replace(s, reward=1.0) for s in random_samples()], config)
        assert (flat["grad_norm"], flat["backward_samples"], trainer.optimizer.updates) == (0, 0, 1)
        assert distance(published(trainer), start) > 0  # weight decay


@pytest.mark.parametrize("distributed", ["false", "true"])
@pytest.mark.parametrize("precision", ["float32", "bfloat16"])
def test_neither_a_checkpoint_nor_offloading_changes_training(tmp_path, distributed, precision):
    config = config_for(
        f"{OPTIMIZER}={{lr: 1e-2, use_distributed_optimizer: {distributed}}}",
        f"policy.precision={precision}",
        "policy.megatron_cfg.scheduler.lr_decay_style=cosine",
        "loss_fn.reference_policy_kl_penalty=0.1",
    )
    with local_trainer(config) as trainer:
        for seed in range(4):
            step(trainer, random_samples(seed), config)
            if seed == 1:
                trainer.save(tmp_path)
        unbroken = published(trainer)
    with local_trainer(config) as trainer:
        trainer.load(tmp_path)
        for seed in (2, 3):
            trainer.offload()
            assert not any(parameter.untyped_storage().nbytes() for parameter in trainer.network.parameters())
            trainer.restore()
            step(trainer, random_samples(seed), config)
        torch.testing.assert_close(published(trainer), unbroken, rtol=0, atol=0)


@pytest.mark.parametrize(
    ("precision", "distributed"), [("float32", "false"), ("bfloat16", "false"), ("bfloat16", "true")]
)
def test_a_checkpoint_resumes_at_another_learning_rate(tmp_path, precision, distributed):
    settings = (f"policy.precision={precision}", f"{OPTIMIZER}.use_distributed_optimizer={distributed}")
    with local_trainer(config_for(*settings, f"{OPTIMIZER}.lr=1e-2")) as trainer:
        trainer.save(tmp_path)
    with local_trainer(config_for(*settings, f"{OPTIMIZER}.lr=1e-3")) as trainer:
        trainer.load(tmp_path)
        assert trainer.step().lr == 1e-3
