"""DPO's single pass and the frozen models, on the pretend GPU."""

from contextlib import closing

import pytest

from rl_core.trainer.megatron import MegatronTrainer
from tests.builders import random_samples, trainer_spec
from tests.objectives.stored import pairs
from tests.objectives.test_steps import Counting, against, result_of, taught_by, textbook_distillation, textbook_dpo
from tests.pretend_gpu.device import pretend_gpu
from tests.trainer.gradients import distance

pytestmark = pytest.mark.pretend_gpu


@pytest.mark.parametrize(
    ("precision", "tolerance"), [("float32", 1e-3), pytest.param("bfloat16", 0.1, marks=pytest.mark.verify)]
)
@pytest.mark.parametrize("objective", ["dpo", pytest.param("distillation", marks=pytest.mark.verify)])
def test_a_frozen_model_scores_and_leaves_the_gpu_with_the_trainer(objective, precision, tolerance):
    setting = f"policy.precision={precision}"
    if objective == "dpo":
        config, samples, textbook = against("qwen3", setting), pairs(), textbook_dpo
    else:
        config, samples, textbook = taught_by("qwen3", setting), random_samples(), textbook_distillation
    expected = textbook(config, samples)
    with pretend_gpu() as gpu, closing(MegatronTrainer(trainer_spec(config))) as trainer:
        (frozen,) = trainer.frozen.values()
        frozen_bytes = sum(weight.nbytes for weight in frozen.network.parameters())
        trainer.try_packs(512)
        trainer.offload()
        assert gpu.live < frozen_bytes / 2
        trainer.restore()
        counting = Counting(trainer)
        ours = result_of(counting, samples, config)
    assert distance(ours.gradient, expected.gradient) < tolerance
    assert counting.passes == (["reference", "backward"] if config.dpo else ["teacher", "policy", "backward"])
