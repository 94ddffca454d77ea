"""The settings that a vision tower refuses, its twin, and the estimate of its memory."""

import shutil

import pytest
import torch

from rl_core import BadInput
from rl_core.chat.images import ImageProcessor
from rl_core.model.files import TensorFolder
from rl_core.model.naming import tower_rule
from rl_core.model.source import describe_model
from rl_core.model.tower import Tower
from rl_core.model.twin import build_twin
from rl_core.run.memory.tower import tower_size
from rl_core.run.memory.trainer import largest_rank
from rl_core.system.images import image_cache, png_bytes
from tests.builders import NO_KL, local_trainer, recipe
from tests.model.folders import edit_weights
from tests.random_models import random_model
from tests.vision_models import VISION_FAMILIES, picture, vision_model

MEGATRON = "policy.megatron_cfg"
TRAINED = f"{MEGATRON}.freeze_vision_tower=false"


def largest_pixels(policy, model):
    return ImageProcessor(policy, model).pixels(image_cache().add(png_bytes(picture(0, 256, 256))))


@pytest.mark.parametrize(
    ("family", "settings", "message"),
    [
        ("llama", [TRAINED], "freeze_vision_tower would have no effect"),
        ("llama", ["policy.processor_kwargs={size: 3}"], "processor_kwargs would have no effect"),
        ("idefics3", ["policy.language_model_only=true"], "language_model_only cannot be true"),
        ("idefics3", [TRAINED, f"{MEGATRON}.peft.enabled=true"], "freeze_vision_tower must be true"),
        (
            "qwen3_vl",
            [f"{MEGATRON}={{pipeline_model_parallel_size: 2, num_layers_in_first_pipeline_stage: 1}}"],
            "first 2 layers, and the first pipeline stage has 1",
        ),
    ],
)
def test_a_setting_that_cannot_work_is_refused(family, settings, message):
    folder = vision_model(family) if family in VISION_FAMILIES else random_model(family)
    with pytest.raises(BadInput, match=message):
        describe_model(recipe(*settings, model=folder).policy)


@pytest.mark.slow
def test_weights_that_lack_a_part_of_the_tower_are_refused(tmp_path):
    folder = shutil.copytree(vision_model(), tmp_path / "model")
    edit_weights(folder, lambda tensors: tensors.pop("model.connector.modality_projection.proj.weight"))
    with pytest.raises(BadInput, match="lack the vision tower's connector"):
        local_trainer(recipe(model=folder))


@pytest.mark.slow
@pytest.mark.parametrize("family", VISION_FAMILIES)
def test_a_twin_makes_as_many_tokens_of_an_image_as_its_model(family):
    model = describe_model(recipe(model=vision_model(family)).policy)
    policy = recipe(f"{MEGATRON}.pipeline_model_parallel_size=2", model=build_twin(model, 310)).policy
    twin = describe_model(policy)
    assert twin.family == model.family
    lengths = [len(Tower(each)(largest_pixels(policy, each))) for each in (model, twin)]
    assert lengths[0] == lengths[1]


@pytest.mark.slow
@pytest.mark.parametrize("family", VISION_FAMILIES)
def test_the_estimate_has_the_towers_parameters_and_what_its_backward_pass_keeps(family):
    policy = recipe(model=vision_model(family)).policy
    model = describe_model(policy)
    size = tower_size(policy, model)
    tensors = TensorFolder(model.folder)
    assert size.parameters == sum(tensors[name].numel() for name in tensors if tower_rule(model.family, name))

    tower = Tower(model)
    saved = set()
    with torch.autograd.graph.saved_tensors_hooks(lambda tensor: saved.add(tensor.untyped_storage()), id):
        features = tower(largest_pixels(policy, model))
    kept = sum(storage.nbytes() for storage in saved - {weight.untyped_storage() for weight in tower.parameters()})
    assert (size.image_tokens, size.feature_entries) == (len(features), features[0].numel())
    assert 4 * size.layers * size.encoding == pytest.approx(kept, rel=0.3)


@pytest.mark.slow
def test_only_a_trained_tower_counts_towards_the_gradient_and_the_optimizer():
    def memory(*settings):
        config = recipe(NO_KL, *settings, model=vision_model("gemma3"))
        return largest_rank(config, describe_model(config.policy), 1)

    without = memory("policy.language_model_only=true")
    frozen = memory()
    trained = memory(TRAINED)
    tower_bytes = frozen.weights - without.weights
    assert tower_bytes > 0 and trained.weights == frozen.weights
    assert (frozen.gradient, frozen.optimizer) == (without.gradient, without.optimizer)
    assert (trained.gradient - frozen.gradient, trained.optimizer - frozen.optimizer) == (tower_bytes, 2 * tower_bytes)
    assert without.activations < frozen.activations < trained.activations
