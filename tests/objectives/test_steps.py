"""Each objective's step on a real trainer: its gradient is the textbook's, and it runs no needless pass."""

from contextlib import closing
from dataclasses import replace

import numpy as np
import pytest
import torch
from torch.nn.functional import logsigmoid

from rl_core.algorithm.objectives import objective_of
from rl_core.algorithm.updates import plan_updates
from rl_core.step.schedule import choose_schedule
from rl_core.step.updates import compute_gradient, train_batch
from rl_core.trainer.megatron import MegatronTrainer
from tests.builders import hf_logprobs, local_trainer, random_samples, recipe, trainer_spec
from tests.objectives.stored import conversations, dpo, pairs, sft, stored
from tests.random_models import hf_model, random_model
from tests.step.scripted import ScoringNan, ScriptedSource, up_to_the_update
from tests.trainer.gradients import Result, assert_same, published
from tests.trainer.rank_pool import run_on_ranks

MEGATRON = "policy.megatron_cfg"


class Counting:
    """Lists the passes that a trainer has really run."""

    def __init__(self, trainer):
        self.trainer = trainer
        self.passes = []

    def __getattr__(self, name):
        return getattr(self.trainer, name)

    def score(self, sequences, **model):
        self.passes.append(next((name for name, chosen in model.items() if chosen), "policy"))
        return self.trainer.score(sequences, **model)

    def forward_backward(self, update):
        logprobs = self.trainer.forward_backward(update)
        self.passes += ["backward"] if logprobs else []
        return logprobs


def result_of(trainer, samples, config, side_by_side=False):
    schedule = choose_schedule(config, side_by_side=side_by_side)
    batch, held = up_to_the_update(trainer, ScriptedSource(samples, early=[1, 0]), schedule, config)
    (update,) = plan_updates(batch, len(samples))
    metrics = compute_gradient(trainer, update, config, held=held).metrics | objective_of(config).metrics(batch)
    return Result(metrics["loss"], batch.samples, published(trainer, gradient=True))


def step(samples, config, **options):
    with local_trainer(config) as trainer:
        counting = Counting(trainer)
        return result_of(counting, samples, config, **options), counting.passes


def logprobs_by(model, samples, temperature=1.0):
    return [hf_logprobs(model, one.token_ids, one.positions, temperature) for one in samples]


def frozen_logprobs(folder, samples, temperature=1.0):
    return logprobs_by(hf_model(folder, dtype=torch.float32).requires_grad_(False), samples, temperature)


def textbook(config, samples, loss_of, reported=None):
    """`loss_of` takes each sample's logprobs under the policy."""
    model = hf_model(config.policy.model_name, dtype=torch.float32)
    current = logprobs_by(model, samples, config.policy.generation.temperature)
    loss = loss_of(current)
    loss.backward()
    gradient = {name: parameter.grad for name, parameter in model.named_parameters()}
    return Result((reported or loss_of)(current).item(), [], gradient)


def textbook_sft(config, samples):
    return textbook(config, samples, lambda current: -torch.cat(current).mean())


def textbook_dpo(config, samples):
    reference = frozen_logprobs(config.policy.reference_model_name or config.policy.model_name, samples)

    def loss(current):
        ratios = torch.stack([(now - then).sum() for now, then in zip(current, reference, strict=True)])
        return -logsigmoid(config.dpo.reference_policy_kl_penalty * (ratios[::2] - ratios[1::2])).mean()

    return textbook(config, samples, loss)


def textbook_distillation(config, samples):
    teacher = torch.cat(frozen_logprobs(config.distillation.teacher, samples, config.policy.generation.temperature))

    def loss(current):
        return ((torch.cat(current).detach() - teacher) * torch.cat(current)).mean()

    return textbook(config, samples, loss, reported=lambda current: (torch.cat(current) - teacher).mean())


def against(reference="qwen3", *overrides, **options):
    return dpo(f"policy.reference_model_name={random_model(reference)}", *overrides, **options)


def taught_by(teacher, *overrides, architecture="llama"):
    shape = ["grpo.num_prompts_per_step=3", "grpo.num_generations_per_prompt=4"]
    return recipe(f"distillation.teacher={random_model(teacher)}", *shape, *overrides, model=random_model(architecture))


def test_sft_takes_one_pass():
    config = sft()
    ours, passes = step(conversations(), config)
    assert passes == ["backward"]
    assert_same(ours, textbook_sft(config, conversations()))


@pytest.mark.parametrize(
    ("settings", "expected"),
    [
        ([], ["reference", "backward"]),
        (["policy.sequence_packing.train_mb_tokens=40"], ["reference", "backward"]),
        (["policy.sequence_packing.train_mb_tokens=16"], ["reference", "policy", "backward"]),
        (["policy.sequence_packing.enabled=false"], ["reference", "policy", "backward"]),
    ],
    ids=["one pack", "a pack for each pair", "pairs that no pack holds", "no packing"],
)
def test_dpo_scores_the_policy_apart_only_if_a_pack_cannot_hold_a_pair(settings, expected):
    config = against("qwen3", *settings)
    ours, passes = step(pairs(), config)
    assert passes == expected
    assert_same(ours, textbook_dpo(config, pairs()))


def test_the_order_of_a_pairs_replies_and_an_empty_reply_change_nothing_else():
    samples = pairs()
    samples[1] = stored("empty", "0", samples[1].token_ids[:4], [], preferred=False)
    config = against()
    ours, passes = step(samples[::-1], config)
    assert passes == ["reference", "backward"]
    assert_same(ours, textbook_dpo(config, samples))


def test_a_reply_that_is_not_finite_takes_its_pair_out_of_the_gradient():
    samples, config = pairs(), against()
    with local_trainer(config) as trainer:
        spoiled = ScoringNan(trainer, samples[2:3])
        assert_same(result_of(spoiled, samples, config), textbook_dpo(config, samples[:2] + samples[4:]))
        batch, _ = up_to_the_update(
            spoiled, ScriptedSource(samples), choose_schedule(config, side_by_side=False), config
        )
    assert batch.reasons == [[], [], ["non_finite"], ["other_reply"], [], [], [], []]


@pytest.mark.parametrize("lora", [False, True], ids=["full", "lora"])
def test_dpos_reference_stays_the_model_that_it_began_with(lora):
    config = dpo(f"{MEGATRON}.peft.enabled={lora}", f"{MEGATRON}.optimizer.lr=1e-3", "policy.train_global_batch_size=4")
    with local_trainer(config) as trainer:
        losses = []
        for _ in range(2):
            schedule = choose_schedule(config, side_by_side=False)
            batch, held = up_to_the_update(trainer, ScriptedSource(pairs()), schedule, config)
            losses.append(train_batch(trainer, batch, held, config).metrics["loss"])
    assert losses[0] == pytest.approx(np.log(2), abs=1e-5)
    assert losses[1] < losses[0] - 0.01
    first = frozen_logprobs(config.policy.model_name, pairs())
    np.testing.assert_allclose(
        np.concatenate([one.reference_logprobs for one in batch.samples]), torch.cat(first), atol=1e-4
    )


@pytest.mark.parametrize("side_by_side", [False, True], ids=["whole", "streamed"])
def test_distillation_follows_a_teacher_of_another_family(side_by_side):
    config = taught_by("qwen3_moe", "policy.generation.temperature=0.7")
    ours, passes = step(random_samples(), config, side_by_side=side_by_side)
    assert "reference" not in passes
    assert_same(ours, textbook_distillation(config, random_samples()))


def test_with_top_k_the_teacher_is_compared_with_the_policys_whole_distribution():
    config = taught_by("qwen3", "policy.generation.top_k=5")
    samples = random_samples()
    with local_trainer(config) as trainer:
        batch, _ = up_to_the_update(
            trainer, ScriptedSource(samples), choose_schedule(config, side_by_side=False), config
        )
    teacher, policy = (torch.cat(frozen_logprobs(random_model(name), samples)) for name in ("qwen3", "llama"))
    assert batch.trained.all()
    np.testing.assert_allclose(batch.advantages.values, teacher - policy, atol=1e-4)


def test_a_named_reference_scores_for_the_kl_penalty_also_under_lora():
    folder = random_model("qwen3")
    config = recipe(f"policy.reference_model_name={folder}", f"{MEGATRON}.peft.enabled=true", model=random_model())
    samples = random_samples()
    with local_trainer(config) as trainer:
        batch, _ = up_to_the_update(
            trainer, ScriptedSource(samples), choose_schedule(config, side_by_side=False), config
        )
    ours = np.concatenate([one.reference_logprobs for one in batch.samples])
    np.testing.assert_allclose(ours, torch.cat(frozen_logprobs(folder, samples)), atol=1e-4)


class Gathering:
    """Gives each rank all ranks' logprobs, as the flow has them."""

    def __init__(self, trainer):
        self.trainer = trainer

    def __getattr__(self, name):
        method = getattr(self.trainer, name)
        if name not in ("score", "forward_backward"):
            return method

        def gathered(*arguments, **options):
            parts = [None] * torch.distributed.get_world_size()
            torch.distributed.all_gather_object(parts, method(*arguments, **options))
            return {row: logprobs for part in parts for row, logprobs in part.items()}

        return gathered


def on_each_rank(case, torchrun):
    config, samples = case
    with closing(MegatronTrainer(trainer_spec(config), torchrun=torchrun)) as trainer:
        counting = Counting(Gathering(trainer))
        result = result_of(counting, samples, config)
    return replace(result, logprobs=[]), counting.passes


def layouts():
    cases = {}
    for name, key in {"tp": "tensor_model", "pp": "pipeline_model", "cp": "context"}.items():
        size = f"{MEGATRON}.{key}_parallel_size=2"
        cases[f"dpo-{name}"] = against("qwen3", size), pairs()
        cases[f"mixture-teaches-{name}"] = taught_by("qwen3_moe", size), random_samples()
    cases["hybrid-teaches-pp"] = taught_by("nemotron_h", f"{MEGATRON}.pipeline_model_parallel_size=2"), random_samples()
    cases["dpo-one-pair-dp"] = against(), pairs(1)
    return cases


@pytest.mark.verify
def test_dpo_and_a_teacher_work_on_every_layout(tmp_path):
    cases = layouts()
    experts = f"{MEGATRON}.expert_model_parallel_size=2"
    for teacher in ("llama", "granitemoe"):
        cases[f"{teacher}-teaches-ep"] = taught_by(teacher, experts, architecture="qwen3_moe"), random_samples()
    results = run_on_ranks(2, {name: (on_each_rank, case) for name, case in cases.items()}, tmp_path)
    for name, (config, samples) in cases.items():
        by_rank = results(name)
        ours = replace(by_rank[0][0], gradient={key: own for one, _ in by_rank for key, own in one.gradient.items()})
        if name.endswith("-ep"):  # transformers keeps a layer's experts as one tensor.
            expected, _ = step(samples, taught_by(name.split("-")[0], architecture="qwen3_moe"))
        else:
            expected = (textbook_dpo if config.dpo else textbook_distillation)(config, samples)
        assert_same(ours, expected)
        if config.dpo:
            assert ("policy" in by_rank[0][1]) == (name == "dpo-one-pair-dp")
