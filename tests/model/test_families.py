import pytest

from rl_core.model.families import families
from rl_core.model.files import TensorFolder
from rl_core.model.naming import locate
from rl_core.model.source import describe_model
from tests.builders import recipe
from tests.model.folders import copy_of_model, edit_json
from tests.random_models import ARCHITECTURES, random_model
from tests.running import ROOT
from tests.vision_models import VISION_FAMILIES


def test_every_family_has_a_tiny_model_that_the_engines_tests_compare_with_transformers():
    assert families().keys() == {name.partition(":")[0] for name in [*ARCHITECTURES, *VISION_FAMILIES]}


@pytest.mark.parametrize("name", ARCHITECTURES)
def test_a_family_has_a_rule_for_every_tensor_and_counts_its_matrices(name):
    model = describe_model(recipe(model=random_model(name)).policy)
    tensors = TensorFolder(model.folder)
    trained = {name for name in tensors if locate(model.family, model.config, name)}
    assert trained == {
        name
        for name in tensors
        if not name.startswith(
            ("model.visual.", "vision_tower.", "multi_modal_projector.", "model.vision_tower.", "model.embed_vision.")
        )
    }
    matrices = [
        tensors[name] for name in trained if tensors[name].ndim > 1 and "conv1d" not in name and "bias" not in name
    ]
    assert model.family.count_parameters(model.config) == sum(matrix.numel() for matrix in matrices)


def test_only_its_declaration_names_qwen2():
    source = [
        file for package in ("rl_core", "tasks", "flows", "deployments") for file in (ROOT / package).rglob("*.py")
    ]
    naming = [file for file in source if "qwen2" in file.read_text().lower()]
    assert naming == [ROOT / "rl_core/model/families/qwen/qwen2.py"]


def test_a_mistral_config_with_layer_types_has_a_window_only_in_those_layers(tmp_path):
    folder = copy_of_model(tmp_path, "mistral")
    edit_json(folder / "config.json", layer_types=["full_attention", "sliding_attention", "full_attention"])
    model = describe_model(recipe(model=folder).policy)
    assert [model.family.window(model.config, layer) for layer in range(3)] == [None, 16, None]
