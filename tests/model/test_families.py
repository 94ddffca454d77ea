import pytest
from transformers import AutoModelForCausalLM

from rl_core.model.families import families
from rl_core.model.source import describe_model
from tests.builders import ARCHITECTURES, random_model, recipe
from tests.running import ROOT


def test_every_family_has_a_tiny_model_that_the_engines_tests_compare_with_transformers():
    assert families().keys() == ARCHITECTURES.keys()


@pytest.mark.parametrize("name", families())
def test_a_family_has_a_rule_for_every_tensor_and_counts_its_matrices(name):
    model = describe_model(recipe(model=random_model(name)).policy)
    parameters = dict(AutoModelForCausalLM.from_pretrained(model.folder).named_parameters())
    for tensor_name, tensor in parameters.items():
        _, rule = model.family.rule_for_tensor(tensor_name)
        assert tensor.ndim == 1 or rule.split_dim is not None
    matrices = sum(tensor.numel() for tensor in parameters.values() if tensor.ndim == 2)
    assert model.family.count_parameters(model.config) == matrices


def test_only_its_declaration_names_qwen2():
    source = [
        file for package in ("rl_core", "tasks", "flows", "deployments") for file in (ROOT / package).rglob("*.py")
    ]
    naming = [file for file in source if "qwen2" in file.read_text().lower()]
    assert naming == [ROOT / "rl_core/model/families/qwen2.py"]
