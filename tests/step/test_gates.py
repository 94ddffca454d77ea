"""Each declared gate decides what reaches the gradient, as its setting says."""

from dataclasses import replace

import pytest
import torch

from rl_core.algorithm.updates import plan_updates
from rl_core.samples.gates import GATE_NAMES, GATES
from rl_core.step.schedule import choose_schedule
from rl_core.step.updates import compute_gradient
from tests.builders import local_trainer, random_samples, switch, with_other_tokens
from tests.step.scripted import ScriptedSource, up_to_the_update
from tests.trainer.gradients import config_for, distance, published

PLANTED = [1, 6]


@pytest.fixture(scope="module")
def trainer():
    with local_trainer(config_for()) as trainer:
        yield trainer


@pytest.fixture(scope="module")
def healthy(trainer):
    """Samples on whose logprobs the generator agrees with the trainer."""
    config = config_for()
    schedule = choose_schedule(config, side_by_side=False)
    batch, _ = up_to_the_update(trainer, ScriptedSource(random_samples()), schedule, config)
    return [replace(one, generation_logprobs=one.policy_logprobs, policy_logprobs=None) for one in batch.samples]


@pytest.mark.parametrize("side_by_side", [False, True], ids=["whole", "streamed"])
@pytest.mark.parametrize("gate", GATES, ids=GATE_NAMES)
def test_a_gate_does_what_its_setting_says(trainer, healthy, gate, side_by_side):
    def gradient(on, change=gate.plant):
        config = config_for(*switch(gate, on))
        samples = [change(one) if row in PLANTED else one for row, one in enumerate(healthy)]
        schedule = choose_schedule(config, side_by_side=side_by_side)
        batch, held = up_to_the_update(trainer, ScriptedSource(samples, early=[1, 0]), schedule, config)
        assert batch.gates[gate.name].fired.nonzero()[0].tolist() == PLANTED
        assert batch.reasons == [[gate.name] if on and row in PLANTED else [] for row in range(12)]
        assert all(one.policy_logprobs is not None for one in batch.samples)
        (update,) = plan_updates(batch, len(samples))
        assert compute_gradient(trainer, update, config, held=held).metrics["num_valid_samples"] == 12 - 2 * on
        return published(trainer, gradient=True)

    on = gradient(True)
    torch.testing.assert_close(gradient(True, lambda one: gate.plant(with_other_tokens(one))), on, rtol=0, atol=0)
    if gate.key:
        assert distance(gradient(False), on) > 0.1
