"""The objectives give NeMo-RL's losses, gradients and metrics on its 24 batches."""

import json
from dataclasses import replace

import numpy as np
import pytest
import torch

from rl_core.algorithm.loss import PolicyLoss, update_metrics
from rl_core.algorithm.masking import mask_batch
from rl_core.algorithm.objectives import objective_of
from rl_core.algorithm.updates import plan_updates
from rl_core.config.recipe import Algorithm
from rl_core.samples.arrays import TEACHER_LOGPROBS
from rl_core.samples.sample import Sample, Turn
from tests.running import ROOT

CASES = json.loads((ROOT / "tests/data_files/oracle-objectives.json").read_text())["cases"]
CLOSE = {"atol": 2e-5, "rtol": 1e-5}


def config_of(case):
    given = case["config"]
    if case["objective"] == "opd":
        return Algorithm.model_validate({"distillation": {"teacher": "any"}, "loss_fn": given["loss_fn"]})
    return Algorithm.model_validate({case["objective"]: given.get("dpo", {})})


def sample_of(objective, number, given, current):
    edges = np.flatnonzero(np.diff([0, *given["token_mask"], 0])).tolist()
    turns = tuple(map(Turn, edges[::2], edges[1::2]))
    sample = Sample(str(number), str(number), np.array(given["token_ids"]), turns, policy_logprobs=current)

    def logprobs(name):
        return np.array(given[f"{name}_logprobs"], dtype=np.float32)[sample.positions]

    if objective == "dpo":
        pair, side = divmod(number, 2)
        return replace(sample, group_id=str(pair), preferred=not side, reference_logprobs=logprobs("reference"))
    if objective == "opd":
        sample = replace(sample, generation_logprobs=logprobs("generation"), policy_logprobs=logprobs("prev"))
        return replace(sample, reward=float(number), group_id="one", arrays={TEACHER_LOGPROBS: logprobs("teacher")})
    return sample


def test_the_file_has_all_its_batches():
    assert len(CASES) == 24


@pytest.mark.parametrize("case", CASES, ids=lambda case: case["input"]["name"])
def test_a_batch_matches(case):
    given, expected = case["input"], case["expected"]
    config = config_of(given)
    logits = [torch.tensor(sample["logits"], requires_grad=True) for sample in given["samples"]]
    current, samples = [], []
    for number, sample in enumerate(given["samples"]):
        positions = torch.tensor(sample["token_mask"]).nonzero()[:, 0]
        current.append(logits[number].log_softmax(-1)[positions - 1, torch.tensor(sample["token_ids"])[positions]])
        samples.append(sample_of(given["objective"], number, sample, current[-1].detach().numpy()))
    masked = np.array([not sample["sample_mask"] for sample in given["samples"]])

    batch = mask_batch(samples, config, masked_upstream=masked)
    (update,) = plan_updates(batch, len(samples))
    by_row = [current[row] for row in update.rows]
    if update.rows:
        PolicyLoss(torch.cat(by_row), list(update.rows.values()), update.denominators, config.loss).value.backward()
    metrics = update_metrics(update, [own.detach().numpy() for own in by_row], config.loss)
    metrics |= objective_of(config).metrics(batch)

    for name, value in {"loss": expected["loss"], **expected["metrics"]}.items():
        np.testing.assert_allclose(metrics[name], value, err_msg=name, **CLOSE)
    for own, gradient in zip(logits, expected["grad"], strict=True):
        np.testing.assert_allclose(torch.zeros_like(own) if own.grad is None else own.grad, gradient, **CLOSE)
    for row, advantages in enumerate(expected.get("advantages", [])):
        actual = np.zeros(len(advantages))
        if row in update.rows:
            actual[samples[row].positions] = update.rows[row].advantages
        np.testing.assert_allclose(actual, advantages, **CLOSE)
