"""Every key has an effect, from every entry point."""

import ast
import json

import pytest

from rl_core.config.base import schema_keys
from rl_core.config.loading import load_recipe
from rl_core.config.policy import Optimizer
from rl_core.config.recipe import Recipe
from rl_core.samples.gates import GATES
from tests.builders import smoke
from tests.running import ROOT

REFUSED_UNLESS_DEFAULT = {"top_p", "top_k"}


def names_read_in(file):
    """Yields the attributes and constant subscripts that a file's functions read, apart from the checks on keys."""
    for function in ast.walk(ast.parse(file.read_text())):
        if not isinstance(function, ast.FunctionDef | ast.AsyncFunctionDef):
            continue
        if function.name.startswith(("_check", "unused_")):
            continue
        for node in ast.walk(function):
            if isinstance(node, ast.Attribute):
                yield node.attr
            elif isinstance(node, ast.Subscript) and isinstance(node.slice, ast.Constant):
                yield node.slice.value


def test_every_key_is_read_by_code_that_is_not_a_check_on_it():
    read = {gate.key.rpartition(".")[2] for gate in GATES if gate.key}
    read.update(Optimizer.model_fields)  # This section is passed to Megatron whole.
    for package in ("rl_core", "tasks", "flows"):
        for file in (ROOT / package).rglob("*.py"):
            read.update(names_read_in(file))
    unread = {key.rpartition(".")[2] for key in schema_keys(Recipe)} - read
    assert unread == REFUSED_UNLESS_DEFAULT | {"math", "multiple_choice"}  # These two are looked up by `env_name`.


@pytest.mark.parametrize("gate", [gate for gate in GATES if gate.key], ids=lambda gate: gate.name)
def test_a_file_a_variable_an_override_and_a_stored_recipe_set_a_gate_alike(gate, tmp_path, monkeypatch):
    value = gate.default_threshold or not gate.enabled(smoke())
    section, name = gate.key.split(".")
    (tmp_path / "r.yaml").write_text(json.dumps({"defaults": "smoke", section: {name: value}}))
    expected = smoke(f"{gate.key}={value}")
    assert gate.enabled(expected) != gate.enabled(smoke())
    assert load_recipe(str(tmp_path / "r.yaml")) == load_recipe(expected.model_dump(mode="json")) == expected
    monkeypatch.setenv(f"WINNOW_{section}__{name}".upper(), str(value))
    assert smoke() == expected
