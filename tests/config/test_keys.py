"""Every key has an effect, from every entry point."""

import json
from operator import attrgetter

import pytest

from rl_core.config.loading import load_recipe
from rl_core.samples.gates import GATES
from tests.builders import smoke
from tests.config.key_reads import unread_keys
from tests.running import ROOT

READ_ANOTHER_WAY = {
    *("Env.math", "Env.multiple_choice"),  # looked up by `env_name`
    "CustomGate.threshold",  # read through `attrgetter`
    "Data.default",  # copied into each dataset before validation
    *("Mlflow.run_name", "Mlflow.tags", "Mlflow.traces_per_step"),  # read from the stored recipe
}
PLANTED = """
class Planted(Section):
    enabled: bool = False
    seed: int = 0
    patience: int = 0
    used: int = 0

    @property
    def never_called(self) -> int:
        return self.patience

    @property
    def called(self) -> int:
        return self.used

    @model_validator(mode="after")
    def _check(self) -> Self:
        require(self.seed >= 0, "")
        return self

def use(planted: Planted) -> int:
    return planted.called
"""


def gate_key(gate):
    section, _, name = gate.key.rpartition(".")
    return f"{type(attrgetter(section)(smoke())).__name__}.{name}"


@pytest.mark.slow
def test_every_key_is_read_and_planted_ones_with_common_names_are_not():
    source = (ROOT / "rl_core/config/recipe.py").read_text()
    unread = unread_keys({"rl_core.config.recipe": source + PLANTED})
    unread -= READ_ANOTHER_WAY | {gate_key(gate) for gate in GATES if gate.key}
    assert unread == {"Planted.enabled", "Planted.seed", "Planted.patience"}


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
