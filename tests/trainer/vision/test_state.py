"""The tower in checkpoints, under LoRA, and in exports."""

from contextlib import closing

import numpy as np
import pytest
import torch
from peft import PeftModel
from transformers import AutoModelForImageTextToText, AutoProcessor

from rl_core.algorithm.updates import Tokens
from rl_core.model.files import TensorFolder
from rl_core.run.export import write_model
from rl_core.store.folder import RunFolder
from rl_core.trainer.state.checkpoint_checks import read_metadata
from rl_core.trainer.state.stored import StoredWeights
from tests.builders import local_trainer, random_samples, trainer_spec
from tests.trainer.gradients import published
from tests.trainer.vision.cases import (
    TRAINED,
    expected_for,
    is_in_tower,
    logprobs_in_transformers,
    samples_for,
    vision_config,
)
from tests.vision_models import VISION_FAMILIES, vision_model

pytestmark = pytest.mark.slow

LARGE_STEPS = "policy.megatron_cfg.optimizer={lr: 0.01, weight_decay: 0.1}"


def train(trainer, family):
    trainer.forward_backward(expected_for(family)[0])
    trainer.step()


def assert_scores_as(model, trainer, family):
    samples, inputs = samples_for(family)
    logprobs = trainer.score({0: Tokens.of(samples[0])})[0]
    assert np.abs(logprobs - expected_for(family)[1].logprobs[0]).max() > 0.01
    with torch.no_grad():
        np.testing.assert_allclose(logprobs, logprobs_in_transformers(model, samples[0], inputs[0]), rtol=0, atol=1e-4)


@pytest.mark.parametrize(("family", "is_trained"), [("idefics3", False), ("qwen3_vl", True), ("gemma3", True)])
def test_a_checkpoint_resumes_and_exports_and_has_the_tower_only_if_that_is_trained(family, is_trained, tmp_path):
    config = vision_config(family, LARGE_STEPS, *[TRAINED] * is_trained)
    run = RunFolder(tmp_path / "run")
    AutoProcessor.from_pretrained(vision_model(family)).tokenizer.save_pretrained(run.tokenizer)
    with local_trainer(config) as trainer:
        train(trainer, family)
        trainer.save(tmp_path / "checkpoint")
        train(trainer, family)
        unbroken = published(trainer)
    with closing(StoredWeights(trainer_spec(config), tmp_path / "checkpoint")) as stored:
        write_model(stored, stored.model, config.policy, run, 1, tmp_path / "export")
    with local_trainer(config) as trainer:
        trainer.load(tmp_path / "checkpoint")
        assert_scores_as(AutoModelForImageTextToText.from_pretrained(tmp_path / "export"), trainer, family)
        train(trainer, family)
        torch.testing.assert_close(published(trainer), unbroken, rtol=0, atol=0)

    source = TensorFolder(vision_model(family))
    exported = TensorFolder(tmp_path / "export")
    matrices = [name for name in source if is_in_tower(name) and source[name].ndim > 1]
    assert {not torch.equal(exported[name], source[name]) for name in matrices} == {is_trained}
    keys = read_metadata(tmp_path / "checkpoint").state_dict_metadata
    assert any("tower." in key for key in keys) == is_trained
    assert AutoProcessor.from_pretrained(tmp_path / "export").image_processor


def test_an_export_has_the_recipes_processor(tmp_path):
    config = vision_config("idefics3", "policy.processor_kwargs={do_image_splitting: false}")
    run = RunFolder(tmp_path / "run")
    AutoProcessor.from_pretrained(vision_model("idefics3")).tokenizer.save_pretrained(run.tokenizer)
    with local_trainer(config) as trainer:
        write_model(trainer, trainer.model, config.policy, run, 1, tmp_path / "export")
    assert AutoProcessor.from_pretrained(tmp_path / "export").image_processor.do_image_splitting is False


@pytest.mark.parametrize("family", VISION_FAMILIES)
def test_peft_loads_the_adapter_of_a_run_with_images(family, tmp_path):
    lora = "policy.megatron_cfg={peft: {enabled: true}, activation_checkpointing: true}"
    with local_trainer(vision_config(family, lora, LARGE_STEPS)) as trainer:
        train(trainer, family)
        trainer.publish_adapters(tmp_path)
        base = AutoModelForImageTextToText.from_pretrained(vision_model(family))
        assert_scores_as(PeftModel.from_pretrained(base, tmp_path).get_base_model(), trainer, family)


@pytest.mark.parametrize("family", ["qwen3_5", "gemma3"])
def test_a_run_of_text_builds_no_tower_and_its_checkpoint_loads_beside_one(family, tmp_path):
    sequences = {0: Tokens.of(random_samples()[0])}
    with local_trainer(vision_config(family, "policy.language_model_only=true")) as trainer:
        assert not any(map(is_in_tower, published(trainer)))
        assert trainer.model.family.serving.arguments["language_model_only"]
        trainer.save(tmp_path)
        of_text = trainer.score(sequences)
    with local_trainer(vision_config(family)) as trainer:
        trainer.load(tmp_path)
        torch.testing.assert_close(trainer.score(sequences), of_text, rtol=0, atol=0)
