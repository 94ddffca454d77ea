"""Top-k and top-p: the rule, the trainer's logprobs and gradient, and a whole run."""

from contextlib import closing
from dataclasses import replace

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from transformers import TopKLogitsWarper, TopPLogitsWarper

from rl_core.algorithm.masking import mask_batch
from rl_core.algorithm.truncation import Truncation
from rl_core.algorithm.updates import Tokens, plan_updates
from rl_core.model.files import TensorFolder
from rl_core.samples.arrays import KEPT_TOKENS, NO_TOKEN, UNTRUNCATED_LOGPROBS
from rl_core.store.ledger import samples_of
from rl_core.trainer.megatron import MegatronTrainer
from tests.builders import hf_logprobs, local_trainer, random_samples, sample, trainer_spec
from tests.random_models import hf_model, random_model
from tests.running import reward
from tests.trainer.gradients import config_for, on_one_rank, score
from tests.trainer.rank_pool import run_on_ranks

TEMPERATURE = 0.3
BETA = 0.5
TRUNCATIONS = {"top_k": Truncation(top_k=3), "top_p": Truncation(top_p=0.6), "both": Truncation(20, 0.8)}


def kept_by_transformers(logits, truncation):
    if truncation.top_k:
        logits = TopKLogitsWarper(truncation.top_k)(None, logits)
    return TopPLogitsWarper(truncation.top_p)(None, logits).isfinite()


def logits_of(model, one, temperature=TEMPERATURE):
    return model(torch.tensor(one.token_ids).long()[None]).logits[0, one.positions - 1] / temperature


def settings(truncation, temperature=TEMPERATURE):
    top_k = truncation.top_k or 0
    return f"policy.generation={{temperature: {temperature}, top_k: {top_k}, top_p: {truncation.top_p}}}"


def assert_sampled_from_the_kept_sets(run, model, truncation):
    for one in samples_of(run.ledger.table(1)):
        kept = kept_by_transformers(logits_of(model, one, 1.0).detach(), truncation)
        assert kept[np.arange(one.length), one.token_ids[one.positions]].all()
    assert max(run.journal.series()["train/token_mult_prob_error"].values()) < 1.001


def test_the_worked_example():
    logits = torch.tensor([[0.5, 0.3, 0.2]]).log()
    kept = logits.masked_fill(logits < Truncation(top_k=2).lowest_kept(logits), -torch.inf)
    assert kept.softmax(1)[0, 0].item() == pytest.approx(0.625)


@given(st.integers(0, 1000), st.none() | st.integers(2, 6000), st.sampled_from([0.01, 0.5, 0.9, 1.0]))
def test_the_kept_set_is_transformers(seed, top_k, top_p):
    spreads = torch.tensor([[0.1], [1.0], [8.0]], dtype=torch.float64)  # A flat row needs more than the first sort.
    logits = torch.randn(3, 5000, generator=torch.Generator().manual_seed(seed), dtype=torch.float64) * spreads
    truncation = Truncation(top_k, top_p)
    if truncation:
        assert torch.equal(logits >= truncation.lowest_kept(logits), kept_by_transformers(logits, truncation))


def mixed_samples():
    """Every other token has a reported set. The sampled tokens are random, so most are outside the trainer's own."""
    random = np.random.default_rng(0)
    samples = []
    for one in random_samples():
        sets = np.stack([one.token_ids[one.positions], *random.integers(256, size=(2, one.length))], axis=1)
        sets[::2] = NO_TOKEN
        samples.append(replace(one, arrays={KEPT_TOKENS: sets.astype(np.int32)}))
    return samples


def by_hand(truncation, config, samples):
    """Returns the logprobs, and the gradient of the policy loss with a k3 penalty."""
    model = hf_model(config.policy.model_name)
    advantages = mask_batch(samples, config).advantages
    logprobs = []
    loss = 0
    for row, one in enumerate(samples):
        logits = logits_of(model, one)
        targets = one.token_ids[one.positions]
        kept = kept_by_transformers(logits.detach(), truncation)
        for position, reported in enumerate(one.arrays[KEPT_TOKENS]):
            if reported[0] != NO_TOKEN:
                kept[position] = False
                kept[position, reported] = True
        kept[np.arange(one.length), targets] = True
        current = logits.masked_fill(~kept, -torch.inf).log_softmax(1)[np.arange(one.length), targets]
        whole = logits.log_softmax(1)[np.arange(one.length), targets]
        gap = torch.from_numpy(one.reference_logprobs) - whole
        kl = (whole - whole.detach()).exp() * (gap.exp() - gap - 1)
        loss += (BETA * kl - torch.from_numpy(advantages.per_token(row)) * (current - current.detach()).exp()).sum()
        logprobs.append(torch.stack([current, whole], dim=1).detach().numpy())
    (loss / sum(one.length for one in samples)).backward()
    return logprobs, {name: parameter.grad for name, parameter in model.named_parameters()}


def backward(case, *, torchrun=False):
    spec, update, folder = case
    with closing(MegatronTrainer(spec, torchrun=torchrun)) as trainer:
        logprobs = trainer.forward_backward(update)
        trainer.publish(folder, gradient=True)
    return logprobs


def prepare(name, folder, *overrides):
    """Returns a case, and a function that checks its result."""
    config = config_for(settings(TRUNCATIONS[name]), f"loss_fn.reference_policy_kl_penalty={BETA}", *overrides)
    model = hf_model(config.policy.model_name)
    samples = []
    for one in mixed_samples():
        reference = hf_logprobs(model, one.token_ids, one.positions, TEMPERATURE).detach().numpy() + 0.4
        samples.append(replace(one, reference_logprobs=reference))
    (update,) = plan_updates(mask_batch(samples, config), len(samples))

    def check(logprobs):
        expected_logprobs, gradient = by_hand(TRUNCATIONS[name], config, samples)
        for row, expected in enumerate(expected_logprobs):
            np.testing.assert_allclose(logprobs[row], expected, rtol=0, atol=1e-4)
        torch.testing.assert_close(dict(TensorFolder(folder)), gradient, rtol=0, atol=1e-4)

    return (trainer_spec(config), update, folder), check


@pytest.mark.parametrize("recomputes", [False, True])
@pytest.mark.parametrize("name", TRUNCATIONS)
def test_the_policy_is_renormalised_and_the_kl_is_not(name, recomputes, tmp_path, monkeypatch):
    if recomputes:
        monkeypatch.setattr("rl_core.trainer.logprobs.KEPT_LOGITS", 0)
        monkeypatch.setattr("rl_core.trainer.logprobs.CHUNK_LOGITS", {"cpu": 3000})
    case, check = prepare(name, tmp_path)
    check(backward(case))


@pytest.mark.verify
def test_on_two_ranks(tmp_path_factory):
    keys = [(name, size) for name in TRUNCATIONS for size in ("tensor_model_parallel_size", "context_parallel_size")]
    cases = {key: prepare(key[0], tmp_path_factory.mktemp("case"), f"policy.megatron_cfg.{key[1]}=2") for key in keys}
    jobs = {key: (backward, case) for key, (case, _) in cases.items()}
    results = run_on_ranks(2, jobs, tmp_path_factory.mktemp("ranks"))
    for key, (_, check) in cases.items():
        check(results(key)[0])


def test_the_kl_of_an_unchanged_policy_is_zero_in_the_loss_and_in_the_reward():
    in_reward = "loss_fn.use_kl_in_reward=true", "grpo.adv_estimator.name=reinforce_plus_plus"
    for overrides in ((), in_reward):
        without_kl = config_for(settings(TRUNCATIONS["top_k"]), *overrides)
        with_kl = config_for(settings(TRUNCATIONS["top_k"]), *overrides, f"loss_fn.reference_policy_kl_penalty={BETA}")
        plain, penalised = (on_one_rank(mixed_samples(), config) for config in (without_kl, with_kl))
        assert penalised.loss == pytest.approx(plain.loss, abs=1e-5)
        torch.testing.assert_close(penalised.gradient, plain.gradient, rtol=0, atol=1e-4)


def test_the_generators_set_keeps_a_token_at_the_edge_from_being_masked():
    """The generator, rounding otherwise, took the trainer's fourth token for its third."""
    config = config_for(settings(TRUNCATIONS["top_k"], 1.0), "grpo.seq_logprob_error_threshold=1.01", size=2)
    logits = logits_of(hf_model(config.policy.model_name), sample(reply=(0,)), 1.0)[0].detach()
    kept = logits.topk(4).indices[[0, 1, 3]]
    logprob = logits[kept].log_softmax(0)[-1:].numpy()
    unreported = sample(reply=(int(kept[-1]),), generation_logprobs=logprob)
    reported = replace(unreported, arrays={KEPT_TOKENS: kept[None].int().numpy()})
    with local_trainer(config) as trainer:
        batch, _ = score(trainer, [reported, replace(reported, reward=1.0)], config)
        (own,) = trainer.score({0: Tokens.of(unreported)})[0]
    assert batch.trained.all()
    assert own == pytest.approx(logits.topk(4).values.log_softmax(0)[-1].item(), abs=1e-5)


@pytest.mark.slow
@pytest.mark.parametrize("name", ["top_k", "top_p"])
def test_a_run_samples_from_the_kept_sets_and_validates_with_its_own(train, name):
    model = random_model("llama")
    overrides = f"policy.model_name={model}", settings(TRUNCATIONS[name], 1.0), reward("digit")
    greedy = "policy.generation.val_top_k=1", "grpo={max_num_steps: 2, val_num_generations_per_prompt: 2}"
    run = train(*overrides, *greedy, "loss_fn.reference_policy_kl_penalty=0.1", recipe="smoke")
    assert_sampled_from_the_kept_sets(run, hf_model(model), TRUNCATIONS[name])
    series = run.journal.series()
    assert series["train/kl_penalty"][1] == pytest.approx(0, abs=1e-6)
    assert series["validation/pass_at_2"] == series["validation/accuracy"]
    for one in samples_of(run.ledger.table(1)):
        np.testing.assert_allclose(one.arrays[UNTRUNCATED_LOGPROBS], one.reference_logprobs, atol=1e-5)
